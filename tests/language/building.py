"""Small seeded language models, written by llama.cpp's own library, and their meaning in NumPy."""

import collections
import itertools

import gguf
import numpy as np

from tests.blocks import random_matrix

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
CORPUS = "the cat and the dog sat on the mat, and then the user asked the assistant 1234 things"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>"]
_SCALES = {"Q2_K": [40, 41], "Q3_K": [54], "Q6_K": [104]}  # Among a block's pairs of bytes.
PROJECTIONS = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]


def _merges(words, count):
    words, merges = [list(word) for word in words], []
    for _ in range(count):
        pairs = collections.Counter(pair for word in words for pair in itertools.pairwise(word))
        merges.append(pair := pairs.most_common(1)[0][0])
        words = ["\0".join(word).replace("\0".join(pair), "".join(pair)) for word in words]
        words = [word.split("\0") for word in words]
    return merges


def _add_tokenizer(writer, kind, template):
    """Gives the size of the vocabulary."""
    if kind == "sentencepiece":
        words = [f"▁{word}" for word in CORPUS.split()]
        pieces = [*sorted(set("".join(words))), *map("".join, _merges(words, 24))]
        plain = [*(f"<0x{byte:02X}>" for byte in range(256)), *dict.fromkeys(pieces)]
        types = [6] * 256 + [1] * (len(plain) - 256)
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(n) for n in range(len(plain) + len(SPECIAL))])
    else:
        merges = _merges([f"Ġ{word}" for word in CORPUS.split()], 24)
        spelling = gguf.vocab.bytes_to_unicode()
        plain = [*(spelling[byte] for byte in range(256)), *dict.fromkeys(map("".join, merges))]
        types = [1] * len(plain)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges(list(map(" ".join, merges)))
    writer.add_token_list(SPECIAL + plain)
    writer.add_token_types([3, 3, 3, 4, *types])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(2)
    if template:
        writer.add_chat_template(template)
    return len(SPECIAL + plain)


def build(
    path,
    architecture="llama",
    kinds=("F32",),
    width=64,
    layers=2,
    tied=True,
    tokenizer="smollm",
    template=CHATML,
    context=256,
    metadata=(),
    edit=lambda tensors: None,
):
    """The matrices take their types from `kinds` in turn. `edit` may change the dict of tensors."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    heads, size, kinds = 4, width // (2 if architecture == "qwen3" else 4), itertools.cycle(kinds)
    inner = 96 if width % 256 else 512
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(2)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(1000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    vocabulary, tensors = _add_tokenizer(writer, tokenizer, template) if tokenizer else 40, {}
    for key, value in dict(metadata).items():
        types = gguf.GGUFValueType
        writer.add_key_value(
            key, value, types.UINT32 if type(value) is int else types.get_type(value)
        )

    def matrix(name, rows, depth):
        kind = gguf.GGMLQuantizationType[next(kinds)]
        values = (random.standard_normal((rows, depth)) / depth**0.5).astype(np.float32)
        try:
            contents = gguf.quantize(values, kind)
        except NotImplementedError:  # It only reads the K types and IQ4_NL.
            contents = random_matrix(kind.name, rows, depth, len(tensors)).stored[0]
            halves = contents.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]).view(np.float16)
            shrink = values.std() / gguf.dequantize(contents, kind).std()
            halves[:, _SCALES.get(kind.name, [0, 1] if "K" in kind.name else [0])] *= shrink
        tensors[f"{name}.weight"] = contents, kind

    def vector(name, length, mean):
        tensors[name] = random.normal(mean, 0.2, length).astype(np.float32), None

    matrix("token_embd", vocabulary, width)
    shapes = [(heads * size, width), (2 * size, width), (2 * size, width), (width, heads * size)]
    shapes += [(inner, width), (inner, width), (width, inner)]
    for block in (f"blk.{layer}" for layer in range(layers)):
        for name, shape in zip(PROJECTIONS, shapes, strict=True):
            matrix(f"{block}.{name}", *shape)
            if architecture == "qwen2" and name in PROJECTIONS[:3]:
                vector(f"{block}.{name}.bias", shape[0], 0)
        for name in ("attn_norm", "ffn_norm"):
            vector(f"{block}.{name}.weight", width, 1)
        for name in ("attn_q_norm", "attn_k_norm") * (architecture == "qwen3"):
            vector(f"{block}.{name}.weight", size, 1)
    vector("output_norm.weight", width, 2)
    if not tied:
        matrix("output", vocabulary, width)
    edit(tensors)
    for name, (contents, kind) in tensors.items():
        writer.add_tensor(name, contents, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """A file's metadata, and its tensors in float64."""
    reader = gguf.GGUFReader(path)
    metadata = {name: field.contents() for name, field in reader.fields.items()}
    tensors = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    return metadata, {name: array.astype(np.float64) for name, array in tensors.items()}


def exact_logits(metadata, weights, ids):
    architecture = metadata["general.architecture"]
    size = metadata[f"{architecture}.attention.key_length"]
    frequencies = 1000.0 ** (-np.arange(0, size, 2) / size) / weights.get("rope_freqs.weight", 1)
    turns = np.exp(1j * np.arange(len(ids))[:, None, None] * frequencies)
    pairs = np.s_[::2], np.s_[1::2]
    if architecture != "llama":
        pairs = np.s_[: size // 2], np.s_[size // 2 :]

    def norm(name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}.weight"]

    def dense(name, x):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def turned(name, x):
        x = dense(name, x).reshape(len(ids), -1, size)
        x = norm(f"{name}_norm", x) if architecture == "qwen3" else x
        return (x[..., pairs[0]] + 1j * x[..., pairs[1]]) * turns

    x = weights["token_embd.weight"][ids]
    for block in (f"blk.{n}" for n in range(metadata[f"{architecture}.block_count"])):
        y = norm(f"{block}.attn_norm", x)
        query, key = turned(f"{block}.attn_q", y), turned(f"{block}.attn_k", y).repeat(2, 1)
        value = dense(f"{block}.attn_v", y).reshape(len(ids), -1, size).repeat(2, 1)
        shares = np.tril(np.exp(np.einsum("qhd,khd->hqk", query, key.conj()).real / size**0.5))
        y = np.einsum("hqk,khd->qhd", shares / shares.sum(2, keepdims=True), value)
        x = x + dense(f"{block}.attn_output", y.reshape(len(ids), -1))
        y = norm(f"{block}.ffn_norm", x)
        gate = dense(f"{block}.ffn_gate", y)
        x = x + dense(f"{block}.ffn_down", gate / (1 + np.exp(-gate)) * dense(f"{block}.ffn_up", y))
    return dense("output" if "output.weight" in weights else "token_embd", norm("output_norm", x))


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, -1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(exact, found):
    """The mean over tokens of the Kullback-Leibler divergence."""
    exact, found = log_softmax(exact), log_softmax(found)
    return (np.exp(exact) * (exact - found)).sum(-1).mean()
