"""The attention layers and rotary positions that exporters of language models write."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.registry import operator
from shohin.ir.attention import attention
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require
from shohin.ops import normalization


def split_heads(x: Value, heads: int) -> Value:
    """[batch, positions, heads * size] -> [batch, heads, positions, size]."""
    require(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, f"{x.type} is not {heads} heads")
    return ops.move_axis(ops.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def join_heads(x: Value) -> Value:
    batch, heads, positions, size = x.shape
    return ops.reshape(ops.move_axis(x, 1, 2), (batch, positions, heads * size))


def rotate(x: Value, cosines: Value, sines: Value, interleaved: bool = False) -> Value:
    """Turn the first n pairs of each head of x, by angles of [batch, positions, n]."""
    half, size = cosines.shape[-1], x.shape[3]
    require(2 * half <= size, f"cannot rotate {half} pairs in heads of size {size}")
    axis, by_position = -1 if interleaved else -2, ops.widen(ops.move_axis(x, 1, 2))
    same, other = (
        ops.reshape(ops.stack(parts, axis), (*cosines.shape[:2], 1, 2 * half))
        for parts in ([ops.widen(cosines)] * 2, [-ops.widen(sines), ops.widen(sines)])
    )
    turning, rest = ops.split(by_position, 3, [2 * half, size - 2 * half])
    pairs = ops.reshape(turning, (*turning.shape[:3], *((half, 2) if interleaved else (2, half))))
    turned = turning * same + ops.reshape(ops.flip(pairs, axis), turning.shape) * other
    return ops.move_axis(ops.cast(ops.concat([turned, rest], 3), x.dtype), 2, 1)


def _angles(tables: tuple[Value, Value], positions: Value, length: int) -> list[Value]:
    """The tables' rows for positions [batch, length], or for a run from a single first one."""
    require(all(each.rank == 2 for each in tables), "the cosines and sines must be matrices")
    if positions.rank < 2:
        positions = ops.reshape(ops.cast(positions, INT64), (1, 1)) + ops.iota((1, length))
    require(positions.shape[1:] == (length,), f"{positions.type} is not {length} positions a row")
    # A negative position would count from the end, so it is put out of range.
    positions = ops.where(positions < 0, tables[0].shape[0], ops.cast(positions, INT64))
    return [ops.gather(table, positions) for table in tables]


@operator("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    if scale != 1:
        raise UnsupportedError(f"scale={scale} is not supported, only 1")
    require(num_heads or not rotary_embedding_dim, "rotary_embedding_dim needs num_heads")
    heads = x if x.rank == 4 else split_heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    half = (rotary_embedding_dim or heads.shape[3]) // 2
    require(half <= cosines.shape[-1], f"{cosines.type} has no angles for {half} pairs")
    rows = _angles((cosines, sines), positions, heads.shape[2])
    same, other = (ops.slice_axis(each, 2, 0, half) for each in rows)
    y = rotate(heads, same, other, bool(interleaved))
    return y if x.rank == 4 else join_heads(y)


def visible_keys(mask: Value, batch: int, keys: int) -> Value:
    """Whether each key counts, as [batch, 1, queries or 1, keys]."""
    if mask.rank in (2, 3):
        queries = mask.shape[1] if mask.rank == 3 else 1
        return ops.reshape(mask > 0, (mask.shape[0], 1, queries, mask.shape[-1]))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise UnsupportedError(f"a mask of {mask.type} is not supported")
    # Where each row's keys end and, if there are twice as many, where they start.
    bounds = ops.reshape(ops.cast(mask, INT64), (mask.size, 1, 1, 1))
    places = ops.iota([keys])
    visible = places < ops.slice_axis(bounds, 0, 0, batch)
    if mask.size > batch:
        visible = visible & (places >= ops.slice_axis(bounds, 0, batch, None))
    return visible


def masked_attention(
    parts: list[Value],
    mask: Value | None,
    score_bias: Value | None,
    penalty: float,
    scale: float,
    causal: int,
) -> Value:
    """Of queries, keys and values by head. The queries stand at the keys' last positions."""
    query, key, value = parts
    added = score_bias and ops.widen(score_bias)
    if mask is not None:
        visible = visible_keys(mask, query.shape[0], key.shape[2])
        penalties = ops.where(visible, 0, ops.constant(penalty, ops.widen(query).dtype))
        added = penalties if added is None else added + penalties
    offset = ops.constant(key.shape[2] - query.shape[2], INT64)
    return join_heads(attention(query, key, value, scale or None, added, bool(causal), offset))


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = -10_000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
    context: Context,
) -> tuple[Value, ...]:
    if past_length or beams or context.wants(3):
        raise UnsupportedError("past_sequence_length, cache_indirection and qk are not supported")
    parts: list[Value] = []
    for each in filter(None, (query, key, value)):
        if each.rank == 5:  # Several of them, packed as [batch, positions, heads, which, size].
            packed = ops.transpose(each, (3, 0, 2, 1, 4))
            parts += [ops.gather(packed, ops.constant(n, INT64)) for n in range(each.shape[3])]
        else:
            parts.append(each if each.rank == 4 else split_heads(each, num_heads))
    require(len(parts) == 3, "it needs queries, keys and values, apart or packed")
    if bias is not None:
        biases = ops.split(bias, 0, [num_heads * each.shape[3] for each in parts])
        # Keys and values that come by head are an earlier call's, with their biases in them.
        for number in range(1 if key and key.rank == 4 else 3):
            shift = ops.reshape(ops.widen(biases[number]), (num_heads, 1, -1))
            parts[number] = ops.cast(ops.widen(parts[number]) + shift, query.dtype)
    if unidirectional and parts[0].shape[2] not in (parts[1].shape[2], 1):
        raise UnsupportedError("it is unidirectional, but its queries and keys differ in number")
    require((past_key is None) == (past_value is None), "past keys and values go together")
    if past_key and past_value:
        parts[1:] = ops.concat([past_key, parts[1]], 2), ops.concat([past_value, parts[2]], 2)
    y = masked_attention(parts, mask, score_bias, mask_filter_value, scale, unidirectional)
    return (y, *parts[1:], y)[: context.output_count]


def _present(past: Value | None, new: Value, places: Value, capacity: int) -> Value:
    """Each sample's keys or values up to its first place, then the new ones, then zeros."""
    batch, heads, _, size = new.shape
    shape = (batch, heads, capacity, size)
    kept = ops.full(shape, 0, new.dtype)
    if past is not None:
        require(
            past.rank == 4 and (*past.shape[:2], past.shape[3]) == (batch, heads, size),
            f"the past {past.type} does not go with the new {new.type}",
        )
        earlier = ops.iota((past.shape[2], 1)) < ops.reshape(
            ops.slice_axis(places, 1, 0, 1), (batch, 1, 1, 1)
        )
        pads = [(0, 0), (0, 0), (0, capacity - past.shape[2]), (0, 0)]
        kept = ops.pad_constant(ops.where(earlier, past, 0), pads)
    rows = ops.iota((batch, heads, 1)) * ops.constant(capacity, INT64) + ops.expand_axis(places, 1)
    flat = ops.reshape(kept, (batch * heads * capacity, size))
    return ops.reshape(ops.scatter(flat, rows, new, check=False), shape)


@operator("com.microsoft.GroupQueryAttention")
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    last_positions: Value | None = None,
    total_length: Value | None = None,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sinks: Value | None = None,
    key_scale: Value | None = None,
    value_scale: Value | None = None,
    query_norm: Value | None = None,
    key_norm: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: int = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Literal[0] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: Literal[0] = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value, ...]:
    """A first prompt may be padded on the right. The past may be a buffer with room to spare."""
    if key_scale or value_scale:
        raise UnsupportedError("a quantised cache is not supported")
    require(last_positions and total_length, "it needs seqlens_k and total_sequence_length")
    assert last_positions and total_length
    if key and value:
        query, key = split_heads(query, num_heads), split_heads(key, kv_num_heads)
        value = split_heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        query, key, value = ops.split(split_heads(query, sum(counts)), 1, counts)
    batch, _, length, _ = query.shape
    (total,) = ops.known_extents(total_length)
    capacity = max(total, past_key.shape[2]) if past_key else total
    after = ops.reshape(ops.cast(last_positions, INT64), (batch, 1)) + 1
    first = ops.maximum(after - ops.constant(length, INT64), 0)
    first = ops.where(after > 0, first, ops.constant(capacity, INT64))  # Which fails the check.
    places = ops.check_index(first + ops.iota((1, length)), capacity)
    if query_norm and key_norm:
        query = normalization.rms_norm(query, -1, qk_norm_epsilon, query_norm)
        key = normalization.rms_norm(key, -1, qk_norm_epsilon, key_norm)
    if do_rotary:
        require(cosines and sines, "do_rotary needs cos_cache and sin_cache")
        assert cosines and sines
        if positions and total == length:  # A first prompt counts on from its first position.
            positions = ops.slice_axis(ops.reshape(positions, [positions.size]), 0, 0, 1)
        same, other = _angles((cosines, sines), positions or places, length)
        query, key = (rotate(x, same, other, bool(rotary_interleaved)) for x in (query, key))
    key, value = (
        _present(*pair, places, capacity) for pair in ((past_key, key), (past_value, value))
    )
    if score_bias is not None:
        spare = capacity - score_bias.shape[-1]
        score_bias = ops.pad_constant(score_bias, [(0, 0)] * 3 + [(0, spare)])
    if sinks is None and smooth_softmax == 1:
        sinks = ops.full([num_heads], 0, query.dtype)
    require(local_window_size != 0, "local_window_size is 0, so no key is seen")
    window = max(local_window_size, 0)
    options = scale or None, score_bias, True, first, window, softcap, sinks, after
    y = attention(query, key, value, *options)
    return join_heads(y), key, value
