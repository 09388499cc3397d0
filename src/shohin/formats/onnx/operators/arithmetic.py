"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

from shohin.formats.onnx.operators.common import real, scalar, widened
from shohin.formats.onnx.registry import operator
from shohin.graph import ops
from shohin.graph.core import Value
from shohin.graph.dtypes import is_float
from shohin.graph.logarithms import logarithm

_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.absolute,
    "Atan": ops.atan,
    "BitwiseNot": lambda x: ~x,
    "Ceil": ops.ceil,
    "Cos": lambda x: ops.cos(x),
    "Erf": lambda x: ops.cast(ops.erf(real(x)), x.dtype),
    "Exp": lambda x: ops.exp(x),
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.is_nan,
    "Log": logarithm,
    "Log1p": ops.log1p,
    "Neg": lambda x: -x,
    "Not": lambda x: ~x,
    "Reciprocal": lambda x: 1 / x,
    "Round": ops.round_even,
    "Sign": lambda x: ops.sign(x),
    "Sin": lambda x: ops.sin(x),
    "Sqrt": lambda x: ops.sqrt(x),
    "Tanh": ops.tanh,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "Add": lambda a, b: a + b,
    "And": lambda a, b: a & b,
    "BitwiseAnd": lambda a, b: a & b,
    "BitwiseOr": lambda a, b: a | b,
    "BitwiseXor": lambda a, b: a ^ b,
    "Div": lambda a, b: a / b,
    "Equal": ops.equal,
    "Greater": lambda a, b: a > b,
    "GreaterOrEqual": lambda a, b: a >= b,
    "Less": lambda a, b: a < b,
    "LessOrEqual": lambda a, b: a <= b,
    "Mul": lambda a, b: a * b,
    "Or": lambda a, b: a | b,
    "Sub": lambda a, b: a - b,
    "Xor": lambda a, b: a ^ b,
}
for _name, _function in (_UNARY | _BINARY).items():
    operator(_name)(_function)

_HUGE = 2.0**27  # From here on, x * x + 1 rounds to x * x even in float64.


@operator("Tan")
@widened
def tan(x: Value) -> Value:
    return ops.sin(x) / ops.cos(x)


@operator("Asin")
@widened
def asin(x: Value) -> Value:
    return 2 * ops.atan(x / (1 + ops.sqrt((1 - x) * (1 + x))))


@operator("Acos")
@widened
def acos(x: Value) -> Value:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


@operator("Sinh")
@widened
def sinh(x: Value) -> Value:
    # By the half angle, which neither cancels near zero nor overflows before the result does.
    up, down = ops.expm1(x * 0.5), ops.expm1(x * -0.5)
    return (up - down) * ((up + down) * 0.5 + 1)


@operator("Cosh")
@widened
def cosh(x: Value) -> Value:
    up, down = ops.exp(x * 0.5), ops.exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


@operator("Asinh")
@widened
def asinh(x: Value) -> Value:
    size = ops.where(x < 0, -x, x)
    small, large = ops.minimum(size, _HUGE), ops.maximum(size, _HUGE)
    result = ops.log1p(small + small * small / (1 + ops.sqrt(1 + small * small)))
    result = ops.where(size > _HUGE, ops.log(large) + math.log(2), result)
    return ops.where(x < 0, -result, result)


@operator("Acosh")
@widened
def acosh(x: Value) -> Value:
    excess = ops.minimum(x, _HUGE) - 1
    result = ops.log1p(excess + ops.sqrt(excess) * ops.sqrt(excess + 2))
    return ops.where(x > _HUGE, ops.log(x) + math.log(2), result)


@operator("Atanh")
@widened
def atanh(x: Value) -> Value:
    return (ops.log1p(x) - ops.log1p(-x)) * 0.5


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    found = ops.full(x.shape, False, bool)
    for wanted, infinity in ((detect_negative, -math.inf), (detect_positive, math.inf)):
        if wanted:
            found = found | ops.equal(x, infinity)
    return found


@operator("Pow")
def power(base: Value, exponent: Value) -> Value:
    if is_float(exponent.dtype) and not is_float(base.dtype):
        return ops.cast(ops.power(real(base), ops.cast(exponent, "float64")), base.dtype)
    wide = ops.widen(base)
    if exponent.array is not None and exponent.size == 1 and exponent.rank <= base.rank:
        # Exporters spell the squares of a variance and the cubes of GELU this way.
        count = float(exponent.array.reshape(()))
        if count in (1, 2, 3):
            return ops.cast(reduce(Value.__mul__, [wide] * int(count)), base.dtype)
    return ops.cast(ops.power(wide, ops.cast(exponent, wide.dtype)), base.dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: Literal[0, 1] = 0) -> Value:
    return ops.remainder(a, b) if fmod else ops.modulo(a, b)


@operator("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return x << amount if direction == "LEFT" else x >> amount


@operator("Max")
def maximum(first: Value, *others: Value) -> Value:
    return reduce(ops.maximum, others, first)


@operator("Min")
def minimum(first: Value, *others: Value) -> Value:
    return reduce(ops.minimum, others, first)


@operator("Sum")
def total(first: Value, *others: Value) -> Value:
    return reduce(Value.__add__, others, first)


@operator("Mean")
def mean(first: Value, *others: Value) -> Value:
    return ops.cast(total(*map(ops.widen, (first, *others))) / (1 + len(others)), first.dtype)


@operator("Clip")
def clip(x: Value, min: Value | None = None, max: Value | None = None) -> Value:
    low, high = (bound and ops.cast(scalar(bound), x.dtype) for bound in (min, max))
    if low and high:
        return ops.clip(x, low, high)
    return ops.maximum(x, low) if low else ops.minimum(x, high) if high else x


@operator("Where")
def where(condition: Value, chosen: Value, otherwise: Value) -> Value:
    return ops.where(condition, chosen, otherwise)
