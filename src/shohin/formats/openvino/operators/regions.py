"""Pooling regions of an image, as two-stage detectors do, and YOLO's own layers."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.openvino.registry import Floats, Integers, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import normal_axis, require
from shohin.ops import regions


@operator("ROIAlign", 3, "d")
def roi_align(
    x: Value,
    rois: Value,
    samples: Value,
    *,
    pooled_h: int,
    pooled_w: int,
    sampling_ratio: int,
    spatial_scale: float,
    mode: Literal["avg", "max"],
    aligned_mode: Literal["asymmetric", "half_pixel_for_nn", "half_pixel"] = "asymmetric",
) -> Value:
    corners = (rois + 0.5 if aligned_mode == "half_pixel" else rois) * spatial_scale
    aligned, pooling = aligned_mode != "asymmetric", "average" if mode == "avg" else "largest"
    corners = corners - 0.5 if aligned else corners
    bins = pooled_h, pooled_w
    return regions.align(x, corners, samples, bins, sampling_ratio, pooling, not aligned)


@operator("ROIPooling", 2, "d")
def roi_pooling(
    x: Value,
    rois: Value,
    *,
    spatial_scale: float,
    output_roi: Integers = (),
    output_size: Integers = (),
    pooled_h: int = 0,
    pooled_w: int = 0,
    method: Literal["max", "bilinear"] = "max",
) -> Value:
    bins = (pooled_h, pooled_w) if pooled_h else output_roi or output_size
    require(len(bins) == 2 and min(bins) > 0, f"cannot pool to {list(bins)}")
    if method == "max":
        return regions.max_pool(x, rois, bins, spatial_scale)
    require(rois.shape[1:] == (5,), f"expected five numbers for each region, found {rois.type}")
    samples, left, top, right, bottom = ops.split(rois, 1, [1] * 5)
    corners = ops.concat([top, left, bottom, right], 1)
    samples = ops.cast(ops.reshape(samples, rois.shape[:1]), INT64)
    return regions.crop_and_resize(x, corners, samples, bins, 0, nearest=False)


@operator("RegionYolo", roles="d")
def region_yolo(
    x: Value,
    *,
    axis: int,
    end_axis: int,
    classes: int,
    coords: int,
    num: int,
    do_softmax: bool = True,
    anchors: Floats = (),
    mask: Integers = (),
) -> Value:
    """The anchors are only recorded here, for the application that decodes the boxes."""
    require(x.rank == 4 and coords >= 2, f"{x.type} holds no boxes of {coords} coordinates")
    shape = x.shape[0], num if do_softmax else len(mask), coords + 1 + classes, *x.shape[2:]
    centres, sizes, objects, scores = ops.split(
        ops.reshape(x, shape), 2, [2, coords - 2, 1, classes]
    )
    scores = ops.softmax(scores, 2) if do_softmax else ops.sigmoid(scores)
    y = ops.concat([ops.sigmoid(centres), sizes, ops.sigmoid(objects), scores], 2)
    if not do_softmax:
        return ops.reshape(y, x.shape)
    first, last = normal_axis(axis, 4), normal_axis(end_axis, 4)
    return ops.reshape(y, (*x.shape[:first], -1, *x.shape[last + 1 :]))


@operator("ReorgYolo", 2)
def reorg_yolo(x: Value, *, stride: Integers) -> Value:
    """Darknet's own shuffle, which is not SpaceToDepth although it gives the same shape."""
    require(x.rank == 4 and stride and stride[0] > 0, f"cannot shuffle {x.type} by {list(stride)}")
    (batch, channels, height, width), step = x.shape, stride[0]
    blocks = ops.reshape(x, (batch, channels // step**2, height, step, width, step))
    moved = ops.transpose(blocks, (0, 3, 5, 1, 2, 4))
    return ops.reshape(moved, (batch, channels * step**2, height // step, width // step))
