"""Reading an image between its pixels, at positions that are computed at run time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT64, INT64, is_float
from shohin.ir.shapes import require

Tap = tuple[Value, Value]  # A whole position along one axis, as a float, and its weight.
_CUBIC = -0.75


def linear_taps(position: Value) -> list[Tap]:
    low = ops.floor(position)
    return [(low, 1 - (position - low)), (low + 1, position - low)]


def _cubic_taps(position: Value) -> list[Tap]:
    def near(distance: Value) -> Value:
        return ((_CUBIC + 2) * distance - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    low = ops.floor(position)
    past = position - low
    weights = far(past + 1), near(past), near(1 - past), far(2 - past)
    return [(low + step, weight) for step, weight in enumerate(weights, -1)]


def _nearest_taps(position: Value) -> list[Tap]:
    return [(ops.round_even(position), ops.full(position.shape, 1, position.dtype))]


def weighted_pixels(image: Value, sample: Value, taps: Sequence[list[Tap]]) -> Iterator[Value]:
    """Each combination of the axes' taps, read from a channels-last image that zeros surround."""
    spatial = image.shape[1:-1]
    rows = ops.reshape(image, (math.prod(image.shape[:-1]), image.shape[-1]))
    for combination in itertools.product(*taps):
        row, inside = sample, ops.constant(True)
        for (position, _), extent in zip(combination, spatial, strict=True):
            row = row * extent + ops.cast(ops.clip(position, 0, extent - 1), INT64)
            inside = inside & (position >= 0) & (position < extent)
        weight = reduce(Value.__mul__, (weight for _, weight in combination))
        term = ops.gather(rows, row, check=False) * ops.expand_axis(weight, -1)
        yield ops.where(ops.expand_axis(inside, -1), term, 0)


def interpolated(image: Value, sample: Value, taps: Sequence[list[Tap]]) -> Value:
    return reduce(Value.__add__, weighted_pixels(image, sample, taps))


def _folded(position: Value, extent: int, padding_mode: str, align_corners: bool) -> Value:
    if padding_mode == "zeros":
        return position
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    if padding_mode == "reflection" and span:
        phase = ops.remainder(ops.absolute(position - low), 2 * span)
        position = span - ops.absolute(span - phase) + low
    return ops.clip(position, 0, extent - 1)


def grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: bool) -> Value:
    """PyTorch's grid_sample, of a channels-first image.

    `mode` is "nearest", "linear" or "cubic"; `padding_mode` is "zeros", "border" or "reflection".
    """
    rank = x.rank - 2
    require(
        0 < rank < 5
        and grid.rank == x.rank
        and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank),
        f"the grid {grid.type} does not go with {x.type}",
    )
    image = ops.move_axis(ops.widen(x) if is_float(x.dtype) else ops.cast(x, FLOAT64), 1, -1)
    taps = []
    parts = ops.split(ops.cast(grid, image.dtype), -1, [1] * rank)
    for part, extent in zip(reversed(parts), x.shape[2:], strict=True):
        shifted = ops.reshape(part, grid.shape[:-1]) + 1
        position = shifted / 2 * (extent - 1) if align_corners else (shifted * extent - 1) / 2
        rule = (extent, padding_mode, align_corners)
        if mode == "cubic":
            taps.append([(_folded(each, *rule), weight) for each, weight in _cubic_taps(position)])
        else:
            taps.append(
                (_nearest_taps if mode == "nearest" else linear_taps)(_folded(position, *rule))
            )
    sample = ops.along_axis(ops.iota(x.shape[:1]), 0, rank + 1)
    return ops.cast(ops.move_axis(interpolated(image, sample, taps), -1, 1), x.dtype)
