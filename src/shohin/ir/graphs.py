"""Whole graphs: walking them, building them again, and their NumPy meaning.

A `Graph` names a boundary, and lists its nodes in the order they were made, which is the order
they run in.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from shohin.ir.core import (
    Constant,
    Leaf,
    Node,
    Value,
    Variable,
    apply_many,
    current_origin,
    evaluate_node,
)
from shohin.ir.extents import same
from shohin.specs import Array


def ancestors(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Node]:
    """The nodes that `roots` depend on, in running order, not looking behind `stop` values."""
    seen: set[Node] = set()
    pending = list(roots)
    while pending:
        value = pending.pop()
        if value.node not in seen and not (stop and stop(value)):
            seen.add(value.node)
            pending.extend(value.node.inputs)
    return sorted(seen, key=lambda node: node.serial)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function from inputs and variables to outputs and the variables' next contents."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[str, Value] = field(default_factory=dict)

    @property
    def results(self) -> tuple[Value, ...]:
        return (*self.outputs, *self.updates.values())

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.results)

    @cached_property
    def users(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in node.outputs:
                found[value] = []
            for value in dict.fromkeys(node.inputs):
                found[value].append(node)
        return found

    def with_results(self, inputs: Sequence[Value], results: Sequence[Value]) -> Graph:
        """A graph of the same form with other values at its boundary."""
        count = len(self.outputs)
        updates = dict(zip(self.updates, results[count:], strict=True))
        return Graph(tuple(inputs), tuple(results[:count]), updates)

    def __str__(self) -> str:
        return "\n".join(
            f"{list(node.outputs)} = {node.operation}{list(node.inputs)}  # {node.origin}"
            for node in self.nodes
            if not isinstance(node.operation, Constant)
        )


Rebuilder: TypeAlias = Callable[[Node, list[Value]], Sequence[Value]]


def copy_node(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    if isinstance(node.operation, Leaf):
        return node.outputs
    alike = all(
        same(new.shape, old.shape) and new.dtype == old.dtype
        for new, old in zip(inputs, node.inputs, strict=True)
    )
    if alike and any(value.array is None for value in inputs):
        return Node(node.operation, inputs, like=node).outputs
    return apply_many(node.operation, *inputs)


def replay(
    nodes: Iterable[Node], mapping: dict[Value, Value], rebuild: Rebuilder = copy_node
) -> dict[Value, Value]:
    """Build `nodes` again on the values that `mapping` substitutes, extending it as it goes."""
    for node in nodes:
        if node.outputs[0] in mapping:
            continue
        token = current_origin.set(node.origin)
        try:
            rebuilt = rebuild(node, [mapping.get(value, value) for value in node.inputs])
        finally:
            current_origin.reset(token)
        mapping.update(zip(node.outputs, rebuilt, strict=True))
    return mapping


def inline(graph: Graph, arguments: Sequence[Value], rebuild: Rebuilder = copy_node) -> list[Value]:
    """The results of `graph` on these arguments."""
    mapping = replay(graph.nodes, dict(zip(graph.inputs, arguments, strict=True)), rebuild)
    return [mapping[value] for value in graph.results]


def transform(graph: Graph, rebuild: Rebuilder) -> Graph:
    return graph.with_results(graph.inputs, inline(graph, graph.inputs, rebuild))


def interpret(
    graph: Graph, arguments: Sequence[Array], variables: Mapping[str, Array] | None = None
) -> list[Array]:
    """The NumPy meaning of a graph's results: the tests' oracle, and never the engine."""
    arrays = dict(zip(graph.inputs, arguments, strict=True))
    for node in graph.nodes:
        if isinstance(node.operation, Variable):
            arrays[node.output] = (variables or {})[node.operation.name]
        elif node.outputs[0] not in arrays:
            computed = evaluate_node(node, [arrays[value] for value in node.inputs])
            arrays.update(zip(node.outputs, computed, strict=True))
    return [arrays[value] for value in graph.results]
