"""Normalisation."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.openvino.operators.operands import (
    integers,
)
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import normalization


@operator("BatchNormInference", 5, "dwwss")
def batch_norm(
    x: Value, scale: Value, shift: Value, mean: Value, variance: Value, *, epsilon: float
) -> Value:
    return ops.batch_norm(x, scale, shift, mean, variance, 1, epsilon)


@operator("BatchNormInference", 1, "wwdss")
def batch_norm_1(
    scale: Value, shift: Value, x: Value, mean: Value, variance: Value, *, epsilon: float
) -> Value:
    return batch_norm(x, scale, shift, mean, variance, epsilon=epsilon)


@operator("GroupNormalization", 12, "dww")
def group_norm(x: Value, scale: Value, shift: Value, *, num_groups: int, epsilon: float) -> Value:
    return normalization.group_norm(x, 1, num_groups, epsilon, scale, shift)


@operator("MVN")
def mean_variance_2(
    x: Value,
    *,
    eps: float,
    across_channels: bool = False,
    normalize_variance: bool = False,
) -> Value:
    axes = list(range(1 if across_channels else 2, x.rank))
    return normalization.mean_variance_norm(x, axes, eps, True, normalize_variance)


@operator("MVN", 6)
def mean_variance(
    x: Value,
    axes: Value,
    *,
    eps: float,
    normalize_variance: bool,
    eps_mode: Literal["inside_sqrt", "outside_sqrt"],
) -> Value:
    inside = eps_mode == "inside_sqrt"
    return normalization.mean_variance_norm(x, integers(axes), eps, inside, normalize_variance)


@operator("NormalizeL2")
def normalize_l2(x: Value, axes: Value, *, eps: float, eps_mode: Literal["add", "max"]) -> Value:
    if axes.size == 0:
        return ops.cast(ops.not_equal(x, 0), x.dtype)
    guard: Literal["add", "maximum"] = "add" if eps_mode == "add" else "maximum"
    return normalization.l2_normalize(x, integers(axes), eps, guard)


@operator("GRN")
def global_response(x: Value, *, bias: float) -> Value:
    return normalization.l2_normalize(x, 1, bias, "add")


@operator("LRN")
def local_response(
    x: Value, axes: Value, *, alpha: float, beta: float, bias: float, size: int
) -> Value:
    listed = sorted(set(integers(axes)))
    require(
        size > 0 and len(listed) <= x.rank,
        f"cannot normalise over a window of size {size} on the axes {listed}",
    )
    share, reach = alpha / size ** len(listed), (size - 1) // 2
    return normalization.local_response_norm(x, listed, reach, reach, bias, share, beta)
