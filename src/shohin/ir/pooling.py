"""Pooling of channels-last tensors. Padding never takes part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from shohin.ir.core import Node, Primitive, TensorType, Value, apply, constant
from shohin.ir.dtypes import INT32, INT64, extremes, is_float
from shohin.ir.elementwise import cast, elementwise, widen
from shohin.ir.extents import holds_extents
from shohin.ir.indexing import arange, gather
from shohin.ir.movement import along_axis, expand_axis, reshape
from shohin.ir.reduction import reduce_sum
from shohin.ir.shapes import require
from shohin.ir.window import Window
from shohin.runtime import limits
from shohin.specs import Array

_TABLE_BYTES = 32  # What NumPy holds at once for each window that it counts.


@dataclass(frozen=True)
class Pool(Primitive):
    """Each window's sum ("add"), "maximum", or the row-major tap number of the "winner".

    The maximum starts from the type's lowest value and only a greater cell replaces it, so ties
    go to the first cell and NaN is skipped. If no cell is greater, the winner is the first cell
    inside the input, or -1 in a window of padding alone.
    """

    function: str
    window: Window

    def infer(self, x: TensorType) -> TensorType:
        require(
            x.shape[1:-1] == self.window.inputs and x.dtype.kind in "fiu",
            f"cannot pool {x} over {list(self.window.inputs)}",
        )
        shape = (x.shape[0], *self.window.outputs, x.shape[-1])
        return TensorType(shape, INT32 if self.function == "winner" else x.dtype)

    def evaluate(self, x: Array) -> Array:
        shape = (len(x), *self.window.outputs, x.shape[-1])
        y = np.full(shape, 0 if self.function == "add" else extremes(x.dtype)[0], x.dtype)
        winners = np.full(shape, -1, np.int32)
        for tap, source, target in self.window.taps():
            if self.function == "add":
                y[target] += x[source]
                continue
            greater = x[source] > y[target]
            y[target] = np.where(greater, x[source], y[target])
            number = np.ravel_multi_index(tap, self.window.size)
            winners[target] = np.where(greater | (winners[target] < 0), number, winners[target])
        return winners if self.function == "winner" else y

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        if self.function == "add":
            return apply(PoolGradient(self.window), cotangent)
        winners = apply(Pool("winner", self.window), node.inputs[0])
        return apply(PoolGradient(self.window), cotangent, winners)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return 0 if position == axis == 0 else None


@dataclass(frozen=True)
class PoolGradient(Primitive):
    """Add each output's cotangent to every cell of its window or, given winners, to the winner."""

    window: Window

    def infer(self, y: TensorType, *winners: TensorType) -> TensorType:
        return TensorType((y.shape[0], *self.window.inputs, y.shape[-1]), y.dtype)

    def evaluate(self, y: Array, *winners: Array) -> Array:
        x = np.zeros((len(y), *self.window.inputs, y.shape[-1]), y.dtype)
        for tap, source, target in self.window.taps():
            number = np.ravel_multi_index(tap, self.window.size)
            x[source] += (
                np.where(winners[0][target] == number, y[target], 0) if winners else y[target]
            )
        return x


def max_pool(x: Value, window: Window) -> Value:
    return cast(apply(Pool("maximum", window), widen(x)), x.dtype)


def max_pool_positions(x: Value, window: Window) -> list[Value]:
    """Each winner's int64 coordinate on every spatial axis; zeros for a window of padding alone."""
    winners = cast(apply(Pool("winner", window), widen(x)), INT64)
    inside = cast(winners >= 0, INT64)
    taps = np.indices(window.size, np.int64).reshape(len(window.axes), -1)
    positions = []
    for number, axis in enumerate(window.axes):
        starts = arange(axis.outputs) * axis.stride - axis.before
        starts = reshape(starts, (axis.outputs, *[1] * (len(window.axes) - number)))
        offsets = gather(constant(taps[number] * axis.dilation), winners, check=False)
        positions.append((offsets + starts) * inside)
    return positions


def sum_pool(x: Value, window: Window) -> Value:
    return cast(apply(Pool("add", window), widen(x)), x.dtype)


def window_counts(window: Window, counted_pads: Sequence[tuple[int, int]] | None = None) -> Array:
    """How many cells of each window lie in the input or its `counted_pads`: [outputs..., 1]."""
    limits.require(_TABLE_BYTES * math.prod(window.outputs), "the table of window sizes")
    counts = []
    pads = counted_pads or [(0, 0)] * len(window.axes)
    for axis, (before, after) in zip(window.axes, pads, strict=True):
        starts = np.arange(axis.outputs) * axis.stride - axis.before
        # The first tap at or past each end of what is counted.
        first, stop = (-((starts - end) // axis.dilation) for end in (-before, axis.inputs + after))
        counts.append(np.maximum(np.minimum(stop, axis.size) - np.maximum(first, 0), 0))
    return np.asarray(reduce(np.multiply.outer, counts))[..., None]


def _free_counts(window: Window, counted_pads: Sequence[tuple[int, int]] | None) -> Value:
    """`window_counts`, as each call computes them."""
    counts, pads = constant(1, INT64), counted_pads or [(0, 0)] * len(window.axes)
    for number, (axis, (before, after)) in enumerate(zip(window.axes, pads, strict=True)):
        if not replace(
            axis, inputs=axis.inputs + before + after, before=axis.before - before
        ).is_padded:
            counts = counts * axis.size
            continue
        starts = expand_axis(arange(axis.outputs) * axis.stride - axis.before, 1)
        cells = starts + arange(axis.size) * axis.dilation
        inside = cast((cells >= -before) & (cells < axis.inputs + after), INT64)
        counts = counts * along_axis(reduce_sum(inside, 1), number, len(window.axes) + 1)
    return counts


def average_pool(
    x: Value, window: Window, counted_pads: Sequence[tuple[int, int]] | None = None
) -> Value:
    """The mean of floats. Padding counts towards the divisor only as far as `counted_pads`."""
    require(is_float(x.dtype), f"cannot average {x.dtype}")
    total = sum_pool(widen(x), window)
    if holds_extents(window):
        divisors = elementwise("maximum", _free_counts(window, counted_pads), 1)
        return cast(total / cast(divisors, total.dtype), x.dtype)
    counts = np.maximum(window_counts(window, counted_pads), 1)
    if counts.size and np.all(counts == counts.flat[0]):
        counts = counts.flat[0]
    return cast(total / constant(counts, total.dtype), x.dtype)
