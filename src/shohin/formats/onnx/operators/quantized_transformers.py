"""The layers of a transformer as ONNX Runtime's tools quantise them, and bitsandbytes' 4 bits."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators.fused_attention import attend
from shohin.formats.onnx.operators.microsoft import matmul_to_float
from shohin.formats.onnx.operators.quantized import dequantize
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64
from shohin.ir.shapes import require
from shohin.ops import normalization
from shohin.ops.codebooks import FLOAT4, NORMAL_FLOATS


@operator("com.microsoft.QAttention")
def attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10_000.0,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, ...]:
    """Only the projection is in integers."""
    require(x.rank == 3 and weights.rank == 2, f"cannot project {x.type} by {weights.type}")
    projected = matmul_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    results = attend(
        ops.widen(projected),
        mask,
        past,
        heads=num_heads,
        penalty=mask_filter_value,
        scale=scale,
        causal=unidirectional,
        rotated=0 if do_rotary else None,
    )
    return tuple(ops.cast(each, bias.dtype) for each in results)


@operator("com.microsoft.QEmbedLayerNormalization")
def embed(
    tokens: Value,
    segments: Value | None = None,
    token_table: Value | None = None,
    position_table: Value | None = None,
    segment_table: Value | None = None,
    gamma: Value | None = None,
    beta: Value | None = None,
    mask: Value | None = None,
    token_scale: Value | None = None,
    position_scale: Value | None = None,
    segment_scale: Value | None = None,
    gamma_scale: Value | None = None,
    beta_scale: Value | None = None,
    token_zero: Value | None = None,
    position_zero: Value | None = None,
    segment_zero: Value | None = None,
    gamma_zero: Value | None = None,
    beta_zero: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """The tables stay in 8 bits: only the rows that are asked for become floats."""

    def real(
        steps: Value | None, scale: Value | None, zero: Value | None, rows: Value | None = None
    ) -> Value:
        require(steps and scale, "one of its weights or scales is missing")
        assert steps is not None and scale is not None
        return dequantize(steps if rows is None else ops.gather(steps, rows), scale, zero)

    require(tokens.rank == 2, f"expected rows of tokens, found {tokens.type}")
    require((segments is None) == (segment_table is None), "segments and their table go together")
    total = real(token_table, token_scale, token_zero, tokens)
    total = total + real(position_table, position_scale, position_zero, ops.iota(tokens.shape[1:]))
    if segments is not None:
        total = total + real(segment_table, segment_scale, segment_zero, segments)
    scale, shift = real(gamma, gamma_scale, gamma_zero), real(beta, beta_scale, beta_zero)
    y = normalization.layer_norm(total, -1, epsilon, scale, shift)
    if mask is None:
        return y, ops.full(tokens.shape[:1], 0, INT32)
    return y, ops.reduce_sum(ops.cast(ops.equal(mask, 1), INT32), 1)


@operator("com.microsoft.MatMulBnb4")
def matmul_by_codebook(
    a: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: Literal[0] = 0,
    transB: int = 1,
) -> Value:
    """Each byte has two codes, the high one first. Blocks run on from one row into the next."""
    require(block_size > 0 and packed.dtype == np.uint8, f"{packed.type} are not blocks of codes")
    levels = np.array(NORMAL_FLOATS if quant_type else FLOAT4, np.float32)
    pairs = np.stack([np.repeat(levels, 16), np.tile(levels, 16)], 1)
    flat = ops.reshape(ops.gather(ops.constant(pairs), ops.cast(packed, INT64), check=False), [-1])
    count = -(-N * K // block_size)
    require(flat.size >= N * K and scales.size == count, f"its weights do not fill {N} x {K}")
    blocks = ops.reshape(ops.pad_constant(flat, [(0, count * block_size - flat.size)]), (count, -1))
    real = ops.reshape(blocks * ops.reshape(ops.cast(scales, FLOAT32), (count, 1)), [-1])
    weights = ops.reshape(ops.slice_axis(real, 0, 0, N * K), (N, K))
    y = ops.matmul(ops.widen(a), ops.transpose(weights, (1, 0)) if transB else weights)
    return ops.cast(y, a.dtype)
