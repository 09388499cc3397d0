"""all-MiniLM-L6-v2 in PyTorch, with a low-rank adapter on every dense layer."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

HEADS, LAYERS = 12, 6


def adapted_encoder(rank):
    """The function from tokens to the last hidden state, and the adapters' tensors."""
    frozen = load_file(
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    )
    adapters = {
        name.removesuffix(".weight"): [
            (torch.randn(weight.shape[1], rank) / 20).requires_grad_(),
            torch.zeros(rank, weight.shape[0], requires_grad=True),
        ]
        for name, weight in frozen.items()
        if name.startswith("encoder") and weight.ndim == 2
    }

    def dense(name, x):
        a, b = adapters[name]
        return functional.linear(x, frozen[f"{name}.weight"], frozen[f"{name}.bias"]) + x @ a @ b

    def norm(name, x):
        scale, shift = (frozen[f"{name}.LayerNorm.{each}"] for each in ("weight", "bias"))
        return functional.layer_norm(x, x.shape[-1:], scale, shift, 1e-12)

    def encode(tokens):
        words, places, kinds = (
            frozen[f"embeddings.{each}_embeddings.weight"]
            for each in ("word", "position", "token_type")
        )
        x = norm("embeddings", words[tokens] + places[: tokens.shape[1]] + kinds[0])
        for layer in (f"encoder.layer.{number}" for number in range(LAYERS)):
            heads = [
                dense(f"{layer}.attention.self.{each}", x).unflatten(2, (HEADS, -1)).transpose(1, 2)
                for each in ("query", "key", "value")
            ]
            mixed = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = norm(
                f"{layer}.attention.output", dense(f"{layer}.attention.output.dense", mixed) + x
            )
            wide = functional.gelu(dense(f"{layer}.intermediate.dense", x))
            x = norm(f"{layer}.output", dense(f"{layer}.output.dense", wide) + x)
        return x

    return encode, [each for pair in adapters.values() for each in pair]
