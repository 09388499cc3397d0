"""Walking a contiguous tensor as [outer, extent, inner] around one axis, in tasks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shohin.backend.codegen.function import Function, smaller
from shohin.backend.codegen.vector import Index, Vector
from shohin.backend.kernels.kernel import Machine, divide_up, share
from shohin.ir.extents import is_free, nominal, same
from shohin.specs import Shape

Span = tuple[Index, Index]


def around_axis(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def nest_tasks(machine: Machine, cycles: float, extents: Sequence[int]) -> int:
    """How many tasks to cut a nest of independent loops into."""
    return machine.task_count(cycles, max(extents, key=nominal))


def nest_spans(task: Vector, tasks: int, extents: Sequence[int]) -> list[Span]:
    """Each loop's range in one task. The outermost loop that divides fairly is the one shared."""
    fair = (
        [] if is_free(tasks, *extents) else [n for n in extents if n % tasks == 0 or n >= 4 * tasks]
    )
    shared = extents.index(fair[0] if fair else max(extents, key=nominal))
    return [
        share(task, tasks, extent) if axis == shared else (0, extent)
        for axis, extent in enumerate(extents)
    ]


def _has_last(code: Function, span: Span, strips: int) -> Vector | bool:
    stop = span[1]
    return True if same(stop, strips) else code.index(stop) >= strips


def strips_in(code: Function, span: Span, extent: int, width: int) -> Iterator[tuple[Index, int]]:
    """(start, lanes) for a span of strip numbers. A short last strip comes in powers of two, or,
    where its length is free, an element at a time."""
    first, stop = span
    whole = extent // width * width
    if whole:
        for start in code.loop(first * width, smaller(stop * width, whole), width):
            yield start, width
    if is_free(extent - whole):
        with code.when(_has_last(code, span, divide_up(extent, width))):
            for start in code.loop(whole, extent):
                yield start, 1
    elif whole != extent:
        with code.when(_has_last(code, span, divide_up(extent, width))):
            while whole != extent:
                lanes = 1 << ((extent - whole).bit_length() - 1)
                yield whole, lanes
                whole += lanes
