"""LoRA over MatMulNBits. Merging would round the change away, so it stays beside the layer."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from shohin.formats.onnx.document import Document, all_graphs
from shohin.specs import Array


def compressed_layers(graph: GraphProto) -> dict[str, tuple[NodeProto, int]]:
    """By the name of the weight: the layer, and the type that it computes in."""
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    return {
        node.input[1]: (node, types[node.input[2]])
        for node in graph.node
        if node.op_type == "MatMulNBits" and node.input[2] in types
    }


def add_factors(document: Document, factors: Mapping[str, tuple[Array, Array]]) -> None:
    """y = MatMulNBits(x) becomes y = MatMulNBits(x) + (x A) B."""
    graph = document.proto.graph
    layers = compressed_layers(graph)
    taken = {name for each in all_graphs(graph) for node in each.node for name in node.output}
    taken |= {tensor.name for tensor in graph.initializer}
    for number in reversed(range(len(graph.node))):
        node = graph.node[number]
        if node.op_type != "MatMulNBits" or (weight := node.input[1]) not in factors:
            continue
        stem = f"{weight}.low_rank"  # Unlike the names of trained factors, for the next time.
        while any(name.startswith(stem) for name in taken):  # It has been tuned before.
            stem += "2"
        a, b, frozen, narrow, change = (f"{stem}_{each}" for each in ("a", "b", "y", "xa", "xab"))
        for name, array in zip((a, b), factors[weight], strict=True):
            document.store(graph.initializer.add(name=name, data_type=layers[weight][1]), array)
        result, node.output[0] = node.output[0], frozen
        graph.node.insert(number + 1, helper.make_node("MatMul", [node.input[0], a], [narrow]))
        graph.node.insert(number + 2, helper.make_node("MatMul", [narrow, b], [change]))
        graph.node.insert(number + 3, helper.make_node("Add", [frozen, change], [result]))
