"""Operators that read an image at positions that are computed at run time."""

from __future__ import annotations

import math
from functools import reduce
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators.common import (
    channels_first,
    channels_last,
    known_integer,
    widened,
)
from shohin.formats.onnx.operators.windows import Integers, kernel_of, slide_over
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require
from shohin.ops.sampling import grid_sample, interpolated, linear_taps, weighted_pixels


@operator("GridSample")
def sample_grid(
    x: Value,
    grid: Value,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "bilinear", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, bool(align_corners))


@operator("AffineGrid")
@widened
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    """The standard's function body squeezes a batch of one away, and then fails."""
    batch, _, *spatial = ops.known_integers(size)
    rank = len(spatial)
    require(
        rank and theta.shape == (batch, rank, rank + 1),
        f"{theta.type} does not transform {batch} images of {spatial}",
    )
    coordinates = []
    for axis, extent in enumerate(spatial):
        steps = ops.cast(ops.along_axis(ops.iota([extent]), axis, rank), theta.dtype)
        width = max(extent - 1 if align_corners else extent, 1)
        coordinates.append(ops.broadcast((steps * 2 - (extent - 1)) / width, spatial))
    # A grid lists x first, which is the image's last axis.
    points = ops.stack([*reversed(coordinates), ops.full(spatial, 1, theta.dtype)], -1)
    rows = ops.reshape(points, (math.prod(spatial), rank + 1))
    return ops.reshape(ops.matmul(rows, ops.move_axis(theta, 1, 2)), (batch, *spatial, rank))


def _bin_samples(
    start: Value, length: Value, bins: int, sampling_ratio: int
) -> tuple[Value, Value, Value]:
    """Positions [regions, bins, most samples] along one axis, which are in use, and how many."""
    step = length / bins
    count = ops.full(step.shape, sampling_ratio, step.dtype) if sampling_ratio else ops.ceil(step)
    most = known_integer(ops.reduce_max(ops.maximum(ops.cast(count, INT64), 1)))
    samples = ops.cast(ops.iota((1, 1, most)), step.dtype)
    corners = start + ops.cast(ops.iota((1, bins, 1)), step.dtype) * step
    divisor = ops.maximum(count, 1)
    return corners + (samples + 0.5) * step / divisor, samples < count, divisor


@operator("RoiAlign", since=16)
@widened
def roi_align(
    x: Value,
    rois: Value,
    samples: Value,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    regions = samples.size
    require(x.rank == 4 and rois.shape == (regions, 4), f"{rois.type} are no regions of {x.type}")
    require(sampling_ratio >= 0, "sampling_ratio cannot be negative")
    if regions == 0:
        return ops.full((0, x.shape[1], output_height, output_width), 0, x.dtype)
    half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = ops.expand_axis(ops.cast(rois, x.dtype) * spatial_scale - 0.5 * half_pixel, 1)
    left, top, right, bottom = ops.split(corners, 2, [1] * 4)
    taps, used, total = [], ops.constant(True), ops.constant(1, x.dtype)
    for axis, start, end, bins in ((2, top, bottom, output_height), (3, left, right, output_width)):
        length = end - start if half_pixel else ops.maximum(end - start, 1)
        found = _bin_samples(start, length, bins, sampling_ratio)
        # Rows and columns meet as [regions, row bins, row samples, column bins, column samples].
        position, in_use, count = (
            ops.reshape(v, (*v.shape, 1, 1) if axis == 2 else (regions, 1, 1, *v.shape[1:]))
            for v in found
        )
        extent = x.shape[axis]
        near = ops.cast((position >= -1) & (position <= extent), x.dtype)
        taps.append(
            [(at, share * near) for at, share in linear_taps(ops.clip(position, 0, extent - 1))]
        )
        used, total = used & in_use, total * count
    sample = ops.along_axis(ops.check_index(samples, x.shape[0]), 0, 5)
    terms, used = weighted_pixels(channels_last(x), sample, taps), ops.expand_axis(used, -1)
    if mode == "avg":
        shares = reduce(Value.__add__, terms) / ops.expand_axis(total, -1)
        return channels_first(ops.reduce_sum(ops.where(used, shares, 0), (2, 4)))
    peaks = ops.reduce_max(ops.where(used, reduce(ops.maximum, terms), -math.inf), (2, 4))
    return channels_first(ops.where(ops.reduce_max(used, (2, 4)), peaks, 0))


@operator("RoiAlign")
def roi_align_unshifted(
    x: Value,
    rois: Value,
    samples: Value,
    *,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    return roi_align(
        x,
        rois,
        samples,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _bin_members(start: Value, end: Value, bins: int, extent: int) -> Value:
    """Whether each cell of an axis lies in each bin: [bins, extent]."""
    step = ops.maximum(end - start + 1, 1) / bins
    numbers, cells = (ops.cast(ops.iota(shape), step.dtype) for shape in ((bins, 1), (1, extent)))
    first, stop = ops.floor(numbers * step) + start, ops.ceil((numbers + 1) * step) + start
    return (cells >= first) & (cells < stop)


@operator("MaxRoiPool")
@widened
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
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


@operator("DeformConv")
@widened
def deform_conv(
    x: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    offset_group: int = 1,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    window = slide_over(x, kernel_of(x, weights, kernel_shape), "NOTSET", pads, strides, dilations)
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
        taps.append(linear_taps(move + ops.constant(usual - slide.before, x.dtype)))
    image = channels_last(ops.reshape(x, (planes, channels // offset_group, *spatial)))
    columns = channels_first(interpolated(image, ops.iota((planes, 1, 1)), taps))
    if mask is not None:
        columns = columns * ops.reshape(ops.cast(mask, x.dtype), (planes, 1, *cells))
    depth = math.prod(weights.shape[1:])
    filters = ops.reshape(ops.widen(weights), (group, weights.shape[0] // group, depth))
    product = ops.matmul(filters, ops.reshape(columns, (batch, group, depth, cells[1])))
    y = ops.reshape(product, (batch, weights.shape[0], *window.outputs))
    return y if bias is None else y + ops.along_axis(ops.widen(bias), 1, y.rank)
