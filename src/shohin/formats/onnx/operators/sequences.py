"""Sequences and optionals. They are Python lists and None, and are gone once lowering ends."""

from __future__ import annotations

from shohin import ops
from shohin.errors import InputError, ModelError
from shohin.formats.onnx.lowering import Context, Item, tensors_only
from shohin.formats.onnx.operators.common import known_integer
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.syntax import Body
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import normal_axis, replaced, require


def _listed(sequence: Item) -> list[Value]:
    if not isinstance(sequence, list):
        raise ModelError("its first input must be a sequence")
    return sequence


def _place(position: Item, length: int, highest: int) -> int:
    place = highest if position is None else known_integer(*tensors_only([position], "positions"))
    if not -length <= place <= highest or highest < 0:
        raise InputError(f"position {place} is outside a sequence of {length}")
    return place + length if place < 0 else place


@operator("SequenceEmpty")
def empty(*, dtype: int = 1) -> list[Value]:
    """`dtype` is not needed, since each tensor in the list has its own type."""
    return []


@operator("SequenceConstruct")
def construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@operator("SequenceLength", takes_containers=True)
def length(sequence: Item) -> Value:
    return ops.constant(len(_listed(sequence)), INT64)


@operator("SequenceAt", takes_containers=True)
def at(sequence: Item, position: Item) -> Value:
    items = _listed(sequence)
    return items[_place(position, len(items), len(items) - 1)]


@operator("SequenceInsert", takes_containers=True)
def insert(sequence: Item, tensor: Item, position: Item = None) -> list[Value]:
    items = _listed(sequence)
    place = _place(position, len(items), len(items))
    return [*items[:place], *tensors_only([tensor], "a sequence's elements"), *items[place:]]


@operator("SequenceErase", takes_containers=True)
def erase(sequence: Item, position: Item = None) -> list[Value]:
    items = _listed(sequence)
    place = _place(position, len(items), len(items) - 1)
    return [*items[:place], *items[place + 1 :]]


@operator("ConcatFromSequence", takes_containers=True)
def concat(sequence: Item, *, axis: int, new_axis: int = 0) -> Value:
    return (ops.stack if new_axis else ops.concat)(_listed(sequence), axis)


@operator("SplitToSequence")
def split(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    axis = normal_axis(axis, x.rank)
    if split is not None and split.rank:
        return ops.split(x, axis, ops.known_integers(split))
    size = known_integer(split) if split else 1
    require(size > 0, f"cannot split into parts of {size}")
    parts = [
        ops.slice_axis(x, axis, start, start + size) for start in range(0, x.shape[axis], size)
    ]
    if split is None and not keepdims:
        return [ops.reshape(part, replaced(x.shape, axis)) for part in parts]
    return parts


@operator("SequenceMap", takes_containers=True)
def map_(sequence: Item, *others: Item, body: Body, context: Context) -> tuple[list[Value], ...]:
    items = _listed(sequence)
    columns = [each if isinstance(each, list) else [each] * len(items) for each in others]
    rows = [
        tensors_only(context.call(body, arguments, ops.constant(turn)), "a sequence's elements")
        for turn, arguments in enumerate(zip(items, *columns, strict=True))
    ]
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))


@operator("Optional", takes_containers=True)
def optional(element: Item = None, *, type: object = None) -> Item:
    return element


@operator("OptionalHasElement", takes_containers=True)
def has_element(optional: Item = None) -> Value:
    return ops.constant(optional is not None)


@operator("OptionalGetElement", takes_containers=True)
def get_element(optional: Item) -> Item:
    if optional is None:
        raise InputError("the optional is empty")
    return optional
