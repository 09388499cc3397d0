"""Primitives that move elements without computing."""

from __future__ import annotations

import builtins
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shohin.ir.core import AlongAxis, Node, Primitive, TensorType, Value, apply, full
from shohin.ir.extents import as_extent, is_free, same
from shohin.ir.shapes import broadcast_shape, normal_axis, replaced, require
from shohin.specs import Array, Shape


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(
            math.prod(self.shape) == x.size, f"cannot reshape {list(x.shape)} to {list(self.shape)}"
        )
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return reshape(cotangent, node.inputs[0].shape)

    def stacked(self, size: int) -> Primitive:
        return Reshape((size, *self.shape))


@dataclass(frozen=True)
class Transpose(Primitive):
    order: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(tuple(x.shape[axis] for axis in self.order), x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.order)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return transpose(cotangent, inverse_order(self.order))

    def stacked(self, size: int) -> Primitive:
        return Transpose((0, *(axis + 1 for axis in self.order)))

    def result_axis(self, node: Node, position: int, axis: int) -> int:
        return self.order.index(axis)


@dataclass(frozen=True)
class Broadcast(Primitive):
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(
            len(x.shape) == len(self.shape) and broadcast_shape(x.shape, self.shape) == self.shape,
            f"cannot broadcast {list(x.shape)} to {list(self.shape)}",
        )
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return cotangent

    def stacked(self, size: int) -> Primitive:
        return Broadcast((size, *self.shape))

    def result_axis(self, node: Node, position: int, axis: int) -> int:
        return axis


def _lattice(starts: Shape, steps: Shape, counts: Shape) -> tuple[builtins.slice, ...]:
    return tuple(
        builtins.slice(start, stop if (stop := start + step * count) >= 0 else None, step)
        for start, step, count in zip(starts, steps, counts, strict=True)
    )


def _require_inside(starts: Shape, steps: Shape, counts: Shape, whole: Shape) -> None:
    require(len(starts) == len(steps) == len(counts) == len(whole), "a slice has the wrong rank")
    for start, step, count, extent in zip(starts, steps, counts, whole, strict=True):
        require(
            same(count, 0)
            or (step and 0 <= start < extent and 0 <= start + step * (count - 1) < extent),
            f"{count} elements from {start} in steps of {step} leave an axis of {extent}",
        )


@dataclass(frozen=True)
class _Lattice(Primitive):
    starts: Shape
    steps: Shape
    shape: Shape

    def stacked(self, size: int) -> Primitive:
        starts, steps = (0, *self.starts), (1, *self.steps)
        return replace(self, starts=starts, steps=steps, shape=(size, *self.shape))

    def in_order(self, order: tuple[int, ...]) -> Primitive:
        starts, steps, shape = (
            tuple(each[axis] for axis in inverse_order(order))
            for each in (self.starts, self.steps, self.shape)
        )
        return replace(self, starts=starts, steps=steps, shape=shape)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        whole = same(self.shape[axis], node.inputs[0].shape[axis]) and self.steps[axis] == 1
        return axis if whole else None


@dataclass(frozen=True)
class Slice(_Lattice):
    """y[i] = x[starts + i * steps]. Steps may be negative."""

    def infer(self, x: TensorType) -> TensorType:
        _require_inside(self.starts, self.steps, self.shape, x.shape)
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return x[_lattice(self.starts, self.steps, self.shape)]

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return apply(Pad(self.starts, self.steps, node.inputs[0].shape), cotangent)


@dataclass(frozen=True)
class Pad(_Lattice):
    """y[starts + i * steps] = x[i], and `fill` elsewhere: the adjoint of Slice."""

    fill: float = 0

    def infer(self, x: TensorType) -> TensorType:
        _require_inside(self.starts, self.steps, x.shape, self.shape)
        return TensorType(self.shape, x.dtype)

    def evaluate(self, x: Array) -> Array:
        result = np.full(self.shape, self.fill, x.dtype)
        result[_lattice(self.starts, self.steps, x.shape)] = x
        return result

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return apply(Slice(self.starts, self.steps, node.inputs[0].shape), cotangent)


@dataclass(frozen=True)
class Concat(AlongAxis):
    def infer(self, *parts: TensorType) -> TensorType:
        return _joined(parts, self.axis)

    def evaluate(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> Sequence[Value | None]:
        (cotangent,) = cotangents
        assert cotangent is not None
        return split(cotangent, self.axis, [part.shape[self.axis] for part in node.inputs])


@dataclass(frozen=True, eq=False)
class Barrier(Primitive):
    """The identity. Work that depends on it is neither shared with earlier work nor moved there."""

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        return x


def _joined(parts: Sequence[TensorType], axis: int) -> TensorType:
    first = parts[0]
    for part in parts:
        require(
            part.dtype == first.dtype
            and len(part.shape) == len(first.shape)
            and replaced(part.shape, axis) == replaced(first.shape, axis),
            f"cannot join {first} and {part} along axis {axis}",
        )
    total = sum(part.shape[axis] for part in parts)
    return TensorType(replaced(first.shape, axis, total), first.dtype)


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    """One extent may be -1."""
    target = tuple(map(as_extent, shape))
    open_axes = [axis for axis, extent in enumerate(target) if extent < 0 and extent == -1]
    if len(open_axes) == 1:
        rest = math.prod(replaced(target, open_axes[0]))
        require(
            rest > 0 and x.size % rest == 0, f"cannot reshape {list(x.shape)} to {list(target)}"
        )
        target = replaced(target, open_axes[0], x.size // rest)
    if isinstance(x.operation, Reshape):
        x = x.node.inputs[0]
    return x if same(target, x.shape) else apply(Reshape(target), x)


def transpose(x: Value, order: Sequence[int]) -> Value:
    axes = tuple(normal_axis(axis, x.rank) for axis in order)
    require(sorted(axes) == list(range(x.rank)), f"{list(order)} is no order of {x.rank} axes")
    if isinstance(x.operation, Transpose):
        axes = tuple(x.operation.order[axis] for axis in axes)
        x = x.node.inputs[0]
    return x if axes == tuple(range(x.rank)) else apply(Transpose(axes), x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
    return transpose(x, order)


def with_rank(x: Value, rank: int) -> Value:
    """Add leading axes of one element."""
    return x if x.rank >= rank else reshape(x, (1,) * (rank - x.rank) + x.shape)


def expand_axis(x: Value, axis: int) -> Value:
    axis = normal_axis(axis, x.rank + 1)
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def along_axis(vector: Value, axis: int, rank: int) -> Value:
    """Shape a vector so that it broadcasts along one axis of a tensor of this rank."""
    return reshape(vector, replaced((1,) * rank, normal_axis(axis, rank), vector.size))


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    target = tuple(map(as_extent, shape))
    x = with_rank(x, len(target))
    return x if same(x.shape, target) else apply(Broadcast(target), x)


def slice_lattice(part: builtins.slice, extent: int) -> tuple[int, int, int]:
    """The start, step and count of `range(extent)[part]`, of which any but the step may be free."""
    if not is_free(extent, part.start, part.stop):
        chosen = range(extent)[part]
        return chosen.start, chosen.step if len(chosen) > 1 else 1, len(chosen)
    step = 1 if part.step is None else int(part.step)
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clamped(index: int | None, default: int) -> int:
        if index is None:
            return default
        index = as_extent(index)
        if index >= 0:
            return index if index <= high else high
        return index + extent if index + extent >= low else low

    first, last = (low, high) if step > 0 else (high, low)
    start, stop = clamped(part.start, first), clamped(part.stop, last)
    count = -((start - stop) // step)
    return start, 1 if same(count, 1) else step, count if count > 0 else 0


def slice(x: Value, slices: Sequence[builtins.slice]) -> Value:
    """x[slices], by Python's rules. Missing trailing axes are taken whole."""
    require(len(slices) <= x.rank, f"{len(slices)} slices of a tensor of rank {x.rank}")
    require(all(each.step != 0 for each in slices), "a slice's step is zero")
    parts = [*slices, *[builtins.slice(None)] * (x.rank - len(slices))]
    lattices = list(map(slice_lattice, parts, x.shape))
    starts, steps, shape = (tuple(each[part] for each in lattices) for part in range(3))
    if same(shape, x.shape) and all(step == 1 for step in steps):
        return x
    return apply(Slice(starts, steps, shape), x)


def slice_axis(x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
    whole = [builtins.slice(None)] * normal_axis(axis, x.rank)
    return slice(x, [*whole, builtins.slice(start, stop, step)])


def flip(x: Value, axis: int) -> Value:
    return slice_axis(x, axis, None, None, -1)


def split(x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    extent = x.shape[normal_axis(axis, x.rank)]
    require(
        sum(sizes) == extent and all(size >= 0 for size in sizes),
        f"cannot split an axis of {extent} into {list(sizes)}",
    )
    stops = itertools.accumulate(sizes)
    return [slice_axis(x, axis, stop - size, stop) for size, stop in zip(sizes, stops, strict=True)]


def pad_constant(x: Value, pads: Sequence[tuple[int, int]], fill: float = 0) -> Value:
    """Pad each axis by (before, after). Negative amounts crop."""
    require(len(pads) == x.rank, f"{len(pads)} pairs of pads for a tensor of rank {x.rank}")
    pairs = zip(pads, x.shape, strict=True)
    triples = [(as_extent(low), as_extent(high), extent) for (low, high), extent in pairs]
    shape = tuple(low + extent + high for low, high, extent in triples)
    kept = [
        builtins.slice(0 if low >= 0 else -low, None if high >= 0 else high)
        for low, high, _ in triples
    ]
    x = slice(x, kept)
    if x.size == 0:
        return full(shape, fill, x.dtype)
    starts = tuple(low if low >= 0 else 0 for low, _, _ in triples)
    return x if same(shape, x.shape) else apply(Pad(starts, (1,) * x.rank, shape, fill), x)


def concat(parts: Sequence[Value], axis: int) -> Value:
    require(parts, "nothing to concatenate")
    axis = normal_axis(axis, parts[0].rank)
    joined = _joined([part.type for part in parts], axis)
    filled = [part for part in parts if part.size]
    if not filled:
        return full(joined.shape, 0, joined.dtype)
    return filled[0] if len(filled) == 1 else apply(Concat(axis), *filled)


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    return concat([expand_axis(part, axis) for part in parts], axis)


def tile(x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) == x.rank, f"{len(repeats)} repeats for a tensor of rank {x.rank}")
    pairs = list(zip(repeats, x.shape, strict=True))
    spread = reshape(x, [each for extent in x.shape for each in (1, extent)])
    repeated = broadcast(spread, [each for pair in pairs for each in pair])
    return reshape(repeated, [count * extent for count, extent in pairs])
