"""Square brackets on a traced array: slices, arrays of positions, and masks."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL
from shohin.ops.tracing.array import Traced, by_rows, traced, whole


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Traced | np.ndarray | list | tuple)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Traced) and entry.dtype == BOOL


def _entries(index: Any, rank: int) -> list[Any]:
    """The index with its ellipsis spelt out, and its constant masks as positions."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        entry = traced(entry) if _is_array(entry) else entry
        if _is_mask(entry) and entry.value.array is not None:
            entries += map(traced, np.nonzero(entry.value.array))
        else:
            entries.append(entry)
    named = [each for each in entries if each is not None and each is not Ellipsis]
    used = sum(each.ndim if _is_mask(each) else 1 for each in named)
    if used > rank:
        raise IndexError(f"too many indices for an array of {rank} axes")
    at = next((n for n, each in enumerate(entries) if each is Ellipsis), len(entries))
    return [*entries[:at], *[slice(None)] * (rank - used), *entries[at + 1 :]]


def _sliced(x: Value, entries: list[Any]) -> Value:
    """Slices, numbers and new axes. An axis that an array indexes is left whole."""
    slices: list[slice] = []
    for entry in (each for each in entries if each is not None):
        if isinstance(entry, slice | Traced):
            slices.append(entry if isinstance(entry, slice) else slice(None))
        else:
            place = range(x.shape[len(slices)])[operator.index(entry)]
            slices.append(slice(place, place + 1))
    x = ops.slice(x, slices)
    extents = iter(x.shape)
    shape = [1 if entry is None else next(extents) for entry in entries]
    stays = [entry is None or isinstance(entry, slice | Traced) for entry in entries]
    return ops.reshape(x, [extent for extent, flag in zip(shape, stays, strict=True) if flag])


def _taken(x: Value, entries: list[Any]) -> Value:
    if not any(isinstance(entry, Traced) for entry in entries):
        return _sliced(x, entries)
    # Beside an array, a number counts as an array too.
    entries = [
        each if each is None or isinstance(each, slice) else traced(each) for each in entries
    ]
    x = _sliced(x, entries)
    axes = [axis for axis, entry in enumerate(entries) if isinstance(entry, Traced)]
    others = [axis for axis in range(x.rank) if axis not in axes]
    positions = ops.constant(0, np.int64)
    for axis in axes:
        extent = x.shape[axis]
        positions = positions * extent + ops.check_index(entries[axis].value, extent)
    # The arrays' axes stay in their place if they were neighbours, and otherwise come first.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    x = ops.transpose(x, [*others[:at], *axes, *others[at:]])
    end = at + len(axes)
    x = ops.reshape(x, (*x.shape[:at], math.prod(x.shape[at:end]), *x.shape[end:]))
    return ops.gather(x, positions, at, check=False)


def _leading_mask(array: Traced, entries: list[Any]) -> Value | None:
    if not any(map(_is_mask, entries)):
        return None
    if not _is_mask(entries[0]) or any(isinstance(each, Traced) for each in entries[1:]):
        raise UnsupportedError(
            "a mask can be compiled only as the first index, with no other array beside it: "
            "use np.where(mask, x, 0)"
        )
    mask = by_rows(entries[0].value, entries[0]).value
    if mask.shape != array.value.shape[: mask.rank]:
        raise IndexError(f"a mask of {list(mask.shape)} does not fit {list(array.value.shape)}")
    return mask


def read(array: Traced, index: Any) -> Traced:
    entries = _entries(index, array.ndim)
    if (mask := _leading_mask(array, entries)) is not None:
        x = _sliced(whole(array, "masking"), [*[slice(None)] * mask.rank, *entries[1:]])
        whole(entries[0], "masking by")
        rows, kept = ops.reshape(x, (mask.size, *x.shape[mask.rank :])), ops.reshape(mask, [-1])
        # Whatever the other rows hold, no NaN may come of them, nor any gradient reach them.
        filler = 1 if rows.dtype.kind == "f" else 0
        return Traced(ops.where(ops.along_axis(kept, 0, rows.rank), rows, filler), kept)
    arrays = [entry for entry in entries if isinstance(entry, Traced)]
    if array.kept is not None:
        if not (isinstance(entries[0], slice) and entries[0] == slice(None)) or len(arrays) > 1:
            whole(array, "indexing the rows of")
    elif len(arrays) == 1 and entries[0] is arrays[0]:
        return by_rows(_taken(array.value, entries), arrays[0])
    for each in arrays:
        whole(each, "indexing by")
    if arrays:
        return Traced(_taken(array.value, entries), array.kept)
    part = array.view(lambda x: _sliced(x, entries))
    return part if part.ndim else Traced(part.value)  # One element comes out as a copy.


def write(array: Traced, index: Any, contents: Any) -> None:
    old, entries = whole(array, "writing into"), _entries(index, array.ndim)
    if (mask := _leading_mask(array, entries)) is None:
        array.write(lambda x: _taken(x, entries), whole(contents, "writing"))
        return
    picked, given = read(array, index), traced(contents)
    by_rows(picked.value, picked, given)
    rows = ops.broadcast(ops.cast(given.value, old.dtype), picked.value.shape)
    part = array[(*[slice(None)] * mask.rank, *entries[1:])]
    flags = ops.reshape(mask, (*mask.shape, *[1] * (part.ndim - mask.rank)))
    part.value = ops.where(flags, ops.reshape(rows, part.value.shape), part.value)
