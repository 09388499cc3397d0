"""Kernels that read and write at computed positions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shohin.backend.codegen import scalar
from shohin.backend.codegen.function import Function
from shohin.backend.codegen.mathematics.floats import any_lane
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.kernel import Kernel, divide_up, scaled
from shohin.backend.kernels.slices import nest_spans, nest_tasks, strips_in
from shohin.ir.dtypes import BOOL, INT64
from shohin.specs import DType

_STRIP_VECTORS = 4  # Whole cache lines on every target, so that tasks seldom share one.
_UNROLL = 4  # For slices of one element, where the loop would cost as much as the copy.


def _clamped(indices: Pointer, number: Index, extent: int) -> Vector:
    return (indices + number).load().at_least(0).at_most(extent - 1)


@dataclass(frozen=True)
class CheckIndexKernel(Kernel):
    """result[i] = indices[i] + (extent if indices[i] < 0 else 0), for pointers (indices, result).

    One task, which fails the call unless every result is inside the extent.
    """

    takes_extents = True

    count: int
    extent: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return INT64, INT64

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        indices, result = pointers
        for start, lanes in code.strips(self.count, code.target.lanes(INT64)):
            index = (indices + start).load(lanes)
            index = (index < 0).select(index + self.extent, index)
            code.finish_if(any_lane(~index.within(self.extent)), 1)
            (result + start).store(index)


@dataclass(frozen=True)
class _SliceKernel(Kernel):
    """Pairs `count` slices of [outer, count, inner] with slices of [outer, extent, inner]."""

    takes_extents = True

    dtype: DType
    outer: int
    extent: int
    count: int
    inner: int

    @property
    def _width(self) -> int:
        return _STRIP_VECTORS * self.machine.target.lanes(self.dtype)

    @property
    def _strips(self) -> int:
        return divide_up(self.inner, self._width)

    @property
    def _cycles(self) -> float:
        return scaled(self.outer * self.count * (16 + self.inner * self.dtype.itemsize), 1 / 8)


@dataclass(frozen=True)
class GatherKernel(_SliceKernel):
    """result[o, n, i] = x[o, clamp(indices[n]), i], for pointers (x, indices, result).

    The result overlaps neither input. No scratch. Tasks share one of the three loops.
    """

    @property
    def dtypes(self) -> Sequence[DType]:
        return self.dtype, INT64, self.dtype

    @property
    def _loops(self) -> tuple[int, int, int]:
        return self.outer, divide_up(self.count, self._unroll), self._strips

    @property
    def _unroll(self) -> int:
        return _UNROLL if self.inner == 1 else 1

    @property
    def tasks(self) -> int:
        return nest_tasks(self.machine, self._cycles, self._loops)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        x, indices, result = pointers
        rows, groups, strips = nest_spans(task, self.tasks, self._loops)
        for row in code.loop(*rows):
            sources = x + row * (self.extent * self.inner)
            targets = result + row * (self.count * self.inner)
            for first, size in strips_in(code, groups, self.count, self._unroll):
                for number in (first + offset for offset in range(size)):
                    source = sources + _clamped(indices, number, self.extent) * self.inner
                    target = targets + number * self.inner
                    for start, lanes in strips_in(code, strips, self.inner, self._width):
                        (target + start).store((source + start).load(lanes))


@dataclass(frozen=True)
class ScatterKernel(_SliceKernel):
    """target[o, clamp(indices[n]), i] = function(itself, updates[o, n, i]), in order of n.

    Pointers are (indices, updates, target), and the target overlaps neither of the others. No
    scratch. Indices may repeat, so tasks share o or i, and never n.
    """

    function: str

    @property
    def dtypes(self) -> Sequence[DType]:
        return INT64, self.dtype, self.dtype

    @property
    def tasks(self) -> int:
        return nest_tasks(self.machine, self._cycles, (self.outer, self._strips))

    @property
    def operations(self) -> int:
        return 0 if self.function == "replace" else self.outer * self.count * self.inner

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        indices, updates, whole = pointers
        rows, strips = nest_spans(task, self.tasks, (self.outer, self._strips))
        for row in code.loop(*rows):
            for number in code.loop(0, self.count):
                index = _clamped(indices, number, self.extent)
                target = whole + (index + row * self.extent) * self.inner
                source = updates + (row * self.count + number) * self.inner
                for start, lanes in strips_in(code, strips, self.inner, self._width):
                    value = (source + start).load(lanes)
                    if self.function != "replace":
                        value = scalar.FUNCTIONS[self.function]((target + start).load(lanes), value)
                    (target + start).store(value)


@dataclass(frozen=True)
class CompactKernel(Kernel):
    """The positions of the true elements, then zeros. Pointers are (mask, positions, count).

    One task, with no scratch.
    """

    takes_extents = True

    size: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return BOOL, INT64, INT64

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        mask, positions, count = pointers
        found = code.mutable(0)
        for position in code.loop(0, self.size):
            # Always written, and overwritten if false: a branch on the data would be mispredicted.
            (positions + found.value).store(position)
            found.value += (mask + position).load().convert(np.int64)
        count.store(found.value)
        for position in code.loop(found.value, self.size):
            (positions + position).store(0)
