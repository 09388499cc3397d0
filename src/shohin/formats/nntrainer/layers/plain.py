"""Layers without weights: inputs, shapes, joins and losses."""

from __future__ import annotations

import math
from functools import reduce

from shohin import ops
from shohin.formats.nntrainer.registry import ACTIVATIONS, Layer, dimensions, layer_type
from shohin.ir.core import Value
from shohin.ir.shapes import require

MOST_PARTS = 2**12
_SAMPLE = (1, 2, 3)


@layer_type("input", "normalization", "standardization")
def model_input(layer: Layer, x: Value) -> Value:
    """Normalise or standardise the input. If all its values are equal, that gives zeros."""
    if layer.keys.flag("normalization"):
        lowest = ops.reduce_min(x)
        spread = ops.reduce_max(x) - lowest
        x = (x - lowest) / ops.where(spread > 0, spread, 1)
    if layer.keys.flag("standardization"):
        x = x - ops.reduce_mean(x, _SAMPLE, keep=True)
        # NNTrainer divides the norm by the count, not by its root, so this is no deviation.
        spread = ops.sqrt(ops.reduce_sum(x * x, _SAMPLE, keep=True)) / math.prod(x.shape[1:])
        x = x / ops.where(spread > 0, spread, 1)
    return x


@layer_type("identity")
@layer_type("multiout")
@layer_type("mse")
@layer_type("constant_derivative")
def unchanged(layer: Layer, x: Value) -> Value:
    return x


@layer_type("cross_softmax")
def cross_softmax(layer: Layer, x: Value) -> Value:
    return ops.softmax(x)


@layer_type("cross_sigmoid")
def cross_sigmoid(layer: Layer, x: Value) -> Value:
    return ops.sigmoid(x)


@layer_type("activation")
def activation(layer: Layer, x: Value) -> Value:
    """Only check the `activation` key, since the network applies it after every layer."""
    layer.keys.choice("activation", ACTIVATIONS)
    return x


@layer_type("dropout", "dropout_rate")
def dropout(layer: Layer, x: Value) -> Value:
    return ops.dropout(x, layer.keys.number("dropout_rate", 0.0, below=1))


def merged(x: Value, first: int = 1, last: int = 3) -> Value:
    """The axes from first to last become the last of them, and the others of them have size 1."""
    size = math.prod(x.shape[first : last + 1])
    return ops.reshape(x, (*x.shape[:first], *[1] * (last - first), size, *x.shape[last + 1 :]))


@layer_type("flatten", "start_dimension", "end_dimension", "target_shape")
def flatten(layer: Layer, x: Value) -> Value:
    """NNTrainer saves the `target_shape` that it worked out, and works it out again on loading."""
    first = layer.keys.integer("start_dimension", 1, most=3)
    return merged(x, first, layer.keys.integer("end_dimension", 3, least=first, most=3))


@layer_type("reshape", "target_shape")
def reshape(layer: Layer, x: Value) -> Value:
    return ops.reshape(x, (x.shape[0], *layer.keys.shape("target_shape", math.prod(x.shape[1:]))))


@layer_type("addition", several_inputs=True)
def addition(layer: Layer, *terms: Value) -> Value:
    shapes = dict.fromkeys(map(dimensions, terms))
    require(len(shapes) == 1, f"expected inputs of one shape, found {' and '.join(shapes)}")
    return reduce(Value.__add__, terms)


@layer_type("concat", "axis", several_inputs=True)
def concat(layer: Layer, *parts: Value) -> Value:
    axis = layer.keys.integer("axis", 3 if parts[0].shape[1] > 1 else 1, most=3)
    require(
        len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) == 1,
        f"cannot join {' and '.join(dict.fromkeys(map(dimensions, parts)))} along axis {axis}",
    )
    return ops.concat(parts, axis)


@layer_type("split", "axis", "split_number")
def split(layer: Layer, x: Value) -> list[Value]:
    axis = layer.keys.integer("axis", most=3)
    count = layer.keys.integer("split_number", x.shape[axis])
    require(count <= MOST_PARTS, f"a split may have {MOST_PARTS} parts, found {count}")
    require(
        x.shape[axis] % count == 0,
        f"axis {axis} of {dimensions(x)} does not divide into {count} parts",
    )
    return ops.split(x, axis, [x.shape[axis] // count] * count)
