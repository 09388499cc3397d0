"""The IR's scalar functions and casts, on vectors. Each gives what its NumPy meaning does."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shohin.backend.codegen import mathematics, narrowing
from shohin.backend.codegen.halves import from_float16, to_bfloat16, to_float16
from shohin.backend.codegen.instructions import high_product
from shohin.backend.codegen.vector import Vector
from shohin.ir.elementwise import Elementwise
from shohin.ir.quantized import HalfCast, Lookup, MultiplyAdd, Quantize
from shohin.specs import DType

_BEYOND_BYTES = 512  # So many steps saturate a byte, whatever its zero point.


def _is_number(value: Vector) -> bool:
    return not value.is_float or (value.literal is not None and value.literal == value.literal)


def _extreme(bounded: Callable[[Vector, Vector], Vector]) -> Callable[[Vector, Vector], Vector]:
    def function(a: Vector, b: Vector) -> Vector:
        if _is_number(a) or _is_number(b):
            return bounded(a, b) if _is_number(b) else bounded(b, a)
        return b.differs(b).select(b, bounded(a, b))

    return function


maximum, minimum = _extreme(Vector.at_least), _extreme(Vector.at_most)


def absolute(x: Vector) -> Vector:
    if x.is_float:
        return x.intrinsic("fabs")
    return (x < 0).select(-x, x) if x.dtype.kind == "i" else x


def round_even(x: Vector) -> Vector:
    if x.code.target.has_rounding:
        return x.intrinsic("roundeven")
    # From this magnitude on, every float is whole, so adding it rounds the fraction away.
    whole, size = 2.0 ** np.finfo(x.dtype).nmant, absolute(x)
    return (size < whole).select((size + whole - whole).intrinsic("copysign", x), x)


def floor(x: Vector) -> Vector:
    if x.code.target.has_rounding:
        return x.intrinsic("floor")
    nearest = round_even(x)
    return (nearest > x).select(nearest - 1, nearest)


def truncate(x: Vector) -> Vector:
    if x.code.target.has_rounding:
        return x.intrinsic("trunc")
    return floor(absolute(x)).intrinsic("copysign", x)


def _divide(a: Vector, b: Vector) -> Vector:
    if a.is_float:
        return a / b
    # The processor traps on a zero divisor, and on the lowest integer over -1.
    if a.dtype.kind == "u":
        return b.equals(0).select(0, a // b.at_least(1))
    trapping = b.equals(0) | b.equals(-1)
    return trapping.select(a * b, a.binary("sdiv", trapping.select(1, b)))


def _remainder(a: Vector, b: Vector) -> Vector:
    if a.is_float:
        return mathematics.remainder(a, b)
    return b.equals(0).select(0, a - _divide(a, b) * b)


def _shift(a: Vector, amount: Vector, left: bool) -> Vector:
    bits = a.dtype.itemsize * 8
    inside = amount.within(bits)
    bounded = inside.select(amount, bits - 1)
    shifted = a << bounded if left else a >> bounded
    return shifted if a.dtype.kind == "i" and not left else inside.select(shifted, 0)


class _Quantized(Vector):
    """Bytes that also know their value as float32, which spares packing and unpacking them."""

    __slots__ = ("whole",)
    whole: Vector


def _quantize(operation: Quantize, steps: Vector, zero: Vector) -> Vector:
    low, high, dtype = operation.low, operation.high, operation.dtype
    whole = round_even(steps) if zero.literal == 0 else round_even(steps) + zero
    if dtype.kind == "f":
        return whole.at_least(low).at_most(high)
    if not operation.moderate:
        steps = (steps > -_BEYOND_BYTES).select(steps, -_BEYOND_BYTES).at_most(_BEYOND_BYTES)
    raw = narrowing.nearest_bytes(steps, zero, dtype)
    raw = raw.at_least(low) if low > np.iinfo(dtype).min else raw
    raw = raw.at_most(high) if high < np.iinfo(dtype).max else raw
    result = _Quantized(raw.code, raw.text, dtype, raw.lanes)
    result.whole = (whole > low).select(whole, low).at_most(high)
    return result


def apply_quantized(operation: Elementwise, operands: list[Vector]) -> Vector:
    """The elementwise primitives of `ir.quantized`."""
    match operation:
        case Quantize():
            return _quantize(operation, *operands)
        case MultiplyAdd():
            return operands[0].multiply_add(*operands[1:])
        case HalfCast(dtype):
            return (from_float16 if dtype == np.float32 else to_float16)(operands[0])
        case Lookup(dtype, table):
            return narrowing.look_up(operands[0], table).convert(dtype)
    raise AssertionError(operation)


def cast(x: Vector, dtype: DType) -> Vector:
    if isinstance(x, _Quantized) and dtype == np.float32:
        return x.whole
    if dtype.name == "bfloat16":  # Only a product's operands: other narrow casts were expanded.
        return to_bfloat16(x)
    if not x.is_float or dtype.kind not in "iu":
        return x.convert(dtype)
    wide = np.dtype(np.int32) if dtype.itemsize < 4 else dtype
    limits = np.iinfo(wide)
    below_top = float(np.nextafter(x.dtype.type(limits.max + 1), x.dtype.type(0)))
    bounded = x.equals(x).select(x.at_least(limits.min).at_most(below_top), 0).convert(wide)
    return (x > below_top).select(limits.max, bounded).convert(dtype)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    "negate": lambda x: -x,
    "abs": absolute,
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, absolute(x))),
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "round": round_even,
    "truncate": truncate,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "exp": mathematics.exp,
    "expm1": mathematics.expm1,
    "log": mathematics.log,
    "log1p": mathematics.log1p,
    "tanh": mathematics.tanh,
    "sigmoid": mathematics.sigmoid,
    "erf": mathematics.erf,
    "sin": mathematics.sin,
    "cos": mathematics.cos,
    "atan": mathematics.atan,
    "not": lambda x: ~x,
    "stop_gradient": lambda x: x,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": _divide,
    "remainder": _remainder,
    "power": mathematics.power,
    "maximum": maximum,
    "minimum": minimum,
    "relu": lambda x: x.at_least(0),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
    "high_product": high_product,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "shift_left": lambda a, b: _shift(a, b, left=True),
    "shift_right": lambda a, b: _shift(a, b, left=False),
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "less": lambda a, b: a < b,
    "less_equal": lambda a, b: a <= b,
}
