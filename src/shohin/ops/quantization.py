"""Affine quantisation, real = (raw - zero_point) * scale, composed from the builder.

The rescaling functions reproduce gemmlowp's and LiteRT's integer arithmetic bit for bit. Their
factors are NumPy arrays that broadcast against the tensor, so one may serve each channel.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from shohin import ops
from shohin.ir.core import Value, apply
from shohin.ir.dtypes import FLOAT32, FLOAT64, INT16, INT32, INT64, extremes
from shohin.ir.movement import Pad
from shohin.ir.quantized import FEW_WEIGHTS, Quantize, stored
from shohin.ir.shapes import require
from shohin.specs import Array, DType

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

# Below this, float32's error in a quotient is less than half of 1 / divisor.
LARGEST_FLOAT32_DIVIDEND = 2**20


@dataclass(frozen=True)
class Multiplier:
    """A factor in fixed point: mantissa * 2 ** (exponent - 31). Both arrays are int64."""

    mantissa: Array
    exponent: Array

    @staticmethod
    def nearest(factor: ArrayLike) -> Multiplier:
        fraction, exponent = np.frexp(np.asarray(factor, np.float64))
        require(
            np.all(np.isfinite(fraction) & (exponent < 31)),
            "the scales of the inputs and the output are too far apart",
        )
        mantissa = np.floor(fraction * 2**31 + 0.5).astype(np.int64)
        carried = mantissa >> 31
        mantissa, exponent = mantissa >> carried, exponent + carried
        return Multiplier(*(np.where(exponent < -31, 0, each) for each in (mantissa, exponent)))


def _operand(contents: ArrayLike, dtype: DType) -> Value:
    """A constant, cut to a scalar if its elements agree: a kernel then keeps it in a register."""
    array = np.asarray(contents).astype(dtype)
    return ops.constant(array.flat[0] if array.size and np.all(array == array.flat[0]) else array)


def offset(x: Value, amount: ArrayLike) -> Value:
    return x + _operand(amount, x.dtype) if np.any(amount) else x


def centre(raw: Value, zero_point: ArrayLike, dtype: DType = INT16) -> Value:
    """raw - zero_point. As int16, it is what `ops.conv` and `ops.matmul` contract exactly."""
    padding = raw.operation
    if isinstance(padding, Pad) and np.size(zero_point) == 1 and np.all(zero_point == padding.fill):
        # Padding with zeros, unlike padding with a zero point, can merge into a convolution.
        return apply(replace(padding, fill=0), centre(raw.node.inputs[0], zero_point, dtype))
    is_large = raw.array is not None and raw.size > FEW_WEIGHTS
    return offset(ops.cast(stored(raw) if is_large else raw, dtype), np.negative(zero_point))


def dequantize(raw: Value, scale: ArrayLike, zero_point: ArrayLike) -> Value:
    centred = centre(stored(raw), zero_point, FLOAT32 if raw.dtype.itemsize < 4 else INT64)
    return ops.cast(centred, FLOAT32) * _operand(scale, FLOAT32)


def whole_steps(
    steps: Value, zero: Value | None, low: int, high: int, dtype: DType = FLOAT32
) -> Value:
    """clip(round(steps) + zero, low, high), with halves to even.

    As float32, its gradient passes straight through the rounding, and stops where it clips.
    """
    zero = ops.constant(0, FLOAT32) if zero is None else ops.cast(zero, FLOAT32)
    rank = max(steps.rank, zero.rank)
    operands = (ops.with_rank(each, rank) for each in (ops.cast(steps, FLOAT32), zero))
    direct = dtype if dtype in (np.int8, np.uint8) else FLOAT32
    return ops.cast(apply(Quantize(direct, low, high), *operands), dtype)


def _nearest_integer(x: Value) -> Value:
    """The nearest int32, with halves away from zero: the cast truncates and saturates."""
    almost_half = float(np.nextafter(x.dtype.type(0.5), 0))
    return ops.cast(x + ops.where(x < 0, ops.constant(-almost_half, x.dtype), almost_half), INT32)


def quantize(x: Value, scale: ArrayLike, zero_point: ArrayLike, dtype: DType) -> Value:
    """The nearest raw value of up to 16 bits, saturated, with halves away from zero."""
    low, high = (_operand(np.subtract(each, zero_point), FLOAT32) for each in extremes(dtype))
    steps = ops.clip(ops.cast(x, FLOAT32) / _operand(scale, FLOAT32), low, high)
    return ops.cast(offset(_nearest_integer(steps), zero_point), dtype)


def saturate(x: Value, zero_point: int, bounds: tuple[int, int], dtype: DType) -> Value:
    """Raw values from int32 steps, held between raw `bounds`."""
    low, high = bounds
    return ops.cast(offset(ops.clip(x, low - zero_point, high - zero_point), zero_point), dtype)


def _shift_to_nearest(x: Value, shift: Array, symmetric: bool) -> Value:
    """x / 2 ** shift, rounded. Halves go up, or away from zero if `symmetric`."""
    if not np.any(shift):
        return x
    if symmetric:
        signs = x >> 31
        x = x + (signs if np.all(shift) else signs & _operand(-np.sign(shift), INT32))
    return offset(x, (1 << shift) >> 1) >> _operand(shift, INT32)


def rescale(x: Value, multiplier: Multiplier, rectified: bool = False) -> Value:
    """gemmlowp's product of an int32: rounded after the multiplication, and after the shift.

    `rectified` promises that negative results will become zero, which spares their rounding.
    """
    if np.any(multiplier.exponent > 0):
        x = x << _operand(np.maximum(multiplier.exponent, 0), INT32)
    high = ops.elementwise("high_product", x, _operand(multiplier.mantissa, INT32))
    return _shift_to_nearest(high, np.maximum(-multiplier.exponent, 0), not rectified)


def rescale_in_float64(x: Value, factor: ArrayLike) -> Value:
    return _nearest_integer(ops.cast(x, FLOAT64) * _operand(factor, FLOAT64))


def rescale_small(x: Value, headroom: int, multiplier: Multiplier) -> Value:
    """`rescale(x << headroom)` for x of 9 bits and one factor below 1.

    With a headroom of 20 bits, both halves of the mantissa give products that fit in int32.
    """
    dropped = 31 - headroom
    upper, lower = divmod(int(multiplier.mantissa.item()), 1 << dropped)
    product = x * upper
    if lower:
        product = product + ((x * lower + (1 << dropped - 1)) >> dropped)
    return _shift_to_nearest(product, -multiplier.exponent, symmetric=True)


def divide_to_nearest(x: Value, divisor: Array, bits: int) -> Value:
    """An int32 over positive integers, halves away from zero, where the quotient has `bits`."""
    dtype = FLOAT32 if np.all(divisor << bits < LARGEST_FLOAT32_DIVIDEND) else FLOAT64
    # The extra half keeps the quotient clear of whole numbers, so truncating it is exact.
    margin = _operand(divisor // 2 + 0.5, dtype)
    biased = ops.cast(x, dtype) + ops.where(x < 0, -margin, margin)
    return ops.cast(biased * _operand(1 / divisor, dtype), INT32)
