"""Reading and writing at computed positions.

`Gather` and `Scatter` clamp their indices, so they never leave their buffers. The builder
functions put a `CheckIndex` in front, which turns an index out of range into an InputError.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shohin.errors import InputError
from shohin.ir.core import (
    Node,
    Pointwise,
    Primitive,
    TensorType,
    Value,
    apply,
    apply_many,
    constant,
    full,
    zeros_like,
)
from shohin.ir.dtypes import BOOL, FLOAT32, INT64, is_integer
from shohin.ir.elementwise import FUNCTIONS, cast, elementwise, iota, where, widen
from shohin.ir.extents import is_free
from shohin.ir.movement import along_axis, broadcast, reshape, slice_axis
from shohin.ir.shapes import normal_axis, replaced, require
from shohin.specs import Array, DType, Shape


@dataclass(frozen=True)
class CheckIndex(Pointwise):
    """Fail unless -extent <= index < extent. Negative indices come out counted from the end."""

    extent: int

    @property
    def complaint(self) -> str:
        if is_free(self.extent):
            return "an index is out of range for an axis whose length depends on the inputs"
        return f"an index is out of range: expected {-self.extent} to {self.extent - 1}"

    def infer(self, indices: TensorType) -> TensorType:
        assert indices.dtype == INT64
        return indices

    def evaluate(self, indices: Array) -> Array:
        if np.any((indices < -self.extent) | (indices >= self.extent)):
            raise InputError(self.complaint)
        return np.where(indices < 0, indices + self.extent, indices)


@dataclass(frozen=True)
class Gather(Primitive):
    """numpy.take, for a vector of indices."""

    axis: int

    def infer(self, x: TensorType, indices: TensorType) -> TensorType:
        assert indices.dtype == INT64 and len(indices.shape) == 1
        require(x.shape[self.axis] or not indices.size, "cannot index an empty axis")
        return TensorType(replaced(x.shape, self.axis, indices.size), x.dtype)

    def evaluate(self, x: Array, indices: Array) -> Array:
        return np.take(x, indices, self.axis, mode="clip")

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        x, indices = node.inputs
        return _scatter(widen(zeros_like(x)), indices, cotangent, self.axis, "add")

    def in_order(self, order: tuple[int, ...]) -> Primitive:
        return Gather(order[self.axis])

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        if position == 1:
            return self.axis
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class Scatter(Primitive):
    """A copy of x with slices along `axis` updated, one index after another.

    `function` combines the old slice with the update. With "replace", the last update wins.
    """

    axis: int
    function: str

    def infer(self, x: TensorType, indices: TensorType, updates: TensorType) -> TensorType:
        assert indices.dtype == INT64 and len(indices.shape) == 1
        expected = TensorType(replaced(x.shape, self.axis, indices.size), x.dtype)
        require(updates == expected, f"expected updates of {expected}, found {updates}")
        return x

    def evaluate(self, x: Array, indices: Array, updates: Array) -> Array:
        result = np.array(x)
        target, source = np.moveaxis(result, self.axis, 0), np.moveaxis(updates, self.axis, 0)
        for index, update in zip(np.clip(indices, 0, len(target) - 1), source, strict=True):
            if self.function == "replace":
                target[index] = update
            else:
                target[index] = FUNCTIONS[self.function].meaning(target[index], update)
        return result

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        x, indices, updates = node.inputs

        def pick(whole: Value) -> Value:
            return apply(Gather(self.axis), whole, indices)

        def combine(whole: Value, parts: Value, function: str) -> Value:
            return _scatter(whole, indices, parts, self.axis, function)

        if self.function == "add":
            return pick(cotangent) if position else cotangent
        if self.function == "subtract":
            return -pick(cotangent) if position else cotangent
        if self.function == "replace":
            if position == 0:
                return combine(cotangent, widen(zeros_like(updates)), "replace")
            turns = arange(indices.size)
            last = _scatter(full([x.shape[self.axis]], 0, INT64), indices, turns, 0, "replace")
            won = elementwise("equal", apply(Gather(0), last, indices), turns)
            return where(along_axis(won, self.axis, x.rank), pick(cotangent), 0)
        if self.function == "multiply":
            if position == 0:
                return combine(cotangent, updates, "multiply")
            zero = elementwise("equal", updates, 0)
            nonzero, counted = where(zero, 1, updates), cast(zero, x.dtype)
            other_zeros = pick(combine(zeros_like(x), counted, "add")) - counted
            others = pick(combine(x * cotangent, nonzero, "multiply")) / nonzero
            return where(other_zeros > 0, 0, others)
        kept = cast(elementwise("equal", x, node.output), x.dtype)
        winners = cast(elementwise("equal", updates, pick(node.output)), x.dtype)
        share = cotangent / combine(kept, winners, "add")
        return winners * pick(share) if position else kept * share


@dataclass(frozen=True)
class Compact(Primitive):
    """The positions of a bool vector's true elements, followed by zeros; and their count."""

    def infer(self, mask: TensorType) -> list[TensorType]:
        assert mask.dtype == BOOL and len(mask.shape) == 1
        return [TensorType(mask.shape, INT64), TensorType((), INT64)]

    def evaluate(self, mask: Array) -> list[Array]:
        found = np.flatnonzero(mask).astype(np.int64)
        return [np.pad(found, (0, mask.size - found.size)), np.asarray(found.size, np.int64)]


@dataclass(frozen=True)
class Suppress(Primitive):
    """Greedy non-maximum suppression, giving a mask [rows, n] of the boxes that are kept.

    Takes boxes [rows, n, 4] as (low y, low x, high y, high x), best first; a mask [rows, n] of
    the candidates; the overlap (intersection over union) above which a box is dropped; and the
    most boxes that a row keeps.
    """

    def infer(
        self, boxes: TensorType, candidates: TensorType, overlap: TensorType, limit: TensorType
    ) -> TensorType:
        require(
            boxes == TensorType((*candidates.shape, 4), FLOAT32) and len(candidates.shape) == 2,
            f"boxes {boxes} do not go with candidates {candidates}",
        )
        assert (overlap, limit) == (TensorType((), FLOAT32), TensorType((), INT64))
        return candidates

    def evaluate(self, boxes: Array, candidates: Array, overlap: Array, limit: Array) -> Array:
        kept = np.zeros(candidates.shape, bool)
        areas = np.prod(boxes[..., 2:] - boxes[..., :2], -1)
        for row, index in zip(*np.nonzero(candidates), strict=True):
            box, others = boxes[row, index], boxes[row, kept[row]]
            sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
            shared = np.prod(np.maximum(sides, 0), -1)
            ratios = shared / (areas[row, index] + areas[row, kept[row]] - shared)
            kept[row, index] = len(others) < limit and not np.any(ratios > overlap)
        return kept


def arange(count: int, dtype: DType = INT64) -> Value:
    """0, 1, 2 and so on: a constant, unless the count is free."""
    return cast(iota([count]), dtype) if is_free(count) else constant(np.arange(count), dtype)


def _scatter(x: Value, indices: Value, updates: Value, axis: int, function: str) -> Value:
    if updates.size == 0:
        return x
    if function == "replace":
        return apply(Scatter(axis, function), x, indices, updates)
    if x.dtype == BOOL:
        function = {"add": "or", "multiply": "and", "subtract": "xor"}.get(function, function)
    return cast(apply(Scatter(axis, function), widen(x), indices, widen(updates)), x.dtype)


def check_index(indices: Value, extent: int) -> Value:
    require(is_integer(indices.dtype), f"indices must be integers, not {indices.dtype}")
    return apply(CheckIndex(extent), cast(indices, INT64))


def gather(x: Value, indices: Value, axis: int = 0, check: bool = True) -> Value:
    """numpy.take. Without `check`, the indices are clamped to the axis."""
    axis = normal_axis(axis, x.rank)
    flat = reshape(check_index(indices, x.shape[axis]) if check else indices, [indices.size])
    taken = apply(Gather(axis), x, cast(flat, INT64))
    return reshape(taken, replaced(x.shape, axis, *indices.shape))


def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    axis: int = 0,
    function: str = "replace",
    check: bool = True,
) -> Value:
    """The adjoint of gather. `function`: replace, add, subtract, multiply, maximum or minimum."""
    axis = normal_axis(axis, x.rank)
    expected = TensorType(replaced(x.shape, axis, *indices.shape), x.dtype)
    require(updates.type == expected, f"expected updates of {expected}, found {updates.type}")
    flat = reshape(check_index(indices, x.shape[axis]) if check else indices, [indices.size])
    slices = reshape(updates, replaced(x.shape, axis, indices.size))
    return _scatter(x, cast(flat, INT64), slices, axis, function)


def _flat_positions(shape: Shape, coordinates: Sequence[Value], result: Shape) -> Value:
    total = full((1,) * len(result), 0, INT64)
    for axis, coordinate in enumerate(coordinates):
        total = total + coordinate * math.prod(shape[axis + 1 :])
    return broadcast(total, result)


def _counting(shape: Shape, axis: int) -> Value:
    return along_axis(arange(shape[axis]), axis, len(shape))


def _element_positions(x: Value, indices: Value, axis: int) -> Value:
    axis = normal_axis(axis, x.rank)
    others = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=False)
    require(
        indices.rank == x.rank and all(part <= whole for part, whole in others),
        f"indices {list(indices.shape)} do not fit data {list(x.shape)}",
    )
    coordinates = [_counting(indices.shape, each) for each in range(x.rank)]
    coordinates[axis] = check_index(indices, x.shape[axis])
    return _flat_positions(x.shape, coordinates, indices.shape)


def gather_elements(x: Value, indices: Value, axis: int) -> Value:
    """numpy.take_along_axis, without broadcasting."""
    return gather(reshape(x, [x.size]), _element_positions(x, indices, axis), check=False)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, function: str = "replace"
) -> Value:
    positions = _element_positions(x, indices, axis)
    return reshape(scatter(reshape(x, [x.size]), positions, updates, 0, function, False), x.shape)


def _rows_and_positions(x: Value, indices: Value, batch_axes: int) -> tuple[Value, Value]:
    require(
        0 <= batch_axes < indices.rank
        and batch_axes + indices.shape[-1] <= x.rank
        and indices.shape[:batch_axes] == x.shape[:batch_axes],
        f"indices {list(indices.shape)} do not fit data {list(x.shape)}",
    )
    outer, depth = indices.shape[:-1], batch_axes + indices.shape[-1]
    coordinates = [_counting(outer, axis) for axis in range(batch_axes)]
    for column, extent in enumerate(x.shape[batch_axes:depth]):
        part = reshape(slice_axis(indices, -1, column, column + 1), outer)
        coordinates.append(check_index(part, extent))
    rows = reshape(x, (math.prod(x.shape[:depth]), *x.shape[depth:]))
    return rows, _flat_positions(x.shape[:depth], coordinates, outer)


def gather_nd(x: Value, indices: Value, batch_axes: int = 0) -> Value:
    """The last axis of `indices` holds coordinates on the axes that follow the batch axes."""
    return gather(*_rows_and_positions(x, indices, batch_axes), check=False)


def scatter_nd(x: Value, indices: Value, updates: Value, function: str = "replace") -> Value:
    rows, positions = _rows_and_positions(x, indices, 0)
    return reshape(scatter(rows, positions, updates, 0, function, check=False), x.shape)


def compact(mask: Value) -> tuple[Value, Value]:
    """See Compact. Slice the positions at `known(count)`."""
    positions, count = apply_many(Compact(), reshape(mask, [mask.size]))
    return positions, count


def suppress(boxes: Value, candidates: Value, overlap: Value, limit: Value) -> Value:
    scalars = reshape(cast(overlap, FLOAT32), ()), reshape(cast(limit, INT64), ())
    return apply(Suppress(), cast(boxes, FLOAT32), candidates, *scalars)
