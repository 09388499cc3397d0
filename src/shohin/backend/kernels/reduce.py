"""A reduction, with one formula before it and another after.

result[kept] = epilogue(fold over reduced of prologue(views)). The lanes run along the last axis:
if it is kept they are separate results, and if it is reduced they are folded at the end, in a
fixed order. Tails use narrower vectors. The epilogue may work in place. No scratch. Tasks are
ranges of results, so the planner splits a long reduction with few results into two.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce

from shohin.backend.codegen import scalar
from shohin.backend.codegen.function import Function, Mutable, unravel
from shohin.backend.codegen.instructions import fold_lanes
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.formula import Apply, Epilogue, Formula, Place
from shohin.backend.kernels.kernel import Kernel, divide_up, scaled, share
from shohin.backend.kernels.map import Axis, common_axes, moved
from shohin.ir.elementwise import Map
from shohin.ir.extents import is_free
from shohin.ir.reduction import identity
from shohin.specs import DType, Shape


def result_columns(shape: Shape, axes: tuple[int, ...]) -> int:
    """The extent of the kept axes that follow the last reduced one."""
    return math.prod(shape[axes[-1] + 1 :])


@dataclass(frozen=True)
class ReduceKernel(Kernel):
    takes_extents = True

    function: str
    dtype: DType
    shape: Shape
    axes: tuple[int, ...]
    prologue: Formula
    epilogue: Formula

    @property
    def dtypes(self) -> list[DType]:
        return self.prologue.dtypes + self.epilogue.dtypes

    @property
    def operations(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def _loops(self) -> tuple[list[Axis], list[Axis], Axis]:
        """The kept axes and the reduced ones, without the last axis; and that axis."""
        kept: list[Axis] = []
        reduced: list[Axis] = []
        remaining = iter(common_axes(self.prologue, self.shape))
        for number, extent in enumerate(self.shape):
            while extent != 1:
                axis = next(remaining)
                (reduced if number in self.axes else kept).append(axis)
                extent //= axis.extent
        return kept, reduced, (kept if self._keeps_last else reduced).pop()

    @property
    def _keeps_last(self) -> bool:
        return result_columns(self.shape, self.axes) != 1

    @property
    def _width(self) -> int:
        """Enough vectors at once to hide the latency of the fold."""
        vectors = 2 if self.prologue.cost > 10 else 8 if self._keeps_last else 4
        return vectors * self._lanes

    @property
    def _lanes(self) -> int:
        return self.machine.target.vector_bytes // max(self.dtype.itemsize, 4)

    @property
    def _items(self) -> tuple[int, int]:
        kept, _, last = self._loops
        chunks = divide_up(last.extent, self._width) if self._keeps_last else 1
        return math.prod(axis.extent for axis in kept), chunks

    @property
    def tasks(self) -> int:
        cycles = scaled(math.prod(self.shape), (2 + self.prologue.cost) / 8)
        return self.machine.task_count(cycles, math.prod(self._items))

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        kept, _, last = self._loops
        count, columns = len(self.prologue.dtypes), result_columns(self.shape, self.axes)
        results = math.prod(n for axis, n in enumerate(self.shape) if axis not in self.axes)
        epilogue = Epilogue(code, self.epilogue, pointers[count:], results // columns, columns)
        places = self.prologue.places(code, pointers[:count])
        for item in code.loop(*share(task, self.tasks, math.prod(self._items))):
            row, chunk = unravel(item, self._items)
            origin = moved(places, kept, unravel(row, [axis.extent for axis in kept]))
            if not self._keeps_last:
                epilogue.finish(epilogue.at(row, 0), self._fold_row(code, origin))
                continue
            row, part = unravel(row, [results // columns, columns // last.extent])
            for start, width in self._chunk(code, chunk, last.extent):
                totals = self._totals(code, width)
                for position in self._reduced_positions(code, moved(origin, [last], [start])):
                    self._accumulate(code, totals, position)
                destination = epilogue.at(row, part * last.extent + start)
                for offset, total in totals.items():
                    epilogue.finish(destination, total.value, offset)

    def _chunk(self, code: Function, number: Index, extent: int) -> Iterator[tuple[Index, int]]:
        if not is_free(extent):
            yield from code.chunk(number, extent, self._width)
            return
        with code.when(code.index(number) < extent // self._width):
            yield number * self._width, self._width
        with code.when(code.index(number) >= extent // self._width):
            for start, lanes in code.strips(extent % self._width, self._lanes, masked=True):
                yield number * self._width + start, lanes

    def _fold_row(self, code: Function, origin: list[Place]) -> Vector:
        last, combine = self._loops[2], scalar.FUNCTIONS[self.function]
        whole = last.extent // self._width * self._width
        main = self._totals(code, self._width if whole else 0)
        rest = last.extent - whole
        tail = self._totals(code, self._lanes if is_free(rest) else rest)
        for position in self._reduced_positions(code, origin):
            for start in code.loop(0, whole, self._width):
                self._accumulate(code, main, moved(position, [last], [start]))
            strips = code.strips(rest, self._lanes, masked=True) if is_free(rest) else [(0, rest)]
            for start, _ in strips:
                self._accumulate(code, tail, moved(position, [last], [whole + start]))
        by_lanes: dict[int, list[Vector]] = {}
        for total in (*main.values(), *tail.values()):
            by_lanes.setdefault(total.value.lanes, []).append(total.value)
        folded = [fold_lanes(reduce(combine, each), combine) for each in by_lanes.values()]
        return reduce(combine, folded)

    def _reduced_positions(
        self, code: Function, origin: list[Place], axis: int = 0
    ) -> Iterator[list[Place]]:
        reduced = self._loops[1]
        if axis == len(reduced):
            yield origin
            return
        for index in code.loop(0, reduced[axis].extent):
            yield from self._reduced_positions(
                code, moved(origin, [reduced[axis]], [index]), axis + 1
            )

    def _totals(self, code: Function, width: int) -> dict[int, Mutable]:
        """Running results that cover `width` lanes, by their first lane."""
        lanes = self._lanes
        start = identity(self.function, self.dtype)
        return {
            offset: code.mutable(code.literal(start, self.dtype, min(lanes, width - offset)))
            for offset in range(0, width, lanes)
        }

    def _accumulate(self, code: Function, totals: dict[int, Mutable], places: list[Place]) -> None:
        last, prologue = self._loops[2], self.prologue
        term = prologue.terms[prologue.results[0]]
        if self.function == "add" and isinstance(term, Apply) and term.operation == Map("multiply"):
            prologue = replace(prologue, results=term.arguments)  # For one multiply-add.
        for offset, total in totals.items():
            here = moved(places, [last], [offset])
            value, *factor = prologue.run(code, here, last.strides, total.value.lanes)
            if factor:
                value = value.multiply_add(factor[0], total.value)
            else:
                value = scalar.FUNCTIONS[self.function](total.value, value)
            is_masked = code.active_lanes is not None
            total.value = code.mask(value.lanes).select(value, total.value) if is_masked else value
