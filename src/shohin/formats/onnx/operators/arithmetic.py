"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import reduce
from typing import Literal

from shohin import ops
from shohin.formats.onnx.operators.common import real, scalar, widened
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.logarithms import logarithm
from shohin.ops import trigonometry

# The registry counts inputs by the signature, so a function of any number of them is wrapped.
_UNARY: dict[str, Callable[[Value], Value]] = {
    "Abs": ops.absolute,
    "Acos": widened(trigonometry.acos),
    "Acosh": widened(trigonometry.acosh),
    "Asin": widened(trigonometry.asin),
    "Asinh": widened(trigonometry.asinh),
    "Atan": ops.atan,
    "Atanh": widened(trigonometry.atanh),
    "BitwiseNot": lambda x: ~x,
    "Ceil": ops.ceil,
    "Cos": lambda x: ops.cos(x),
    "Cosh": widened(trigonometry.cosh),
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
    "Sinh": widened(trigonometry.sinh),
    "Sqrt": lambda x: ops.sqrt(x),
    "Tan": widened(trigonometry.tan),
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
