"""Constants, shapes, and operators that move elements to fixed places."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.lowering import Context, Item
from shohin.formats.onnx.operators.common import distinct_axes, scalar
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import element_type
from shohin.ir.core import Value
from shohin.ir.extents import is_free
from shohin.ir.shapes import broadcast_shape, normal_axis, require
from shohin.ops import rearrange
from shohin.specs import Array

_LONGEST_FOLDED_RANGE = 2**20  # A longer one is computed as it is needed, and takes no memory.


@operator("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Value:
    forms = (
        *((each, None) for each in (value, sparse_value)),
        *((each, np.float32) for each in (value_float, value_floats)),
        *((each, np.int64) for each in (value_int, value_ints)),
    )
    given = [ops.constant(contents, dtype) for contents, dtype in forms if contents is not None]
    require(len(given) == 1, f"it must have one value, but has {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return ops.full(ops.known_extents(shape), fill, fill.dtype)


@operator("Identity", takes_containers=True)
def identity(x: Item) -> Item:
    return x


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return ops.constant(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Value) -> Value:
    return ops.constant(x.size, np.int64)


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    target = ops.known_extents(shape)
    if not allowzero:
        require(0 not in target[x.rank :], f"{target} copies an axis that {x.type} lacks")
        target = [extent or x.shape[axis] for axis, extent in enumerate(target)]
    return ops.reshape(x, target)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    require(-x.rank <= axis <= x.rank, f"axis {axis} is outside a tensor of rank {x.rank}")
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Squeeze")
def squeeze(x: Value, axes: Value | None = None) -> Value:
    if axes is None or axes.size == 0:
        return ops.reshape(x, [extent for extent in x.shape if extent != 1])
    dropped = {normal_axis(axis, x.rank) for axis in ops.known_integers(axes)}
    require(
        all(x.shape[axis] == 1 for axis in dropped),
        f"cannot squeeze axes {sorted(dropped)} of {list(x.shape)}",
    )
    return ops.reshape(x, [extent for axis, extent in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(x: Value, axes: Value) -> Value:
    shape = list(x.shape)
    for axis in sorted(distinct_axes(ops.known_integers(axes), x.rank + axes.size)):
        shape.insert(axis, 1)
    return ops.reshape(x, shape)


@operator("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return ops.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return ops.broadcast(x, broadcast_shape(x.shape, tuple(ops.known_extents(shape))))


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return ops.tile(x, ops.known_extents(repeats))


@operator("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return ops.concat(parts, axis)


@operator("Split")
def split(
    x: Value,
    split: Value | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    context: Context,
) -> tuple[Value, ...]:
    count, extent = context.output_count, x.shape[normal_axis(axis, x.rank)]
    if split is not None:
        return tuple(ops.split(x, axis, ops.known_extents(split)))
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it names {count}")
    require(num_outputs or extent % count == 0, f"cannot split {extent} into {count} equal parts")
    size = -(-extent // count)
    return tuple(ops.slice_axis(x, axis, part * size, (part + 1) * size) for part in range(count))


@operator("Slice")
def slice_(
    x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Value:
    listed = ops.known_integers(axes) if axes else range(starts.size)
    strides = ops.known_integers(steps) if steps else [1] * starts.size
    require(
        starts.size == ends.size == len(listed) == len(strides),
        "starts, ends, axes and steps must be of one length",
    )
    slices = [slice(None)] * x.rank
    bounds = zip(ops.known_extents(starts), ops.known_extents(ends), strides, strict=True)
    for axis, (start, end, step) in zip(distinct_axes(listed, x.rank), bounds, strict=True):
        # Unlike Python, ONNX moves a backward slice that starts before the axis onto it.
        slices[axis] = slice(
            start if start >= 0 or step > 0 else max(start, -x.shape[axis]), end, step
        )
    return ops.slice(x, slices)


@operator("Pad")
def pad(
    x: Value,
    pads: Value,
    value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Value:
    listed = distinct_axes(ops.known_integers(axes), x.rank) if axes else range(x.rank)
    amounts = ops.known_extents(pads)
    require(len(amounts) == 2 * len(listed), f"expected {2 * len(listed)} pads, found {amounts}")
    pairs = [(0, 0)] * x.rank
    for turn, axis in enumerate(listed):
        pairs[axis] = (amounts[turn], amounts[len(listed) + turn])
    return rearrange.pad(x, pairs, mode, value if value and value.size else 0)


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return rearrange.depth_to_space(x, blocksize, blocks_first=mode == "DCR")


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    return rearrange.space_to_depth(x, blocksize, blocks_first=mode == "DCR")


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    first, last, step = (ops.widen(scalar(each)) for each in (start, limit, delta))
    count = rearrange.range_length(first, last, step)
    is_long = not is_free(count) and count > _LONGEST_FOLDED_RANGE
    turns = ops.iota([count]) if is_long else ops.arange(count)
    if first.dtype != start.dtype:
        first, step = (ops.cast(each, element_type(stash_type)) for each in (first, step))
    return ops.cast(first + ops.cast(turns, first.dtype) * step, start.dtype)


def _diagonal_offsets(x: Value) -> Value:
    require(x.rank >= 2, f"expected matrices, found {x.type}")
    rows, columns = x.shape[-2:]
    return ops.iota((1, columns)) - ops.iota((rows, 1))


@operator("EyeLike")
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    require(x.rank == 2, f"expected a matrix, found {x.type}")
    return ops.cast(ops.equal(_diagonal_offsets(x), k), element_type(dtype) if dtype else x.dtype)


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    offsets, edge = _diagonal_offsets(x), scalar(k) if k else 0
    return ops.where(offsets >= edge if upper else offsets <= edge, x, 0)
