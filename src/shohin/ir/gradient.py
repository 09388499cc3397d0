"""Reverse-mode differentiation, by each primitive's own rule."""

from __future__ import annotations

from collections.abc import Sequence

from shohin.ir.core import Node, Value, origin, zeros_like
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import Map, widen
from shohin.ir.graphs import ancestors
from shohin.ir.reduction import sum_to


def dependents(nodes: Sequence[Node], sources: Sequence[Value]) -> set[Value]:
    """The float values that depend on `sources`, the sources included."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if is_float(value.dtype))
    return found


def reached(output: Value) -> set[Value]:
    """The values that a gradient from `output` can arrive at: not through integers or a stop."""

    def blocks(value: Value) -> bool:
        return not is_float(value.dtype) or value.operation == Map("stop_gradient")

    return {value for node in ancestors([output], stop=blocks) for value in node.outputs}


def pull_back(
    outputs: Sequence[Value], cotangents: Sequence[Value | None], sources: Sequence[Value]
) -> list[Value]:
    """The gradient, for each source, of the sum of outputs times their cotangents.

    Only nodes between the sources and the outputs are visited, so frozen layers need no rule.
    The gradients of float16 values are float32: one pixel's share of a mean would underflow.
    """
    boundary = set(sources)
    nodes = ancestors(outputs, stop=boundary.__contains__)
    active = dependents(nodes, sources)
    totals: dict[Value, Value] = {}

    def add(value: Value, part: Value | None) -> None:
        if part is not None and value in active:
            part = widen(part) if part.shape == value.shape else sum_to(widen(part), value.shape)
            totals[value] = totals[value] + part if value in totals else part

    for output, cotangent in zip(outputs, cotangents, strict=True):
        add(output, cotangent)
    for node in reversed(nodes):
        incoming = [
            None if value in boundary else totals.pop(value, None) for value in node.outputs
        ]
        if any(each is not None for each in incoming):
            with origin(f"gradient of {node.origin}" if node.origin else ""):
                wanted = [value in active for value in node.inputs]
                parts = node.operation.gradients(node, incoming, wanted)
                for value, part in zip(node.inputs, parts, strict=True):
                    add(value, part)
    return [totals.get(source) or widen(zeros_like(source)) for source in sources]
