"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shohin.ir.core import Node, Primitive, TensorType, Value, apply, full
from shohin.ir.dtypes import BOOL, INT32, INT64, extremes, is_float
from shohin.ir.elementwise import FUNCTIONS, cast, elementwise, where, widen
from shohin.ir.extents import same
from shohin.ir.indexing import arange
from shohin.ir.movement import along_axis, broadcast, flip, move_axis, reshape
from shohin.ir.shapes import normal_axis, require
from shohin.specs import Array, DType, Shape

Axes = int | Sequence[int] | None


def identity(function: str, dtype: DType) -> float:
    """The element that `function` ("add", "multiply", "maximum" or "minimum") leaves others at."""
    lowest, highest = extremes(dtype)
    return {"add": 0, "multiply": 1, "maximum": lowest, "minimum": highest}[function]


def _ufunc(function: str) -> np.ufunc:
    meaning = FUNCTIONS[function].meaning
    assert isinstance(meaning, np.ufunc)
    return meaning


@dataclass(frozen=True)
class Reduce(Primitive):
    """Fold `axes` with a scalar function, keeping them as axes of one element."""

    function: str
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in FUNCTIONS[self.function].kinds, f"cannot reduce {x.dtype}")
        return TensorType(_kept(x.shape, self.axes), x.dtype)

    def evaluate(self, x: Array) -> Array:
        exact = np.float64 if is_float(x.dtype) else x.dtype
        total = _ufunc(self.function).reduce(x, self.axes, exact, keepdims=True)
        return np.asarray(total).astype(x.dtype)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        (x,) = node.inputs
        if self.function == "add":
            return broadcast(cotangent, x.shape)
        if self.function == "multiply":
            # The product of the others, found without dividing by zero.
            zero = elementwise("equal", x, 0)
            nonzero = where(zero, 1, x)
            zeros = reduce_sum(cast(zero, x.dtype), self.axes, keep=True) - cast(zero, x.dtype)
            others = reduce("multiply", nonzero, self.axes, keep=True) / nonzero
            return where(zeros > 0, 0, others * cotangent)
        winners = cast(elementwise("equal", x, node.output), x.dtype)
        return winners * (cotangent / reduce_sum(winners, self.axes, keep=True))

    def stacked(self, size: int) -> Primitive:
        return Reduce(self.function, tuple(axis + 1 for axis in self.axes))

    def in_order(self, order: tuple[int, ...]) -> Primitive:
        return Reduce(self.function, tuple(sorted(order[axis] for axis in self.axes)))

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis in self.axes else axis


@dataclass(frozen=True)
class Cumulative(Primitive):
    """The inclusive running sum ("add") or product ("multiply") along one axis."""

    function: str
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype != BOOL, "cannot accumulate bool")
        return x

    def evaluate(self, x: Array) -> Array:
        return _ufunc(self.function).accumulate(x, self.axis, x.dtype)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        if self.function == "add":
            return cumulative("add", cotangent, self.axis, reverse=True)
        # Only the first zero along the axis, and what comes before it, has a gradient.
        (x,) = node.inputs
        zero = elementwise("equal", x, 0)
        zeros = cumulative("add", cast(zero, x.dtype), self.axis)
        first = zero & elementwise("equal", zeros, 1)
        past = cumulative("multiply", where(first, 1, x), self.axis)
        at_first = cumulative("add", cotangent * past, self.axis, reverse=True)
        before = cumulative("add", cotangent * node.output, self.axis, reverse=True)
        return where(first, at_first, where(zeros > 0, 0, before / where(zero, 1, x)))

    def stacked(self, size: int) -> Primitive:
        return Cumulative(self.function, self.axis + 1)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class Argsort(Primitive):
    """The stable sorting order of the last axis. NaN counts as the largest value."""

    descending: bool

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(x.shape, INT64)

    def evaluate(self, x: Array) -> Array:
        if not self.descending:
            return np.argsort(x, -1, kind="stable").astype(np.int64)
        backwards = np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]
        return np.asarray(x.shape[-1] - 1 - backwards, np.int64)

    def stacked(self, size: int) -> Primitive:
        return self

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return axis if axis < node.output.rank - 1 else None


def _kept(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else extent for axis, extent in enumerate(shape))


def normal_axes(axes: Axes, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    listed = [axes] if isinstance(axes, int) else axes
    return tuple(sorted({normal_axis(axis, rank) for axis in listed}))


def reduce(function: str, x: Value, axes: Axes = None, keep: bool = False) -> Value:
    """Fold `axes` (all of them for None) with "add", "multiply", "maximum" or "minimum"."""
    axes = normal_axes(axes, x.rank)
    wide = widen(x)
    if x.size == 0:
        wide = full(_kept(x.shape, axes), identity(function, wide.dtype), wide.dtype)
    elif long_axes := tuple(axis for axis in axes if not same(x.shape[axis], 1)):
        wide = apply(Reduce(function, long_axes), wide)
    result = cast(wide, x.dtype)
    if keep:
        return result
    return reshape(result, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def reduce_sum(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return reduce("add", x, axes, keep)


def reduce_max(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return reduce("maximum", x, axes, keep)


def reduce_min(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    return reduce("minimum", x, axes, keep)


def reduce_mean(x: Value, axes: Axes = None, keep: bool = False) -> Value:
    count = math.prod(x.shape[axis] for axis in normal_axes(axes, x.rank))
    wide = widen(x) if is_float(x.dtype) else cast(x, INT64)
    return cast(reduce_sum(wide, axes, keep) / count, x.dtype)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo broadcasting from `shape`, which has the same rank."""
    axes = [axis for axis, extent in enumerate(shape) if same(extent, 1)]
    return broadcast(reduce_sum(x, axes, keep=True), shape)


def arg_extreme(
    function: str, x: Value, axis: int, keep: bool = False, last: bool = False
) -> Value:
    """The int64 position of the first (or last) "maximum" or "minimum". NaN wins, as in NumPy."""
    axis = normal_axis(axis, x.rank)
    extent = x.shape[axis]
    require(extent > 0, f"an empty axis has no {function}")
    wins = elementwise("equal", x, reduce(function, x, axis, keep=True))
    if is_float(x.dtype):
        wins = wins | elementwise("not_equal", x, x)
    positions = along_axis(arange(extent, INT32), axis, x.rank)
    if last:
        return cast(reduce_max(where(wins, positions, 0), axis, keep), INT64)
    return cast(reduce_min(where(wins, positions, extent - 1), axis, keep), INT64)


def cumulative(function: str, x: Value, axis: int, reverse: bool = False) -> Value:
    axis = normal_axis(axis, x.rank)
    if reverse:
        return flip(cumulative(function, flip(x, axis), axis), axis)
    return cast(apply(Cumulative(function, axis), widen(x)), x.dtype)


def argsort(x: Value, axis: int = -1, descending: bool = False) -> Value:
    return move_axis(apply(Argsort(descending), move_axis(widen(x), axis, -1)), -1, axis)
