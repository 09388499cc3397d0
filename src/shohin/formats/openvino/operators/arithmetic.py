"""Elementwise operators: arithmetic, comparisons, activations, conversion and quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.elements import ElementType
from shohin.formats.openvino.operators.operands import (
    only_number,
)
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, extremes, is_float
from shohin.ir.quantized import stored
from shohin.ir.shapes import require
from shohin.ops import trigonometry
from shohin.ops.quantization import whole_steps
from shohin.specs import DType

Broadcasting = Literal["numpy", "none", "explicit"]


def _check_broadcast(rule: Broadcasting, *operands: Value) -> None:
    shapes = [list(each.shape) for each in operands]
    require(
        rule == "numpy" or all(shape == shapes[0] for shape in shapes),
        f"shapes {shapes} differ, and broadcasting is off",
    )


def _in_floats(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """On integers, these functions round their result."""

    def rounded(x: Value) -> Value:
        if is_float(x.dtype):
            return function(x)
        return ops.cast(ops.round_away(function(ops.cast(x, FLOAT32))), x.dtype)

    return rounded


def _unary(type: str, since: int, function: Callable[[Value], Value], roles: str = "p") -> None:
    operator(type, since, roles)(lambda x: function(x))


for _type, _since, _function in [
    ("Abs", 1, ops.absolute),
    ("Acos", 1, _in_floats(trigonometry.acos)),
    ("Acosh", 4, _in_floats(trigonometry.acosh)),
    ("Asin", 1, _in_floats(trigonometry.asin)),
    ("Asinh", 4, _in_floats(trigonometry.asinh)),
    ("Atan", 1, _in_floats(ops.atan)),
    ("Atanh", 4, _in_floats(trigonometry.atanh)),
    ("BitwiseNot", 13, lambda x: ~x),
    ("Cos", 1, _in_floats(ops.cos)),
    ("Cosh", 1, _in_floats(trigonometry.cosh)),
    ("Erf", 1, _in_floats(ops.erf)),
    ("Exp", 1, ops.exp),
    ("HSigmoid", 5, ops.hard_sigmoid),
    ("HSwish", 4, ops.hard_swish),
    ("Identity", 16, lambda x: x),
    ("Log", 1, ops.log),
    ("Mish", 4, ops.mish),
    ("Negative", 1, lambda x: -x),
    ("Relu", 1, lambda x: x if x.dtype.kind == "u" else ops.relu(x)),
    ("Result", 1, lambda x: x),
    ("Sigmoid", 1, ops.sigmoid),
    ("Sin", 1, _in_floats(ops.sin)),
    ("Sinh", 1, _in_floats(trigonometry.sinh)),
    ("SoftPlus", 4, ops.softplus),
    ("SoftSign", 9, lambda x: x / (ops.absolute(x) + 1)),
    ("Sqrt", 1, _in_floats(ops.sqrt)),
    ("Tan", 1, _in_floats(trigonometry.tan)),
    ("Tanh", 1, _in_floats(ops.tanh)),
]:
    _unary(_type, _since, _function)

for _type, _since, _function in [
    ("Ceiling", 1, ops.ceil),
    ("Floor", 1, ops.floor),
    ("IsFinite", 10, lambda x: ops.absolute(ops.cast(x, np.float64)) < math.inf),
    ("IsNaN", 10, ops.is_nan),
    ("LogicalNot", 1, lambda x: ~ops.cast(x, bool)),
    ("Sign", 1, ops.sign),
]:
    _unary(_type, _since, _function, roles="-")


def _binary(type: str, since: int, roles: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(type, since, roles)
    def binary(a: Value, b: Value, *, auto_broadcast: Broadcasting = "numpy") -> Value:
        _check_broadcast(auto_broadcast, a, b)
        return function(a, b)


for _type, _since, _roles, _name in [
    ("Add", 1, "oo", "add"),
    ("Subtract", 1, "oo", "subtract"),
    ("Multiply", 1, "oo", "multiply"),
    ("Maximum", 1, "dd", "maximum"),
    ("Minimum", 1, "dd", "minimum"),
    ("Mod", 1, "dd", "remainder"),
    ("Power", 1, "dd", "power"),
    ("Equal", 1, "-", "equal"),
    ("NotEqual", 1, "-", "not_equal"),
    ("Less", 1, "-", "less"),
    ("LessEqual", 1, "-", "less_equal"),
    ("LogicalAnd", 1, "-", "and"),
    ("LogicalOr", 1, "-", "or"),
    ("LogicalXor", 1, "-", "xor"),
    ("Xor", 1, "-", "xor"),
    ("BitwiseAnd", 13, "-", "and"),
    ("BitwiseOr", 13, "-", "or"),
    ("BitwiseXor", 13, "-", "xor"),
    ("BitwiseLeftShift", 15, "-", "shift_left"),
    ("BitwiseRightShift", 15, "-", "shift_right"),
]:
    _binary(_type, _since, _roles, partial(ops.elementwise, _name))

_binary("Greater", 1, "-", lambda a, b: a > b)
_binary("GreaterEqual", 1, "-", lambda a, b: a >= b)
_binary("FloorMod", 1, "dd", ops.modulo)
_binary("SquaredDifference", 1, "oo", lambda a, b: (difference := a - b) * difference)


@operator("Divide", roles="od")
def divide(
    a: Value, b: Value, *, auto_broadcast: Broadcasting = "numpy", m_pythondiv: bool = True
) -> Value:
    _check_broadcast(auto_broadcast, a, b)
    return ops.floor_divide(a, b) if m_pythondiv and not is_float(a.dtype) else a / b


@operator("Select", roles="-dd")
def select(
    condition: Value, a: Value, b: Value, *, auto_broadcast: Broadcasting = "numpy"
) -> Value:
    _check_broadcast(auto_broadcast, condition, a, b)
    return ops.where(condition, a, b)


@operator("IsInf", 10, "-")
def is_inf(x: Value, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    require(is_float(x.dtype), f"expected floats, found {x.dtype}")
    below, above = ops.equal(x, -math.inf), ops.equal(x, math.inf)
    return (below & detect_negative) | (above & detect_positive)


@operator("Round", 5, "-")
def round_(x: Value, *, mode: Literal["half_to_even", "half_away_from_zero"]) -> Value:
    if not is_float(x.dtype):
        return x
    return ops.round_even(x) if mode == "half_to_even" else ops.round_away(x)


@operator("Clamp")
def clamp(x: Value, *, min: float, max: float) -> Value:
    require(min <= max, f"the bounds {min} and {max} are out of order")
    if is_float(x.dtype):
        return ops.clip(x, min, max)
    low, high = (_nearest_held(bound, x.dtype) for bound in (np.ceil(min), np.floor(max)))
    return ops.clip(x, low, high)


def _nearest_held(bound: float, dtype: DType) -> int:
    lowest, highest = extremes(dtype)
    return int(min(max(float(bound), lowest), highest))


@operator("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    require(is_float(x.dtype), f"expected floats, found {x.dtype}")
    return ops.elu(x, alpha)


@operator("Selu")
def selu(x: Value, alpha: Value, scale: Value) -> Value:
    return ops.elu(x, ops.reshape(alpha, ())) * ops.reshape(scale, ())


@operator("Gelu", 2)
def gelu(x: Value, *, approximation_mode: Literal["erf", "tanh"] = "erf") -> Value:
    return ops.gelu(x, approximation_mode == "tanh")


@operator("HardSigmoid")
def hard_sigmoid(x: Value, alpha: Value, beta: Value) -> Value:
    return ops.hard_sigmoid(x, ops.reshape(alpha, ()), ops.reshape(beta, ()))


@operator("Swish", 4)
def swish(x: Value, beta: Value | None = None) -> Value:
    if beta is None or (beta.array is not None and only_number(beta) == 1):
        return ops.swish(x)
    return x * ops.sigmoid(x * ops.reshape(beta, ()))


@operator("PRelu", roles="po")
def prelu(x: Value, slope: Value) -> Value:
    if slope.rank == 1 and x.rank > 1 and slope.size == x.shape[1]:
        slope = ops.along_axis(slope, 1, x.rank)
    return ops.leaky_relu(x, slope)


@operator("Convert")
def convert(x: Value, *, destination_type: ElementType) -> Value:
    dtype = destination_type.whole()
    if is_float(dtype) and not is_float(x.dtype):
        x = stored(x)
    return ops.widen(ops.cast(x, dtype))


@operator("ConvertLike")
def convert_like(x: Value, like: Value) -> Value:
    return ops.cast(x, like.dtype)


@operator("FakeQuantize")
def fake_quantize(
    x: Value,
    low: Value,
    high: Value,
    output_low: Value,
    output_high: Value,
    *,
    levels: int,
    auto_broadcast: Broadcasting = "numpy",
) -> Value:
    """Round to evenly spaced levels. The gradient passes straight through the rounding."""
    _check_broadcast(auto_broadcast, x, low, high, output_low, output_high)
    require(levels > 1 and is_float(x.dtype), f"cannot round {x.dtype} to {levels} levels")
    flat = ops.equal(low, high)
    factor = (levels - 1) / ops.where(flat, 1, high - low)
    steps = (x - low) * factor
    if low.array is None or high.array is None or np.any(low.array >= high.array):
        odd = ops.where(x <= ops.minimum(low, high), 0, steps)
        odd = ops.where(x > ops.maximum(low, high), levels - 1, odd)
        steps = ops.where(low < high, steps, odd)
    rounded = whole_steps(steps, None, 0, levels - 1)
    if rounded.array is not None and levels <= 256 and np.isfinite(rounded.array).all():
        rounded = stored(ops.cast(rounded, np.uint8))
    rounded = ops.cast(rounded, x.dtype)
    return rounded * ((output_high - output_low) / (levels - 1)) + output_low
