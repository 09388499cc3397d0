"""Operators that make shapes, or rearrange elements by them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shohin import ops
from shohin.formats.tflite.layer import LONGEST_TABLE, Layer, integer, integers, pairs, ranked
from shohin.formats.tflite.operators.activations import activate_moved
from shohin.formats.tflite.registry import Kind, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT64, is_float
from shohin.ir.shapes import broadcast_shape, normal_axis, replaced, require
from shohin.ops import rearrange, resize

MIRRORS = {0: "reflect", 1: "symmetric"}


@operator("SHAPE", "RANK")
def shape_of(layer: Layer, x: Value) -> Value:
    found = x.shape if layer.operator.kind == "SHAPE" else x.rank
    return ops.cast(ops.constant(found, INT64), layer.output.dtype)


@operator("BROADCAST_ARGS")
def broadcast_arguments(layer: Layer, a: Value, b: Value) -> Value:
    shape = broadcast_shape(tuple(integers(a)), tuple(integers(b)))
    return ops.cast(ops.constant(shape, INT64), a.dtype)


@operator("RANGE")
def count(layer: Layer, start: Value, limit: Value, step: Value) -> Value:
    if not is_float(start.dtype) and (start.array is None or limit.array is None):
        origin, stop, pace = (ops.reshape(each, ()) for each in (start, limit, step))
        distance, stride = integer(stop - origin), int(integer(pace))
        require(stride and distance * stride >= 0, f"cannot count {distance} by {stride}")
        return origin + ops.arange(-(-distance // stride), start.dtype) * stride
    first, end, stride = (ops.known(ops.reshape(each, ())).item() for each in (start, limit, step))
    length = (end - first) / stride if stride else math.nan
    require(0 <= length <= LONGEST_TABLE, f"cannot count from {first} to {end} by {stride}")
    return ops.cast(ops.constant(first + stride * np.arange(math.ceil(length))), start.dtype)


@operator("FILL", kind=Kind.MOVING)
def fill(layer: Layer, shape: Value, value: Value) -> Value:
    return ops.broadcast(ops.reshape(value, ()), integers(shape))


@operator("DENSIFY", kind=Kind.MOVING)
def densify(layer: Layer, x: Value) -> Value:
    """A sparse constant is made dense as it is read."""
    return x


@operator("RESHAPE", kind=Kind.MOVING)
def reshape(
    layer: Layer, x: Value, shape: Value | None = None, *, new_shape: Sequence[int] | None = None
) -> Value:
    if shape is not None and shape.rank == 1:
        return ops.reshape(x, integers(shape))
    if new_shape is None:
        return ops.reshape(x, layer.output.shape)
    # Old converters wrote a scalar's shape as [0].
    return ops.reshape(x, () if tuple(new_shape) == (0,) and x.size else new_shape)


@operator("SQUEEZE", kind=Kind.MOVING)
def squeeze(layer: Layer, x: Value, *, squeeze_dims: Sequence[int] | None = None) -> Value:
    axes = {normal_axis(axis, x.rank) for axis in squeeze_dims or ()}
    kept = [n for axis, n in enumerate(x.shape) if (axis not in axes if axes else n != 1)]
    return ops.reshape(x, kept)


@operator("EXPAND_DIMS", kind=Kind.MOVING)
def expand_dims(layer: Layer, x: Value, axis: Value) -> Value:
    return ops.expand_axis(x, integer(axis))


@operator("TRANSPOSE", kind=Kind.MOVING)
def transpose(layer: Layer, x: Value, order: Value) -> Value:
    return ops.transpose(x, integers(order))


@operator("BROADCAST_TO", kind=Kind.MOVING)
def broadcast_to(layer: Layer, x: Value, shape: Value) -> Value:
    return ops.broadcast(x, integers(shape))


@operator("TILE", kind=Kind.MOVING)
def tile(layer: Layer, x: Value, repeats: Value) -> Value:
    return ops.tile(x, integers(repeats))


@operator("REVERSE_V2", kind=Kind.MOVING)
def reverse(layer: Layer, x: Value, axes: Value) -> Value:
    for axis in {normal_axis(each, x.rank) for each in integers(axes)}:
        x = ops.flip(x, axis)
    return x


@operator("CONCATENATION", kind=Kind.MOVING, operands=range(2**31))
def concatenation(layer: Layer, *parts: Value, axis: int = 0, activation: int = 0) -> Value:
    # Scalars are joined as if each were a vector of one.
    joined = ops.concat([ops.with_rank(part, 1) for part in parts], axis)
    return activate_moved(layer, joined, activation)


@operator("PACK", kind=Kind.MOVING)
def pack(layer: Layer, *parts: Value, axis: int = 0) -> Value:
    return ops.stack(parts, axis)


@operator("UNPACK", kind=Kind.MOVING)
def unpack(layer: Layer, x: Value, *, axis: int = 0) -> list[Value]:
    shape = replaced(x.shape, normal_axis(axis, x.rank))
    return [ops.reshape(part, shape) for part in ops.split(x, axis, [1] * len(layer.outputs))]


@operator("SPLIT", kind=Kind.MOVING)
def split(layer: Layer, axis: Value, x: Value) -> list[Value]:
    along, parts = normal_axis(integer(axis), x.rank), len(layer.outputs)
    return ops.split(x, along, [x.shape[along] // max(parts, 1)] * parts)


@operator("SPLIT_V", kind=Kind.MOVING)
def split_sizes(layer: Layer, x: Value, sizes: Value, axis: Value) -> list[Value]:
    along, listed = normal_axis(integer(axis), x.rank), integers(sizes, len(layer.outputs))
    if -1 in listed:
        listed[listed.index(-1)] = x.shape[along] - sum(listed) - 1
    return ops.split(x, along, listed)


@operator("STRIDED_SLICE", kind=Kind.MOVING)
def strided_slice(
    layer: Layer,
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    offset: bool = False,
) -> Value:
    begins, ends = integers(begin), integers(end, begin.size)
    return rearrange.strided_slice(
        x,
        begins,
        [a + b for a, b in zip(begins, ends, strict=True)] if offset else ends,
        integers(strides),
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_mask=shrink_axis_mask,
    )


@operator("PAD", "PADV2", kind=Kind.MOVING)
def pad(layer: Layer, x: Value, pads: Value, fill: Value | None = None) -> Value:
    amounts = pairs(pads)
    require(
        all(each <= LONGEST_TABLE for pair in amounts for each in pair), f"cannot pad by {amounts}"
    )
    return rearrange.pad(x, amounts, "constant", layer.zero if fill is None else fill)


@operator("MIRROR_PAD", kind=Kind.MOVING)
def mirror_pad(layer: Layer, x: Value, pads: Value, *, mode: int = 0) -> Value:
    amounts = pairs(pads)
    require(
        mode in MIRRORS
        and len(amounts) == x.rank
        and all(0 <= each <= n for pair, n in zip(amounts, x.shape, strict=True) for each in pair),
        f"cannot mirror {list(x.shape)} by {amounts} in mode {mode}",
    )
    return rearrange.pad(x, amounts, MIRRORS[mode])


@operator("DEPTH_TO_SPACE", kind=Kind.MOVING)
def depth_to_space(layer: Layer, x: Value, *, block_size: int) -> Value:
    return rearrange.depth_to_space(ranked(x, 4), block_size, channels_last=True)


@operator("SPACE_TO_DEPTH", kind=Kind.MOVING)
def space_to_depth(layer: Layer, x: Value, *, block_size: int) -> Value:
    return rearrange.space_to_depth(ranked(x, 4), block_size, channels_last=True)


@operator("SPACE_TO_BATCH_ND", kind=Kind.MOVING)
def space_to_batch(layer: Layer, x: Value, blocks: Value, pads: Value) -> Value:
    return rearrange.space_to_batch(x, integers(blocks), pairs(pads), layer.zero)


@operator("BATCH_TO_SPACE_ND", kind=Kind.MOVING)
def batch_to_space(layer: Layer, x: Value, blocks: Value, crops: Value) -> Value:
    return rearrange.batch_to_space(x, integers(blocks), pairs(crops))


def _image_size(x: Value, size: Value) -> list[int]:
    sizes = integers(size, 2)
    require(
        ranked(x, 4).size and all(0 < each <= LONGEST_TABLE for each in sizes),
        f"cannot resize {list(x.shape)} to {sizes}",
    )
    return sizes


@operator("RESIZE_BILINEAR", kind=Kind.MOVING)
def resize_bilinear(
    layer: Layer,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    require(not (align_corners and half_pixel_centers), "corners and centres cannot both align")
    require(is_float(x.dtype) or x.dtype.itemsize <= 2, f"cannot interpolate {x.dtype}")
    rule = (
        "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    )
    return resize.resize(x, (1, 2), _image_size(x, size), resize.Resampling("linear", rule))


def _nearest(
    inputs: int, outputs: int, align_corners: bool, half_pixel_centers: bool
) -> resize.Table:
    """In float32, as LiteRT does it: its rounding errors decide which neighbour is nearest."""
    ends = int(align_corners and outputs > 1)
    scale = resize.ratio(inputs - ends, outputs - ends, FLOAT32)
    positions = (resize.output_steps(inputs, outputs, FLOAT32) + 0.5 * half_pixel_centers) * scale
    return resize.rounded(positions, "round_prefer_ceil" if align_corners else "floor")


@operator("RESIZE_NEAREST_NEIGHBOR", kind=Kind.MOVING)
def resize_nearest(
    layer: Layer,
    x: Value,
    size: Value,
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> Value:
    for axis, outputs in enumerate(_image_size(x, size), 1):
        x = resize.pick_by(
            x, axis, outputs, lambda old, new: _nearest(old, new, align_corners, half_pixel_centers)
        )
    return x
