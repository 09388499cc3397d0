"""The map: a formula at every position of some strided views. Copies and transposes are maps.

The views are brought to one shape. One axis runs along the vector lanes, one is the middle loop,
and the rest are flattened. Where a view is contiguous along the middle axis instead of the lanes,
square blocks are transposed in registers. Tails use narrower vectors, or masks. A store may share a
load's buffer if their layouts are equal. No scratch. Tasks are ranges of blocks of the two loops.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shohin.backend.codegen.function import Function, dot, smaller, unravel
from shohin.backend.codegen.instructions import interleave, transpose_square
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels import layout
from shohin.backend.kernels.formula import Formula, Place
from shohin.backend.kernels.kernel import Kernel, divide_up, even_size, scaled, share
from shohin.ir.extents import is_free, nominal, typical
from shohin.specs import DType

_BLOCK_ELEMENTS = 4096  # Of one item of work: well inside the first-level cache.
_CYCLES_PER_ACCESS = 3  # For each vector read or written: the pace of the outer caches.


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # One for each operand.


def _length(axis: Axis) -> int:
    """What to plan for. A free axis is taken to fill vectors and blocks."""
    return max(nominal(axis.extent), 64) if is_free(axis.extent) else axis.extent


def common_axes(formula: Formula, extents: Sequence[int]) -> list[Axis]:
    """The formula's operands over one shape, which is at least as fine as `extents`."""
    layouts = [each.runs for each in formula.operands]
    shape = layout.common_shape([*layouts, [(extent, 0) for extent in extents]])
    assert shape is not None
    columns = [layout.strides(runs, shape) or () for runs in layouts]
    return [
        Axis(extent, tuple(each[axis] for each in columns)) for axis, extent in enumerate(shape)
    ]


def moved(places: Sequence[Place], axes: Sequence[Axis], position: Sequence[Index]) -> list[Place]:
    return [
        place + dot(position, [axis.strides[number] for axis in axes])
        for number, place in enumerate(places)
    ]


def _block(axis: Axis, largest: int, multiple: int) -> int:
    if is_free(axis.extent):
        return max(largest // multiple, 1) * multiple
    return even_size(axis.extent, largest, multiple)


@dataclass(frozen=True)
class _Nest:
    outer: list[Axis]
    middle: Axis
    inner: Axis
    depth: int  # How many middle positions are handled together.
    middle_block: int
    inner_block: int

    @property
    def items(self) -> list[int]:
        middle = divide_up(self.middle.extent, self.middle_block)
        inner = divide_up(self.inner.extent, self.inner_block)
        outer = math.prod(axis.extent for axis in self.outer)
        # A source that is transposed in whole lines is read in its own order, a band at a time.
        return [middle, outer, inner] if self.middle_first else [outer, middle, inner]

    @property
    def middle_first(self) -> bool:
        pairs = zip(self.outer[-1].strides, self.middle.strides, strict=True) if self.outer else ()
        return self.depth == 1 and any(
            0 < typical(outer) < typical(middle) for outer, middle in pairs
        )


@dataclass(frozen=True)
class MapKernel(Kernel):
    takes_extents = True

    size: int
    formula: Formula

    @property
    def dtypes(self) -> list[DType]:
        return self.formula.dtypes

    @cached_property
    def _lanes(self) -> int:
        widest = max(each.dtype.itemsize for each in self.formula.operands)
        lanes = self.machine.target.vector_bytes // 4
        together = 4 // min(widest, 4) if len(self.formula.terms) == 1 else self.formula.together
        # More lanes suit bytes, but only long contiguous runs of them.
        ends = [each.runs[-1] for each in self.formula.operands if each.runs]
        long = all(stride in (0, 1) and typical(n) >= lanes * together for n, stride in ends)
        return lanes * together if long else lanes

    @cached_property
    def _nest(self) -> _Nest:
        lanes, first_store = self._lanes, len(self.formula.loads)
        axes = common_axes(self.formula, [self.size])
        axes.sort(key=lambda axis: -abs(typical(axis.strides[first_store])))
        axes = [Axis(1, (0,) * len(self.formula.operands))] * (2 - len(axes)) + axes
        inner, middle, depth = axes.pop(), axes[-1], 1
        strided = [number for number, stride in enumerate(inner.strides) if stride not in (0, 1)]
        across = [axis for axis in axes for number in strided if axis.strides[number] == 1]
        if _length(inner) <= min(lanes // 2, 4) and (across or _length(middle) >= lanes):
            # A few channels: run the lanes along another axis, and interleave.
            inner, middle, depth = (across or [middle])[0], inner, inner.extent
            axes[axes.index(inner)] = middle
        elif across and min(_length(inner), _length(across[0])) >= lanes and self.formula.cost < 8:
            middle, depth = across[0], lanes
        axes.remove(middle)
        inner_block = _block(inner, _BLOCK_ELEMENTS // (16 if across else 1), lanes)
        rows = min(_BLOCK_ELEMENTS // min(inner_block, _length(inner)), 32 if axes else 256)
        return _Nest(axes, middle, inner, depth, _block(middle, rows, depth), inner_block)

    @property
    def tasks(self) -> int:
        per_vector = self.formula.cost / 2 + _CYCLES_PER_ACCESS * len(self.formula.operands)
        cycles = scaled(self.size, per_vector / min(self._lanes, _length(self._nest.inner)))
        return self.machine.task_count(cycles, math.prod(self._nest.items))

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        nest, places = self._nest, self.formula.places(code, pointers)
        for item in code.loop(*share(task, self.tasks, math.prod(nest.items))):
            outer, band, chunk = unravel(item, nest.items)
            if nest.middle_first:
                outer, band = band, outer
            origin = moved(places, nest.outer, unravel(outer, [axis.extent for axis in nest.outer]))
            first = band * nest.middle_block
            whole = nest.middle.extent // nest.depth * nest.depth
            for row in code.loop(first, smaller(first + nest.middle_block, whole), nest.depth):
                self._rows(code, moved(origin, [nest.middle], [row]), chunk, nest.depth)
            if whole != nest.middle.extent:
                with code.when(code.index(first + nest.middle_block) > whole):
                    for row in code.loop(whole, nest.middle.extent):
                        self._rows(code, moved(origin, [nest.middle], [row]), chunk, 1)

    def _rows(self, code: Function, places: list[Place], chunk: Index, depth: int) -> None:
        nest, lanes = self._nest, self._lanes
        first, whole = chunk * nest.inner_block, nest.inner.extent // lanes * lanes
        for column in code.loop(first, smaller(first + nest.inner_block, whole), lanes):
            self._block(code, moved(places, [nest.inner], [column]), depth, lanes)
        if rest := nest.inner.extent - whole:
            is_last = code.index(first + nest.inner_block) > whole
            with code.when(is_last & (code.index(rest) > 0) if is_free(rest) else is_last):
                tail = moved(places, [nest.inner], [whole])
                for row in code.loop(0, depth):
                    with code.masked(rest) if is_free(rest) else nullcontext():
                        width = lanes if is_free(rest) else rest
                        self._block(code, moved(tail, [nest.middle], [row]), 1, width)

    def _block(self, code: Function, places: list[Place], depth: int, lanes: int) -> None:
        count = len(self.formula.loads)
        strides = list(zip(self._nest.middle.strides, self._nest.inner.strides, strict=True))
        blocks = [_load(places[number], *strides[number], depth, lanes) for number in range(count)]
        rows = [
            self.formula.evaluate(code, [block[row] for block in blocks], lanes)
            for row in range(depth)
        ]
        for number, place in enumerate(places[count:]):
            assert isinstance(place, Pointer)
            _store(place, *strides[count + number], [row[number] for row in rows])


def _load(place: Place, down: int, along: int, depth: int, lanes: int) -> list[Vector]:
    if depth > 1 and down == 1 and along not in (0, 1):
        if depth == lanes:
            return transpose_square([(place + lane * along).load(depth) for lane in range(lanes)])
        if along == depth:
            dense = place.load(depth * lanes)
            return [dense.shuffle(range(row, dense.lanes, depth)) for row in range(depth)]
    return [(place + row * down).load(lanes, along) for row in range(depth)]


def _store(place: Pointer, down: int, along: int, rows: list[Vector]) -> None:
    depth, lanes = len(rows), rows[0].lanes
    if depth > 1 and down == 1 and along == depth != lanes:
        place.store(interleave(rows))
        return
    if depth > 1 and down == 1 and depth == lanes:
        rows, down, along = transpose_square(rows), along, 1
    for number, row in enumerate(rows):
        (place + number * down).store(row, along)
