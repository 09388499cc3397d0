"""Low-rank adapters in other people's forms: llama.cpp's file, and PEFT's folder.

Here a layer x W' gains (x A) B, with any scale folded into B. Both forms store A and B transposed,
and scale by alpha / rank.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shohin.errors import InputError, ModelError, UnsupportedError
from shohin.formats import gguf
from shohin.formats.files import map_file
from shohin.formats.gguf.architectures import OUTPUT, Decoder
from shohin.formats.gguf.container import DEFAULT_ALIGNMENT, Container, float_tensor
from shohin.formats.gguf.writing import Pending, entry, write_container
from shohin.formats.strangers import failed_download
from shohin.replacing import Replacement
from shohin.specs import Array

Factors: TypeAlias = Mapping[str, tuple[Array, Array]]  # A and B, by the name of the weight.

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
# PEFT's settings that change what an adapter computes.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")


def _modules(decoder: Decoder) -> dict[str, str]:
    """Transformers' name for each weight that can have an adapter."""
    return {
        f"blk.{layer}.{ours}.weight": f"model.layers.{layer}.{theirs}"
        for layer in range(decoder.layers)
        for ours, theirs in _MODULES.items()
    } | {OUTPUT: "lm_head"}


def _reordered(decoder: Decoder, name: str, b: Array, to_file: bool) -> Array:
    """Transformers rotates halves, so the converter interleaved the rows of queries and keys."""
    if not decoder.architecture.rotates_neighbours or not re.search(r"attn_[qk]\.", name):
        return b
    pairs = (2, decoder.head_size // 2)[:: 1 if to_file else -1]
    return b.reshape(len(b), -1, *pairs).swapaxes(2, 3).reshape(b.shape)


def _paired(
    path: Path, decoder: Decoder, tensors: Mapping[str, Array], keys: Mapping[str, tuple[str, str]]
) -> dict[str, tuple[Array, Array]]:
    """`keys` has the names that the factors of each weight would have among `tensors`."""
    if strangers := sorted(tensors.keys() - {key for pair in keys.values() for key in pair}):
        raise InputError(
            f"{path} has {strangers[0]}, which is no LoRA factor of a projection of this model"
        )
    factors = {}
    for name, pair in keys.items():
        if missing := [key for key in pair if key not in tensors]:
            if len(missing) == 1:
                raise ModelError(f"{path} lacks {missing[0]}")
            continue
        a, b = (np.asarray(tensors[key], np.float32) for key in pair)
        (rows, depth), rank = decoder.shapes[name], len(np.atleast_1d(a))
        if not rank or (a.shape, b.shape) != ((rank, depth), (rows, rank)):
            raise InputError(
                f"{path} is for another model: its factors of {list(b.shape)} and "
                f"{list(a.shape)} do not make {name}, which is {[rows, depth]}"
            )
        factors[name] = a.T, b.T
    if not factors:
        raise ModelError(f"{path} has no tensors")
    return factors


def _read_gguf(path: Path, decoder: Decoder) -> Factors:
    mapped = map_file(path)
    if not gguf.recognises(mapped.contents):
        kind = failed_download(bytes(mapped.contents[:256])) or "no GGUF file"
        raise ModelError(f"{path} is {kind}: expected a .gguf adapter or a PEFT folder")
    file = Container(mapped)
    if file.get("general.type", str, "model") != "adapter":
        raise ModelError(f"{path} is a whole model, not an adapter")
    if file.get("adapter.type", str) != "lora" or "adapter.alora.invocation_tokens" in file.entries:
        raise UnsupportedError(f"{path} is not a plain LoRA adapter")
    if (made_for := file.get("general.architecture", str)) != decoder.name:
        raise InputError(f"{path} is for a {made_for} model, and this one is {decoder.name}")
    tensors = {name: tensor.values() for name, tensor in file.tensors.items()}
    keys = {name: (f"{name}.lora_a", f"{name}.lora_b") for name in _modules(decoder)}
    alpha = file.get("adapter.lora.alpha", float, 0.0)
    factors = _paired(path, decoder, tensors, keys).items()
    return {name: (a, b * (alpha / len(b) or 1)) for name, (a, b) in factors}


def _peft_keys(module: str) -> tuple[str, str]:
    return f"{_PEFT_PREFIX}{module}.lora_A.weight", f"{_PEFT_PREFIX}{module}.lora_B.weight"


def _peft_scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return float(next(own, config["lora_alpha"]) / rank ** (0.5 if config.get("use_rslora") else 1))


def _read_peft(folder: Path, decoder: Decoder) -> Factors:
    import ml_dtypes  # noqa: F401  It teaches NumPy bfloat16.
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    for needed in (_CONFIG, _WEIGHTS):
        if not (folder / needed).is_file():
            raise ModelError(f"{folder} is no PEFT adapter that Shohin reads: it lacks {needed}")
    modules = _modules(decoder)
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        variants = [key for key in _VARIANTS if config.get(key)]
        if config["peft_type"] != "LORA" or variants:
            found = ", ".join(variants) or config["peft_type"]
            raise UnsupportedError(f"{folder} is not a plain LoRA adapter: it has {found}")
        keys = {name: _peft_keys(module) for name, module in modules.items()}
        factors = _paired(folder, decoder, load_file(folder / _WEIGHTS), keys)
        scales = {n: _peft_scale(config, modules[n], len(b)) for n, (_, b) in factors.items()}
    except (SafetensorError, ValueError, KeyError, TypeError, AttributeError, re.error) as error:
        raise ModelError(f"{folder} is a damaged PEFT adapter: {error!r}") from None
    return {n: (a, _reordered(decoder, n, b, True) * scales[n]) for n, (a, b) in factors.items()}


def read_adapter(path: Path, decoder: Decoder) -> Factors:
    if path.name in (_CONFIG, _WEIGHTS):
        raise InputError(f"a PEFT adapter is a whole folder: give {path.parent}")
    return _read_peft(path, decoder) if path.is_dir() else _read_gguf(path, decoder)


def _write_gguf(files: Replacement, path: Path, decoder: Decoder, factors: Factors) -> None:
    (rank,) = {len(b) for _, b in factors.values()}
    metadata: dict[str, str | float] = {
        "general.architecture": decoder.name,
        "general.type": "adapter",
        "adapter.type": "lora",
        "adapter.lora.alpha": float(rank),
    }
    tensors = [
        float_tensor(f"{name}.lora_{letter}", factor.T)
        for name, pair in factors.items()
        for letter, factor in zip("ab", pair, strict=True)
    ]
    write_container(
        files.open(path),
        {key: entry(key, value) for key, value in metadata.items()},
        [Pending(each.name, each.shape, each.type, [each.contents]) for each in tensors],
        DEFAULT_ALIGNMENT,
    )


def _write_peft(files: Replacement, folder: Path, decoder: Decoder, factors: Factors) -> None:
    from safetensors.numpy import save

    (rank,), modules = {len(b) for _, b in factors.values()}, _modules(decoder)
    tensors: dict[str, Array] = {}
    for name, (a, b) in factors.items():
        pair = (np.ascontiguousarray(each.T) for each in (a, _reordered(decoder, name, b, False)))
        tensors.update(zip(_peft_keys(modules[name]), pair, strict=True))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({modules[name].rpartition(".")[2] for name in factors}),
    }
    folder.mkdir(exist_ok=True)
    files.open(folder / _WEIGHTS).write(save(tensors, {"format": "pt"}))
    files.open(folder / _CONFIG).write(json.dumps(config, indent=2).encode())


def write_adapter(path: Path, decoder: Decoder, factors: Factors) -> None:
    """llama.cpp's form for a name that ends in .gguf, and else PEFT's. The ranks are all equal."""
    write = _write_gguf if path.suffix.lower() == ".gguf" else _write_peft
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with Replacement() as files:
            write(files, path, decoder, factors)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
