"""Running rules over a graph and its regions, and sharing what is computed twice."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from shohin.ir.control import with_regions
from shohin.ir.core import (
    Constant,
    Leaf,
    Measured,
    Node,
    Primitive,
    Value,
    Variable,
    apply_many,
    without_repeats,
)
from shohin.ir.graphs import Graph, copy_node, transform

Rule: TypeAlias = Callable[[Primitive, list[Value]], Value | Sequence[Value] | None]

_SMALL_BYTES = 256  # Smaller constants are compared by content, and larger ones by address.


def enabled(*rules: Rule) -> list[Rule]:
    """The optional rules that SHOHIN_SKIP_REWRITES does not name: it bisects wrong answers."""
    skipped = os.environ.get("SHOHIN_SKIP_REWRITES", "").split(",")
    return [rule for rule in rules if "all" not in skipped and rule.__name__ not in skipped]


def _identity(node: Node, inputs: list[Value]) -> Hashable:
    operation = node.operation
    if isinstance(operation, Constant):
        array = without_repeats(operation.array)
        if array.nbytes <= _SMALL_BYTES:
            return operation.type, array.shape, array.tobytes()
        return operation.type, array.strides, array.shape, array.__array_interface__["data"][0]
    if isinstance(operation, Measured):
        return operation.type, operation.numbers
    if isinstance(operation, Variable):
        return operation.name
    return operation, *inputs


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    """One sweep in running order. The first rule that matches a node replaces it.

    Nodes that do the same to the same inputs are built once.
    """
    built: dict[Hashable, Sequence[Value]] = {}

    def build(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.operation, Leaf):
            return node.outputs
        operation = with_regions(node.operation, lambda region: rewrite(region, rules))
        for rule in rules:
            if (found := rule(operation, inputs)) is not None:
                results = [found] if isinstance(found, Value) else found
                assert [each.type for each in results] == [each.type for each in node.outputs], rule
                return results
        return (
            copy_node(node, inputs)
            if operation is node.operation
            else apply_many(operation, *inputs)
        )

    def build_once(node: Node, inputs: list[Value]) -> Sequence[Value]:
        key = _identity(node, inputs)
        if key not in built:
            built[key] = build(node, inputs)
        return built[key]

    return transform(graph, build_once)
