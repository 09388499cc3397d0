"""Searching sorted tensors, and finding the distinct items of any."""

from __future__ import annotations

import math
from collections.abc import Callable

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.extents import bounds
from shohin.ir.shapes import require
from shohin.ops import rearrange


def search_sorted(table: Value, x: Value, right: bool = False) -> Value:
    """numpy.searchsorted. A table of several rows has one for each row of x."""
    require(
        table.rank == 1 or (table.rank > 1 and table.shape[:-1] == x.shape[:-1]),
        f"cannot search {table.type} for {x.type}",
    )
    length, flat = table.shape[-1], ops.reshape(table, [table.size])
    starts = ops.iota((*table.shape[:-1], 1) if table.rank > 1 else ()) * length
    count = ops.full(x.shape, 0, INT64)
    for bit in reversed(range(bounds(length)[1].bit_length())):
        further = count + (1 << bit)
        entry = ops.gather(flat, starts + further - 1, check=False)
        beyond = (entry > x) if right else (entry >= x)
        count = ops.where((further > length) | beyond, count, further)
    return count


def _sorted_rows(rows: Value) -> Value:
    """The stable lexicographic order of a matrix's rows."""

    def by_column(order: Value, column: Value) -> list[Value]:
        keys = ops.gather(column, order, check=False)
        return [ops.gather(order, ops.argsort(keys), check=False)]

    start = ops.iota(rows.shape[:1])
    return ops.scan(by_column, [start], [ops.transpose(rows, (1, 0))], rows.shape[1], True)[0]


def unique(
    x: Value,
    axis: int | None,
    in_order: bool,
    true_positions: Callable[[Value], Value] = rearrange.true_positions,
) -> tuple[Value, Value, Value, Value]:
    """numpy.unique, with the first positions, the inverse and the counts.

    The items are sorted if `in_order`, and otherwise come as they first appear.
    """
    source = ops.reshape(x, [x.size]) if axis is None else x
    items = ops.move_axis(source, axis or 0, 0)
    total = items.shape[0]
    if total == 0:
        nothing = ops.full([0], 0, INT64)
        return source, nothing, nothing, nothing
    rows = ops.reshape(items, (total, math.prod(items.shape[1:])))
    order = _sorted_rows(rows)
    ranked = ops.gather(rows, order, check=False)
    later, earlier = ops.slice_axis(ranked, 0, 1, None), ops.slice_axis(ranked, 0, 0, -1)
    differs = ops.not_equal(later, earlier) & ~(ops.is_nan(later) & ops.is_nan(earlier))
    is_first = ops.pad_constant(ops.reduce_max(differs, 1), [(1, 0)], True)
    starts = true_positions(is_first)
    firsts = ops.gather(order, starts, check=False)
    counts = (
        ops.concat([ops.slice_axis(starts, 0, 1, None), ops.constant([total], INT64)], 0) - starts
    )
    groups = ops.cumulative("add", ops.cast(is_first, INT64), 0) - 1
    inverse = ops.scatter(ops.zeros_like(order), order, groups, check=False)
    if not in_order:
        appearance = ops.argsort(firsts)
        firsts, counts = (ops.gather(each, appearance, check=False) for each in (firsts, counts))
        inverse = ops.gather(ops.argsort(appearance), inverse, check=False)
    return ops.gather(source, firsts, axis or 0, check=False), firsts, inverse, counts
