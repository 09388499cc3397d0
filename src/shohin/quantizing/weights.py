"""Rounding weights to 8 bits, with a scale for each output."""

from __future__ import annotations

import numpy as np

from shohin.errors import InputError
from shohin.formats.quantizable import Grid, Step, Stored, Weights
from shohin.specs import Array

_BIAS_ROOM = 2**30  # Half of int32, which leaves the other half for the sum of products.
# What a sum may be multiplied by to give the result's levels. LiteRT refuses factors far outside.
# Weights that need more follow a silent channel: any other input would saturate the result.
_LEAST_RESCALING, _MOST_RESCALING = 2.0**-30, 2.0**6
_LEAST_SCALE = 1e-12
_SILENT_ROOM = 2  # How far the weights of silent channels may pass the others, in case they wake.


def by_group(layer: Step, weights: Array, channels: int) -> Array:
    """As groups, a group's outputs, a group's inputs, and the window."""
    assert layer.product is not None
    moved = np.moveaxis(weights, (layer.weights[0].axis, layer.product.input_axis), (0, 1))
    outputs, inputs = moved.shape[:2]
    groups = channels // inputs
    return moved.reshape(groups, outputs // groups, inputs, -1)


def _along(axis: int, vector: Array, rank: int) -> Array:
    return np.expand_dims(vector, [other for other in range(rank) if other != axis])


def balanced(layer: Step, before: Array | None, after: Array | None) -> Stored:
    """The float layer for an input whose channels are multiplied by `before`, which multiplies
    those of its result by `after`."""
    assert layer.product is not None
    (original,), bias = layer.weights, layer.product.bias
    array, axes = original.array, (original.axis, layer.product.input_axis)
    if before is not None:
        grouped = by_group(layer, array, before.size)
        scaled = grouped / before.reshape(len(grouped), 1, -1, 1)
        array = np.moveaxis(scaled.reshape(np.moveaxis(array, axes, (0, 1)).shape), (0, 1), axes)
    if after is not None:
        array = array * _along(original.axis, after.reshape(-1), array.ndim)
        bias = None if bias is None else bias * after.reshape(-1)
    return Stored(array, bias)


def _scales(weights: Weights, array: Array) -> Array:
    others = tuple(axis for axis in range(array.ndim) if axis != weights.axis)
    peaks = np.maximum(array.max(others), -array.min(others))
    if not np.isfinite(peaks).all():
        raise InputError(f"{weights.name!r} cannot be quantised: it holds NaN or infinity")
    return np.asarray(np.maximum(peaks / 127, _LEAST_SCALE), np.float32)


def _levels(weights: Weights, array: Array, scales: Array) -> Array:
    steps = np.rint(array / _along(weights.axis, scales, array.ndim))
    return np.asarray(np.clip(steps, -127, 127), np.int8, order="C")


def rounded_table(weights: Weights) -> Stored:
    scales = _scales(weights, weights.array)
    return Stored(_levels(weights, weights.array, scales), None, scales)


def rounded_layer(
    layer: Step, floats: Stored, means: Array, peaks: Array, x: Grid, y: Grid | None
) -> Stored:
    """`means` and `peaks` are those of the input's channels."""
    assert layer.product is not None
    (weights,), bias = layer.weights, floats.bias
    scales = _scales(weights, floats.weights)
    if (is_silent := peaks < x.scale / 2).any():
        # Their weights are often enormous, and would leave no levels for those that matter.
        grouped = np.abs(by_group(layer, floats.weights, peaks.size)).max(3)
        heard = np.where(is_silent.reshape(len(grouped), 1, -1), 0, grouped).max(2).reshape(-1)
        scales = np.where(
            heard > 0, np.clip(_SILENT_ROOM * heard / 127, _LEAST_SCALE, scales), scales
        )
    if y is not None:
        least, most = (each * y.scale / x.scale for each in (_LEAST_RESCALING, _MOST_RESCALING))
        scales = np.clip(scales, np.float32(least), np.float32(most))
    if bias is not None:
        scales = np.maximum(scales, np.abs(bias) / np.float32(x.scale) / _BIAS_ROOM)
    levels = _levels(weights, floats.weights, scales)
    if bias is not None and not layer.product.is_transposed:
        # Rounding shifts each output's mean, most of all after a ReLU. The bias shifts it back.
        errors = floats.weights - levels * _along(weights.axis, scales, levels.ndim)
        grouped = by_group(layer, errors, means.size)
        shifts = np.einsum("goit,gi->go", grouped, means.reshape(len(grouped), -1))
        room = scales.astype(np.float64) * x.scale * 1.5 * _BIAS_ROOM
        bias = np.clip(bias + shifts.reshape(-1), -room, room).astype(np.float32)
    return Stored(levels, bias, scales)
