"""Gives sizes that the data decide their largest value, so that one step serves every batch.

A model that picks rows by a mask before its loss has such a size. The rows past the true count
are computed too, and are left out wherever rows are combined, so no gradient reaches them.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir import extents
from shohin.ir.assumptions import Assumptions
from shohin.ir.composites import Softmax
from shohin.ir.contraction import Matmul
from shohin.ir.core import Leaf, Measured, Node, Settle, Value, apply, apply_many
from shohin.ir.dtypes import INT64
from shohin.ir.graphs import ancestors, replay
from shohin.ir.indexing import CheckIndex, Gather, Scatter
from shohin.ir.movement import Reshape, Slice
from shohin.ir.reduction import Cumulative, Reduce, identity
from shohin.ir.shapes import ShapeError
from shohin.ir.staging import Settling, SymbolsNeeded, ValueNeeded, answering

_MOST_SIZES = 64
_TRIAL_SIZES = (1009, 97, 13, 5, 2)  # The first that fits is least like any other extent.


def _free_axes(value: Value) -> list[int]:
    return [axis for axis, extent in enumerate(value.shape) if extents.is_free(extent)]


def _capacities(nodes: Sequence[Node]) -> dict[int, int]:
    """Each size first cuts a slice from something, which it therefore cannot exceed."""
    found: dict[int, int] = {}
    for node in (node for node in nodes if isinstance(node.operation, Slice)):
        for part, whole in zip(node.output.shape, node.inputs[0].shape, strict=True):
            atom = extents.only_atom(part)
            known = all(each.number in found for each in extents.symbols_of(whole))
            if isinstance(atom, extents.Symbol) and known:
                found.setdefault(atom.number, extents.value_at(whole, _by_number(found)))
    return found


def _by_number(sizes: dict[int, int]) -> list[int]:
    return [sizes.get(number, 0) for number in range(_MOST_SIZES)]


class _Padding:
    def __init__(self, capacities: dict[int, int]) -> None:
        self._capacities = _by_number(capacities)
        self.sizes: dict[int, Value] = {}  # The true ones, by their symbols' numbers.

    def _largest(self, item: Any) -> Any:
        """The item with each free extent in it at its capacity."""
        if not extents.holds_extents(item):
            return item
        if isinstance(item, tuple):
            return tuple(map(self._largest, item))
        if extents.is_free(item):
            return extents.value_at(item, self._capacities)
        fields = {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
        return type(item)(**{name: self._largest(each) for name, each in fields.items()})

    def _true(self, extent: int) -> Value:
        total = ops.constant(0, INT64)
        for atoms, factor in extents.terms_of(extent):
            term = ops.constant(factor, INT64)
            for atom in atoms:
                if not isinstance(atom, extents.Symbol):
                    raise extents.Defeated(extent)
                term = term * self.sizes[atom.number]
            total = total + term
        return total

    def _filled(self, x: Value, old: Value, axes: Sequence[int], fill: float) -> Value:
        """x with `fill` past the true size of these axes."""
        for axis in set(axes).intersection(_free_axes(old)):
            counts = ops.iota([x.shape[axis]]) < self._true(old.shape[axis])
            x = ops.where(ops.along_axis(counts, axis, x.rank), x, fill)
        return x

    def rebuild(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        operation, olds = node.operation, node.inputs
        if isinstance(operation, Settle):
            self.sizes[operation.symbol] = inputs[0]
            return inputs
        if isinstance(operation, Measured):
            numbers = ops.stack(list(map(self._true, operation.numbers)))
            return [ops.cast(ops.reshape(numbers, node.output.shape), node.output.dtype)]
        if isinstance(operation, Leaf):
            return node.outputs
        operation = self._largest(operation)
        if isinstance(operation, Reduce):
            neutral = identity(operation.function, inputs[0].dtype)
            inputs = [self._filled(inputs[0], olds[0], operation.axes, neutral)]
        elif isinstance(operation, Softmax):
            inputs = [self._filled(inputs[0], olds[0], [operation.axis], -math.inf)]
        elif isinstance(operation, Matmul):
            inputs = [self._filled(inputs[n], olds[n], [olds[n].rank - 1 - n], 0) for n in (0, 1)]
        elif isinstance(operation, CheckIndex):
            for extent in extents.extents_in(node.operation):
                inputs = [ops.where(inputs[0] < 0, inputs[0] + self._true(extent), inputs[0])]
            inputs = [self._filled(inputs[0], olds[0], range(olds[0].rank), 0)]
        elif isinstance(operation, Scatter):  # The padding goes to a spare row.
            axis, (x, indices, updates) = operation.axis, inputs
            pads = [(0, int(each == axis)) for each in range(x.rank)]
            indices = self._filled(indices, olds[1], [0], x.shape[axis])
            scattered = apply(operation, ops.pad_constant(x, pads), indices, updates)
            return [ops.slice_axis(scattered, axis, 0, x.shape[axis])]
        elif not _leaves_padding_last(node):
            raise extents.Defeated(*(extent for value in olds for extent in value.shape))
        return apply_many(operation, *inputs)


def _leaves_padding_last(node: Node) -> bool:
    operation = node.operation
    if isinstance(operation, Gather | Cumulative):
        return True
    if isinstance(operation, Reshape):
        before, after = (
            [math.prod(value.shape[:axis]) for axis in _free_axes(value)]
            for value in (node.inputs[0], node.output)
        )
        return before == after
    if isinstance(operation, Slice) and all(
        extents.same(start, 0) and step == 1
        for axis, (start, step) in enumerate(zip(operation.starts, operation.steps, strict=True))
        if axis in _free_axes(node.inputs[0])
    ):
        return True
    return all(
        operation.result_axis(node, position, axis) is not None
        for position, value in enumerate(node.inputs)
        for axis in _free_axes(value)
    )


def at_capacity(build: Callable[[], Sequence[Value]], obstacle: str) -> list[Value]:
    """The values that `build` makes, none of which may itself have such a size."""
    for size in _TRIAL_SIZES:
        judge, settling = Assumptions([size] * _MOST_SIZES), Settling(0, _MOST_SIZES)

        def attempt(settling: Settling = settling) -> Sequence[Value]:
            settling.values.clear()
            with answering([], settling):
                return build()

        try:
            outputs = judge.settled(attempt)
            nodes = ancestors([*outputs, *settling.values])
            capacities = _capacities(nodes)
            replaced = {
                atom.number for atom in judge.replacements if isinstance(atom, extents.Symbol)
            }
            bounded = capacities.keys() | replaced == set(range(len(settling.values)))
            if bounded and all(map(extents.is_free, judge.replacements.values())):
                if any(map(_free_axes, outputs)):
                    break
                mapping = replay(nodes, {}, _Padding(capacities).rebuild)
                return [mapping[value] for value in outputs]
        except (ShapeError, SymbolsNeeded, ValueNeeded, extents.Defeated):
            continue
    raise UnsupportedError(f"cannot train: {obstacle}")
