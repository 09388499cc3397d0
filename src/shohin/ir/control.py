"""Branches and loops.

A body is traced from a Python function, which may use outer values freely. It becomes a closed
graph, a region: the values it captured are its last inputs, and the last inputs of its node.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shohin.errors import UnsupportedError
from shohin.ir.core import (
    Constant,
    Input,
    Measured,
    Node,
    Primitive,
    TensorType,
    Value,
    apply_many,
    full,
    next_serial,
    zeros_like,
)
from shohin.ir.dtypes import BOOL, is_float
from shohin.ir.elementwise import iota, where, widen
from shohin.ir.extents import is_free, same
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, ancestors, inline, interpret, replay
from shohin.ir.movement import flip, reshape
from shohin.ir.shapes import require
from shohin.specs import Array

Body = Callable[..., Sequence[Value]]
_MOST_FOLDED = 1 << 18  # Nodes of a loop of constants, over all its turns: NumPy's few seconds.


def _types(values: Sequence[Value]) -> list[TensorType]:
    return [value.type for value in values]


def _placeholder(type: TensorType) -> Value:
    return Node(Input(type, of_region=True), ()).output


def trace(bodies: Sequence[Body], types: Sequence[TensorType]) -> tuple[list[Graph], list[Value]]:
    """Regions that share one list of captured values, and that list."""
    start = next_serial()

    def is_outer(value: Value) -> bool:
        return value.node.serial < start and not isinstance(value.operation, Constant | Measured)

    traced = []
    captured: dict[Value, None] = {}
    for body in bodies:
        arguments = [_placeholder(each) for each in types]
        results = list(body(*arguments))
        nodes = ancestors(results, stop=is_outer)
        used = [*(value for node in nodes for value in node.inputs), *results]
        captured.update(dict.fromkeys(filter(is_outer, used)))
        traced.append((arguments, results, nodes))
    regions = []
    for arguments, results, nodes in traced:
        stand_ins = [_placeholder(value.type) for value in captured]
        mapping = replay(nodes, dict(zip(captured, stand_ins, strict=True)))
        regions.append(Graph((*arguments, *stand_ins), tuple(mapping[each] for each in results)))
    return regions, list(captured)


def _chosen(values: Sequence[Value], flags: Sequence[bool]) -> list[Value]:
    return [value for value, flag in zip(values, flags, strict=True) if flag]


def _spread(values: Sequence[Value], flags: Sequence[bool]) -> list[Value | None]:
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


@dataclass(frozen=True)
class If(Primitive):
    """Takes a bool scalar and the captured values."""

    then: Graph
    otherwise: Graph

    def infer(self, condition: TensorType, *captured: TensorType) -> list[TensorType]:
        return _types(self.then.outputs)

    def evaluate(self, condition: Array, *captured: Array) -> list[Array]:
        return interpret(self.then if condition else self.otherwise, captured)

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> Sequence[Value | None]:
        def backward(branch: Graph) -> Body:
            def body() -> list[Value]:
                parts = pull_back(branch.outputs, cotangents, _chosen(branch.inputs, wanted[1:]))
                return rebind(parts, branch, node.inputs[1:], cotangents)

            return body

        parts = branch(node.inputs[0], backward(self.then), backward(self.otherwise))
        return _spread(parts, wanted)


def rebind(
    values: Sequence[Value], region: Graph, arguments: Sequence[Value], kept: Sequence[Value | None]
) -> list[Value]:
    """Values computed from a region's own inputs, built again on `arguments`."""
    mapping = dict(zip(region.inputs, arguments, strict=True))
    mapping.update({value: value for value in kept if value is not None})
    replay(ancestors(values, stop=mapping.__contains__), mapping)
    return [mapping[value] for value in values]


@dataclass(frozen=True)
class While(Primitive):
    """Takes carried, then captured values. Runs the body while the first carried value is true."""

    body: Graph

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        return _types(self.body.outputs)

    def evaluate(self, *inputs: Array) -> list[Array]:
        count = len(self.body.outputs)
        carried = list(inputs[:count])
        while carried[0]:
            carried = interpret(self.body, [*carried, *inputs[count:]])
        return carried

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> Sequence[Value | None]:
        from shohin.ir.unwinding import while_gradients

        return while_gradients(self.body, node, cotangents, wanted)


@dataclass(frozen=True)
class Scan(Primitive):
    """A loop of fixed length over the first axis of some sequences.

    Takes carried values, sequences, then captured values. Gives the last carried values, then
    the body's other outputs, stacked.
    """

    body: Graph
    carried: int
    sequences: int
    length: int

    def infer(self, *inputs: TensorType) -> list[TensorType]:
        stacked = self.body.outputs[self.carried :]
        return [
            *inputs[: self.carried],
            *(TensorType((self.length, *each.shape), each.dtype) for each in stacked),
        ]

    def evaluate(self, *inputs: Array) -> list[Array]:
        end = self.carried + self.sequences
        carried, rows = list(inputs[: self.carried]), []
        for turn in range(self.length):
            items = [np.asarray(sequence[turn]) for sequence in inputs[self.carried : end]]
            results = interpret(self.body, [*carried, *items, *inputs[end:]])
            carried = results[: self.carried]
            rows.append(results[self.carried :])
        return [*carried, *(np.stack(column) for column in zip(*rows, strict=True))]

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> Sequence[Value | None]:
        """Run forward again to record the carried values, then backward, recomputing each turn."""
        count, end = self.carried, self.carried + self.sequences
        initial, sequences = node.inputs[:count], node.inputs[count:end]
        captured = node.inputs[end:]

        def record(*arguments: Value) -> list[Value]:
            return [*inline(self.body, [*arguments, *captured])[:count], *arguments[:count]]

        history = scan(record, initial, sequences, self.length)[count:]
        floats = [is_float(value.dtype) for value in initial]
        flowing = [*floats, *wanted[count:]]
        present = [each is not None for each in cotangents[count:]]
        last = [each or zeros_like(value) for each, value in zip(cotangents, initial, strict=False)]
        carried = [*_chosen(last, floats), *map(zeros_like, _chosen(captured, wanted[end:]))]
        carried, threads, sums = list(map(widen, carried)), sum(floats), len(carried)

        def backward(*arguments: Value) -> list[Value]:
            incoming = [
                *_spread(arguments[:threads], floats),
                *_spread(arguments[sums + end :], present),
            ]
            parts = pull_back(self.body.outputs, incoming, _chosen(self.body.inputs, flowing))
            parts = rebind(parts, self.body, [*arguments[sums : sums + end], *captured], incoming)
            split = len(parts) - (sums - threads)
            totals = [a + b for a, b in zip(arguments[threads:sums], parts[split:], strict=True)]
            return [*parts[:threads], *totals, *parts[threads:split]]

        stacked = [each for each in cotangents[count:] if each is not None]
        results = scan(backward, carried, [*history, *sequences, *stacked], self.length, True)
        return _spread([*results[:threads], *results[sums:], *results[threads:sums]], flowing)


def _require_same(found: Sequence[Value], expected: Sequence[Value], what: str) -> None:
    if _types(found) != _types(expected):
        before, after = (", ".join(str(value.type) for value in each) for each in (expected, found))
        raise UnsupportedError(f"{what} must keep their types and shapes: {before} became {after}")


def _flag(condition: Value) -> Value:
    require(condition.dtype == BOOL and condition.size == 1, f"{condition.type} is no condition")
    return reshape(condition, ())


def unfolded(value: Value) -> Value:
    """The same value, but no constant, so that what takes it is compiled and not folded."""
    return value if value.array is None else where(iota(()) >= 0, value, value)


def branch(condition: Value, then: Body, otherwise: Body) -> list[Value]:
    """Run one of two bodies. Where their shapes differ, choose in Python on `known(condition)`."""
    condition = _flag(condition)
    if condition.array is not None:
        return list(then() if condition.array else otherwise())
    (first, second), captured = trace([then, otherwise], [])
    _require_same(second.outputs, first.outputs, "the results of two branches")
    return list(apply_many(If(first, second), condition, *captured))


def while_loop(body: Body, condition: Value, carried: Sequence[Value]) -> list[Value]:
    """While the condition holds: (condition, *carried) = body(*carried). Gives the carried."""

    def turn(_: Value, *arguments: Value) -> list[Value]:
        again, *results = body(*arguments)
        _require_same(results, arguments, "the values that a loop carries")
        return [_flag(again), *results]

    initial = [_flag(condition), *carried]
    (region,), captured = trace([turn], _types(initial))
    return list(apply_many(While(region), *initial, *captured))[1:]


def scan(
    body: Body,
    carried: Sequence[Value],
    sequences: Sequence[Value],
    length: int,
    reverse: bool = False,
) -> list[Value]:
    """Each turn: (*carried, *outputs) = body(*carried, *items). Gives carried, then outputs."""
    count = len(carried)
    for sequence in sequences:
        require(sequence.shape[:1] == (length,), f"{sequence.type} is no sequence of {length}")
    if reverse:
        results = scan(body, carried, [flip(each, 0) for each in sequences], length)
        return [*results[:count], *(flip(each, 0) for each in results[count:])]
    items = [TensorType(each.shape[1:], each.dtype) for each in sequences]
    (region,), captured = trace([body], [*_types(carried), *items])
    _require_same(region.outputs[:count], carried, "the values that a loop carries")
    if length == 0:
        return [
            *carried,
            *(full((0, *each.shape), 0, each.dtype) for each in region.outputs[count:]),
        ]
    if same(length, 1):
        only = [reshape(each, each.shape[1:]) for each in sequences]
        results = inline(region, [*carried, *only, *captured])
        return [*results[:count], *(reshape(each, (1, *each.shape)) for each in results[count:])]
    operation = Scan(region, count, len(sequences), length)
    inputs = [*carried, *sequences, *captured]
    is_long = not is_free(length) and length * len(region.nodes) > _MOST_FOLDED
    if is_long and all(value.array is not None for value in inputs):
        inputs[:1] = map(unfolded, inputs[:1])
    return list(apply_many(operation, *inputs))


def regions(operation: Primitive) -> list[Graph]:
    if isinstance(operation, If):
        return [operation.then, operation.otherwise]
    return [operation.body] if isinstance(operation, While | Scan) else []


def with_regions(operation: Primitive, change: Callable[[Graph], Graph]) -> Primitive:
    """The operation with each of its regions, if it has any, changed."""
    if isinstance(operation, If):
        return If(change(operation.then), change(operation.otherwise))
    if isinstance(operation, While | Scan):
        return replace(operation, body=change(operation.body))
    return operation
