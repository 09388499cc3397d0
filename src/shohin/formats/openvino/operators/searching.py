"""Searching, counting and finding distinct items."""

from __future__ import annotations

from shohin import ops
from shohin.formats.openvino.operators.operands import IndexType, as_indices, only_integer
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT64, INT32, INT64
from shohin.ir.shapes import require
from shohin.ops import searching


@operator("SearchSorted", 15, "-")
def search_sorted(
    table: Value, x: Value, *, right_mode: bool = False, output_type: IndexType = "i64"
) -> Value:
    return as_indices(searching.search_sorted(table, x, right_mode), output_type)


@operator("Bucketize", 3, "-")
def bucketize(
    x: Value, bounds: Value, *, output_type: IndexType = "i64", with_right_bound: bool = True
) -> Value:
    require(bounds.rank == 1, f"expected a vector of bounds, found {bounds.type}")
    if x.dtype != bounds.dtype:
        x, bounds = ops.cast(x, FLOAT64), ops.cast(bounds, FLOAT64)
    return as_indices(searching.search_sorted(bounds, x, not with_right_bound), output_type)


@operator("Unique", 10, "d")
def unique(
    x: Value,
    axis: Value | None = None,
    *,
    sorted: bool = True,
    index_element_type: IndexType = "i64",
    count_element_type: IndexType = "i64",
) -> list[Value]:
    along = None if axis is None else only_integer(axis)
    items, firsts, inverse, counts = searching.unique(x, along, sorted)
    places = (as_indices(each, index_element_type) for each in (firsts, inverse))
    return [items, *places, as_indices(counts, count_element_type)]


@operator("Histc", 17, "-")
def histogram(
    x: Value,
    *,
    bins: int = 100,
    min: float = 0.0,
    max: float = 0.0,
    preserve_input_type: bool = True,
) -> Value:
    require(bins > 0 and min <= max, f"cannot count in {bins} bins from {min} to {max}")
    numbers = ops.reshape(ops.cast(x, FLOAT64), [x.size])
    low, high = ops.constant(min, FLOAT64), ops.constant(max, FLOAT64)
    if min == max:
        low, high = ops.reduce_min(numbers), ops.reduce_max(numbers)
        margin = ops.cast(ops.equal(low, high), FLOAT64)
        low, high = low - margin, high + margin
    inside = (numbers >= low) & (numbers <= high)
    places = ops.cast(ops.where(inside, (numbers - low) * bins / (high - low), 0), INT64)
    counts = ops.scatter(
        ops.full([bins], 0, INT32), places, ops.cast(inside, INT32), 0, "add", False
    )
    return ops.cast(counts, x.dtype if preserve_input_type else INT32)
