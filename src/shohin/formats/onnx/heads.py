"""Adding a classifier to a model's graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from shohin.formats import heads
from shohin.formats.onnx.document import Document, all_graphs
from shohin.formats.onnx.editing import Editor
from shohin.formats.onnx.parsing import default_opset
from shohin.specs import Array

_FIRST_OPSET_WITH_AXES_AS_INPUT = 18


def _reads(node: NodeProto) -> Iterable[str]:
    yield from node.input
    for attribute in node.attribute:
        for graph in all_graphs(attribute.g):
            yield from (name for inner in graph.node for name in inner.input)
            yield from (output.name for output in graph.output)


def _remove_unused(graph: GraphProto) -> None:
    """What served only the old outputs, such as a text encoder's own pooler."""
    makers = {name: node for node in graph.node for name in node.output}
    needed, pending = set(), [output.name for output in graph.output]
    while pending:
        if (name := pending.pop()) and name not in needed:
            needed.add(name)
            pending += _reads(makers[name]) if name in makers else ()
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
    dropped = {tensor.name for tensor in graph.initializer} - needed
    for entries in (graph.initializer, graph.input, graph.value_info):
        for index in reversed(range(len(entries))):
            if entries[index].name in dropped:
                del entries[index]


def add_head(document: Document, head: heads.Head, inputs: list[str]) -> None:
    editor = Editor(document)
    graph = editor.graph
    taken = {*editor.uses, *editor.makers, *editor.tensors, *inputs}

    def fresh(name: str) -> str:
        taken.add(name := heads.unused(name, taken))
        return name

    def constant(name: str, array: Array) -> str:
        return str(editor.add_copy(numpy_helper.from_array(array), fresh(name)).name)

    def node(kind: str, *operands: str, name: str = "", **attributes: Any) -> str:
        name = fresh(name or f"head/{kind}")
        graph.node.append(helper.make_node(kind, operands, [name], name, **attributes))
        return name

    def mean(x: str) -> str:
        if (default_opset(document.proto.opset_import) or 0) < _FIRST_OPSET_WITH_AXES_AS_INPUT:
            return node("ReduceMean", x, axes=head.positions, keepdims=0)
        return node(
            "ReduceMean", x, constant("head/axes", np.array(head.positions, np.int64)), keepdims=0
        )

    stated = graph.output[head.output].type.tensor_type
    extents = [each.dim_param or each.dim_value or None for each in stated.shape.dim]
    extents = extents or [None] * head.rank
    x = graph.output[head.output].name
    if stated.elem_type != TensorProto.FLOAT:
        x = node("Cast", x, to=TensorProto.FLOAT)
    if head.mask is not None:
        flags = node("Cast", inputs[head.mask], to=TensorProto.FLOAT)
        flags = node("Reshape", flags, constant("head/shape", np.array([0, 0, 1], np.int64)))
        least = constant("head/least", np.array(heads.FEWEST_TOKENS, np.float32))
        x = node("Div", mean(node("Mul", x, flags)), node("Add", mean(flags), least))
    elif head.pools and head.positions:
        x = mean(x)
    elif head.order:
        x = node("Transpose", x, perm=head.order)
    x = node("MatMul", x, constant(heads.WEIGHT, head.weight.T))
    x = node("Add", x, constant(heads.BIAS, head.bias), name=heads.OUTPUT)
    shape = [extents[axis] for axis in (0, *(() if head.pools else head.positions))]
    del graph.output[:]
    graph.output.append(
        helper.make_tensor_value_info(x, TensorProto.FLOAT, [*shape, len(head.bias)])
    )
    _remove_unused(graph)
