"""Quantised layers on raw bytes, for processors with a dot-product instruction."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from shohin import ops
from shohin.ir.contraction import Conv, Matmul, padded_for_real
from shohin.ir.core import Primitive, Value, apply
from shohin.ir.dtypes import INT16, INT32
from shohin.ir.elementwise import Cast, Map
from shohin.ir.movement import Reshape
from shohin.specs import DType
from shohin.transforms.simplify import uniform_number


def _uncentred(x: Value) -> tuple[Value, Value] | None:
    """The bytes and the int32 zero point of x = cast(bytes) - zero."""
    shape, zero = x.shape, ops.constant(0, INT32)
    if isinstance(x.operation, Reshape):
        x = x.node.inputs[0]
    if x.operation in (Map("add"), Map("subtract")) and x.node.inputs[1].size == 1:
        amount = ops.reshape(ops.cast(x.node.inputs[1], INT32), ())
        x, zero = x.node.inputs[0], -amount if x.operation == Map("add") else amount
        if zero.array is None and not _is_widened_byte(_unshaped(amount)):
            return None  # A larger one could wrap around in int16.
    if not _is_widened_byte(x) or (zero.array is not None and abs(zero.array) > 255):
        return None
    return ops.reshape(x.node.inputs[0], shape), zero


def _unshaped(x: Value) -> Value:
    while isinstance(x.operation, Reshape) or x.operation == Cast(INT32):
        x = x.node.inputs[0]
    return x


def _is_widened_byte(x: Value) -> bool:
    return isinstance(x.operation, Cast) and x.node.inputs[0].dtype in (np.int8, np.uint8)


def contract_bytes(operation: Primitive, inputs: list[Value], dtype: DType) -> Value | None:
    """(cast(x) - zero) w -> x w - zero * sum(w), with x as bytes of `dtype` and w as int8."""
    if not isinstance(operation, Conv | Matmul) or inputs[0].dtype != INT16:
        return None
    weights, found = inputs[1].array, _uncentred(inputs[0])
    if weights is None or found is None or weights.min() < -128 or weights.max() > 127:
        return None
    x, zero = found
    if x.dtype != dtype:
        x = ops.bitcast(x, dtype) ^ np.array(128).astype(dtype).item()
        zero = zero + (128 if dtype.kind == "u" else -128)
    summed = (-2,) if isinstance(operation, Matmul) else tuple(range(weights.ndim - 1))
    if isinstance(operation, Conv):
        axes, fill, limits = operation.window.axes, uniform_number(zero), np.iinfo(dtype)
        if operation.groups > 1 and weights.shape[-2] == 1:
            return None
        if any(axis.is_padded for axis in axes):
            if fill is None or not limits.min <= fill <= limits.max:
                return None
            x, window = padded_for_real(x, operation.window, fill)
            operation = replace(operation, window=window)
    product = apply(operation, x, ops.constant(weights.astype(np.int8)))
    return product - zero * ops.constant(weights.sum(summed, np.int32, keepdims=True))
