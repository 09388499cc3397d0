"""The layers of decoders that keep a state of fixed size, such as Mamba and gated DeltaNet."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.onnx.operators import windows
from shohin.formats.onnx.operators.common import widened
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import require


@operator("com.microsoft.CausalConvWithState")
def causal_convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> tuple[Value, Value]:
    """A depthwise convolution over time. The state is the last positions that it still needs."""
    require(x.rank == weights.rank == 3, f"filters {weights.type} do not go with {x.type}")
    axis, reach = 1 if channels_last else 2, (weights.shape[2] - 1) * dilation
    if past is None:
        whole = ops.pad_constant(x, [(reach * (each == axis), 0) for each in range(3)])
    else:
        require(
            past.shape[axis : axis + 1] == (reach,), f"{past.type} is not a state of {reach} steps"
        )
        whole = ops.concat([past, x], axis)
    signal = ops.widen(ops.move_axis(whole, axis, 2))
    y = windows.conv(signal, ops.widen(weights), bias, dilations=[dilation], group=weights.shape[0])
    y = ops.move_axis(y if activation == "none" else ops.swish(y), 2, axis)
    return ops.cast(y, x.dtype), ops.slice_axis(whole, axis, x.shape[axis], None)


@operator("com.microsoft.LinearAttention")
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 0,
    scale: float = 0.0,
    state_window: Literal[0] = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> tuple[Value, Value]:
    """Each head's state is a matrix from keys to values. `chunk_size` only tunes other kernels."""
    gated, delta = "gated" in update_rule, "delta" in update_rule
    require(query.rank == 3 and min(q_num_heads, kv_num_heads) > 0, f"{query.type} has no heads")
    require((decay or not gated) and (rate or not delta), f"{update_rule} lacks its decay or beta")
    (batch, length, _), heads = query.shape, kv_num_heads
    size = query.shape[2] // q_num_heads

    def by_head(x: Value, count: int) -> Value:
        """As [time, batch, heads, 1, size]. Where there are fewer heads, neighbours share one."""
        rows = ops.move_axis(ops.cast(x, FLOAT32), 1, 0)
        width = x.shape[2] // count
        parts = ops.reshape(rows, (length, batch, count, 1, width))
        shared = ops.broadcast(parts, (length, batch, count, max(heads // count, 1), width))
        return ops.reshape(shared, (length, batch, heads, max(count // heads, 1), width))

    steps = [by_head(query, q_num_heads), by_head(key, key.shape[2] // size), by_head(value, heads)]
    steps += [ops.exp(by_head(decay, heads))] if gated and decay else []
    steps += [by_head(rate, rate.shape[2])] if delta and rate else []

    def turn(state: Value, q: Value, k: Value, v: Value, *factors: Value) -> list[Value]:
        state = state * ops.move_axis(factors[0], 3, 2) if gated else state
        v = (v - ops.matmul(k, state)) * factors[-1] if delta else v
        state = state + ops.move_axis(k, 3, 2) * v
        return [state, ops.matmul(q, state) * (scale or size**-0.5)]

    shape = batch, heads, size, value.shape[2] // heads
    start = ops.full(shape, 0, FLOAT32) if past is None else ops.cast(past, FLOAT32)
    state, outputs = ops.scan(turn, [start], steps, length)
    y = ops.reshape(
        ops.move_axis(outputs, 0, 1), (batch, length, max(heads, q_num_heads) * shape[3])
    )
    return ops.cast(y, query.dtype), ops.cast(state, (past or query).dtype)


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Value, shift: Value, factor: Value, b: Value | None = None
) -> tuple[Value, ...]:
    decay = ops.cast(ops.softplus(ops.widen(a) + shift) * factor, a.dtype)
    return (decay,) if b is None else (decay, ops.sigmoid(b))


@operator("com.microsoft.GatedRMSNorm")
@widened
def gated_normalization(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of as many values as `scale` has is normalised by itself."""
    groups = ops.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    groups = groups * ops.rsqrt(ops.reduce_mean(groups * groups, -1, keep=True) + epsilon)
    opening = (ops.sigmoid if activation == "sigmoid" else ops.swish)(ops.widen(gate))
    return ops.reshape(groups * ops.widen(scale), x.shape) * opening


@operator("com.microsoft.GatedAdd")
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    return x + y * gate
