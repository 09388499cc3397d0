"""Resize, and the Upsample that it replaced."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators.common import distinct_axes
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops.resize import Resampling, resize, scaled_size

Coordinates = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]


def _scaled(extents: list[int], scales: Value) -> tuple[list[int], list[float]]:
    factors = ops.known(scales).astype(np.float32).reshape(-1)
    require(
        len(factors) == len(extents) and all(0 < each < np.inf for each in factors),
        f"expected {len(extents)} positive scales, found {factors.tolist()}",
    )
    return list(map(scaled_size, extents, factors.tolist())), factors.tolist()


@operator("Upsample")
@operator("Resize", since=10)
def upsample(x: Value, scales: Value, *, mode: Literal["nearest", "linear"] = "nearest") -> Value:
    sizes, factors = _scaled(list(x.shape), scales)
    for axis in reversed(range(x.rank)):
        if factors[axis] != 1:
            method = Resampling(mode, "asymmetric", "ceil" if factors[axis] < 1 else "floor")
            x = resize(x, [axis], [sizes[axis]], method, [factors[axis]])
    return x


@operator("Resize", since=11)
def resize_(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Literal[
        "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
    ] = "round_prefer_floor",
) -> Value:
    listed = distinct_axes(axes or range(x.rank), x.rank)
    extents = [x.shape[axis] for axis in listed]
    roi, scales, sizes = (each if each and each.size else None for each in (roi, scales, sizes))
    require((scales is None) != (sizes is None), "it needs either scales or sizes")
    factors = regions = None
    if scales is not None:
        targets, factors = _scaled(extents, scales)
    if sizes is not None:
        targets = ops.known_extents(sizes)
        if keep_aspect_ratio_policy != "stretch":
            choose = min if keep_aspect_ratio_policy == "not_larger" else max
            factor = choose(size / extent for size, extent in zip(targets, extents, strict=True))
            targets = [int(factor * each + 0.5) for each in extents]
            factors = [factor] * len(listed)
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi is not None:
        starts, ends = ops.known(roi).astype(np.float64).reshape(2, len(listed)).tolist()
        regions = list(zip(starts, ends, strict=True))
    method = Resampling(
        mode,
        coordinate_transformation_mode,
        nearest_mode,
        cubic_coeff_a,
        bool(exclude_outside),
        bool(antialias),
        extrapolation_value,
    )
    return resize(x, listed, targets, method, factors, regions)
