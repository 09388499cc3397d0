"""Scalar functions by name, and those composed from them. All broadcast as NumPy's do."""

from __future__ import annotations

import math
from collections.abc import Callable

from shohin.ir.core import Operand, Value
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import cast, elementwise, exp, sqrt, where, widen


def _unary(function: str) -> Callable[[Value], Value]:
    return lambda x: elementwise(function, x)


def _binary(function: str) -> Callable[[Operand, Operand], Value]:
    return lambda a, b: elementwise(function, a, b)


def _rounding(function: str) -> Callable[[Value], Value]:
    return lambda x: elementwise(function, x) if is_float(x.dtype) else x


floor, ceil, round_even, truncate = map(_rounding, ("floor", "ceil", "round", "truncate"))
absolute, expm1, log1p, tanh, atan = map(_unary, ("abs", "expm1", "log1p", "tanh", "atan"))
sigmoid, erf, relu, stop_gradient = map(_unary, ("sigmoid", "erf", "relu", "stop_gradient"))
maximum, minimum, remainder = map(_binary, ("maximum", "minimum", "remainder"))
equal, not_equal = map(_binary, ("equal", "not_equal"))


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return elementwise("clip", x, low, high)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


def modulo(a: Value, b: Value) -> Value:
    """The remainder whose sign follows the divisor, as with Python's %."""
    rest = remainder(a, b)
    return where(not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Value, b: Value) -> Value:
    if is_float(a.dtype):
        return floor(a / b)
    rest = remainder(a, b)
    return a / b - cast(not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), a.dtype)


def round_away(x: Value) -> Value:
    """Round to the nearest integer, with halves away from zero."""
    whole = truncate(x)
    return whole + truncate((x - whole) * 2)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x > 0, x, x * slope)


def elu(x: Value, alpha: Operand = 1.0) -> Value:
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)


def hard_sigmoid(x: Value, slope: Operand = 1 / 6, offset: Operand = 0.5) -> Value:
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def swish(x: Value) -> Value:
    return x * sigmoid(x)


def softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp(-absolute(x)))


def mish(x: Value) -> Value:
    return x * tanh(softplus(x))


def gelu(x: Value, approximate: bool = False) -> Value:
    wide = widen(x)
    if approximate:
        curve = tanh((wide + wide * wide * wide * 0.044715) * math.sqrt(2 / math.pi))
    else:
        curve = erf(wide * math.sqrt(0.5))
    return cast(wide * 0.5 * (curve + 1), x.dtype)


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)
