"""Sums and means of rows of a table, in groups: PyTorch's EmbeddingBag, and segments."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import only_integer
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64, is_float
from shohin.ir.shapes import require

Reduction = Literal["sum", "mean"]


def _weighted_rows(table: Value, indices: Value, weights: Value | None) -> Value:
    rows = ops.gather(table, indices)
    if weights is None:
        return rows
    require(weights.shape == indices.shape, f"weights {weights.type} do not fit {indices.type}")
    return rows * ops.reshape(weights, (*indices.shape, *[1] * (table.rank - 1)))


def _grouped(rows: Value, groups: Value, count: int, function: str, start: float) -> Value:
    """The rows of each group, combined. Those of no group, outside 0 to count, are dropped."""
    groups = ops.cast(groups, INT64)
    places = ops.where((groups >= 0) & (groups < count), groups, count)
    totals = ops.full((count + 1, *rows.shape[1:]), start, rows.dtype)
    return ops.slice_axis(ops.scatter(totals, places, rows, 0, function, check=False), 0, 0, count)


def _sizes(groups: Value, count: int, rank: int) -> Value:
    sizes = _grouped(ops.full(groups.shape, 1, INT64), groups, count, "add", 0)
    return ops.along_axis(sizes, 0, rank)


def _bags(
    table: Value, rows: Value, groups: Value, count: int, default: Value | None, mean: bool
) -> Value:
    """An empty bag is the table's `default` row, or zeros if that is absent or negative."""
    totals, sizes = _grouped(rows, groups, count, "add", 0), _sizes(groups, count, table.rank)
    if mean:
        totals = totals / ops.cast(ops.maximum(sizes, 1), totals.dtype)
    if default is None:
        return totals
    default = ops.reshape(default, ())
    spare = ops.gather(table, ops.maximum(default, 0))
    return ops.where(ops.equal(sizes, 0) & (default >= 0), spare, totals)


@operator("EmbeddingBagOffsetsSum", 3, "w---d")
@operator("EmbeddingBagOffsets", 15, "w---d")
def bags_by_offsets(
    table: Value,
    indices: Value,
    offsets: Value,
    default: Value | None = None,
    weights: Value | None = None,
    *,
    reduction: Reduction = "sum",
) -> Value:
    require(
        indices.rank == offsets.rank == 1, f"{offsets.type} are not offsets into {indices.type}"
    )
    # An index belongs to the last bag that starts at or before it.
    starts = _sizes(offsets, indices.size, 1)
    groups = ops.cumulative("add", starts, 0) - 1
    rows = _weighted_rows(table, indices, weights)
    return _bags(table, rows, groups, offsets.size, default, reduction == "mean")


@operator("EmbeddingBagPackedSum", 3, "w-d")
@operator("EmbeddingBagPacked", 15, "w-d")
def packed_bags(
    table: Value, indices: Value, weights: Value | None = None, *, reduction: Reduction = "sum"
) -> Value:
    require(indices.rank == 2, f"expected a row of indices for each bag, found {indices.type}")
    rows = _weighted_rows(table, indices, weights)
    return (ops.reduce_mean if reduction == "mean" else ops.reduce_sum)(rows, 1)


@operator("EmbeddingSegmentsSum", 3, "w----d")
def bags_by_segments(
    table: Value,
    indices: Value,
    segments: Value,
    count: Value,
    default: Value | None = None,
    weights: Value | None = None,
) -> Value:
    rows = _weighted_rows(table, indices, weights)
    return _bags(table, rows, segments, only_integer(count), default, mean=False)


@operator("SegmentMax", 16, "d")
def segment_max(
    x: Value, segments: Value, count: Value | None = None, *, fill_mode: Literal["zero", "lowest"]
) -> Value:
    require(segments.shape == x.shape[:1], f"{segments.type} are not segments of {x.type}")
    total = only_integer(ops.reduce_max(segments) + 1 if count is None else count)
    lowest = float(np.finfo(x.dtype).min) if is_float(x.dtype) else np.iinfo(x.dtype).min
    peaks = _grouped(x, segments, total, "maximum", lowest)
    return (
        peaks if fill_mode == "lowest" else ops.where(_sizes(segments, total, x.rank) > 0, peaks, 0)
    )
