"""Operators that read an image at positions that are computed at run time."""

from __future__ import annotations

import math
from typing import Literal

from shohin import ops
from shohin.formats.onnx.operators.common import (
    widened,
)
from shohin.formats.onnx.operators.windows import Integers, kernel_of, slide_over
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import regions
from shohin.ops.sampling import grid_sample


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
    """Written out here, because the standard's function body fails on a batch of one."""
    batch, _, *spatial = ops.known_integers(size)
    rank = len(spatial)
    require(
        rank and theta.shape == (batch, rank, rank + 1),
        f"{theta.type} is not an affine transform for each of {batch} images of {spatial}",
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
    half_pixel = coordinate_transformation_mode == "half_pixel"
    corners = ops.cast(rois, x.dtype) * spatial_scale - 0.5 * half_pixel
    bins, pooling = (output_height, output_width), "average" if mode == "avg" else "largest_term"
    return regions.align(x, corners, samples, bins, sampling_ratio, pooling, not half_pixel)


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


@operator("MaxRoiPool")
@widened
def max_roi_pool(
    x: Value, rois: Value, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Value:
    return regions.max_pool(x, rois, pooled_shape, spatial_scale)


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
    y = regions.deformed_conv(x, weights, offsets, mask, window, group, offset_group)
    return y if bias is None else y + ops.along_axis(ops.widen(bias), 1, y.rank)
