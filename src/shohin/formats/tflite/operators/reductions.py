"""Reductions and normalisations."""

from __future__ import annotations

import math

from shohin import ops
from shohin.formats.tflite.layer import Layer, integer, integers, ranked
from shohin.formats.tflite.operators.activations import activate, finish
from shohin.formats.tflite.registry import Kind, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT32
from shohin.ir.shapes import normal_axis, require
from shohin.ops import normalization, quantization
from shohin.ops.quantization import Multiplier

FOLDS = {
    "REDUCE_ALL": "minimum",
    "REDUCE_ANY": "maximum",
    "REDUCE_MAX": "maximum",
    "REDUCE_MIN": "minimum",
    "REDUCE_PROD": "multiply",
}


def _axes(x: Value, axes: Value) -> list[int]:
    return integers(axes) if x.rank else []


@operator("REDUCE_PROD")
@operator("REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN", kind=Kind.MOVING)
def fold(layer: Layer, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    return ops.reduce(FOLDS[layer.operator.kind], x, _axes(x, axes), keep_dims)


def _divided(multiplier: Multiplier, count: int) -> Multiplier:
    """The multiplier divided by a count, rounded exactly as LiteRT rounds it."""
    shift = min(count.bit_length() - 1, 32, 31 + int(multiplier.exponent))
    return Multiplier((multiplier.mantissa << shift) // count, multiplier.exponent - shift)


@operator("MEAN", "SUM", kind=Kind.INTEGER)
def total(layer: Layer, x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    listed, averages = _axes(x, axes), layer.operator.kind == "MEAN"
    if not layer.is_integer:
        return (ops.reduce_mean if averages else ops.reduce_sum)(x, listed, keep_dims)
    sums = ops.reduce_sum(layer.centred(0, x, INT32), listed, keep_dims)
    multiplier = Multiplier.nearest(layer.input(0).scale / layer.output.scale)
    if averages and x.size:
        multiplier = _divided(multiplier, x.size // sums.size)
    return finish(layer, quantization.rescale(sums, multiplier))


@operator("ARG_MAX", "ARG_MIN")
def arg_extreme(layer: Layer, x: Value, axis: Value) -> Value:
    function = "maximum" if layer.operator.kind == "ARG_MAX" else "minimum"
    return ops.cast(ops.arg_extreme(function, x, integer(axis)), layer.output.dtype)


@operator("CUMSUM")
def cumulative_sum(
    layer: Layer, x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along = normal_axis(integer(axis), x.rank)
    if exclusive:
        shift = (-1, 1) if reverse else (1, -1)
        x = ops.pad_constant(x, [shift if each == along else (0, 0) for each in range(x.rank)])
    return ops.cumulative("add", x, along, reverse)


@operator("SOFTMAX", fixed_range=True)
def softmax(layer: Layer, x: Value, *, beta: float) -> Value:
    require(
        math.isfinite(beta) and x.dtype.kind == "f",
        f"cannot take a softmax of {x.dtype} with beta {beta}",
    )
    return ops.softmax(x if beta == 1 else x * beta)


@operator("LOG_SOFTMAX", fixed_range=True)
def log_softmax(layer: Layer, x: Value) -> Value:
    return ops.log_softmax(x)


@operator("L2_NORMALIZATION", fixed_range=True)
def l2_normalization(layer: Layer, x: Value, *, activation: int = 0) -> Value:
    return activate(normalization.l2_normalize(x, -1, epsilon=1e-12), activation)


@operator("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(
    layer: Layer, x: Value, *, radius: int, bias: float, alpha: float, beta: float
) -> Value:
    return normalization.local_response_norm(x, -1, radius, radius, bias, alpha, beta)


@operator("INSTANCE_NORM", weights=(1, 2))
def instance_norm(
    layer: Layer, x: Value, scale: Value, shift: Value, *, epsilon: float, activation: int
) -> Value:
    """Circle's images are channels-last, but its sequences are [batch, channels, length]."""
    axis = 3 if ranked(x, 3, 4).rank == 4 else 1
    return activate(normalization.instance_norm(x, axis, epsilon, scale, shift), activation)


@operator("RMS_NORM", weights=(1, 2))
def rms_norm(
    layer: Layer, x: Value, scale: Value, shift: Value | None = None, *, epsilon: float
) -> Value:
    return normalization.rms_norm(x, -1, epsilon, scale, shift)
