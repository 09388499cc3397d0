"""Interpolate, in its three forms, and GridSample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import (
    integers,
    same_lengths,
)
from shohin.formats.openvino.registry import Integers, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32
from shohin.ir.extents import same
from shohin.ir.shapes import normal_axis, require
from shohin.ops import resize, sampling

Mode = Literal["nearest", "linear", "linear_onnx", "cubic", "bilinear_pillow", "bicubic_pillow"]
Coordinates = Literal[
    "half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn", "align_corners"
]
Nearest = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
PILLOW_CUBIC = -0.5  # OpenVINO uses it whatever cube_coeff says, and its converters rely on that.
SCALE_SLACK = 1e-6  # Added to a scale, so that 1/3 of 9 is not rounded down to 2.


def _padded(x: Value, begins: Integers, ends: Integers) -> Value:
    begins, ends = ((*each, *[0] * x.rank)[: x.rank] for each in (begins, ends))
    return ops.pad_constant(x, list(zip(begins, ends, strict=True)))


def _nearest(
    x: Value, axis: int, size: int, scale: float | None, rule: str, rounding: Nearest
) -> Value:
    """Ties fall as they do in OpenVINO, which computes positions in float32."""
    if rounding == "simple":
        rounding = "ceil" if (size < x.shape[axis] if scale is None else scale < 1) else "floor"

    def indices(inputs: int, outputs: int) -> resize.Table:
        positions = resize.source_positions(rule, inputs, outputs, scale, dtype=FLOAT32)
        return resize.rounded(positions, rounding)

    return resize.pick_by(x, axis, size, indices)


def _differ(size: int, extent: int, scale: float | None) -> bool:
    """Whether an axis is resampled. By sizes, that changes nothing where free ones are equal."""
    return not same(size, extent) if scale is None else size != extent


def _sizes_and_scales(
    extents: Sequence[int], target: Value, by_scales: bool
) -> tuple[list[int], list[Any]]:
    """Where the file gives sizes, each scale is None."""
    require(target.size == len(extents), f"{target.type} does not resize {len(extents)} axes")
    require(0 not in extents, "cannot resize an empty axis")
    if not by_scales:
        return integers(target), [None] * len(extents)
    scales = ops.known(ops.cast(target, FLOAT32)).ravel()
    require(np.all((scales > 0) & (scales < 2**31)), f"cannot scale by {scales.tolist()}")
    sizes = [
        extent if scale == 1 else resize.scaled_size(extent, scale, SCALE_SLACK)
        for extent, scale in zip(extents, scales, strict=True)
    ]
    return sizes, scales.tolist()


@operator("Interpolate", 11)
def interpolate(
    x: Value,
    target: Value,
    axes: Value | None = None,
    *,
    mode: Mode,
    shape_calculation_mode: Literal["sizes", "scales"],
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Nearest = "round_prefer_floor",
    antialias: bool = False,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    cube_coeff: float = -0.75,
) -> Value:
    x = _padded(x, pads_begin, pads_end)
    listed = range(x.rank) if axes is None else [normal_axis(a, x.rank) for a in integers(axes)]
    extents = [x.shape[axis] for axis in listed]
    sizes, scales = _sizes_and_scales(extents, target, shape_calculation_mode == "scales")
    require(all(0 < size < 2**24 for size in sizes), f"cannot resize to {sizes}")
    if mode == "linear" and x.rank < 5:
        mode = "linear_onnx"  # As OpenVINO does, which therefore does not antialias these.
    pillow, rule = mode.endswith("pillow"), coordinate_transformation_mode
    method = resize.Resampling(
        "cubic" if "cubic" in mode else "linear",
        "half_pixel" if pillow else rule,
        cubic_coefficient=PILLOW_CUBIC if pillow else cube_coeff,
        exclude_outside=pillow or mode == "linear",
        antialias=pillow or (antialias and mode == "linear"),
    )
    changed = [
        each
        for each in zip(listed, sizes, scales, strict=True)
        if _differ(each[1], x.shape[each[0]], each[2])
    ]
    if mode == "nearest":
        for axis, size, scale in changed:
            x = _nearest(x, axis, size, scale, rule, nearest_mode)
        return x
    if not changed:
        return x
    require(x.dtype != BOOL, "cannot interpolate bool")
    along, sizes, scales = map(list, zip(*changed, strict=True))
    return resize.resize(x, along, sizes, method, None if pillow or None in scales else scales)


@operator("Interpolate", 4)
def interpolate_4(
    x: Value,
    sizes: Value,
    scales: Value,
    axes: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "linear_onnx", "cubic"],
    shape_calculation_mode: Literal["sizes", "scales"],
    coordinate_transformation_mode: Coordinates = "half_pixel",
    nearest_mode: Nearest = "round_prefer_floor",
    antialias: bool = False,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    cube_coeff: float = -0.75,
) -> Value:
    return interpolate(
        x,
        sizes if shape_calculation_mode == "sizes" else scales,
        axes,
        mode=mode,
        shape_calculation_mode=shape_calculation_mode,
        coordinate_transformation_mode=coordinate_transformation_mode,
        nearest_mode=nearest_mode,
        antialias=antialias,
        pads_begin=pads_begin,
        pads_end=pads_end,
        cube_coeff=cube_coeff,
    )


@operator("Interpolate", 1)
def interpolate_1(
    x: Value,
    sizes: Value,
    *,
    axes: Integers,
    mode: Literal["nearest", "linear", "cubic"],
    align_corners: bool = True,
    antialias: bool = False,
    pads_begin: Integers = (),
    pads_end: Integers = (),
) -> Value:
    same_lengths(axes=axes, sizes=integers(sizes))
    spatial = x.rank >= 4 and sorted(axes) == list(range(2, x.rank))
    return interpolate(
        x,
        sizes,
        ops.constant(sorted(axes), np.int64),
        mode="linear_onnx" if mode == "linear" and spatial else mode,
        shape_calculation_mode="sizes",
        coordinate_transformation_mode="align_corners" if align_corners else "asymmetric",
        nearest_mode="simple",
        antialias=antialias,
        pads_begin=pads_begin,
        pads_end=pads_end,
    )


@operator("GridSample", 9, "do")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    align_corners: bool = False,
    mode: Literal["bilinear", "bicubic", "nearest"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Value:
    return sampling.grid_sample(x, grid, mode.removeprefix("bi"), padding_mode, align_corners)
