"""Conversions between element types."""

from __future__ import annotations

from typing import Literal

import ml_dtypes
import numpy as np

from shohin import ops
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import bit_width, element_type
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, is_float, is_integer, is_narrow
from shohin.ir.quantized import FEW_WEIGHTS, stored
from shohin.ir.shapes import require
from shohin.specs import DType

RoundMode = Literal["up", "down", "nearest"]
_POWER_OF_TWO: DType = np.dtype(ml_dtypes.float8_e8m0fnu)


def _to_power_of_two(x: Value, saturate: int, round_mode: RoundMode) -> Value:
    """float8e8m0 is a float32's exponent field, so rounding is a carry out of the mantissa."""
    bits = ops.bitcast(ops.cast(x, FLOAT32), INT32) & 0x7FFFFFFF
    carry = {"up": 0x7FFFFF, "nearest": 0x400000, "down": 0}[round_mode]
    # The smallest power is a subnormal float32, on which the steps are half as far apart.
    aligned = ops.where(bits < 0x800000, ops.maximum(bits - 0x400000, 0) * 2, bits)
    exponent = (ops.minimum(aligned, 0x7F800000) + carry) >> 23
    if saturate:
        exponent = ops.where(bits > 0x7F800000, 255, ops.minimum(exponent, 254))
    else:
        exponent = ops.where(bits < 0x400000, 255, exponent)
    return ops.bitcast(ops.cast(exponent, np.uint8), _POWER_OF_TWO)


def convert(x: Value, dtype: DType, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    if dtype == _POWER_OF_TWO and x.dtype != dtype:
        return _to_power_of_two(x, saturate, round_mode)
    if saturate and dtype.name.startswith("float8") and x.dtype != dtype:
        largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        x = ops.clip(x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32), -largest, largest)
    if is_float(x.dtype) and is_integer(dtype) and is_narrow(dtype):
        # The standard leaves a float out of range undefined. This is what ml_dtypes makes of it.
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        x = ops.where((x >= int(limits.min)) & (x <= int(limits.max)), ops.widen(x), 0)
    is_weights = x.array is not None and x.size > FEW_WEIGHTS
    return ops.cast(stored(x) if is_weights and dtype == FLOAT32 else x, dtype)


@operator("Cast")
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return convert(x, element_type(to), saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return convert(x, like.dtype, saturate, round_mode)


@operator("BitCast")
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = element_type(to)
    require(bit_width(dtype) == bit_width(x.dtype), f"cannot read {x.dtype} as {dtype}")
    x = ops.cast(x, np.uint8) if x.dtype == BOOL else x
    return ops.cast(ops.bitcast(x, np.uint8 if dtype == BOOL else dtype), dtype)
