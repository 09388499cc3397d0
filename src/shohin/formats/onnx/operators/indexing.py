"""Reading and writing at positions that tensors give."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from shohin import ops
from shohin.formats.onnx.operators.common import known_extent, places_along
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Measured, Value
from shohin.ir.dtypes import INT64, compute_type, is_float
from shohin.ir.extents import same
from shohin.ir.shapes import normal_axis, replaced, require
from shohin.ops import rearrange

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_FUNCTIONS = {"none": "replace", "mul": "multiply", "max": "maximum", "min": "minimum"}


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    is_known = indices.array is not None or isinstance(indices.operation, Measured)
    if is_known and same(indices.size, 1) and x.array is None:
        axis = normal_axis(axis, x.rank)
        (index,) = ops.known_extents(ops.check_index(indices, x.shape[axis]))
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return ops.reshape(ops.slice_axis(x, axis, index, index + 1), shape)
    return ops.gather(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return ops.gather_elements(x, indices, axis)


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return ops.gather_nd(x, indices, batch_dims)


def _scattered(
    scatter: Callable[[Value, Value, str], Value], x: Value, updates: Value, reduction: Reduction
) -> Value:
    if reduction != "mean":
        return scatter(x, updates, _FUNCTIONS.get(reduction, reduction))
    wide = compute_type(x.dtype) if is_float(x.dtype) else INT64
    totals = scatter(ops.cast(x, wide), ops.cast(updates, wide), "add")
    counts = scatter(ops.full(x.shape, 1, wide), ops.full(updates.shape, 1, wide), "add")
    return ops.cast(
        totals / counts if is_float(wide) else ops.floor_divide(totals, counts), x.dtype
    )


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    return _scattered(
        lambda a, b, how: ops.scatter_elements(a, indices, b, axis, how), x, updates, reduction
    )


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    return _scattered(lambda a, b, how: ops.scatter_nd(a, indices, b, how), x, updates, reduction)


@operator("TensorScatter")
def tensor_scatter(
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = normal_axis(axis, cache.rank)
    require(
        axis > 0 and replaced(cache.shape, axis) == replaced(update.shape, axis),
        f"cannot write {update.type} into {cache.type} along axis {axis}",
    )
    positions = places_along(update, axis)
    if starts is not None:
        positions = positions + ops.along_axis(starts, 0, update.rank)
    if mode == "circular":
        positions = ops.modulo(positions, ops.constant(cache.shape[axis], INT64))
    return ops.scatter_elements(cache, ops.broadcast(positions, update.shape), update, axis)


@operator("ReverseSequence")
def reverse_sequence(
    x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Value:
    require(batch_axis != time_axis and x.rank > 1, f"{x.type} needs a batch axis and a time axis")
    return rearrange.reverse_sequence(x, lengths, batch_axis, time_axis)


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    off, on = ops.split(ops.reshape(values, [2]), 0, [1, 1])
    return rearrange.one_hot(indices, known_extent(depth), on, off, axis, from_end=True)
