"""Low-rank adapters: a frozen layer x W gains (x A) B, and the export stores W + A B.

Where W is compressed, its format is given A and B, and decides how to store them.
"""

from __future__ import annotations

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.ir.blocks import BlockMatmul, BlockRows
from shohin.ir.contraction import Conv, Matmul
from shohin.ir.core import Node, Value, Variable, apply
from shohin.ir.elementwise import Cast
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, copy_node, transform
from shohin.ir.movement import Reshape, Transpose
from shohin.specs import Array, Shape
from shohin.transforms.autodiff.layers import Layer


@dataclass(frozen=True)
class Adapter:
    weight: Value  # The parameter's variable, as the file lays it out.
    operand: Value  # What its layer multiplies by: [..., columns].

    def merged(self, weight: Array, a: Array, b: Array) -> Array:
        change = ops.constant((a @ b).reshape(self.operand.shape), self.operand.dtype)
        # Only views lie between the two, and the gradient of a view undoes it.
        (in_file_layout,) = pull_back([self.operand], [change], [self.weight])
        assert in_file_layout.array is not None
        return np.asarray(weight + in_file_layout.array).astype(weight.dtype)


def adapter_names(name: str) -> tuple[str, str]:
    return f"{name}.lora_a", f"{name}.lora_b"


def adapted_name(factor: str) -> str:
    return factor.removesuffix(".lora_a")


def _adapted_variable(node: Node) -> Value | None:
    operation = node.operation
    dense = isinstance(operation, Matmul) and node.inputs[1].rank == 2
    if not dense and not (isinstance(operation, Conv) and operation.groups == 1):
        return None
    value = node.inputs[1]
    while isinstance(value.operation, Reshape | Transpose | Cast):
        value = value.node.inputs[0]
    return value if isinstance(value.operation, Variable) else None


def find_adapters(graph: Graph, layers: Sequence[Layer]) -> dict[str, Adapter]:
    """The dense and ungrouped convolutional layers whose weight nothing else uses."""
    adapters = {}
    for layer in layers:
        if weight := _adapted_variable(layer.node):
            value = layer.node.inputs[1]
            while value is not weight and len(graph.users[value]) == 1:
                value = value.node.inputs[0]
            if value is weight and len(graph.users[value]) == 1:
                adapters[layer.weights[-1]] = Adapter(weight, layer.node.inputs[1])
    return adapters


def compressed_layers(graph: Graph, names: Container[str]) -> dict[str, Shape]:
    """Those of these names, with the shape of what each multiplies by.

    A layer with a result for each token of the vocabulary is left out, as it is in PEFT: an adapter
    there would need all the logits at once.
    """
    operations = [node.operation for node in graph.nodes]
    vocabularies = {each.matrix.rows for each in operations if isinstance(each, BlockRows)}
    layers = [each.matrix for each in operations if isinstance(each, BlockMatmul)]
    if layers and layers[-1].rows in vocabularies:
        layers.pop()
    return {each.name: (each.depth, each.rows) for each in layers if each.name in names}


def initial_factors(operand: Shape, rank: int, random: np.random.Generator) -> list[Array]:
    """B starts at zero, so the model starts unchanged."""
    depth, columns = math.prod(operand[:-1]), operand[-1]
    a = random.uniform(-1, 1, (depth, rank)) / math.sqrt(depth)
    return [a.astype(np.float32), np.broadcast_to(np.float32(0), (rank, columns))]


def with_adapters(
    graph: Graph, factors: Mapping[str, Sequence[Value]], frozen: Mapping[str, Array]
) -> Graph:
    """The graph has a variable for each adapted weight, which becomes its `frozen` contents.

    A compressed weight is in its layer already.
    """

    def rebuild(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.operation, Variable) and node.operation.name in factors:
            return [ops.constant(frozen[node.operation.name])]
        results = copy_node(node, inputs)
        if isinstance(node.operation, BlockMatmul) and node.operation.matrix.name in factors:
            a, b = factors[node.operation.matrix.name]
            return [results[0] + ops.matmul(ops.matmul(inputs[0], a), b)]
        variable = _adapted_variable(node)
        name = (
            variable.operation.name if variable and isinstance(variable.operation, Variable) else ""
        )
        if name not in factors:
            return results
        a, b = (ops.cast(each, inputs[1].dtype) for each in factors[name])
        narrow = apply(node.operation, inputs[0], ops.reshape(a, (*inputs[1].shape[:-1], -1)))
        return [results[0] + ops.matmul(narrow, b)]

    return transform(graph, rebuild)
