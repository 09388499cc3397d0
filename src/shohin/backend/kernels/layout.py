"""Where a tensor's elements lie.

A layout lists runs of (extent, stride), outermost first, that walk the elements in row-major
order. It does not know the tensor's shape, so a reshape never changes it, even after a transpose.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeAlias

from shohin.backend.codegen.function import dot, unravel
from shohin.backend.codegen.vector import Index
from shohin.ir.extents import common_factor, degree, exactly

Runs: TypeAlias = tuple[tuple[int, int], ...]


def coalesce(runs: Iterable[tuple[int, int]]) -> Runs:
    """The shortest equivalent runs, so that equal layouts compare equal."""
    merged: list[tuple[int, int]] = []
    for extent, stride in runs:
        if extent == 1:
            continue
        if merged and merged[-1][1] == extent * stride:
            extent *= merged.pop()[0]
        merged.append((extent, stride))
    return tuple(merged)


def contiguous(size: int) -> Runs:
    return coalesce([(size, 1)])


def split(runs: Runs, shape: Sequence[int]) -> list[Runs] | None:
    """Each axis's runs, or None where an axis's boundary falls inside a run unevenly."""
    pending = list(reversed(runs))
    axes = []
    for needed in shape:
        taken = []
        while needed not in (0, 1):
            extent, stride = pending.pop()
            if (rest := exactly(extent, needed)) not in (None, 0, 1):
                assert rest is not None
                pending.append((rest, stride))
                extent, stride = needed, stride * rest
            if (rest := exactly(needed, extent)) is None:
                return None
            taken.append((extent, stride))
            needed = rest
        axes.append(tuple(taken))
    return axes


def strides(runs: Runs, shape: Sequence[int]) -> tuple[int, ...] | None:
    """One stride for each axis, if that describes the layout."""
    axes = split(runs, shape)
    if axes is None or any(len(axis) > 1 for axis in axes):
        return None
    return tuple(axis[0][1] if axis else 0 for axis in axes)


def common_shape(layouts: Iterable[Sequence[tuple[int, int]]]) -> list[int] | None:
    """The coarsest shape in which every layout has plain strides, if there is one."""
    boundaries = {1}
    for runs in layouts:
        boundaries.update(math.prod(run[0] for run in runs[start:]) for start in range(len(runs)))
    pairs = list(pairwise(sorted(boundaries, key=_magnitude, reverse=True)))
    shape = [ratio for pair in pairs if (ratio := exactly(*pair)) is not None]
    return shape if len(shape) == len(pairs) else None


def _magnitude(size: int) -> tuple[int, int]:
    """A key that puts every size after its divisors, whatever its symbols are."""
    return degree(size), common_factor(size)


def locate(runs: Runs, position: Index) -> Index:
    """The offset of the element at a row-major position."""
    return dot(unravel(position, [extent for extent, _ in runs]), [stride for _, stride in runs])
