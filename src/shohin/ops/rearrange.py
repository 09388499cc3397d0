"""Padding, block rearrangement, masked slicing and selection, composed from the builder."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Operand, Value
from shohin.ir.dtypes import FLOAT64, INT64, is_float
from shohin.ir.extents import Defeated, is_free, nominal, same
from shohin.ir.movement import slice_lattice
from shohin.ir.shapes import normal_axis, replaced, require
from shohin.runtime import limits
from shohin.specs import Array

Pads = Sequence[tuple[int, int]]
_TABLE_BYTES = 40  # What NumPy holds at once for each position of a padded axis.


def _padding_sources(mode: str, positions: Array, extent: int) -> Array:
    if mode == "edge":
        return np.clip(positions, 0, extent - 1)
    if mode == "wrap":
        return positions % extent
    period = 2 * extent if mode == "symmetric" else max(2 * extent - 2, 1)
    phases = positions % period
    return np.where(phases < extent, phases, period - phases - (mode == "symmetric"))


def _margins(x: Value, axis: int, before: int, after: int, mode: str) -> list[Value]:
    """What goes before and after a free axis. Each is one slice, so it is no longer than that."""
    extent, skipped = x.shape[axis], int(mode == "reflect")
    if mode == "edge":
        ends = ops.slice_axis(x, axis, 0, 1), ops.slice_axis(x, axis, extent - 1, extent)
        sizes = (replaced(x.shape, axis, count) for count in (before, after))
        return list(map(ops.broadcast, ends, sizes))
    if before + skipped > extent or after + skipped > extent:
        raise Defeated(extent, before, after)
    head, tail = (after, before) if mode == "wrap" else (before, after)
    first = ops.slice_axis(x, axis, skipped, skipped + head)
    last = ops.slice_axis(x, axis, extent - skipped - tail, extent - skipped)
    return [last, first] if mode == "wrap" else [ops.flip(first, axis), ops.flip(last, axis)]


def pad(x: Value, pads: Pads, mode: str = "constant", fill: Operand = 0) -> Value:
    """numpy.pad, by "constant", "edge", "reflect", "symmetric" or "wrap".

    Negative amounts crop, before anything is added. `fill` may be a tensor of one element.
    """
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError(f"the padding mode {mode!r} is not known")
    if mode == "constant":
        if not isinstance(fill, Value):
            return ops.pad_constant(x, pads, fill)
        fill = ops.cast(ops.reshape(fill, ()), x.dtype)
        if fill.array is not None:
            return ops.pad_constant(x, pads, fill.array.item())
        inside = ops.pad_constant(ops.full(x.shape, True, bool), pads, False)
        return ops.where(inside, ops.pad_constant(x, pads), fill)
    x = ops.pad_constant(x, [(min(0, before), min(0, after)) for before, after in pads])
    for axis, (before, after) in enumerate(pads):
        extent = x.shape[axis]
        if is_free(extent, before, after) and not same((before, after), (0, 0)):
            first, last = _margins(x, axis, max(before, 0), max(after, 0), mode)
            x = ops.concat([first, x, last], axis)
        elif before > 0 or after > 0:
            require(extent > 0, f"cannot pad an empty axis by {mode}")
            require(max(before, after) < 2**31, f"cannot pad by {max(before, after)}")
            limits.require(_TABLE_BYTES * (before + extent + after), "the table of positions")
            sources = _padding_sources(
                mode, np.arange(-max(before, 0), extent + max(after, 0)), extent
            )
            x = ops.gather(x, ops.constant(sources, INT64), axis, check=False)
    return x


def _channels_first(x: Value, channels_last: bool) -> Value:
    require(x.rank >= 3, f"expected batch, channel and spatial axes, found {list(x.shape)}")
    return ops.move_axis(x, -1, 1) if channels_last else x


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [each for pair in zip(first, second, strict=True) for each in pair]


def depth_to_space(
    x: Value, block: int, blocks_first: bool = True, channels_last: bool = False
) -> Value:
    """Spread channels over blocks of every spatial axis.

    The channel axis is read as [block..., depth] with `blocks_first` (ONNX's DCR, and TFLite),
    and otherwise as [depth, block...] (CRD, and PyTorch's pixel shuffle).
    """
    batch, channels, *spatial = _channels_first(x, channels_last).shape
    rank = len(spatial)
    require(block > 0 and channels % block**rank == 0, f"{channels} channels in blocks of {block}")
    depth, blocks = channels // block**rank, [block] * rank
    parts = [*blocks, depth] if blocks_first else [depth, *blocks]
    parts_at, spatial_at = (rank + 1, 1) if channels_last else (1, rank + 2)
    depth_at, blocks_at = (parts_at + rank, parts_at) if blocks_first else (parts_at, parts_at + 1)
    order = _interleaved(range(spatial_at, spatial_at + rank), range(blocks_at, blocks_at + rank))
    grown = [extent * block for extent in spatial]
    if channels_last:
        moved = ops.transpose(ops.reshape(x, [batch, *spatial, *parts]), [0, *order, depth_at])
        return ops.reshape(moved, [batch, *grown, depth])
    moved = ops.transpose(ops.reshape(x, [batch, *parts, *spatial]), [0, depth_at, *order])
    return ops.reshape(moved, [batch, depth, *grown])


def space_to_depth(
    x: Value, block: int, blocks_first: bool = True, channels_last: bool = False
) -> Value:
    """The inverse of depth_to_space."""
    batch, depth, *spatial = _channels_first(x, channels_last).shape
    rank = len(spatial)
    require(
        block > 0 and all(extent % block == 0 for extent in spatial),
        f"{spatial} does not divide into blocks of {block}",
    )
    shrunk = [extent // block for extent in spatial]
    pairs = _interleaved(shrunk, [block] * rank)
    pairs_at, depth_at = (1, 2 * rank + 1) if channels_last else (2, 1)
    outer, inner = (range(pairs_at + half, pairs_at + 2 * rank, 2) for half in (0, 1))
    parts = [*inner, depth_at] if blocks_first else [depth_at, *inner]
    if channels_last:
        moved = ops.transpose(ops.reshape(x, [batch, *pairs, depth]), [0, *outer, *parts])
        return ops.reshape(moved, [batch, *shrunk, depth * block**rank])
    moved = ops.transpose(ops.reshape(x, [batch, depth, *pairs]), [0, *parts, *outer])
    return ops.reshape(moved, [batch, depth * block**rank, *shrunk])


def _require_blocks(x: Value, blocks: Sequence[int], pads: Pads) -> None:
    require(
        len(blocks) == len(pads) < x.rank
        and min(blocks, default=1) > 0
        and all(each >= 0 for pair in pads for each in pair),
        f"blocks {list(blocks)} with margins {list(pads)} do not fit {list(x.shape)}",
    )


def space_to_batch(x: Value, blocks: Sequence[int], pads: Pads, fill: float = 0) -> Value:
    """Pad the axes after the batch, and move each one's place in its block ahead of the batch."""
    _require_blocks(x, blocks, pads)
    count = len(blocks)
    x = ops.pad_constant(x, [(0, 0), *pads, *[(0, 0)] * (x.rank - count - 1)], fill)
    batch, rest = x.shape[0], x.shape[count + 1 :]
    shrunk = [extent // block for extent, block in zip(x.shape[1:], blocks, strict=False)]
    split = ops.reshape(x, [batch, *_interleaved(shrunk, blocks), *rest])
    end = 2 * count + 1
    moved = ops.transpose(split, [*range(2, end, 2), 0, *range(1, end, 2), *range(end, split.rank)])
    return ops.reshape(moved, [batch * math.prod(blocks), *shrunk, *rest])


def batch_to_space(x: Value, blocks: Sequence[int], crops: Pads) -> Value:
    """The inverse of space_to_batch."""
    _require_blocks(x, blocks, crops)
    count, batch = len(blocks), x.shape[0] // math.prod(blocks)
    split = ops.reshape(x, [*blocks, batch, *x.shape[1:]])
    end = 2 * count + 1
    order = [count, *_interleaved(range(count + 1, end), range(count)), *range(end, split.rank)]
    grown = [extent * block for extent, block in zip(x.shape[1:], blocks, strict=False)]
    rest = x.shape[count + 1 :]
    whole = ops.reshape(ops.transpose(split, order), [batch, *grown, *rest])
    margins = [(-before, -after) for before, after in crops]
    return ops.pad_constant(whole, [(0, 0), *margins, *[(0, 0)] * len(rest)])


def strided_slice(
    x: Value,
    begins: Sequence[int],
    ends: Sequence[int],
    steps: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_mask: int = 0,
) -> Value:
    """TensorFlow's slice. Bit n of a mask changes the meaning of entry n."""
    count = len(begins)
    require(len(ends) == len(steps) == count, "a slice's begins, ends and steps differ in number")
    ellipses = [entry for entry in range(count) if ellipsis_mask >> entry & 1]
    reading = sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in range(count))
    require(len(ellipses) <= 1, "a slice has more than one ellipsis")
    require(reading <= x.rank, f"{reading} slices of a tensor of rank {x.rank}")
    slices: list[slice] = []
    shape: list[int] = []
    for entry, (begin, end, step) in enumerate(zip(begins, ends, steps, strict=True)):
        if entry in ellipses:
            shape += x.shape[len(slices) : len(slices) + x.rank - reading]
            slices += [slice(None)] * (x.rank - reading)
        elif new_axis_mask >> entry & 1:
            shape.append(1)
        elif shrink_mask >> entry & 1:
            extent = x.shape[len(slices)]
            begin = 0 if begin_mask >> entry & 1 else begin
            require(-extent <= begin < extent, f"index {begin} is outside an axis of {extent}")
            begin = begin + extent if begin < 0 else begin
            slices.append(slice(begin, begin + 1))
        else:
            require(step != 0, "a slice's step is zero")
            start = None if begin_mask >> entry & 1 else begin
            part = slice(start, None if end_mask >> entry & 1 else end, step)
            shape.append(slice_lattice(part, x.shape[len(slices)])[2])
            slices.append(part)
    return ops.reshape(ops.slice(x, slices), [*shape, *x.shape[len(slices) :]])


def one_hot(
    indices: Value, depth: int, on: Value, off: Value, axis: int = -1, from_end: bool = False
) -> Value:
    """`on` at each index along a new axis, and `off` elsewhere.

    An index out of range marks nothing. With `from_end`, negative ones count from the end.
    """
    require(0 <= depth < 2**31, f"a one-hot axis cannot have {depth} elements")
    places = ops.expand_axis(ops.cast(indices, INT64), axis)
    if from_end:
        places = ops.where(places < 0, places + depth, places)
    limits.require(nominal(depth) * INT64.itemsize, "the table of classes")
    classes = ops.along_axis(ops.arange(depth), axis, places.rank)
    return ops.where(ops.equal(places, classes), ops.reshape(on, ()), ops.reshape(off, ()))


def top_k(x: Value, count: int, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
    """The `count` best values, best first, and their int64 positions. Ties go to the first."""
    axis = normal_axis(axis, x.rank)
    require(0 <= count <= x.shape[axis], f"cannot take {count} of {x.shape[axis]} elements")
    if same(count, 1) and largest:
        positions = ops.arg_extreme("maximum", x, axis, keep=True)
    else:
        positions = ops.slice_axis(ops.argsort(x, axis, descending=largest), axis, 0, count)
    assert positions.shape == replaced(x.shape, axis, count)
    return ops.gather_elements(x, positions, axis), positions


def range_length(first: Value, last: Value, step: Value) -> int:
    """How many numbers lie from the scalar `first` up to `last`, `step` apart."""
    require(step.array is None or step.array != 0, "its step is zero")
    if step.array is not None and not is_float(first.dtype):
        (length,) = ops.known_extents(ops.cast(last - first, INT64))
        count = -(-length // int(step.array))
    elif is_float(first.dtype):
        distance, stride = (ops.cast(each, FLOAT64) for each in (last - first, step))
        (count,) = ops.known_extents(ops.cast(ops.ceil(distance / stride), INT64))
    else:
        distance, stride = (ops.cast(each, INT64) for each in (first - last, step))
        (count,) = ops.known_extents(-ops.floor_divide(distance, stride))
    return count if count > 0 else 0


def true_positions(mask: Value) -> Value:
    """The row-major positions of the elements that are not zero. Their count decides a shape."""
    positions, count = ops.compact(ops.not_equal(mask, 0))
    return ops.slice_axis(positions, 0, 0, *ops.known_extents(count))


def coordinates(positions: Value, shape: Sequence[int]) -> list[Value]:
    """numpy.unravel_index."""
    return [
        ops.remainder(positions / max(math.prod(shape[axis + 1 :]), 1), max(extent, 1))
        for axis, extent in enumerate(shape)
    ]


def reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    """Reverse the first `lengths[n]` steps of sample n, and leave the rest."""
    steps = ops.arange(x.shape[normal_axis(time_axis, x.rank)])
    steps = ops.along_axis(steps, time_axis, x.rank)
    ends = ops.along_axis(ops.cast(lengths, INT64), batch_axis, x.rank)
    sources = ops.where(steps < ends, ends - 1 - steps, steps)
    return ops.gather_elements(x, ops.broadcast(sources, x.shape), time_axis)
