"""Resizing, one axis at a time, by tables of source positions and weights.

Modes, coordinate rules and roundings have ONNX's names, which OpenVINO shares.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, FLOAT64, INT64, compute_type, extremes, is_float
from shohin.ir.elementwise import FUNCTIONS
from shohin.ir.extents import as_extent, exactly, is_free, most, nominal, same
from shohin.ir.shapes import MAXIMUM_ELEMENTS, normal_axis, replaced, require
from shohin.runtime import limits
from shohin.specs import Array, DType

RADII = {"linear": 1, "cubic": 2}
ROUNDINGS = {
    "round_prefer_floor": ("ceil", -0.5),
    "round_prefer_ceil": ("floor", 0.5),
    "floor": ("floor", 0),
    "ceil": ("ceil", 0),
}
Table: TypeAlias = Any  # An array or, along a free axis, a value that each call computes.
_TABLE_BYTES = 160  # What NumPy holds at once for each position of a resized axis.
MOST_SEPARATE_TAPS = 4  # A cubic's. Wider filters become one gather and a sum.


@dataclass(frozen=True)
class Resampling:
    """How an output element is made from the input's.

    `mode` is "nearest", "linear" or "cubic". `coordinates` is "half_pixel",
    "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
    "tf_half_pixel_for_nn" or "tf_crop_and_resize". `rounding` is one of ROUNDINGS.
    """

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False  # Drop taps beyond the edge, instead of repeating the edge.
    antialias: bool = False
    extrapolation: float = 0.0  # The value outside the input, for "tf_crop_and_resize".


def _mapped(function: str, *tables: Table) -> Table:
    if any(isinstance(each, Value) for each in tables):
        return ops.elementwise(function, *tables)
    return FUNCTIONS[function].meaning(*tables)


def _chosen(condition: Table, chosen: Table, otherwise: Table) -> Table:
    return (ops.where if isinstance(condition, Value) else np.where)(condition, chosen, otherwise)


def ratio(above: int, below: int, dtype: DType) -> Table:
    if is_free(above, below):
        return ops.constant(above, dtype) / ops.constant(below, dtype)
    return dtype.type(above) / dtype.type(below)


def output_steps(inputs: int, outputs: int, dtype: DType) -> Table:
    """The number of each output element."""
    return (
        ops.arange(outputs, dtype) if is_free(inputs, outputs) else np.arange(outputs, dtype=dtype)
    )


def scaled_size(extent: int, scale: float, slack: float = 0) -> int:
    """floor(extent * (scale + slack)) in float32, where 0.7 of 10 is 7 and not just under."""
    factor = np.float32(scale) + np.float32(slack)
    if not is_free(extent):
        return int(np.float32(extent) * factor)
    above, below = float(scale).as_integer_ratio()
    if below <= 64 and extent * above < 2**24 and (not slack or extent < int(0.25 / slack / below)):
        return extent * above // below
    return ops.known_extents(ops.cast(ops.constant(extent, FLOAT32) * float(factor), INT64))[0]


def rounded(positions: Table, rounding: str) -> Table:
    function, shift = ROUNDINGS[rounding]
    wide = (
        ops.cast(positions, FLOAT64) if isinstance(positions, Value) else positions.astype(FLOAT64)
    )
    return _mapped(function, wide + shift)


def source_positions(
    rule: str,
    inputs: int,
    outputs: int,
    scale: float | None,
    region: tuple[float, float] = (0, 1),
    dtype: DType = FLOAT64,
) -> Table:
    """Where each output element lies on the input's axis. The scale is by default their ratio."""
    steps = output_steps(inputs, outputs, dtype)
    scale = ratio(outputs, inputs, dtype) if scale is None else float(dtype.type(scale))
    centres = (steps + 0.5) / scale - 0.5
    match rule:
        case "half_pixel":
            return centres
        case "half_pixel_symmetric":
            return centres + inputs / 2 * (1 - outputs / (scale * inputs))
        case "pytorch_half_pixel":
            return centres if outputs > 1 else steps
        case "align_corners":
            return steps * (inputs - 1) / most(outputs - 1, 1)
        case "asymmetric":
            return steps / scale
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "tf_crop_and_resize":
            shares = steps / (outputs - 1) if outputs > 1 else steps + 0.5
            return (region[0] + shares * (region[1] - region[0])) * (inputs - 1)
    raise UnsupportedError(f"the coordinate rule {rule!r} is not known")


def _snapped(positions: Table, precision: float) -> Table:
    """Put a position that misses a whole or a half only by rounding error back on it."""
    halves = _mapped("round", positions * 2) / 2
    is_near = _mapped("abs", positions - halves) <= precision * (_mapped("abs", halves) + 1)
    return _chosen(is_near, halves, positions)


def _placed(
    rule: str,
    scale: float | None,
    region: tuple[float, float],
    precision: float,
    inputs: int,
    outputs: int,
) -> Table:
    return _snapped(source_positions(rule, inputs, outputs, scale, region), precision)


def _repeated(x: Value, axis: int, times: int) -> Value:
    extent = x.shape[axis]
    repeated = ops.broadcast(ops.expand_axis(x, axis + 1), replaced(x.shape, axis, extent, times))
    return ops.reshape(repeated, replaced(x.shape, axis, extent * times))


def pick_by(x: Value, axis: int, outputs: int, indices: Callable[[int, int], Table]) -> Value:
    """`pick`, where `indices` gives the table for an axis of so many inputs and outputs."""
    times = exactly(outputs, x.shape[axis]) if is_free(outputs) else None
    # A power of two scales positions without rounding, so a few lengths stand for all.
    if times and not is_free(times) and times.bit_count() == 1:
        tables = (np.clip(indices(n, n * times), 0, n - 1) for n in (1, 2, 3, 1021))
        if all(np.array_equal(each, np.arange(len(each)) // times) for each in tables):
            return _repeated(x, axis, times)
    return pick(x, axis, indices(x.shape[axis], outputs))


def pick(x: Value, axis: int, indices: Table) -> Value:
    """The elements at `indices`, clamped to the axis. Regular patterns need no table."""
    axis = normal_axis(axis, x.rank)
    if isinstance(indices, Value):
        return ops.gather(x, indices, axis, check=False)
    extent, count = x.shape[axis], len(indices)
    require(extent or not count, "cannot resize an empty axis")
    indices = np.clip(indices, 0, max(extent - 1, 0)).astype(np.int64)
    if count and count % extent == 0 and np.all(indices == np.arange(count) // (count // extent)):
        return _repeated(x, axis, count // extent)
    steps = np.diff(indices)
    if count > 1 and steps[0] > 0 and np.all(steps == steps[0]):
        return ops.slice_axis(x, axis, int(indices[0]), int(indices[-1]) + 1, int(steps[0]))
    return ops.gather(x, ops.constant(indices), axis, check=False)


def _filter(method: Resampling, distances: Table) -> Table:
    if method.mode == "linear":
        return _mapped("maximum", 1 - distances, 0)
    a = method.cubic_coefficient
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * a
    return _chosen(distances <= 1, near, _chosen(distances < 2, far, 0))


def _interpolate_freely(x: Value, axis: int, positions: Value, method: Resampling) -> Value:
    """`interpolate`, without antialiasing, at positions that each call computes."""
    reach, taps = RADII[method.mode], []
    nearest = ops.floor(positions + 0.5)
    for offset in range(1 - reach, reach + 1):
        indices = ops.floor(positions) + offset
        weights = _filter(method, ops.absolute(indices - positions))
        if method.exclude_outside:
            weights = ops.where((indices >= 0) & (indices < x.shape[axis]), weights, 0)
        taps.append((ops.where(ops.equal(weights, 0), nearest, indices), weights))
    totals = sum(weights for _, weights in taps)
    totals = ops.where(ops.equal(totals, 0), 1, totals)
    first, *others = (
        pick(x, axis, indices) * ops.along_axis(ops.cast(weights / totals, x.dtype), axis, x.rank)
        for indices, weights in taps
    )
    return sum(others, first)


def interpolate(x: Value, axis: int, positions: Array, method: Resampling, scale: float) -> Value:
    """The linear or cubic estimate of floats at fixed `positions` along an axis."""
    narrowing = min(scale, 1.0) if method.antialias else 1.0
    reach = math.ceil(RADII[method.mode] / narrowing)
    require(reach * len(positions) < 2**28, f"a scale of {scale} is too small to filter")
    indices = np.floor(positions)[:, None] + np.arange(1 - reach, reach + 1)
    weights = _filter(method, np.abs(indices - positions[:, None]) * narrowing)
    if method.exclude_outside:
        weights = weights * ((indices >= 0) & (indices < x.shape[axis]))
    totals = weights.sum(1, keepdims=True)
    weights = weights / np.where(totals == 0, 1, totals)
    # A tap of no weight rereads the heaviest one, so that a neighbour's NaN does not spread.
    heaviest = np.take_along_axis(indices, weights.argmax(1)[:, None], 1)
    used = weights.any(0) if weights.any() else slice(0, 1)
    indices, weights = np.where(weights == 0, heaviest, indices)[:, used], weights[:, used]
    if indices.shape[1] > MOST_SEPARATE_TAPS:
        taps = ops.reshape(pick(x, axis, indices.ravel()), replaced(x.shape, axis, *indices.shape))
        shaped = weights.reshape(replaced((1,) * x.rank, axis, *weights.shape))
        return ops.reduce_sum(taps * ops.constant(shaped, x.dtype), axis + 1)
    if np.all(weights == 1):
        return pick(x, axis, indices[:, 0])
    first, *others = (
        pick(x, axis, column) * ops.along_axis(ops.constant(weight, x.dtype), axis, x.rank)
        for column, weight in zip(indices.T, weights.T, strict=True)
    )
    return sum(others, first)


def resize(
    x: Value,
    axes: Sequence[int],
    sizes: Sequence[int],
    method: Resampling,
    scales: Sequence[float] | None = None,
    regions: Sequence[tuple[float, float]] | None = None,
) -> Value:
    """Give each of `axes` its size. Interpolated integers are rounded and saturated.

    `scales` are for files that state them; otherwise each is the ratio of the sizes. `regions`
    are the (start, end) shares of each axis that "tf_crop_and_resize" reads. Ties fall as in
    exact arithmetic: to follow another runtime's rounding errors, give `pick` its indices.
    """
    if method.mode not in ("nearest", *RADII) or method.rounding not in ROUNDINGS:
        raise UnsupportedError(f"cannot resize by {method.mode!r} with {method.rounding!r}")
    axes = [normal_axis(axis, x.rank) for axis in axes]
    require(len(set(axes)) == len(axes), f"the axes {axes} repeat")
    for listed in (sizes, scales, regions):
        require(
            listed is None or len(listed) == len(axes), f"{listed} does not go with axes {axes}"
        )
    targets = dict(zip(axes, map(as_extent, sizes), strict=True))
    shape = [targets.get(axis, extent) for axis, extent in enumerate(x.shape)]
    if any(extent <= 0 for extent in shape) or math.prod(shape) > MAXIMUM_ELEMENTS:
        return ops.full(shape, 0, x.dtype)  # Empty; or impossible, which this refuses.
    require(x.size, "cannot resize an empty tensor")

    # Scales and regions were stored as float32, so they are only that close to what was meant.
    precision = 1e-12 if scales is None and regions is None else 2.0**-24
    exact = method.mode == "nearest" or is_float(x.dtype)
    y = x if method.mode == "nearest" else ops.widen(x) if exact else ops.cast(x, FLOAT32)
    outside = []
    # Shrinking axes go first and the innermost before the others, while the tensor is smallest.
    growth = [nominal(targets[axis]) / nominal(x.shape[axis]) for axis in axes]
    for turn in sorted(range(len(axes)), key=lambda n: (growth[n], -axes[n])):
        axis, inputs, outputs = axes[turn], x.shape[axes[turn]], targets[axes[turn]]
        scale = None if scales is None else float(scales[turn])
        require(scale is None or 0 < scale < math.inf, f"a scale must be positive, not {scale}")
        region = (0, 1) if regions is None else regions[turn]
        require(np.isfinite(region).all(), f"the region {region} is not finite")
        if scale in (None, 1) and same(inputs, outputs) and tuple(region) == (0, 1):
            continue
        limits.require(nominal(outputs) * _TABLE_BYTES, "the table of positions")
        place = partial(_placed, method.coordinates, scale, region, precision)
        if method.mode == "nearest":
            y = pick_by(y, axis, outputs, lambda *ends: rounded(place(*ends), method.rounding))  # noqa: B023
        elif is_free(inputs, outputs) and not method.antialias:
            y = _interpolate_freely(y, axis, place(inputs, outputs), method)
        else:
            positions = place(int(inputs), int(outputs))
            y = interpolate(y, axis, positions, method, scale or outputs / inputs)
        if method.coordinates == "tf_crop_and_resize":
            positions = place(int(inputs), int(outputs))
            if (beyond := (positions < 0) | (positions > inputs - 1)).any():
                outside.append(ops.along_axis(ops.constant(beyond), axis, x.rank))
    for mask in outside:
        y = ops.where(mask, ops.cast(ops.constant(method.extrapolation), y.dtype), y)
    if not exact:
        y = ops.clip(ops.round_even(y), *map(float, extremes(compute_type(x.dtype))))
    return ops.cast(y, x.dtype)
