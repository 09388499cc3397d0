"""Quantisation, and the layers that work on quantised tensors."""

from __future__ import annotations

import ml_dtypes
import numpy as np

from shohin import ops
from shohin.formats.onnx.operators.casts import convert
from shohin.formats.onnx.operators.windows import (
    AutoPad,
    Integers,
    convolve,
    kernel_of,
    slide_over,
)
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import element_type
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT16, INT32, is_float
from shohin.ir.quantized import stored
from shohin.ir.shapes import normal_axis, replaced, require
from shohin.ops.quantization import centre, whole_steps
from shohin.specs import DType


def _spread(factor: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """Shape a scale or zero point, for the tensor, an axis or blocks, to broadcast over x."""
    if factor.size == 1:
        return ops.reshape(factor, ())
    axis = normal_axis(axis, x.rank)
    extent = x.shape[axis]
    if not block_size:
        require(factor.shape == (extent,), f"{factor.type} does not fit axis {axis} of {x.type}")
        return ops.along_axis(factor, axis, x.rank)
    blocks = -(-extent // block_size)
    require(
        factor.shape == replaced(x.shape, axis, blocks),
        f"{factor.type} does not fit blocks of {block_size} on axis {axis} of {x.type}",
    )
    repeats = min(block_size, extent)
    repeated = ops.broadcast(
        ops.expand_axis(factor, axis + 1), replaced(x.shape, axis, blocks, repeats)
    )
    whole = ops.reshape(repeated, replaced(x.shape, axis, blocks * repeats))
    return ops.slice_axis(whole, axis, 0, extent)


def _quantized(steps: Value, zero: Value | None, dtype: DType, saturate: int = 1) -> Value:
    steps = ops.widen(steps)
    if is_float(dtype):
        shifted = steps if zero is None else steps + ops.cast(zero, steps.dtype)
        return convert(shifted, dtype, saturate)
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    steps = steps if steps.dtype == FLOAT32 else ops.round_even(steps)
    return whole_steps(steps, zero, int(limits.min), int(limits.max), dtype)


def _centred(x: Value, zero: Value | None, dtype: DType) -> Value:
    if zero is None or (zero.array is not None and not zero.array.any()):
        return centre(x, 0, dtype)
    return ops.cast(x, dtype) - ops.cast(zero, dtype)


@operator("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = element_type(output_dtype) if output_dtype else zero.dtype if zero else np.dtype("u1")
    require(zero is None or zero.dtype == dtype, f"its zero point is not of type {dtype}")
    working = element_type(precision) if precision else scale.dtype
    if not is_float(working) or working.itemsize == 1:
        working = FLOAT32
    steps = ops.cast(x, working) / ops.cast(_spread(scale, x, axis, block_size), working)
    return _quantized(steps, zero and _spread(zero, x, axis, block_size), dtype, saturate)


@operator("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    steps, along = stored(x), axis % max(x.rank, 1)
    whole = (
        block_size > 0
        and x.rank > 0
        and axis in (along, along - x.rank)
        and x.shape[along] % block_size == 0
    )
    if whole and scale.shape == replaced(x.shape, along, x.shape[along] // block_size):
        # Whole blocks get an axis of their own, so that no scale is repeated.
        steps = ops.reshape(steps, replaced(x.shape, along, scale.shape[along], block_size))
        zero, scales = zero and ops.expand_axis(zero, along + 1), ops.expand_axis(scale, along + 1)
    else:
        zero, scales = (
            zero and _spread(zero, x, axis, block_size),
            _spread(scale, x, axis, block_size),
        )
    y = ops.reshape(_centred(steps, zero, FLOAT32) * ops.cast(scales, FLOAT32), x.shape)
    return ops.cast(y, element_type(output_dtype) if output_dtype else scale.dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    # The gradient passes straight through the rounding, so the range has none.
    seen = ops.stop_gradient(x)
    low, high = ops.minimum(ops.reduce_min(seen), 0), ops.maximum(ops.reduce_max(seen), 0)
    scale = ops.where(ops.equal(low, high), 1, (high - low) / 255)
    zero = _quantized(-low / scale, None, np.dtype(np.uint8))
    return _quantized(x / scale, zero, zero.dtype), scale, zero


def _per_row(factor: Value) -> Value:
    """A vector that goes with a left operand has a value for each row."""
    return ops.expand_axis(factor, 1) if factor.rank == 1 and factor.size > 1 else lone(factor)


def lone(factor: Value) -> Value:
    """One scale or zero point for a whole tensor as a scalar, whatever rank the file gives it."""
    return ops.reshape(factor, ()) if factor.size == 1 else factor


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    left = _centred(a, a_zero and _per_row(a_zero), FLOAT32 if is_float(a.dtype) else INT16)
    right = _centred(b, b_zero and lone(b_zero), FLOAT32 if is_float(b.dtype) else INT16)
    if left.dtype != right.dtype:
        left, right = ops.cast(left, FLOAT32), ops.cast(right, FLOAT32)
    return ops.matmul(left, right)


def requantized(total: Value, first: Value, second: Value, scale: Value, zero: Value) -> Value:
    a, b, c = (ops.cast(each, FLOAT32) for each in (first, second, lone(scale)))
    return _quantized(ops.cast(total, FLOAT32) * (a * b / c), lone(zero), zero.dtype)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    total = matmul_integer(a, b, a_zero, b_zero)
    return requantized(total, _per_row(a_scale), lone(b_scale), y_scale, y_zero)


@operator("ConvInteger")
def conv_integer(
    x: Value,
    weights: Value,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    window = slide_over(x, kernel_of(x, weights, kernel_shape), auto_pad, pads, strides, dilations)
    image = _centred(x, x_zero and ops.reshape(x_zero, ()), INT16)
    filters = _centred(weights, weights_zero and _spread(weights_zero, weights, 0), INT16)
    return convolve(image, filters, None, window, group)


@operator("QLinearConv")
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    total = conv_integer(
        x,
        weights,
        x_zero,
        weights_zero,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    if bias is not None:
        total = total + _spread(ops.cast(bias, INT32), total, 1)
    return requantized(total, lone(x_scale), _spread(weights_scale, total, 1), y_scale, y_zero)
