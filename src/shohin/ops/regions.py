"""Pooling and convolving over parts of a channels-first image that are chosen at run time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require
from shohin.ir.window import Window
from shohin.ops.sampling import Tap, interpolated, linear_taps, weighted_pixels


def _inner_taps(position: Value, extent: int, counted: Value) -> list[Tap]:
    """A position beyond an edge reads that edge, or nothing where it is not `counted`."""
    weight = ops.cast(counted, position.dtype)
    return [(at, share * weight) for at, share in linear_taps(ops.clip(position, 0, extent - 1))]


def _bin_samples(
    start: Value, length: Value, bins: int, sampling_ratio: int
) -> tuple[Value, Value, Value]:
    """Positions [regions, bins, most samples] along one axis, which are in use, and how many."""
    step = length / bins
    count = ops.full(step.shape, sampling_ratio, step.dtype) if sampling_ratio else ops.ceil(step)
    most = int(ops.known(ops.reduce_max(ops.maximum(ops.cast(count, INT64), 1))))
    samples = ops.cast(ops.iota((1, 1, most)), step.dtype)
    corners = start + ops.cast(ops.iota((1, bins, 1)), step.dtype) * step
    divisor = ops.maximum(count, 1)
    return corners + (samples + 0.5) * step / divisor, samples < count, divisor


def align(
    x: Value,
    corners: Value,
    samples: Value,
    bins: Sequence[int],
    sampling_ratio: int,
    pooling: str,
    at_least_a_pixel: bool,
) -> Value:
    """Mask R-CNN's RoIAlign. Each region is a sample's number, and left, top, right and bottom.

    A bin is the "average" of the points sampled in it, the "largest" of them and zero, or the
    "largest_term" of their interpolations.
    """
    count = samples.size
    require(
        x.rank == 4 and corners.shape == (count, 4), f"{corners.type} are not regions of {x.type}"
    )
    require(sampling_ratio >= 0, "sampling_ratio cannot be negative")
    if count == 0:
        return ops.full((0, x.shape[1], *bins), 0, x.dtype)
    left, top, right, bottom = ops.split(ops.expand_axis(corners, 1), 2, [1] * 4)
    taps, used, total = [], ops.constant(True), ops.constant(1, x.dtype)
    for axis, start, end in ((2, top, bottom), (3, left, right)):
        length = ops.maximum(end - start, 1) if at_least_a_pixel else end - start
        # Rows and columns meet as [regions, row bins, row samples, column bins, column samples].
        position, in_use, points = (
            ops.reshape(v, (*v.shape, 1, 1) if axis == 2 else (count, 1, 1, *v.shape[1:]))
            for v in _bin_samples(start, length, bins[axis - 2], sampling_ratio)
        )
        extent = x.shape[axis]
        taps.append(_inner_taps(position, extent, (position >= -1) & (position <= extent)))
        used, total = used & in_use, total * points
    sample = ops.along_axis(ops.check_index(samples, x.shape[0]), 0, 5)
    terms, used = weighted_pixels(ops.move_axis(x, 1, -1), sample, taps), ops.expand_axis(used, -1)
    if pooling == "average":
        shares = reduce(Value.__add__, terms) / ops.expand_axis(total, -1)
        y = ops.reduce_sum(ops.where(used, shares, 0), (2, 4))
    elif pooling == "largest":
        y = ops.reduce_max(ops.where(used, ops.relu(reduce(Value.__add__, terms)), 0), (2, 4))
    else:
        peaks = ops.reduce_max(ops.where(used, reduce(ops.maximum, terms), -math.inf), (2, 4))
        y = ops.where(ops.reduce_max(used, (2, 4)), peaks, 0)
    return ops.move_axis(y, -1, 1)


def crop_and_resize(
    x: Value, corners: Value, samples: Value, size: Sequence[int], fill: float, nearest: bool
) -> Value:
    """TensorFlow's. A region is top, left, bottom and right, as shares of the image."""
    count = samples.size
    require(
        x.rank == 4 and corners.shape == (count, 4), f"{corners.type} are not regions of {x.type}"
    )
    edges = ops.split(ops.expand_axis(corners, 1), 2, [1] * 4)
    taps, inside = [], ops.constant(True)
    for axis, (points, extent) in enumerate(zip(size, x.shape[2:], strict=True)):
        shares = np.linspace(0, 1, points) if points > 1 else [0.5]
        share = ops.along_axis(ops.constant(shares, x.dtype), axis + 1, 3)
        position = (edges[axis] * (1 - share) + edges[axis + 2] * share) * (extent - 1)
        inside = inside & (position >= 0) & (position <= extent - 1)
        taps.append(linear_taps(ops.round_away(position) if nearest else position))
    sample = ops.along_axis(ops.check_index(samples, x.shape[0]), 0, 3)
    y = interpolated(ops.move_axis(x, 1, -1), sample, taps)
    return ops.move_axis(ops.where(ops.expand_axis(inside, -1), y, fill), -1, 1)


def _bin_members(start: Value, end: Value, bins: int, extent: int) -> Value:
    """Whether each cell of an axis lies in each bin: [bins, extent]."""
    step = ops.maximum(end - start + 1, 1) / bins
    numbers, cells = (ops.cast(ops.iota(shape), step.dtype) for shape in ((bins, 1), (1, extent)))
    first, stop = ops.floor(numbers * step) + start, ops.ceil((numbers + 1) * step) + start
    return (cells >= first) & (cells < stop)


def max_pool(x: Value, rois: Value, pooled_shape: Sequence[int], spatial_scale: float) -> Value:
    """Fast R-CNN's RoI pooling. Each region is a sample's number, left, top, right and bottom."""
    require(
        x.rank == 4 and rois.shape[1:] == (5,) and len(pooled_shape) == 2,
        f"cannot pool the regions {rois.type} of {x.type} to {pooled_shape}",
    )

    def pool(region: Value) -> list[Value]:
        sample, corners = ops.split(region, 0, [1, 4])
        left, top, right, bottom = ops.split(ops.round_away(corners * spatial_scale), 0, [1] * 4)
        rows = ops.expand_axis(_bin_members(top, bottom, pooled_shape[0], x.shape[2]), -1)
        columns = _bin_members(left, right, pooled_shape[1], x.shape[3])
        image = ops.move_axis(ops.gather(x, ops.cast(sample, INT64)), 0, 1)
        bands = ops.reduce_max(ops.where(rows, image, -math.inf), 2, keep=True)
        peaks = ops.reduce_max(ops.where(columns, bands, -math.inf), 3)
        return [ops.where(ops.reduce_max(rows, 1) & ops.reduce_max(columns, 1), peaks, 0)]

    return ops.scan(pool, [], [ops.cast(rois, x.dtype)], rois.shape[0])[0]


def deformed_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    window: Window,
    group: int,
    offset_group: int,
    fading: bool = True,
) -> Value:
    """A convolution whose taps move by `offsets`. With `fading`, edges blend into the padding."""
    (batch, channels, *spatial), rank = x.shape, x.rank - 2
    planes, cells = batch * offset_group, (window.tap_count, math.prod(window.outputs))
    require(
        offsets.shape == (batch, offset_group * window.tap_count * rank, *window.outputs)
        and weights.shape[1] * group == channels
        and rank < 5,
        f"offsets {offsets.type} and filters {weights.type} do not go with {x.type}",
    )
    moves = ops.reshape(ops.cast(offsets, x.dtype), (planes, cells[0], rank, cells[1]))
    kernel, outputs = (np.indices(each).reshape(rank, -1) for each in (window.size, window.outputs))
    taps = []
    for axis, slide in enumerate(window.axes):
        usual = np.add.outer(kernel[axis] * slide.dilation, outputs[axis] * slide.stride)
        move = ops.reshape(ops.slice_axis(moves, 2, axis, axis + 1), (planes, *cells))
        position = move + ops.constant(usual - slide.before, x.dtype)
        if fading:
            taps.append(linear_taps(position))
        else:
            taps.append(
                _inner_taps(position, slide.inputs, (position >= 0) & (position < slide.inputs))
            )
    image = ops.move_axis(ops.reshape(x, (planes, channels // offset_group, *spatial)), 1, -1)
    columns = ops.move_axis(interpolated(image, ops.iota((planes, 1, 1)), taps), -1, 1)
    if mask is not None:
        columns = columns * ops.reshape(ops.cast(mask, x.dtype), (planes, 1, *cells))
    depth = math.prod(weights.shape[1:])
    filters = ops.reshape(ops.widen(weights), (group, weights.shape[0] // group, depth))
    product = ops.matmul(filters, ops.reshape(columns, (batch, group, depth, cells[1])))
    return ops.reshape(product, (batch, weights.shape[0], *window.outputs))
