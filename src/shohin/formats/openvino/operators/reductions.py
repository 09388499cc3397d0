"""Reductions, running sums, softmax and selection of the largest."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Literal

from shohin import ops
from shohin.formats.openvino.operators.operands import (
    IndexType,
    as_indices,
    integers,
    only_integer,
)
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, is_float
from shohin.ir.shapes import normal_axis, require
from shohin.ops import rearrange


def _length(x: Value, axes: list[int], keep: bool) -> Value:
    wide = x if is_float(x.dtype) else ops.cast(x, FLOAT32)
    return ops.cast(ops.sqrt(ops.reduce_sum(wide * wide, axes, keep)), x.dtype)


def _reduction(type: str, since: int, function: Callable[[Value, list[int], bool], Value]) -> None:
    @operator(type, since)
    def reduction(x: Value, axes: Value, *, keep_dims: bool = False) -> Value:
        return function(x, integers(axes), keep_dims)


_reduction("ReduceSum", 1, ops.reduce_sum)
_reduction("ReduceMean", 1, ops.reduce_mean)
_reduction("ReduceMax", 1, ops.reduce_max)
_reduction("ReduceMin", 1, ops.reduce_min)
_reduction("ReduceProd", 1, partial(ops.reduce, "multiply"))
_reduction("ReduceLogicalOr", 1, ops.reduce_max)
_reduction("ReduceLogicalAnd", 1, ops.reduce_min)
_reduction("ReduceL1", 4, lambda x, axes, keep: ops.reduce_sum(ops.absolute(x), axes, keep))
_reduction("ReduceL2", 4, _length)


@operator("CumSum", 3)
def cumulative_sum(
    x: Value, axis: Value | None = None, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    along = normal_axis(0 if axis is None else only_integer(axis), x.rank)
    if exclusive:
        shift = (-1, 1) if reverse else (1, -1)
        x = ops.pad_constant(x, [shift if each == along else (0, 0) for each in range(x.rank)])
    return ops.cumulative("add", x, along, reverse)


@operator("Softmax")
def softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.softmax(x, axis)


@operator("LogSoftmax", 5)
def log_softmax(x: Value, *, axis: int = 1) -> Value:
    return ops.log_softmax(x, axis)


@operator("TopK")
def top_k(
    x: Value,
    count: Value,
    *,
    axis: int,
    mode: Literal["max", "min"],
    sort: Literal["value", "index", "none"],
    index_element_type: IndexType = "i32",
    # The sort is always stable, which is also right where that is not asked for.
    stable: bool = False,
) -> list[Value]:
    wanted = only_integer(count)
    require(wanted >= 0, f"cannot take {wanted} elements")
    taken = min(wanted, x.shape[normal_axis(axis, x.rank)])
    values, positions = rearrange.top_k(x, taken, axis, largest=mode == "max")
    if sort == "index" and taken > 1:
        order = ops.argsort(positions, axis)
        values, positions = (ops.gather_elements(each, order, axis) for each in (values, positions))
    return [values, as_indices(positions, index_element_type)]
