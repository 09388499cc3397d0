"""Activation functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import real, widened
from shohin.formats.onnx.registry import OPERATORS, Operator, operator
from shohin.ir.core import Value
from shohin.ir.shapes import normal_axis, require

_NAMED_BY_LAYERS = (
    *("Elu", "HardSigmoid", "LeakyRelu", "Relu", "Selu", "Sigmoid"),
    *("Softplus", "Softsign", "Tanh", "ThresholdedRelu"),
)

operator("Relu")(ops.relu)
operator("Sigmoid")(ops.sigmoid)
operator("HardSwish")(widened(ops.hard_swish))
operator("Mish")(widened(ops.mish))
operator("Softplus")(widened(ops.softplus))


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return ops.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    result = ops.leaky_relu(x, slope)
    require(result.shape == x.shape, f"the slope {slope.type} does not broadcast to {x.type}")
    return result


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > alpha, x, 0)


@operator("Elu")
@widened
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.elu(x, alpha)


@operator("Selu")
@widened
def selu(
    x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Value:
    return ops.elu(x, alpha) * gamma


@operator("Celu")
@widened
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.where(x > 0, x, ops.expm1(ops.where(x > 0, 0, x) / alpha) * alpha)


@operator("HardSigmoid")
@widened
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return ops.hard_sigmoid(x, alpha, beta)


@operator("Softsign")
@widened
def softsign(x: Value) -> Value:
    return x / (1 + ops.absolute(x))


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = real(x)
    shrunk = ops.where(wide < -lambd, wide + bias, ops.where(wide > lambd, wide - bias, 0))
    return ops.cast(shrunk, x.dtype)


@operator("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return ops.gelu(x, approximate == "tanh")


@operator("Swish")
@widened
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return ops.swish(x) if alpha == 1 else x * ops.sigmoid(x * alpha)


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return ops.tanh(x * beta) * alpha


def named(name: str) -> Operator:
    """The activation that a recurrent or fused layer names in an attribute, in any letter case."""
    for known, function in (("Affine", _affine), ("ScaledTanh", _scaled_tanh)):
        if known.lower() == name.lower():
            return Operator(function)
    for known in _NAMED_BY_LAYERS:
        if known.lower() == name.lower():
            return OPERATORS[known][0]
    raise UnsupportedError(f"the activation {name!r} is not supported")


def _hardmax(x: Value, axis: int) -> Value:
    positions = ops.along_axis(ops.arange(x.shape[axis]), axis, x.rank)
    return ops.cast(ops.equal(ops.arg_extreme("maximum", x, axis, keep=True), positions), x.dtype)


def _along_rows(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int | None = None, context: Context) -> Value:
        if context.opset >= 13:
            return function(x, normal_axis(-1 if axis is None else axis, x.rank))
        # Before opset 13, the axis and all those after it count as one.
        axis = normal_axis(1 if axis is None else axis, x.rank)
        row = math.prod(x.shape[axis:])
        if row == x.shape[axis]:
            return function(x, axis)
        return ops.reshape(function(ops.reshape(x, (*x.shape[:axis], row)), axis), x.shape)

    return lower


operator("Softmax")(_along_rows(ops.softmax))
operator("LogSoftmax")(_along_rows(ops.log_softmax))
operator("Hardmax")(_along_rows(_hardmax))
