"""Works out a layer's factors before the layer, so that what they scale can join its kernel."""

from __future__ import annotations

from collections.abc import Iterator

from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Constant, Node, Value, Variable, apply
from shohin.ir.elementwise import Elementwise
from shohin.ir.graphs import Graph, ancestors, replay
from shohin.ir.movement import Barrier, Reshape

_LONGEST_CHAIN = 16


def _factors(graph: Graph, layer: Node) -> Iterator[Value]:
    """What the elementwise chain after a layer broadcasts over its result."""
    value = layer.output
    for _ in range(_LONGEST_CHAIN):
        users = graph.users[value]
        if len(users) != 1 or not isinstance(users[0].operation, Elementwise | Reshape):
            return
        for each in users[0].inputs:
            is_row = all(extent == 1 for extent in each.shape[:-1])
            if is_row and each.array is None and each.shape != value.shape:
                yield each
        value = users[0].output


def hoist_factors(graph: Graph) -> Graph:
    """Dynamic quantisation, for one, multiplies its two scales only after the product."""
    mapping = {value: value for value in graph.inputs}
    for node in graph.nodes:
        is_layer = isinstance(node.operation, Conv | ConvTranspose | Matmul)
        for factor in _factors(graph, node) if is_layer else ():
            early = ancestors([factor], stop=mapping.__contains__)
            cheap = Elementwise | Reshape | Constant | Variable
            if early and all(isinstance(each.operation, cheap) for each in early):
                replay(early, mapping)
                mapping[factor] = apply(Barrier(), mapping[factor])
        replay([node], mapping)
    return graph.with_results(graph.inputs, [mapping[value] for value in graph.results])
