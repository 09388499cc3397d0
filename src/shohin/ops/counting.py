"""Loops whose number of turns follows from constants, as scans, which have gradients.

That is how converters write a Keras recurrent layer: a counter picks a row of the sequence,
and puts the turn's result in a row of another tensor. A scan's gradient keeps every carried value
of every turn, so those two tensors are taken out of what is carried.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shohin import ops
from shohin.errors import ModelError
from shohin.ir.control import Body, trace, unfolded
from shohin.ir.core import Node, Value
from shohin.ir.dtypes import is_float
from shohin.ir.graphs import Graph, inline, interpret, replay
from shohin.ir.indexing import Gather, Scatter
from shohin.specs import Array

MOST_COUNTED_TURNS = 2**14  # NumPy counts them one by one, each time the model is lowered.


def counted_loop(turn: Body, condition: Value, carried: Sequence[Value]) -> list[Value]:
    """As `ops.while_loop`, but a scan where the turns can be counted."""
    (region,), captured = trace([turn], [value.type for value in carried])
    if condition.size == 1 and condition.array is not None and condition.array.all():
        loop = _Loop(region, carried, captured)
        if (scanned := loop.as_scan()) is not None:
            return scanned
        if loop.is_long:
            condition = unfolded(condition)
    return ops.while_loop(lambda *each: inline(region, [*each, *captured]), condition, carried)


class _Loop:
    """`region` gives the condition for another turn, and then the next carried values."""

    def __init__(self, region: Graph, carried: Sequence[Value], captured: Sequence[Value]) -> None:
        self.region = region
        self.is_long = False  # Whether counting its turns was given up.
        # `first` and `following` map each of the region's arguments to its first and next value.
        self.again, *results = region.outputs
        self.first = dict(zip(region.inputs, [*carried, *captured], strict=True))
        self.following = dict(zip(region.inputs[: len(carried)], results, strict=False))
        self.fits = [value.type for value in results] == [value.type for value in carried]

    def _uncounted(self) -> set[Value]:
        """The values that do not follow from constant integers alone."""
        found = {
            argument
            for argument, first in self.first.items()
            if first.array is None or first.size != 1 or is_float(first.dtype)
        }
        pending = list(found)
        feeds: dict[Value, list[Value]] = {}
        for argument, result in self.following.items():
            feeds.setdefault(result, []).append(argument)
        while pending:
            value = pending.pop()
            later = [each for node in self.region.users[value] for each in node.outputs]
            pending += (fresh := {*later, *feeds.get(value, ())} - found)
            found |= fresh
        return found

    def _count(
        self, counters: Sequence[Value], indexing: Sequence[Node]
    ) -> tuple[Array, list[Array]] | None:
        """The row that each node picks, as [turns, nodes], and the counters' last values.

        None if there are too many turns.
        """
        indices = [node.inputs[1] for node in indexing]
        following = [self.following[each] for each in counters]
        counting = Graph(tuple(counters), (self.again, *following, *indices))
        counts, turns = [ops.known(self.first[each]) for each in counters], []
        for _ in range(MOST_COUNTED_TURNS):
            again, *results = interpret(counting, counts)
            turns.append([index.item() for index in results[len(counters) :]])
            if not again.all():
                return np.array(turns, np.int64), results[: len(counters)]
            if all(map(np.array_equal, counts, results)):
                raise ModelError("the loop never ends")
            counts = results[: len(counters)]
        return None

    def _is_invariant(self, value: Value) -> bool:
        return value in self.first and self.following.get(value, value) is value

    def _only_fills(self, node: Node) -> bool:
        """Whether it writes into a carried tensor that nothing in the loop reads."""
        whole, region = node.inputs[0], self.region
        return (
            isinstance(node.operation, Scatter)
            and node.operation.function == "replace"
            and self.following.get(whole) is node.output
            and region.users[whole] == [node]
            and not region.users[node.output]
            and whole not in (*region.outputs, node.inputs[2])
            and region.outputs.count(node.output) == 1
        )

    def as_scan(self) -> list[Value] | None:
        uncounted = self._uncounted()
        if not self.fits or self.again in uncounted:
            return None
        indexing = [
            node
            for node in self.region.nodes
            if isinstance(node.operation, Gather | Scatter)
            and node.inputs[0] in uncounted
            and node.inputs[1] not in uncounted
            and node.inputs[1].size == 1
        ]
        reads = [
            node
            for node in indexing
            if isinstance(node.operation, Gather) and self._is_invariant(node.inputs[0])
        ]
        writes = list(filter(self._only_fills, indexing))
        counters = [argument for argument in self.following if argument not in uncounted]
        if (counted := self._count(counters, [*reads, *writes])) is None:
            self.is_long = True
            return None
        turns, last = counted
        rows = dict(zip([*reads, *writes], turns.T, strict=True))
        results = self._scan(reads, writes, rows, len(turns))
        # As constants, the counters can decide shapes.
        results.update(zip(counters, map(ops.constant, last), strict=True))
        return [results[argument] for argument in self.following]

    def _scan(
        self, reads: Sequence[Node], writes: Sequence[Node], rows: Mapping[Node, Array], length: int
    ) -> dict[Value, Value]:
        """Each argument's last value."""
        filled = {node.inputs[0] for node in writes}
        changing = [
            each for each in self.following if each not in filled and not self._is_invariant(each)
        ]

        def step(*arguments: Value) -> list[Value]:
            places = [*changing, *(node.output for node in reads)]
            mapping = self.first | dict(zip(places, arguments, strict=True))
            replay(self.region.nodes, mapping)
            results = [*map(self.following.__getitem__, changing), *(n.inputs[2] for n in writes)]
            return [mapping[each] for each in results]

        sequences = [_rows_read(node, self.first[node.inputs[0]], rows[node]) for node in reads]
        results = ops.scan(step, [self.first[each] for each in changing], sequences, length)
        last = self.first | dict(zip(changing, results, strict=False))
        for node, stacked in zip(writes, results[len(changing) :], strict=True):
            whole = node.inputs[0]
            last[whole] = _with_rows_written(node, self.first[whole], rows[node], stacked)
        return last


def _axis(node: Node) -> int:
    assert isinstance(node.operation, Gather | Scatter)
    return node.operation.axis


def _is_every_row(rows: Array, extent: int) -> bool:
    return np.array_equal(rows, np.arange(extent))


def _rows_read(node: Node, whole: Value, rows: Array) -> Value:
    """What the gather gives at each turn, stacked."""
    axis = _axis(node)
    if not _is_every_row(rows, whole.shape[axis]):
        whole = ops.gather(whole, ops.constant(rows), axis, check=False)
    return ops.reshape(ops.move_axis(whole, axis, 0), (len(rows), *node.output.shape))


def _with_rows_written(node: Node, whole: Value, rows: Array, stacked: Value) -> Value:
    """What the scatter leaves after the last turn, given its updates stacked."""
    axis = _axis(node)
    others = [extent for each, extent in enumerate(whole.shape) if each != axis]
    updates = ops.move_axis(ops.reshape(stacked, (len(rows), *others)), 0, axis)
    if _is_every_row(rows, whole.shape[axis]):
        return updates
    return ops.scatter(whole, ops.constant(rows), updates, axis, check=False)
