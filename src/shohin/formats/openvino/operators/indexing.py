"""Reading and writing at positions that a tensor holds."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import (
    IndexType,
    as_indices,
    only_integer,
)
from shohin.formats.openvino.operators.shapes import slices
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT32, INT64, extremes, is_float, is_integer
from shohin.ir.reduction import identity
from shohin.ir.shapes import normal_axis, require
from shohin.ops import rearrange

COMBINATIONS = {
    "none": "replace",
    "copy": "replace",
    "sum": "add",
    "mean": "add",
    "sub": "subtract",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
}


def _take(x: Value, indices: Value, axis: int, batch_axes: int) -> Value:
    """Gather at indices that are known to be in range.

    Batch axes pair samples with their indices.
    """
    if batch_axes == 0:
        if indices.size == 1 and indices.array is not None and x.shape[axis]:
            start = int(np.clip(indices.array.item(), 0, x.shape[axis] - 1))
            shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
            return ops.reshape(ops.slice_axis(x, axis, start, start + 1), shape)
        return ops.gather(x, indices, axis, check=False)
    batch, extent = x.shape[:batch_axes], x.shape[axis]
    between, after, picked = (
        x.shape[batch_axes:axis],
        x.shape[axis + 1 :],
        indices.shape[batch_axes:],
    )
    starts = np.arange(math.prod(x.shape[:axis]), dtype=np.int64) * extent
    offsets = ops.constant(starts.reshape(*batch, *between, *[1] * len(picked)))
    rows = ops.reshape(indices, (*batch, *[1] * len(between), *picked)) + offsets
    return ops.gather(ops.reshape(x, (len(starts) * extent, *after)), rows, check=False)


def _gather_axes(x: Value, indices: Value, axis: Value, batch_dims: int) -> tuple[int, int]:
    along = normal_axis(only_integer(axis), x.rank)
    batch_axes = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    require(
        is_integer(indices.dtype)
        and 0 <= batch_axes <= min(along, indices.rank)
        and x.shape[:batch_axes] == indices.shape[:batch_axes],
        f"indices {indices.type} with {batch_dims} batch axes do not fit axis {along} of {x.type}",
    )
    return along, batch_axes


@operator("Gather", 1, "w")
def gather_1(x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    along, batch_axes = _gather_axes(x, indices, axis, batch_dims)
    return _take(x, ops.check_index(indices, x.shape[along]), along, batch_axes)


@operator("Gather", 8, "w")
def gather(x: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    """An index out of range reads zeros."""
    along, batch_axes = _gather_axes(x, indices, axis, batch_dims)
    extent, indices = x.shape[along], ops.cast(indices, INT64)
    indices = ops.where(indices < 0, indices + extent, indices)
    inside = (indices >= 0) & (indices < extent)
    taken = _take(x, indices, along, batch_axes)
    if inside.array is not None and inside.array.all():
        return taken
    between, after = [1] * (along - batch_axes), [1] * (x.rank - along - 1)
    shape = (*indices.shape[:batch_axes], *between, *indices.shape[batch_axes:], *after)
    return ops.where(ops.reshape(inside, shape), taken, 0)


@operator("GatherElements", 6, "w")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return ops.gather_elements(x, indices, axis)


@operator("GatherND", 8, "w")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)


@operator("GatherND", 5, "w")
def gather_nd_5(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    """This form merges the batch axes into one."""
    y = ops.gather_nd(x, indices, batch_dims)
    if batch_dims < 2:
        return y
    return ops.reshape(y, (math.prod(y.shape[:batch_dims]), *y.shape[batch_dims:]))


@operator("ScatterNDUpdate", 15, "o-o")
def scatter_nd_update(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    reduction: Literal["none", "copy", "sum", "sub", "prod", "min", "max"] = "none",
) -> Value:
    require(indices.dtype in (INT32, INT64), f"indices must be i32 or i64, not {indices.dtype}")
    if indices.shape == (x.rank,) and updates.size == 1:
        updates = ops.reshape(updates, ())
    return ops.scatter_nd(x, indices, updates, COMBINATIONS[reduction])


@operator("ScatterNDUpdate", 4, "o-o")
def scatter_nd_update_3(x: Value, indices: Value, updates: Value) -> Value:
    return scatter_nd_update(x, indices, updates)


@operator("ScatterUpdate", 3, "o-o")
def scatter_update(x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    return ops.scatter(x, indices, updates, only_integer(axis))


@operator("ScatterElementsUpdate", 3, "o-o")
def scatter_elements_update(
    x: Value,
    indices: Value,
    updates: Value,
    axis: Value,
    *,
    reduction: Literal["none", "sum", "prod", "min", "max", "mean"] = "none",
    use_init_val: bool = True,
) -> Value:
    function, along = COMBINATIONS[reduction], only_integer(axis)

    def scatter(whole: Value, parts: Value, function: str) -> Value:
        return ops.scatter_elements(whole, indices, parts, along, function)

    if not use_init_val and function != "replace":
        x = scatter(x, ops.full(updates.shape, identity(function, x.dtype), x.dtype), "replace")
    y = scatter(x, updates, function)
    if reduction != "mean":
        return y
    require(extremes(x.dtype)[1] > 1, "cannot average booleans")
    counts = scatter(
        ops.full(x.shape, use_init_val, INT32), ops.full(updates.shape, 1, INT32), "add"
    )
    divisors = ops.cast(ops.maximum(counts, 1), x.dtype)
    return y / divisors if is_float(x.dtype) else ops.floor_divide(y, divisors)


@operator("SliceScatter", 15, "oo")
def slice_scatter(
    x: Value, updates: Value, starts: Value, stops: Value, steps: Value, axes: Value | None = None
) -> Value:
    positions = ops.slice(ops.iota(x.shape), slices(x, starts, stops, steps, axes))
    return ops.reshape(
        ops.scatter(ops.reshape(x, [x.size]), positions, updates, check=False), x.shape
    )


@operator("OneHot", roles="-")
def one_hot(
    indices: Value,
    depth: Value,
    on: Value,
    off: Value,
    *,
    axis: int,
    negative_indices_mode: Literal["ignore_negative", "normalize"] = "ignore_negative",
) -> Value:
    from_end = negative_indices_mode == "normalize"
    return rearrange.one_hot(indices, only_integer(depth), on, off, axis, from_end)


@operator("NonZero", 3, "-")
def non_zero(x: Value, *, output_type: IndexType = "i64") -> Value:
    coordinates = rearrange.coordinates(rearrange.true_positions(x), x.shape or (1,))
    return as_indices(ops.stack(coordinates), output_type)
