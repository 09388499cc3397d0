"""NumPy's functions that make, rearrange, join, sort and multiply arrays, on traced ones."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64, is_float
from shohin.ir.shapes import broadcast_shape, normal_axis, replaced
from shohin.ops import rearrange
from shohin.ops.einsum import einsum
from shohin.ops.tracing.array import (
    MEANINGS,
    Traced,
    by_rows,
    means,
    promoted,
    traced,
    whole,
    working_type,
)

MEANINGS.update(shape=lambda a: a.shape, ndim=lambda a: a.ndim)


@means("size")
def size(a: Traced, axis: int | None = None) -> Any:
    return a.size if axis is None else a.shape[axis]


@means("asarray", "asanyarray", "ascontiguousarray")
def as_array(a: Any, dtype: Any = None) -> Traced:
    return traced(a) if dtype is None else as_type(a, dtype)


@means("astype", "array", "copy")
def as_type(a: Any, dtype: Any = None, *, copy: bool = True) -> Traced:
    a = traced(a)
    return Traced(ops.cast(a.value, working_type(a.dtype if dtype is None else dtype)), a.kept)


@means("full_like")
def full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Traced:
    a = as_type(a, dtype)
    fill = ops.cast(whole(fill_value, "filling with"), a.dtype)
    if shape is None:
        return Traced(ops.broadcast(fill, a.value.shape), a.kept)
    return Traced(ops.broadcast(fill, np.ravel(shape).tolist()))


def _filled_with(number: int) -> Callable[..., Traced]:
    return lambda a, dtype=None, *, shape=None: full_like(a, number, dtype, shape=shape)


def _plainly(make: Callable[..., Any]) -> Callable[..., Traced]:
    """For `like=`, which asks for an array that traced ones may index or be written into."""
    return lambda *arguments, **keywords: traced(make(*arguments, **keywords))


MEANINGS.update(zeros_like=_filled_with(0), empty_like=_filled_with(0), ones_like=_filled_with(1))
MEANINGS.update(
    {name: _plainly(getattr(np, name)) for name in ("arange", "eye", "full", "ones", "zeros")}
)


def _reshaped(a: Any, change: Callable[[Any], Any]) -> Traced:
    """NumPy works out the shape, from an array that has no elements of its own."""
    array = traced(a)
    shape = change(np.broadcast_to(0, array.value.shape)).shape
    if shape[:1] != array.value.shape[:1]:
        whole(array, "reshaping")
    return array.view(lambda x: ops.reshape(x, shape))


@means("reshape")
def reshape(a: Any, shape: Any) -> Traced:
    return _reshaped(a, lambda each: each.reshape(shape))


@means("ravel")
def ravel(a: Any) -> Traced:
    return reshape(a, -1)


@means("squeeze")
def squeeze(a: Any, axis: Any = None) -> Traced:
    return _reshaped(a, lambda each: each.squeeze(axis))


@means("expand_dims")
def expand_dims(a: Any, axis: Any) -> Traced:
    return _reshaped(a, lambda each: np.expand_dims(each, axis))


def _reordered(a: Any, change: Callable[[Any], Any]) -> Traced:
    """NumPy works out the order, from an array whose extents are the numbers of its axes."""
    array = traced(a)
    order = change(np.empty(range(array.ndim))).shape
    if order[:1] != (0,):
        whole(array, "transposing")
    return array.view(lambda x: ops.transpose(x, order))


@means("transpose", "permute_dims")
def transpose(a: Any, axes: Any = None) -> Traced:
    return _reordered(a, lambda each: each.transpose(axes))


@means("swapaxes", "matrix_transpose")
def swap_axes(a: Any, axis1: int = -1, axis2: int = -2) -> Traced:
    return _reordered(a, lambda each: each.swapaxes(axis1, axis2))


@means("moveaxis")
def move_axis(a: Any, source: Any, destination: Any) -> Traced:
    return _reordered(a, lambda each: np.moveaxis(each, source, destination))


@means("broadcast_to")
def broadcast_to(array: Any, shape: Any) -> Traced:
    return Traced(ops.broadcast(whole(array, "broadcasting"), np.ravel(shape).tolist()))


@means("broadcast_arrays")
def broadcast_arrays(*arrays: Any) -> tuple[Traced, ...]:
    shape = broadcast_shape(*(whole(each, "broadcasting").shape for each in arrays))
    return tuple(broadcast_to(each, shape) for each in arrays)


@means("concatenate", "concat")
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    if axis is None:
        return concatenate([ravel(each) for each in arrays])
    return by_rows(ops.concat(promoted(list(arrays)), axis), *arrays, axis=axis)


@means("stack")
def stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    return concatenate([expand_dims(each, axis) for each in arrays], axis)


@means("hstack")
def side_by_side(tup: Sequence[Any]) -> Traced:
    parts = [_reshaped(each, np.atleast_1d) for each in tup]
    return concatenate(parts, min(parts[0].ndim - 1, 1))


@means("vstack")
def one_above_another(tup: Sequence[Any]) -> Traced:
    return concatenate([_reshaped(each, np.atleast_2d) for each in tup])


@means("column_stack")
def columns(tup: Sequence[Any]) -> Traced:
    return concatenate([expand_dims(v, 1) if np.ndim(v) == 1 else v for v in tup], 1)


def _on_axis(a: Traced, axis: int, entry: Any) -> Traced:
    return a[(*[slice(None)] * normal_axis(axis, a.ndim), entry)]


def _splitting(split: Callable[..., Any]) -> Callable[..., list[Traced]]:
    def parts(ary: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
        runs = split(np.arange(ary.value.shape[axis]), indices_or_sections)
        slices = [slice(run[0], run[-1] + 1) if run.size else slice(0) for run in runs]
        return [_on_axis(ary, axis, each) for each in slices]

    return parts


MEANINGS.update(split=_splitting(np.split), array_split=_splitting(np.array_split))


@means("unstack")
def unstack(x: Traced, *, axis: int = 0) -> tuple[Traced, ...]:
    return tuple(_on_axis(x, axis, place) for place in range(x.value.shape[axis]))


@means("take")
def take(a: Any, indices: Any, axis: int | None = None) -> Traced:
    return ravel(a)[indices] if axis is None else _on_axis(traced(a), axis, indices)


@means("take_along_axis")
def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Traced:
    x, places = traced(arr).value, traced(indices).value
    axis = normal_axis(axis, x.rank)
    others = broadcast_shape(replaced(x.shape, axis, 1), replaced(places.shape, axis, 1))
    x, places = (ops.broadcast(v, replaced(others, axis, v.shape[axis])) for v in (x, places))
    return by_rows(ops.gather_elements(x, places, axis), arr, indices, axis=axis)


@means("repeat")
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Traced:
    extent = a.value.size if axis is None else a.value.shape[axis]
    return take(a, np.repeat(np.arange(extent), repeats), axis)


@means("roll")
def roll(a: Traced, shift: Any, axis: Any = None) -> Traced:
    if axis is None:
        return reshape(roll(ravel(a), shift, 0), a.shape)
    for amount, each in np.broadcast(shift, axis):
        a = take(a, np.roll(np.arange(a.value.shape[each]), amount), each)
    return a


@means("flip")
def flip(m: Traced, axis: Any = None) -> Traced:
    for each in range(m.ndim) if axis is None else np.ravel(axis):
        m = _on_axis(m, each, slice(None, None, -1))
    return m


@means("tile")
def tile(a: Any, reps: Any) -> Traced:
    repeats = np.ravel(reps).tolist()
    x = ops.with_rank(whole(a, "tiling"), len(repeats))
    return Traced(ops.tile(x, [1] * (x.rank - len(repeats)) + repeats))


@means("pad")
def pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Traced:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"padding in the mode {mode!r} cannot be compiled")
    x = whole(array, "padding")
    pads = np.broadcast_to(pad_width, (x.rank, 2)).tolist()
    return Traced(rearrange.pad(x, pads, mode, constant_values))


@means("diff")
def difference(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        a = _on_axis(a, axis, slice(1, None)) - _on_axis(a, axis, slice(-1))
    return a


@means("argsort")
def argsort(a: Traced, axis: int = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return by_rows(ops.argsort(a.value, axis), a, axis=axis)


@means("sort")
def sort(a: Traced, axis: int = -1, kind: Any = None, *, stable: Any = None) -> Traced:
    return take_along_axis(a, argsort(a, axis), axis)


@means("diagonal")
def diagonal(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Traced:
    a = move_axis(a, (axis1, axis2), (-2, -1))
    return a[(..., *np.nonzero(np.eye(a.shape[-2], a.shape[-1], offset)))]


@means("diag")
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return diagonal(v, k)
    return pad(v, (1, 0))[np.diag(np.arange(len(v)) + 1, k)]


@means("trace")
def trace(a: Traced, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@means("fill_diagonal")
def fill_diagonal(a: Any, val: Any) -> None:
    a[np.diag_indices(min(a.shape), a.ndim)] = val


def _triangle(keep: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, k=0: np.where(keep(np.ones(m.shape[-2:], bool), k), m, m.dtype.type(0))


MEANINGS.update(tril=_triangle(np.tril), triu=_triangle(np.triu))


def _factors(operands: Sequence[Any]) -> list[Value]:
    return [each if is_float(each.dtype) else ops.cast(each, INT64) for each in promoted(operands)]


@means("matmul")
def matmul(a: Any, b: Any) -> Traced:
    a, b = traced(a), traced(b)
    if whole(b, "multiplying by").rank > 2 or a.ndim < 2:
        whole(a, "multiplying")
    return Traced(ops.matmul(*_factors([a, b])), a.kept)


@means("einsum")
def einsum_(subscripts: str, *operands: Any, optimize: Any = False) -> Traced:
    for each in operands:
        whole(each, "multiplying")
    return Traced(einsum(subscripts, _factors(operands)))


@means("tensordot")
def tensordot(a: Any, b: Any, axes: Any = 2) -> Traced:
    ranks = np.ndim(a), np.ndim(b)
    left, right = list(string.ascii_lowercase[: ranks[0]]), list(string.ascii_uppercase[: ranks[1]])
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.ravel, axes)
    for first, second in zip(*pairs, strict=True):
        right[second] = left[first]
    free = [letter for letter in (*left, *right) if (letter in left) != (letter in right)]
    return einsum_(f"{''.join(left)},{''.join(right)}->{''.join(free)}", a, b)


@means("dot")
def dot(a: Any, b: Any) -> Any:
    if not np.ndim(a) or not np.ndim(b):
        return a * b
    return matmul(a, b) if np.ndim(b) <= 2 else tensordot(a, b, (-1, -2))


@means("inner")
def inner(a: Any, b: Any) -> Traced:
    return tensordot(a, b, (-1, -1))


@means("outer")
def outer(a: Any, b: Any) -> Any:
    return ravel(a)[:, None] * ravel(b)


@means("vecdot")
def vector_dot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    return np.sum(x1 * x2, axis)


@means("cross")
def cross(a: Any, b: Any) -> Any:
    a, b = traced(a), traced(b)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise UnsupportedError("cross can be compiled only for vectors of three elements")
    return roll(a * roll(b, -1, -1) - roll(a, -1, -1) * b, -1, -1)
