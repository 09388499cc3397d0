"""Walking a contiguous tensor as [outer, extent, inner] around one axis, in tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shohin.backend.codegen.function import Function, smaller
from shohin.backend.codegen.vector import Index, Vector
from shohin.backend.kernels.kernel import Machine, divide_up, share
from shohin.specs import Shape

Span = tuple[Index, Index]


def around_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def nest_tasks(machine: Machine, cycles: float, extents: Sequence[int]) -> int:
    """How many tasks to cut a nest of independent loops into."""
    return machine.task_count(cycles, max(extents))


def nest_spans(task: Vector, tasks: int, extents: Sequence[int]) -> list[Span]:
    """Each loop's range in one task. The outermost loop that divides fairly is the one shared."""
    fair = [extent for extent in extents if extent % tasks == 0 or extent >= 4 * tasks]
    shared = extents.index(fair[0] if fair else max(extents))
    return [
        share(task, tasks, extent) if axis == shared else (0, extent)
        for axis, extent in enumerate(extents)
    ]


def strips_in(code: Function, span: Span, extent: int, width: int) -> Iterator[tuple[Index, int]]:
    """(start, lanes) for a span of strip numbers. A short last strip comes in powers of two."""
    first, stop = span
    whole = extent // width * width
    if whole:
        for start in code.loop(first * width, smaller(stop * width, whole), width):
            yield start, width
    if whole < extent:
        with code.when(stop >= divide_up(extent, width)):
            while whole < extent:
                lanes = 1 << ((extent - whole).bit_length() - 1)
                yield whole, lanes
                whole += lanes
