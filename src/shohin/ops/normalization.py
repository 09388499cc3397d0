"""Normalisation by a tensor's own statistics.

Narrow floats are widened, and rounded once at the end. A variance is the mean square of the
centred values, which stays accurate where the mean is large.
"""

from __future__ import annotations

import math
from typing import Literal

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.reduction import Axes
from shohin.ir.shapes import normal_axis, replaced, require


def _wide(x: Value) -> Value:
    require(is_float(x.dtype), f"cannot normalise {x.dtype}")
    return ops.widen(x)


def _affine(y: Value, scale: Value | None, shift: Value | None, like: Value) -> Value:
    if scale is not None:
        y = y * ops.cast(scale, y.dtype)
    if shift is not None:
        y = y + ops.cast(shift, y.dtype)
    require(y.shape == like.shape, f"the scale and shift do not fit {list(like.shape)}")
    return ops.cast(y, like.dtype)


def moments(x: Value, axes: Axes) -> tuple[Value, Value, Value]:
    """The centred values, the mean and the variance: all widened, with the axes kept."""
    wide = _wide(x)
    mean = ops.reduce_mean(wide, axes, keep=True)
    centred = wide - mean
    return centred, mean, ops.reduce_mean(centred * centred, axes, keep=True)


def layer_norm_with_statistics(
    x: Value, axes: Axes, epsilon: float, scale: Value | None = None, shift: Value | None = None
) -> tuple[Value, Value, Value]:
    """`layer_norm`, with the mean and the inverse standard deviation, widened."""
    centred, mean, variance = moments(x, axes)
    inverse = ops.rsqrt(variance + epsilon)
    return _affine(centred * inverse, scale, shift, x), mean, inverse


def layer_norm(
    x: Value, axes: Axes, epsilon: float, scale: Value | None = None, shift: Value | None = None
) -> Value:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift. The last two broadcast."""
    return layer_norm_with_statistics(x, axes, epsilon, scale, shift)[0]


def rms_norm(
    x: Value, axes: Axes, epsilon: float, scale: Value | None = None, shift: Value | None = None
) -> Value:
    """x / sqrt(mean(x * x) + epsilon) * scale + shift. The last two broadcast."""
    wide = _wide(x)
    inverse = ops.rsqrt(ops.reduce_mean(wide * wide, axes, keep=True) + epsilon)
    return _affine(wide * inverse, scale, shift, x)


def _per_channel(vector: Value | None, x: Value, axis: int) -> Value | None:
    if vector is None:
        return None
    require(
        vector.size in (1, x.shape[axis]),
        f"expected {x.shape[axis]} values, one for each channel, found {vector.size}",
    )
    return ops.along_axis(vector, axis, x.rank)


def instance_norm(
    x: Value, axis: int, epsilon: float, scale: Value | None = None, shift: Value | None = None
) -> Value:
    """Normalise each sample's channel, on `axis`. Scale and shift have a value for each."""
    axis = normal_axis(axis, x.rank)
    spatial = [each for each in range(1, x.rank) if each != axis]
    return layer_norm(x, spatial, epsilon, *(_per_channel(v, x, axis) for v in (scale, shift)))


def group_norm(
    x: Value,
    axis: int,
    groups: int,
    epsilon: float,
    scale: Value | None = None,
    shift: Value | None = None,
) -> Value:
    """Normalise each sample's groups of channels. Scale and shift have a value for each channel."""
    axis = normal_axis(axis, x.rank)
    channels = x.shape[axis]
    require(
        axis > 0 and groups > 0 and channels % groups == 0,
        f"{channels} channels do not divide into {groups} groups",
    )
    grouped = ops.reshape(_wide(x), replaced(x.shape, axis, groups, channels // groups))
    y = ops.reshape(instance_norm(grouped, axis, epsilon), x.shape)
    return _affine(y, _per_channel(scale, x, axis), _per_channel(shift, x, axis), x)


def mean_variance_norm(
    x: Value,
    axes: Axes,
    epsilon: float,
    epsilon_inside: bool = False,
    normalize_variance: bool = True,
) -> Value:
    """(x - mean) / (deviation + epsilon); or with epsilon inside the root; or only centred."""
    if normalize_variance and epsilon_inside:
        return layer_norm(x, axes, epsilon)
    y, _, variance = moments(x, axes)
    return ops.cast(y / (ops.sqrt(variance) + epsilon) if normalize_variance else y, x.dtype)


def l2_normalize(
    x: Value, axes: Axes, epsilon: float, guard: Literal["add", "maximum"] = "maximum"
) -> Value:
    """x / sqrt(guard(sum(x * x), epsilon)). To bound the norm itself, give its bound squared."""
    wide = _wide(x)
    squares = ops.reduce_sum(wide * wide, axes, keep=True)
    return ops.cast(wide / ops.sqrt(ops.elementwise(guard, squares, epsilon)), x.dtype)


def _window_sums(x: Value, axis: int, before: int, after: int) -> Value:
    extent = x.shape[axis]
    before, after = min(before, extent), min(after, extent)
    window = ops.window([extent], [before + after + 1], padding=[(before, after)])
    rows = ops.reshape(x, (math.prod(x.shape[:axis]), extent, math.prod(x.shape[axis + 1 :])))
    return ops.reshape(ops.sum_pool(rows, window), x.shape)


def local_response_norm(
    x: Value, axes: int | list[int], before: int, after: int, bias: float, alpha: float, beta: float
) -> Value:
    """x / (bias + alpha * s) ** beta, where s sums squares from `before` to `after` on each axis.

    Formats that average the window divide `alpha` by its size first.
    """
    require(min(before, after) >= 0, "the window of a local response is empty")
    wide = _wide(x)
    sums = wide * wide
    for axis in [axes] if isinstance(axes, int) else axes:
        sums = _window_sums(sums, normal_axis(axis, x.rank), before, after)
    return ops.cast(wide * ops.power(sums * alpha + bias, -beta), x.dtype)
