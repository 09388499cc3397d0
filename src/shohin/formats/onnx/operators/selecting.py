"""Operators whose result's size depends on the data. Each pauses the program to count."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import known_extent, places_along, scalar
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32, INT64
from shohin.ir.elementwise import Map
from shohin.ir.extents import same
from shohin.ir.shapes import require
from shohin.ops import searching
from shohin.ops.rearrange import coordinates


def _true_count(mask: Value, counts: dict[Value, int]) -> int:
    """Each question pauses the program, and exporters index by one mask again and again."""
    if mask.operation == Map("not") and mask.dtype == BOOL:
        return mask.size - _true_count(mask.node.inputs[0], counts)
    if mask not in counts:
        counts[mask] = known_extent(ops.reduce_sum(ops.cast(ops.cast(mask, BOOL), INT64)))
    return counts[mask]


def _true_positions(mask: Value, context: Context) -> Value:
    count = _true_count(mask, context.shared.true_counts)
    if count <= 0 or same(count, mask.size):
        count = count if count > 0 else 0
        return ops.iota([count])
    return ops.slice_axis(ops.compact(ops.cast(mask, BOOL))[0], 0, 0, count)


@operator("NonZero")
def nonzero(x: Value, *, context: Context) -> Value:
    positions = _true_positions(x, context)
    if x.rank == 0:
        return ops.full((0, positions.size), 0, INT64)
    return ops.stack(coordinates(positions, x.shape))


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None, context: Context) -> Value:
    source = ops.reshape(x, [x.size]) if axis is None else x
    return ops.gather(source, _true_positions(condition, context), axis or 0)


@operator("Unique")
def unique(
    x: Value, *, axis: int | None = None, sorted: int = 1, context: Context
) -> tuple[Value, ...]:
    return searching.unique(x, axis, bool(sorted), lambda mask: _true_positions(mask, context))


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
    context: Context,
) -> Value:
    require(
        scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4),
        f"boxes {boxes.type} do not go with scores {scores.type}",
    )
    if limit is None or limit.size == 0 or scores.size == 0:
        return ops.full((0, 3), 0, INT64)
    batch, classes, count = scores.shape
    first, second = ops.split(boxes, 2, [2, 2])
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = ops.concat([ops.minimum(first, second), ops.maximum(first, second)], 2)
    order = ops.argsort(scores, descending=True)
    numbers = ops.reshape(order + places_along(scores, 0) * count, (batch * classes, count))
    ranked = ops.gather(ops.reshape(corners, (batch * count, 4)), numbers, check=False)
    candidates = ops.full(numbers.shape, True, BOOL)
    if threshold is not None and threshold.size:
        passing = ops.gather_elements(scores, order, 2) > scalar(threshold)
        candidates = ops.reshape(passing, numbers.shape)
    overlap = overlap if overlap and overlap.size else ops.constant(0, FLOAT32)
    kept = _true_positions(ops.suppress(ranked, candidates, overlap, limit), context)
    chosen = ops.gather(ops.reshape(order, [order.size]), kept, check=False)
    return ops.stack([*coordinates(kept, scores.shape)[:2], chosen], 1)
