"""Operators that make tensors from shapes, or move elements to fixed places."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.document import MAXIMUM_RANK
from shohin.formats.openvino.elements import ElementType
from shohin.formats.openvino.operators.operands import (
    IndexType,
    as_indices,
    integers,
    only_integer,
    only_number,
    same_lengths,
)
from shohin.formats.openvino.registry import Integers, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, INT64, is_float, is_integer
from shohin.ir.shapes import broadcast_shape, normal_axis, replaced, require
from shohin.ops import rearrange

BlockOrder = Literal["blocks_first", "depth_first"]
LONGEST_RANGE = 2**28  # It is made as a constant, which then takes 2 GiB.


def _shape(value: Value) -> list[int]:
    require(value.size <= MAXIMUM_RANK, f"a tensor cannot have {value.size} axes")
    return integers(value)


@operator("ShapeOf", roles="-")
def shape_of(x: Value, *, output_type: IndexType = "i64") -> Value:
    return as_indices(ops.constant(x.shape, INT64), output_type)


@operator("Range", roles="-")
def range_(
    start: Value, stop: Value, step: Value, *, output_type: ElementType | None = None
) -> Value:
    dtype = start.dtype if output_type is None else output_type.computed
    is_whole = all(is_integer(each.dtype) for each in (start, stop, step)) and dtype != BOOL
    if is_whole and (start.array is None or stop.array is None):
        origin, end, pace = (ops.cast(ops.reshape(each, ()), INT64) for each in (start, stop, step))
        pace = ops.constant(int(only_integer(pace)), INT64)
        return ops.cast(
            origin + ops.arange(rearrange.range_length(origin, end, pace)) * pace, dtype
        )
    first, last, stride = bounds = [only_number(each) for each in (start, stop, step)]
    require(all(map(math.isfinite, bounds)), f"a range cannot be {bounds}")
    if not is_float(dtype):
        first, last, stride = map(int, bounds)
    require(
        stride != 0 and (last - first) / stride < LONGEST_RANGE and dtype != BOOL,
        f"a range of {dtype} cannot go from {first} to {last} in steps of {stride}",
    )
    count = math.ceil(max((last - first) / stride, 0))
    wide = np.float64 if is_float(dtype) or max(map(abs, bounds)) >= 2**63 else INT64
    return ops.cast(ops.constant(np.arange(count, dtype=wide) * stride + first), dtype)


@operator("Eye", 9, "-")
def eye(
    rows: Value,
    columns: Value,
    diagonal: Value,
    batch: Value | None = None,
    *,
    output_type: ElementType,
) -> Value:
    shape = only_integer(rows), only_integer(columns)
    require(0 <= min(shape) <= max(shape) < LONGEST_RANGE, f"a matrix cannot be {list(shape)}")
    down, across = (ops.constant(np.arange(extent, dtype=np.int64)) for extent in shape)
    shifted = ops.expand_axis(down, 1) + ops.cast(ops.reshape(diagonal, ()), INT64)
    matrix = ops.cast(ops.equal(shifted, across), output_type.computed)
    return ops.broadcast(matrix, (*([] if batch is None else _shape(batch)), *shape))


@operator("Reshape")
def reshape(x: Value, shape: Value, *, special_zero: bool) -> Value:
    target = _shape(shape)
    if shape.rank == 0 and target == [1]:
        target = []
    if special_zero:
        require(0 not in target[x.rank :], f"{target} copies an axis that {list(x.shape)} lacks")
        copied = [axis for axis, extent in enumerate(target) if extent == 0]
        if target.count(-1) == 1 and x.size == 0:
            # The copied axes cancel, even where one of them is empty.
            others = math.prod(x.shape[axis] for axis in range(x.rank) if axis not in copied)
            target[target.index(-1)] = others // abs(math.prod(filter(None, target)))
        target = [x.shape[axis] if axis in copied else each for axis, each in enumerate(target)]
    if x.size == 0 and 0 in target:
        target = [max(extent, 0) if extent == -1 else extent for extent in target]
    return ops.reshape(x, target)


@operator("Squeeze")
def squeeze(x: Value, axes: Value | None = None, *, allow_axis_skip: bool = False) -> Value:
    """An axis of more than one element stays, so `allow_axis_skip` matters only to free ranks."""
    listed = [] if axes is None else [normal_axis(axis, max(x.rank, 1)) for axis in integers(axes)]
    dropped = listed or range(x.rank)
    return ops.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in dropped or n != 1])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Value) -> Value:
    listed = set(_shape(axes))
    added = {normal_axis(axis, x.rank + len(listed)) for axis in listed}
    require(len(added) == len(listed), f"the axes {sorted(listed)} repeat")
    require(x.rank + len(added) <= MAXIMUM_RANK, f"a tensor cannot have over {MAXIMUM_RANK} axes")
    kept = iter(x.shape)
    return ops.reshape(
        x, [1 if axis in added else next(kept) for axis in range(x.rank + len(added))]
    )


@operator("Transpose")
def transpose(x: Value, order: Value) -> Value:
    return ops.transpose(x, integers(order) or range(x.rank)[::-1])


@operator("Broadcast")
def broadcast(
    x: Value,
    shape: Value,
    axes: Value | None = None,
    *,
    mode: Literal["numpy", "bidirectional", "explicit", "none"] = "numpy",
) -> Value:
    target = _shape(shape)
    require(all(extent >= 0 for extent in target), f"a tensor of shape {target} cannot exist")
    if mode == "bidirectional":
        return ops.broadcast(x, broadcast_shape(x.shape, tuple(target)))
    if mode != "numpy":
        places = [] if axes is None or x.rank == 0 else integers(axes)
        require(
            len(places) == x.rank and places == sorted(set(places) & set(range(len(target)))),
            f"the axes {places} do not place {list(x.shape)} in {target}",
        )
        extents = dict(zip(places, x.shape, strict=True))
        x = ops.reshape(x, [extents.get(axis, 1) for axis in range(len(target))])
    return ops.broadcast(x, target)


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = [max(count, 0) for count in _shape(repeats)]
    return ops.tile(ops.with_rank(x, len(counts)), [1] * (x.rank - len(counts)) + counts)


@operator("Concat", roles="o*")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return ops.concat([first, *others], axis)


@operator("Split")
def split(x: Value, axis: Value, *, num_splits: int) -> list[Value]:
    along = normal_axis(only_integer(axis), x.rank)
    require(0 < num_splits < 2**16, f"cannot split into {num_splits} parts")
    return ops.split(x, along, [x.shape[along] // num_splits] * num_splits)


@operator("VariadicSplit")
def variadic_split(x: Value, axis: Value, lengths: Value) -> list[Value]:
    along, sizes = normal_axis(only_integer(axis), x.rank), integers(lengths)
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = x.shape[along] - sum(sizes) - 1
    return ops.split(x, along, sizes)


def slices(x: Value, starts: Value, stops: Value, steps: Value, axes: Value | None) -> list[slice]:
    begins, ends, strides = integers(starts), integers(stops), integers(steps)
    listed = range(len(begins)) if axes is None else integers(axes)
    same_lengths(starts=begins, stops=ends, steps=strides, axes=listed)
    parts = {
        normal_axis(axis, x.rank): slice(*bounds)
        for axis, *bounds in zip(listed, begins, ends, strides, strict=True)
    }
    require(len(parts) == len(listed), f"the axes {list(listed)} repeat")
    return [parts.get(axis, slice(None)) for axis in range(x.rank)]


@operator("Slice", 8)
def slice_(x: Value, starts: Value, stops: Value, steps: Value, axes: Value | None = None) -> Value:
    return ops.slice(x, slices(x, starts, stops, steps, axes))


@operator("StridedSlice")
def strided_slice(
    x: Value,
    begins: Value,
    ends: Value,
    steps: Value | None = None,
    *,
    begin_mask: Integers,
    end_mask: Integers,
    new_axis_mask: Integers = (),
    shrink_axis_mask: Integers = (),
    ellipsis_mask: Integers = (),
) -> Value:
    def bits(mask: Integers) -> int:
        return sum(bool(flag) << entry for entry, flag in enumerate(mask))

    return rearrange.strided_slice(
        x,
        _shape(begins),
        integers(ends),
        [1] * begins.size if steps is None else integers(steps),
        begin_mask=bits(begin_mask),
        end_mask=bits(end_mask),
        ellipsis_mask=bits(ellipsis_mask),
        new_axis_mask=bits(new_axis_mask),
        shrink_mask=bits(shrink_axis_mask),
    )


def _pairs(begins: Value, ends: Value) -> list[tuple[int, int]]:
    before, after = integers(begins), integers(ends)
    same_lengths(begins=before, ends=after)
    return list(zip(before, after, strict=True))


@operator("Pad")
def pad(
    x: Value,
    begins: Value,
    ends: Value,
    fill: Value | None = None,
    *,
    pad_mode: Literal["constant", "edge", "reflect", "symmetric"],
) -> Value:
    """Negative amounts crop, but only after the other end has been padded."""
    pads = _pairs(begins, ends)
    if pad_mode == "constant":
        return rearrange.pad(x, pads, fill=0 if fill is None else fill)
    grown = rearrange.pad(x, [(max(low, 0), max(high, 0)) for low, high in pads], pad_mode)
    return ops.pad_constant(grown, [(min(low, 0), min(high, 0)) for low, high in pads])


@operator("Reverse")
def reverse(x: Value, axes: Value, *, mode: Literal["index", "mask"]) -> Value:
    listed = integers(axes) if mode == "index" else np.flatnonzero(ops.known(axes)).tolist()
    for axis in {normal_axis(each, x.rank) for each in listed}:
        x = ops.flip(x, axis)
    return x


@operator("Roll", 7)
def roll(x: Value, shifts: Value, axes: Value) -> Value:
    listed = integers(axes)
    amounts = integers(shifts) * (len(listed) if shifts.size == 1 else 1)
    same_lengths(shifts=amounts, axes=listed)
    for amount, axis in zip(amounts, listed, strict=True):
        extent = x.shape[normal_axis(axis, x.rank)]
        moved = amount % max(extent, 1)
        x = ops.concat(ops.split(x, axis, [extent - moved, moved])[::-1], axis)
    return x


@operator("ShuffleChannels")
def shuffle_channels(x: Value, *, axis: int = 1, group: int = 1) -> Value:
    axis = normal_axis(axis, x.rank)
    require(group > 0, f"cannot shuffle {group} groups")
    grouped = ops.reshape(x, replaced(x.shape, axis, group, x.shape[axis] // group))
    return ops.reshape(ops.move_axis(grouped, axis, axis + 1), x.shape)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, mode: BlockOrder, block_size: int = 1) -> Value:
    return rearrange.depth_to_space(x, block_size, mode == "blocks_first")


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, mode: BlockOrder, block_size: int = 1) -> Value:
    return rearrange.space_to_depth(x, block_size, mode == "blocks_first")


def _blocks(blocks: Value, begins: Value, ends: Value) -> tuple[list[int], list[tuple[int, int]]]:
    sizes, margins = integers(blocks), _pairs(begins, ends)
    require(sizes[:1] == [1] and margins[:1] == [(0, 0)], "the batch axis cannot be in blocks")
    return sizes[1:], margins[1:]


@operator("SpaceToBatch", 2)
def space_to_batch(x: Value, blocks: Value, begins: Value, ends: Value) -> Value:
    return rearrange.space_to_batch(x, *_blocks(blocks, begins, ends))


@operator("BatchToSpace", 2)
def batch_to_space(x: Value, blocks: Value, begins: Value, ends: Value) -> Value:
    return rearrange.batch_to_space(x, *_blocks(blocks, begins, ends))
