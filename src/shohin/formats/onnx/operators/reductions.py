"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from shohin import ops
from shohin.formats.onnx.operators.common import known_extent, known_integer, real, root, widened
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.reduction import normal_axes
from shohin.ir.shapes import normal_axis
from shohin.ops import rearrange

Reducer = Callable[[Value, Sequence[int]], Value]


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return ops.reduce_sum(x, axes, keep=True)


def _finite_peak(x: Value, axes: Sequence[int]) -> Value:
    peak = ops.stop_gradient(ops.reduce_max(x, axes, keep=True))
    return ops.where(ops.absolute(peak) < math.inf, peak, 0)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = real(x)
    peak = _finite_peak(x, axes)
    return ops.log(_sum(ops.exp(x - peak), axes)) + peak


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(ops.absolute(x), axes),
    "ReduceL2": lambda x, axes: root(_sum(real(x) * real(x), axes), 2),
    "ReduceLogSum": lambda x, axes: ops.log(_sum(real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: ops.reduce_max(x, axes, keep=True),
    "ReduceMean": lambda x, axes: ops.reduce_mean(x, axes, keep=True),
    "ReduceMin": lambda x, axes: ops.reduce_min(x, axes, keep=True),
    "ReduceProd": lambda x, axes: ops.reduce("multiply", x, axes, keep=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduction(reducer: Reducer) -> Callable[..., Value]:
    def lower(
        x: Value, axes: Value | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        listed = ops.known_integers(axes) if axes else []
        chosen = normal_axes(listed if listed or noop_with_empty_axes else None, x.rank)
        y = ops.cast(reducer(ops.widen(x), chosen), x.dtype)
        kept = [extent for axis, extent in enumerate(x.shape) if axis not in chosen]
        return y if keepdims else ops.reshape(y, kept)

    return lower


def _arg_extreme(function: str) -> Callable[..., Value]:
    def lower(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        return ops.arg_extreme(function, x, axis, bool(keepdims), bool(select_last_index))

    return lower


def _cumulative(function: str, start: int) -> Callable[..., Value]:
    def lower(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
        along = normal_axis(known_integer(axis), x.rank)
        if exclusive and x.size:
            shift = (-1, 1) if reverse else (1, -1)
            pads = [shift if each == along else (0, 0) for each in range(x.rank)]
            x = ops.pad_constant(x, pads, start)
        return ops.cumulative(function, x, along, bool(reverse))

    return lower


for _name, _reducer in _REDUCERS.items():
    operator(_name)(_reduction(_reducer))
operator("ArgMax")(_arg_extreme("maximum"))
operator("ArgMin")(_arg_extreme("minimum"))
operator("CumSum")(_cumulative("add", 0))
operator("CumProd")(_cumulative("multiply", 1))


@operator("LogCumSumExp")
@widened
def log_cumulative_sum_exp(x: Value, *, axis: int = 0) -> Value:
    """By doubling, since no one shift keeps every prefix from overflowing or vanishing."""
    axis = normal_axis(axis, x.rank)
    distance = 1
    while distance < x.shape[axis]:
        pads = [(distance, -distance) if each == axis else (0, 0) for each in range(x.rank)]
        pair = ops.stack([x, ops.pad_constant(x, pads, -math.inf)])
        x = ops.reshape(_log_sum_exp(pair, [0]), x.shape)
        distance *= 2
    return x


@operator("TopK")
def top_k(
    x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Value, Value]:
    """The result is always sorted, which `sorted=0` allows."""
    return rearrange.top_k(x, known_extent(k), axis, bool(largest))
