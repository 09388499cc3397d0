"""NumPy's sums, means, extremes, norms and running totals, on traced arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32, INT64, is_float
from shohin.ir.reduction import identity, normal_axes
from shohin.ops.tracing.array import MEANINGS, Traced, by_rows, call, means, traced, whole


def _wide(x: Value) -> Value:
    return x if is_float(x.dtype) else ops.cast(x, INT64)


def _reduce(
    function: str,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    array = traced(a) if dtype is None else call("astype", a, dtype)
    x = _wide(array.value) if function in ("add", "multiply") else array.value
    axes = normal_axes(None if axis is None else np.ravel(axis).tolist(), x.rank)
    neutral = identity(function, x.dtype)
    if where is not True:
        x = by_rows(ops.where(traced(where).value, x, neutral), array, where).value
    if array.kept is not None and 0 in axes:
        x = ops.where(ops.along_axis(array.kept, 0, x.rank), x, neutral)
    result = Traced(ops.reduce(function, x, axes, keepdims), None if 0 in axes else array.kept)
    return result if initial is None else call(function, result, initial)


def _on_first_axis(function: Callable[..., Any]) -> Callable[..., Any]:
    """A ufunc's own `reduce` and `accumulate` have another default axis."""
    return lambda a, axis=0, dtype=None, **keywords: function(a, axis, dtype, **keywords)


def _running(function: str, a: Any, axis: int | None = None, dtype: Any = None) -> Traced:
    array = traced(a) if dtype is None else call("astype", a, dtype)
    array, axis = (call("ravel", array), 0) if axis is None else (array, axis)
    return by_rows(ops.cumulative(function, _wide(array.value), axis), array, axis=axis)


for _function, _names in {
    "add": ("sum",),
    "multiply": ("prod",),
    "maximum": ("max", "amax"),
    "minimum": ("min", "amin"),
}.items():
    means(*_names)(partial(_reduce, _function))
    MEANINGS[f"{_function}.reduce"] = _on_first_axis(partial(_reduce, _function))
for _function, _name in (("add", "cumsum"), ("multiply", "cumprod")):
    MEANINGS[_name] = partial(_running, _function)
    MEANINGS[f"{_function}.accumulate"] = _on_first_axis(MEANINGS[_name])


@means("logaddexp.reduce")
def log_sum(a: Any, axis: Any = 0, dtype: None = None, keepdims: bool = False) -> Any:
    peak = np.max(a, axis, keepdims=True)
    peak = Traced(ops.stop_gradient(peak.value), peak.kept)
    peak = np.where(np.isfinite(peak), peak, 0)
    total = np.log(np.sum(np.exp(a - peak), axis, keepdims=True)) + peak
    return np.sum(total, axis, keepdims=keepdims)


@means("any")
def any_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return count_nonzero(a, axis, keepdims=keepdims) > 0


@means("all")
def all_(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return ~any_(np.logical_not(a), axis, keepdims=keepdims)


@means("count_nonzero")
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce("add", call("astype", a, BOOL), axis, keepdims=keepdims)


def _count(array: Traced, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return _reduce("add", np.ones_like(array), axis, keepdims=keepdims, where=where)
    axes = range(array.ndim) if axis is None else np.ravel(axis)
    return math.prod(array.shape[each] for each in axes)


@means("mean")
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    """Where NumPy's mean of nothing is NaN, this is zero: a batch may have no object to find."""
    total = _reduce("add", a, axis, FLOAT32, keepdims=keepdims, where=where)
    return total / np.maximum(_count(traced(a), axis, keepdims, where), 1)


@means("nansum")
def nan_sum(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return _reduce("add", a, axis, keepdims=keepdims, where=~np.isnan(a))


@means("nanmean")
def nan_mean(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return mean(a, axis, keepdims=keepdims, where=~np.isnan(a))


@means("average")
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return mean(a, axis, keepdims=keepdims)
    a, weights = traced(a), traced(weights)
    if weights.ndim == 1 and a.ndim > 1:
        weights = Traced(ops.along_axis(whole(weights, "weighting by"), axis, a.ndim))
    total = _reduce("add", a * weights, axis, keepdims=keepdims)
    return total / _reduce("add", weights, axis, keepdims=keepdims)


@means("var")
def variance(
    a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False, where: Any = True
) -> Any:
    apart = a - mean(a, axis, keepdims=True, where=where)
    total = _reduce("add", apart * apart, axis, keepdims=keepdims, where=where)
    return total / np.maximum(_count(traced(a), axis, keepdims, where) - ddof, 1)


@means("std")
def deviation(a: Any, axis: Any = None, **keywords: Any) -> Any:
    return np.sqrt(call("var", a, axis, **keywords))


@means("ptp")
def spread(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@means("median")
def median(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        return np.reshape(median(np.ravel(a), 0), (1,) * a.ndim * keepdims)
    ordered, count = np.sort(a, axis), a.shape[axis]
    return mean(np.take(ordered, [(count - 1) // 2, count // 2], axis), axis, keepdims=keepdims)


@means("vector_norm")
def vector_norm(x: Any, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Any:
    if ord in (math.inf, -math.inf):
        return _reduce("maximum" if ord > 0 else "minimum", abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return _reduce("add", abs(x) if ord else x != 0, axis, FLOAT32, keepdims=keepdims)
    if ord == 2:
        return np.sqrt(_reduce("add", x * x, axis, keepdims=keepdims))
    return _reduce("add", abs(x) ** float(ord), axis, keepdims=keepdims) ** (1 / ord)


@means("norm")
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (None, "fro"):
        return vector_norm(x, axis=axis, keepdims=keepdims)
    if (x.ndim if axis is None else np.size(axis)) != 1:
        raise UnsupportedError(f"a matrix's norm of order {ord!r} cannot be compiled")
    return vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


def _position(function: str, a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if axis is None:
        return np.reshape(_position(function, np.ravel(a), 0), (1,) * a.ndim * keepdims)
    x = _wide(a.value)
    kept = by_rows(x, a, axis=axis).kept
    return Traced(ops.arg_extreme(function, x, axis, keepdims), kept)


MEANINGS.update(argmax=partial(_position, "maximum"), argmin=partial(_position, "minimum"))
