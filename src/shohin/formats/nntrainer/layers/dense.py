"""Fully connected layers and embeddings."""

from __future__ import annotations

from shohin import ops
from shohin.formats.nntrainer.registry import WEIGHT_KEYS, Layer, dimensions, layer_type
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require


@layer_type("fully_connected", "unit", "lora_rank", "lora_alpha", *WEIGHT_KEYS, size_key="unit")
def fully_connected(layer: Layer, x: Value) -> Value:
    """With a LoRA rank, only the two factors train."""
    features, units = x.shape[3], layer.keys.integer("unit")
    rank = layer.keys.integer("lora_rank", 0)
    y = ops.matmul(x, layer.weight("weight", (features, units), frozen=rank > 0))
    if (bias := layer.bias("bias", units, frozen=rank > 0)) is not None:
        y = y + bias
    if rank:
        down = layer.weight("loraA", (features, rank), "zeros")
        up = layer.weight("loraB", (rank, units), "lecun_normal")
        y = y + ops.matmul(ops.matmul(x, down), up) * (layer.keys.number("lora_alpha", rank) / rank)
    return y


@layer_type("embedding", "in_dim", "out_dim", *WEIGHT_KEYS)
def embedding(layer: Layer, x: Value) -> Value:
    require(x.shape[1:3] == (1, 1), f"expected an input of 1:1:length, found {dimensions(x)}")
    rows = layer.keys.integer("in_dim")
    table = layer.weight("embedding", (rows, layer.keys.integer("out_dim")))
    # A negative number is as wrong as a large one, and must not count from the end.
    numbers = ops.cast(ops.where(x >= 0, ops.minimum(x, rows * 2), rows * 2), INT64)
    return ops.gather(table, ops.reshape(numbers, (x.shape[0], 1, x.shape[3])))
