"""The embedding and attention layers that ONNX Runtime's transformer optimiser writes."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators import decoders
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64
from shohin.ir.shapes import require
from shohin.ops import normalization


@operator("com.microsoft.EmbedLayerNormalization")
def embed(
    tokens: Value,
    segments: Value | None = None,
    token_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    scale: Value | None = None,
    shift: Value | None = None,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    """Gives the embeddings, each row's length by its mask, and the sum before normalising."""
    require(tokens.rank == 2, f"expected rows of tokens, found {tokens.type}")
    require(token_table and position_table and scale and shift, "one of its weights is missing")
    require((segments is None) == (segment_table is None), "segments and their table go together")
    batch, length = tokens.shape
    positions = positions or ops.iota([length])
    lookups = (token_table, tokens), (position_table, positions), (segment_table, segments)
    first, *others = (ops.gather(table, rows) for table, rows in lookups if table and rows)
    total = sum(map(ops.widen, others), ops.widen(first))
    y = normalization.layer_norm(total, -1, epsilon, scale, shift)
    lengths = ops.full([batch], 0, INT32)
    if mask is not None:
        lengths = ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1)
    return ops.cast(y, first.dtype), lengths, ops.cast(total, first.dtype)


def _rotated(x: Value, size: int, first: int) -> Value:
    """The first `size` of each head turned as GPT-NeoX does, from position `first`."""
    frequencies = ops.constant(10_000.0 ** (-np.arange(0, size, 2) / size), FLOAT32)
    positions = ops.iota((1, x.shape[2], 1)) + ops.constant(first, INT64)
    angles = ops.cast(positions, FLOAT32) * frequencies
    return decoders.rotate(x, ops.cos(angles), ops.sin(angles))


def attend(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None = None,
    *,
    heads: int,
    penalty: float,
    scale: float,
    causal: int,
    sizes: list[int] | None = None,
    rotated: int | None = None,
) -> tuple[Value, ...]:
    """Self-attention from queries, keys and values side by side.

    `past`, like the second result, is [keys and values, batch, heads, positions, size]. `rotated`
    is how much of each head is turned by its position, with 0 for all.
    """
    thirds = ops.split(projected, 2, sizes or [projected.shape[2] // 3] * 3)
    parts = [decoders.split_heads(each, heads) for each in thirds]
    if rotated is not None:
        first = 0 if past is None else past.shape[3]
        parts[:2] = (_rotated(x, rotated or x.shape[3], first) for x in parts[:2])
    if past is not None:
        earlier = (ops.reshape(half, past.shape[1:]) for half in ops.split(past, 0, [1, 1]))
        pairs = zip(earlier, parts[1:], strict=True)
        parts[1:] = [ops.concat([ops.widen(old), new], 2) for old, new in pairs]
    y = decoders.masked_attention(parts, mask, score_bias, penalty, scale, causal)
    return (y, ops.stack(parts[1:])) if parts[1].shape == parts[2].shape else (y,)


@operator("com.microsoft.Attention")
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10_000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: Literal[0, 32, 64, 128] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    require(x.rank == 3 and weights.rank == 2, f"cannot project {x.type} by {weights.type}")
    projected = ops.matmul(ops.widen(x), ops.widen(weights))
    results = attend(
        projected if bias is None else projected + ops.widen(bias),
        *(mask, past, score_bias),
        heads=num_heads,
        penalty=mask_filter_value,
        scale=scale,
        causal=unidirectional,
        sizes=qkv_hidden_sizes,
        rotated=rotary_embedding_dim if do_rotary else None,
    )
    return tuple(ops.cast(each, x.dtype) for each in results)
