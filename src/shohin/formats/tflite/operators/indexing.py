"""Operators that read or write at positions which may be computed."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.formats.tflite.layer import LONGEST_TABLE, Layer, integer, integers, ranked, real
from shohin.formats.tflite.registry import Kind, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64, is_float, is_integer
from shohin.ir.shapes import normal_axis, require
from shohin.ops import quantization, rearrange

SEGMENT_FOLDS = {"SUM": "add", "PROD": "multiply", "MAX": "maximum", "MIN": "minimum"}


def _counting(extent: int) -> Value:
    require(0 <= extent <= LONGEST_TABLE, f"an axis cannot have {extent} elements")
    return ops.constant(np.arange(extent, dtype=np.int64))


def _positions(x: Value) -> Value:
    require(is_integer(x.dtype), f"indices must be integers, not {x.dtype}")
    return ops.cast(x, INT64)


def _element(vector: Value, position: int) -> Value:
    return ops.reshape(ops.slice_axis(_positions(vector), 0, position, position + 1), ())


@operator("SLICE", kind=Kind.MOVING)
def slice_of(layer: Layer, x: Value, begin: Value, size: Value) -> Value:
    """The start may be computed at run time. Only a computed size needs a new program."""
    require(begin.shape == (x.rank,), f"{begin.type} is not a position in {list(x.shape)}")
    for axis, count in enumerate(integers(size, x.rank)):
        start, extent = _element(begin, axis), x.shape[axis]
        if start.array is None and count >= 0:
            require(count <= extent, f"cannot take {count} elements of {extent}")
            x = x if count == extent else ops.gather(x, start + _counting(count), axis)
            continue
        first = integer(start)
        stop = extent if count == -1 else first + count
        require(0 <= first <= stop <= extent, f"cannot take {count} from {first} of {extent}")
        x = ops.slice_axis(x, axis, first, stop)
    return x


@operator("DYNAMIC_UPDATE_SLICE", kind=Kind.MOVING)
def dynamic_update_slice(layer: Layer, x: Value, update: Value, starts: Value) -> Value:
    require(
        starts.shape == (x.rank,) == (update.rank,)
        and np.all(np.less_equal(update.shape, x.shape)),
        f"cannot put {list(update.shape)} into {list(x.shape)} at {starts.type}",
    )
    places = {
        axis: ops.clip(_element(starts, axis), 0, extent - count) + _counting(count)
        for axis, (count, extent) in enumerate(zip(update.shape, x.shape, strict=True))
        if count < extent
    }
    # Narrow x to the update one axis at a time, then put each part back into the one before.
    parts = [x]
    for axis, indices in places.items():
        parts.append(ops.gather(parts[-1], indices, axis, check=False))
    for (axis, indices), whole in zip(reversed(places.items()), reversed(parts[:-1]), strict=True):
        update = ops.scatter(whole, indices, update, axis, check=False)
    return update


@operator("GATHER", kind=Kind.MOVING, operands=(0,))
def gather(layer: Layer, x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    axis = normal_axis(axis, x.rank)
    batch = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    require(0 <= batch <= min(axis, indices.rank), f"{batch_dims} batch axes do not fit")
    if batch == 0:
        return ops.gather(x, indices, axis)
    taken = ops.gather_nd(ops.move_axis(x, axis, batch), ops.expand_axis(indices, -1), batch)
    between = range(indices.rank, indices.rank + axis - batch)
    order = [*range(batch), *between, *range(batch, indices.rank), *range(between.stop, taken.rank)]
    return ops.transpose(taken, order)


@operator("EMBEDDING_LOOKUP", kind=Kind.RAW, operands=(1,))
def embedding_lookup(layer: Layer, indices: Value, table: Value) -> Value:
    """A quantised table stays as it is: only the rows that are asked for become floats."""
    rows, affine = ops.gather(table, indices), layer.input(1).quantization
    if affine is None or is_float(table.dtype) or not is_float(layer.output.dtype):
        return ops.widen(rows) if is_float(rows.dtype) else rows
    if not affine.per_channel:
        return real(rows, layer.input(1))
    if affine.axis:
        return ops.gather(real(table, layer.input(1)), indices)
    scale, zero_point = (
        ops.gather(ops.constant(each), indices) for each in affine.shaped(table.rank)
    )
    return ops.cast(quantization.centre(rows, 0, INT64) - zero_point, FLOAT32) * scale


@operator("GATHER_ND", kind=Kind.MOVING)
def gather_nd(layer: Layer, x: Value, indices: Value) -> Value:
    return ops.gather_nd(x, indices)


@operator("SCATTER_ND")
def scatter_nd(layer: Layer, indices: Value, updates: Value, shape: Value) -> Value:
    return ops.scatter_nd(ops.full(integers(shape), 0, updates.dtype), indices, updates, "add")


@operator("SPARSE_TO_DENSE", kind=Kind.MOVING)
def sparse_to_dense(
    layer: Layer, indices: Value, shape: Value, values: Value, fill: Value
) -> Value:
    rows = (
        indices if ranked(indices, 0, 1, 2).rank == 2 else ops.reshape(indices, (indices.size, 1))
    )
    dense = ops.broadcast(ops.reshape(fill, ()), integers(shape))
    return ops.scatter_nd(dense, rows, ops.broadcast(values, rows.shape[:1]))


@operator("SEGMENT_SUM")
def segment_sum(layer: Layer, x: Value, segments: Value) -> Value:
    count = integer(ops.reduce_max(ranked(segments, 1))) + 1 if segments.size else 0
    return ops.scatter(ops.full((count, *x.shape[1:]), 0, x.dtype), segments, x, 0, "add")


@operator(*(f"UNSORTED_SEGMENT_{name}" for name in SEGMENT_FOLDS))
def unsorted_segments(layer: Layer, x: Value, segments: Value, count: Value) -> Value:
    function, rows = SEGMENT_FOLDS[layer.operator.kind.rpartition("_")[2]], integer(count)
    require(x.dtype.kind in "fi" and rows >= 0, f"cannot fold {x.dtype} into {rows} segments")
    limits = np.finfo(x.dtype) if is_float(x.dtype) else np.iinfo(x.dtype)
    start = {"add": 0, "multiply": 1, "maximum": limits.min, "minimum": limits.max}[function]
    # Negative segments go to an extra first row, which is then dropped.
    empty = ops.full((rows + 1, *x.shape[segments.rank :]), start, x.dtype)
    shifted = ops.maximum(_positions(segments) + 1, 0)
    return ops.slice_axis(ops.scatter(empty, shifted, x, 0, function), 0, 1, None)


@operator("ONE_HOT")
def one_hot(
    layer: Layer, indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1
) -> Value:
    return rearrange.one_hot(indices, _counting(integer(depth)).size, on, off, axis)


def _as_last_output(layer: Layer, positions: Value) -> Value:
    return ops.cast(positions, layer.outputs[-1].dtype if layer.outputs else INT32)


@operator("TOPK_V2", kind=Kind.MOVING)
def top_k(layer: Layer, x: Value, count: Value) -> list[Value]:
    values, positions = rearrange.top_k(x, integer(count))
    return [values, _as_last_output(layer, positions)]


@operator("WHERE")
def true_coordinates(layer: Layer, condition: Value) -> Value:
    require(condition.rank, "its input must have at least one axis")
    positions = rearrange.true_positions(condition)
    return ops.stack(rearrange.coordinates(positions, condition.shape), 1)


@operator("UNIQUE")
def unique(layer: Layer, x: Value) -> list[Value]:
    """The distinct values in order of first appearance, and each element's place among them."""
    order = ops.argsort(ranked(x, 1))
    ordered = ops.gather(x, order, check=False)
    repeats = ops.equal(ops.slice_axis(ordered, 0, 1, None), ops.slice_axis(ordered, 0, 0, -1))
    opens = ops.pad_constant(~repeats, [(min(x.size, 1), 0)], True)
    runs = ops.cumulative("add", ops.cast(opens, INT64), 0) - 1
    # The sort is stable, so a run of equal values opens with its first appearance.
    firsts = ops.gather(order, rearrange.true_positions(opens), check=False)
    by_appearance = ops.argsort(firsts)
    places = ops.gather(ops.argsort(by_appearance), runs, check=False)
    distinct = ops.gather(x, ops.gather(firsts, by_appearance, check=False), check=False)
    return [distinct, _as_last_output(layer, ops.scatter(places, order, places, check=False))]


@operator("REVERSE_SEQUENCE", kind=Kind.MOVING)
def reverse_sequence(
    layer: Layer, x: Value, lengths: Value, *, seq_dim: int = 0, batch_dim: int = 0
) -> Value:
    return rearrange.reverse_sequence(x, _positions(lengths), batch_dim, seq_dim)


def _with_diagonal(diagonal: Value, elsewhere: Value) -> Value:
    rows, columns = elsewhere.shape[-2:]
    expected = (*elsewhere.shape[:-2], min(rows, columns))
    require(diagonal.shape == expected, f"{diagonal.type} is not a diagonal of {elsewhere.type}")
    pads = [*[(0, 0)] * (diagonal.rank - 1), (0, rows - expected[-1])]
    on_diagonal = ops.equal(ops.reshape(ops.iota([rows]), (rows, 1)), ops.iota([columns]))
    return ops.where(on_diagonal, ops.expand_axis(ops.pad_constant(diagonal, pads), -1), elsewhere)


@operator("MATRIX_DIAG", kind=Kind.MOVING)
def matrix_diagonal(layer: Layer, x: Value) -> Value:
    require(x.rank, "a scalar is not a diagonal")
    return _with_diagonal(x, ops.full((*x.shape, x.shape[-1]), layer.zero, x.dtype))


@operator("MATRIX_SET_DIAG", kind=Kind.MOVING)
def matrix_set_diagonal(layer: Layer, x: Value, diagonal: Value) -> Value:
    require(x.rank >= 2, f"{x.type} is not a matrix")
    return _with_diagonal(diagonal, x)
