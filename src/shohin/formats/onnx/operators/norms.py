"""Normalisation."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import powers, root, widened
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import element_type
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT64
from shohin.ir.shapes import normal_axis, require
from shohin.ops import normalization


def _stashed(x: Value, stash_type: int) -> Value:
    """Widen x so that its statistics have at least the precision that `stash_type` asks for."""
    return ops.cast(x, FLOAT64) if element_type(stash_type) == FLOAT64 else x


@operator("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[0, 1] = 1,
    training_mode: int = 0,
    context: Context,
) -> tuple[Value, ...]:
    rows = x if spatial and x.rank > 1 else ops.reshape(x, (x.shape[0], -1))

    def normalized(mean: Value, variance: Value) -> Value:
        y = ops.batch_norm(rows, scale, shift, mean, variance, 1, epsilon, momentum)
        return ops.reshape(y, x.shape)

    if not training_mode and context.output_count == 1:
        return (normalized(mean, variance),)
    _, centre, spread = normalization.moments(rows, [0, *range(2, rows.rank)])
    running, saved = [], []
    for old, new in ((mean, centre), (variance, spread)):
        new = ops.reshape(new, old.shape)
        blend = ops.cast(old, new.dtype) * momentum + new * (1 - momentum)
        running.append(ops.cast(blend, old.dtype))
        saved.append(ops.cast(new, old.dtype))
    return normalized(centre, spread), *running, *saved


@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, ...]:
    axes = range(normal_axis(axis, x.rank), x.rank)
    y, *statistics = normalization.layer_norm_with_statistics(
        _stashed(x, stash_type), axes, epsilon, scale, shift
    )
    return ops.cast(y, x.dtype), *(ops.cast(each, element_type(stash_type)) for each in statistics)


@operator("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    axes = range(normal_axis(axis, x.rank), x.rank)
    y = normalization.rms_norm(ops.widen(_stashed(x, stash_type)), axes, epsilon, scale)
    return ops.cast(y, scale.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, shift: Value, *, epsilon: float = 1e-5) -> Value:
    return normalization.instance_norm(x, 1, epsilon, scale, shift)


@operator("GroupNormalization")
def group_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Value:
    if context.opset < 21:  # Before opset 21, scale and shift have a value for each group.
        spread = (num_groups, x.shape[1] // num_groups)
        scale, shift = (ops.broadcast(ops.expand_axis(each, 1), spread) for each in (scale, shift))
    y = normalization.group_norm(_stashed(x, stash_type), 1, num_groups, epsilon, scale, shift)
    return ops.cast(y, x.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Value, *, axes: list[int] | None = None, epsilon: float = 1e-9
) -> Value:
    return normalization.mean_variance_norm(x, [0, 2, 3] if axes is None else axes or None, epsilon)


@operator("LpNormalization")
@widened
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    # Dividing by the largest element first keeps the squares from overflowing or vanishing.
    peak = ops.stop_gradient(ops.reduce_max(ops.absolute(x), axis, keep=True))
    scaled = x / ops.where(ops.equal(peak, 0), 1, peak)
    norm = root(ops.reduce_sum(powers(scaled, p), axis, keep=True), p)
    return scaled / ops.where(ops.equal(peak, 0), 1, norm)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(size > 0, f"its size must be positive, not {size}")
    before, after = (size - 1) // 2, size // 2
    return normalization.local_response_norm(x, 1, before, after, bias, alpha / size, beta)
