"""The embedding and attention layers that ONNX Runtime's transformer optimiser writes."""

from __future__ import annotations

import math
from typing import Literal

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT32, INT64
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


def _visible(mask: Value, batch: int, keys: int) -> Value:
    """Whether each key counts, as [batch, 1, queries or 1, keys]."""
    if mask.rank in (2, 3):
        return ops.reshape(mask > 0, (mask.shape[0], 1, -1, mask.shape[-1]))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of {mask.type} is not supported")
    # Where each row's keys end and, if there are twice as many, where they start.
    bounds = ops.reshape(ops.cast(mask, INT64), (mask.size, 1, 1, 1))
    places = ops.iota([keys])
    visible = places < ops.slice_axis(bounds, 0, 0, batch)
    if mask.size > batch:
        visible = visible & (places >= ops.slice_axis(bounds, 0, batch, None))
    return visible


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
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = -10_000.0,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """Self-attention. `past`, like the second output, is [keys and values, batch, heads, ...]."""
    require(x.rank == 3 and weights.rank == 2, f"cannot project {x.type} by {weights.type}")
    batch, length, _ = x.shape
    projected = ops.matmul(ops.widen(x), ops.widen(weights))
    projected = projected if bias is None else projected + ops.widen(bias)
    queries, keys, values = (
        ops.move_axis(ops.reshape(part, (batch, length, num_heads, -1)), 2, 1)
        for part in ops.split(projected, 2, qkv_hidden_sizes or [weights.shape[1] // 3] * 3)
    )
    if past is not None:
        earlier = (ops.reshape(half, past.shape[1:]) for half in ops.split(past, 0, [1, 1]))
        keys, values = (
            ops.concat([ops.widen(old), new], 2)
            for old, new in zip(earlier, (keys, values), strict=True)
        )
    count = keys.shape[2]
    scores = ops.matmul(queries, ops.move_axis(keys, 2, 3)) * (scale or keys.shape[3] ** -0.5)
    if score_bias is not None:
        scores = scores + ops.widen(score_bias)
    if mask is not None:
        scores = ops.where(_visible(mask, batch, count), scores, scores + mask_filter_value)
    if unidirectional:
        ahead = ops.iota((1, count)) > ops.iota((length, 1)) + (count - length)
        scores = ops.where(ahead, -math.inf, scores)
    mixed = ops.move_axis(ops.matmul(ops.softmax(scores), values), 1, 2)
    y = ops.cast(ops.reshape(mixed, (batch, length, -1)), x.dtype)
    if keys.shape != values.shape:
        return (y,)
    return y, ops.cast(ops.stack([keys, values]), x.dtype)
