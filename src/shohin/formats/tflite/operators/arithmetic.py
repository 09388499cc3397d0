"""Elementwise operators and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from shohin import ops
from shohin.formats.tflite.layer import Layer, raw
from shohin.formats.tflite.operators.activations import (
    RELU6,
    RELU_N1_TO_1,
    activate,
    finish,
    is_rectified,
)
from shohin.formats.tflite.registry import Kind, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, INT32, is_float
from shohin.ir.shapes import require
from shohin.ops import quantization
from shohin.ops.quantization import Multiplier

ADDITION_HEADROOM = 20  # LiteRT keeps this many bits of fraction when it adds 8-bit tensors.


def _atan2(y: Value, x: Value) -> Value:
    def has_sign(value: Value) -> Value:
        return (value < 0) | (1 / value < 0)  # The division detects minus zero.

    slope = ops.where(ops.equal(y, 0), y, y / x)
    half_turn = ops.where(has_sign(y), ops.constant(-math.pi, y.dtype), math.pi)
    return ops.atan(slope) + ops.where(has_sign(x), half_turn, 0)


UNARY: dict[str, Callable[[Value], Value]] = {
    "ABS": ops.absolute,
    "CEIL": ops.ceil,
    "COS": ops.cos,
    "ELU": ops.elu,
    "EXP": ops.exp,
    "FLOOR": ops.floor,
    "HARD_SWISH": ops.hard_swish,
    "LOG": ops.log,
    "LOGICAL_NOT": lambda x: ~x,
    "NEG": lambda x: -x,
    "RELU": ops.relu,
    "RELU6": lambda x: activate(x, RELU6),
    "RELU_0_TO_1": lambda x: ops.clip(x, 0, 1),
    "RELU_N1_TO_1": lambda x: activate(x, RELU_N1_TO_1),
    "ROUND": ops.round_even,
    "RSQRT": ops.rsqrt,
    "SIGN": ops.sign,
    "SIN": ops.sin,
    "SQRT": ops.sqrt,
    "SQUARE": lambda x: x * x,
    "ZEROS_LIKE": ops.zeros_like,
}
BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ATAN2": _atan2,
    "BITWISE_XOR": lambda a, b: a ^ b,
    "EQUAL": ops.equal,
    "FLOOR_DIV": ops.floor_divide,
    "FLOOR_MOD": ops.modulo,
    "GREATER": lambda a, b: a > b,
    "GREATER_EQUAL": lambda a, b: a >= b,
    "LESS": lambda a, b: a < b,
    "LESS_EQUAL": lambda a, b: a <= b,
    "LOGICAL_AND": lambda a, b: a & b,
    "LOGICAL_OR": lambda a, b: a | b,
    "NOT_EQUAL": ops.not_equal,
    "POW": ops.power,
    "RIGHT_SHIFT": lambda a, b: a >> ops.clip(b, 0, 8 * a.dtype.itemsize - 1),
    "SQUARED_DIFFERENCE": lambda a, b: (a - b) * (a - b),
}
OPERANDS = {"kind": Kind.INTEGER, "operands": (0, 1)}


@operator(*UNARY)
def unary(layer: Layer, x: Value) -> Value:
    return UNARY[layer.operator.kind](x)


@operator(*BINARY)
def binary(layer: Layer, a: Value, b: Value) -> Value:
    return BINARY[layer.operator.kind](a, b)


@operator("LOGISTIC", "TANH", fixed_range=True)
def squash(layer: Layer, x: Value) -> Value:
    return ops.tanh(x) if layer.operator.kind == "TANH" else ops.sigmoid(x)


@operator("MAXIMUM", "MINIMUM", kind=Kind.MOVING)
def extreme(layer: Layer, a: Value, b: Value) -> Value:
    return ops.elementwise(layer.operator.kind.lower(), a, b)


@operator("LEAKY_RELU")
def leaky_relu(layer: Layer, x: Value, *, alpha: float) -> Value:
    require(is_float(x.dtype), f"expected floats, found {x.dtype}")
    return ops.leaky_relu(x, alpha)


@operator("PRELU", weights=(1,))
def prelu(layer: Layer, x: Value, slope: Value) -> Value:
    return ops.leaky_relu(x, slope)


@operator("GELU")
def gelu(layer: Layer, x: Value, *, approximate: bool = False) -> Value:
    return ops.gelu(x, approximate)


@operator("ADD", "SUB", **OPERANDS)
def add(layer: Layer, a: Value, b: Value, *, activation: int = 0) -> Value:
    combine = partial(ops.elementwise, "add" if layer.operator.kind == "ADD" else "subtract")
    if not layer.is_integer:
        return activate(combine(a, b), activation)
    # Both operands are rescaled to one fine scale, at which their sum is exact.
    unit = 2 * max(layer.input(0).scale, layer.input(1).scale)
    aligned = [
        quantization.rescale_small(
            layer.centred(position, value, INT32),
            ADDITION_HEADROOM,
            Multiplier.nearest(layer.input(position).scale / unit),
        )
        for position, value in enumerate((a, b))
    ]
    multiplier = Multiplier.nearest(unit / (2**ADDITION_HEADROOM * layer.output.scale))
    rectified = is_rectified(layer, activation)
    steps = quantization.rescale(combine(*aligned), multiplier, rectified)
    return finish(layer, steps, activation)


@operator("MUL", **OPERANDS)
def multiply(layer: Layer, a: Value, b: Value, *, activation: int = 0) -> Value:
    y = layer.centred(0, a, INT32) * layer.centred(1, b, INT32)
    if layer.is_integer:
        # LiteRT works this factor out in float32.
        first, second, output = (t.affine.scale for t in (*map(layer.input, (0, 1)), layer.output))
        with np.errstate(all="ignore"):
            multiplier = Multiplier.nearest((first * second / output)[0])
        y = quantization.rescale(y, multiplier, is_rectified(layer, activation))
    return finish(layer, y, activation)


@operator("DIV")
def divide(layer: Layer, a: Value, b: Value, *, activation: int = 0) -> Value:
    return activate(a / b, activation)


@operator("ADD_N")
def add_all(layer: Layer, first: Value, *others: Value) -> Value:
    return reduce(Value.__add__, others, first)


@operator("SELECT", "SELECT_V2", kind=Kind.MOVING)
def select(layer: Layer, condition: Value, chosen: Value, otherwise: Value) -> Value:
    if layer.operator.kind == "SELECT" and condition.rank == 1 and chosen.rank:
        condition = ops.along_axis(condition, 0, chosen.rank)
    return ops.where(condition, chosen, otherwise)


@operator("BUCKETIZE")
def bucketize(layer: Layer, x: Value, *, boundaries: tuple[float, ...] | None) -> Value:
    edges = ops.constant(boundaries or (), np.float64)
    passed = ops.expand_axis(ops.cast(x, np.float64), -1) >= edges
    return ops.reduce_sum(ops.cast(passed, INT32), -1)


@operator("DEQUANTIZE")
def dequantize(layer: Layer, x: Value) -> Value:
    return x


@operator("QUANTIZE", kind=Kind.INTEGER)
def quantize(layer: Layer, x: Value) -> Value:
    if not layer.is_integer:
        return x
    multiplier = Multiplier.nearest(layer.input(0).scale / layer.output.scale)
    return finish(layer, quantization.rescale(layer.centred(0, x, INT32), multiplier))


@operator("FAKE_QUANT")
def fake_quantize(layer: Layer, x: Value, *, min: float, max: float, num_bits: int) -> Value:
    """Round to even steps over min..max, shifted so that zero is one. Gradients pass through."""
    require(
        2 <= num_bits <= 16 and 1e-30 < max - min < 1e30 and is_float(x.dtype),
        f"cannot round {x.dtype} to {num_bits} bits between {min} and {max}",
    )
    top = 2**num_bits - 1
    scale = (np.float32(max) - np.float32(min)) / np.float32(top)
    zero_point = np.floor(np.clip(-np.float32(min) / scale, 0, top) + 0.5)
    low, high = float(-zero_point * scale), float((top - zero_point) * scale)
    clipped = ops.clip(x, low, high)
    rounded = ops.round_away((clipped - low) * float(1 / scale)) * float(scale) + low
    return rounded + (clipped - ops.stop_gradient(clipped)) if layer.is_trained else rounded


@operator("CAST", kind=Kind.RAW)
def cast(layer: Layer, x: Value) -> Value:
    x, dtype = raw(x, layer.input(0)), layer.output.dtype
    return ops.not_equal(x, 0) if dtype == BOOL else ops.cast(x, dtype)


@operator("BITCAST", kind=Kind.RAW)
def bitcast(layer: Layer, x: Value) -> Value:
    """Casting to a narrower type adds a last axis, and casting to a wider one removes it."""
    x, dtype = raw(x, layer.input(0)), layer.output.dtype
    narrow, wide = (np.dtype(f"u{size}") for size in sorted((x.dtype.itemsize, dtype.itemsize)))
    if narrow == wide:
        return ops.bitcast(x, dtype)
    shifts = ops.cast(ops.constant(8 * np.arange(0, wide.itemsize, narrow.itemsize)), wide)
    if x.dtype.itemsize > dtype.itemsize:
        parts = ops.expand_axis(ops.bitcast(x, wide), -1) >> shifts
        return ops.bitcast(ops.cast(parts, narrow), dtype)
    require(x.shape[-1:] == shifts.shape, f"cannot read {x.type} as {dtype}")
    return ops.bitcast(ops.reduce_sum(ops.cast(ops.bitcast(x, narrow), wide) << shifts, -1), dtype)
