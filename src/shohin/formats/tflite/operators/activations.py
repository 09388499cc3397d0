"""The activation that is fused into an operator, for real numbers and for raw integers."""

from __future__ import annotations

import math

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.tflite.layer import Layer
from shohin.formats.tflite.model import Tensor
from shohin.formats.tflite.storage import integer_range
from shohin.ir.core import Value
from shohin.ops import quantization

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
BOUNDS = {NONE: (-math.inf, math.inf), RELU: (0, math.inf), RELU_N1_TO_1: (-1, 1), RELU6: (0, 6)}


def _bounds(activation: int) -> tuple[float, float]:
    if activation not in BOUNDS:
        raise UnsupportedError(f"fused activation {activation} is not supported here")
    return BOUNDS[activation]


def activate(x: Value, activation: int) -> Value:
    if activation == NONE:
        return x
    low, high = _bounds(activation)
    low = max(low, 0) if x.dtype.kind == "u" else low
    return ops.relu(x) if activation == RELU else ops.clip(x, low, high)


def activate_recurrent(x: Value, activation: int) -> Value:
    """Only recurrent layers honour TANH: LiteRT's other kernels silently skip it."""
    return ops.tanh(x) if activation == TANH else activate(x, activation)


def raw_bounds(tensor: Tensor, activation: int) -> tuple[int, int]:
    """The raw values that an activation lets through."""
    with np.errstate(all="ignore"):
        steps = np.array(_bounds(activation), np.float32) / np.float32(tensor.scale)
    nearest = np.trunc(steps.astype(np.float64) + np.copysign(0.5, steps))
    low, high = np.clip(np.nan_to_num(nearest) + tensor.zero_point, *integer_range(tensor.dtype))
    return int(low), int(high)


def is_rectified(layer: Layer, activation: int) -> bool:
    return raw_bounds(layer.output, activation)[0] == layer.output.zero_point


def finish(layer: Layer, x: Value, activation: int = NONE) -> Value:
    """Finish a layer's result, which is real numbers, or int32 in units of the output's scale."""
    if not layer.is_integer:
        return activate(x, activation)
    output = layer.output
    return quantization.saturate(x, output.zero_point, raw_bounds(output, activation), output.dtype)


def activate_moved(layer: Layer, x: Value, activation: int) -> Value:
    """Apply the activation to values that already have the output's scale and zero point."""
    if layer.is_integer and activation != NONE:
        return ops.clip(x, *raw_bounds(layer.output, activation))
    return activate(x, activation)
