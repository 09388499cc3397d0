"""Finding a model's classifier, and drawing a new one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.errors import UnsupportedError
from shohin.ir.composites import BatchNorm, Softmax
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Node, Value
from shohin.ir.elementwise import Map, Select
from shohin.ir.graphs import Graph, ancestors
from shohin.ir.quantized import Quantize
from shohin.ops.endings import ending_of, flowing_values, followed
from shohin.specs import Array
from shohin.transforms.autodiff.layers import Layer, head_of, variables_of

_BENDING = {Map(name) for name in ("relu", "clip", "tanh", "sigmoid", "erf", "sqrt", "maximum")}


@dataclass(frozen=True)
class Classifier:
    classes: int
    weight: str
    axis: int  # The weight's axis of classes, as the file has it.
    vectors: list[str]  # The parameters that have a value for each class.
    biases: list[str]  # Those of them that are added; the others multiply.
    doubt: str  # What follows it, if that makes it look more like the end of a backbone.


def _refuse_fixed_layer(output: Value, after: int) -> None:
    nodes = ancestors([output])
    products = [n for n in nodes if isinstance(n.operation, Conv | Matmul)]
    last = products[-1] if products else None
    if last and last.serial > after and not flowing_values(nodes).issuperset(last.inputs):
        raise UnsupportedError(
            f"the last layer, {last.origin}, has fixed weights, so it cannot be replaced: add a "
            "new one after it with add_head=True"
        )


def _bends(node: Node) -> bool:
    if isinstance(node.operation, Quantize):  # Converters leave a ReLU to the range.
        zero = node.inputs[1].array
        return (
            zero is not None
            and node.operation.low != 0
            and bool(np.all(zero == node.operation.low))
        )
    return node.operation in _BENDING or isinstance(node.operation, Select | BatchNorm)


def _doubt(layer: Node, output: Value) -> str:
    """Scores pass through nothing but views, averages and a last softmax or sigmoid."""
    nodes = ancestors([output])
    flowing, after, found = flowing_values(nodes), {layer.output}, []
    for node in nodes:
        if not after.isdisjoint(node.inputs):
            if isinstance(node.operation, Softmax):
                return ""
            joins = any(v in flowing and v not in after and v.size > 1 for v in node.inputs)
            after.update(node.outputs)
            found += [node.origin or "an activation"] * bool(joins or _bends(node))
    return found[0] if found and not ending_of(output).activation else ""


def find_classifier(graph: Graph, layers: Sequence[Layer]) -> Classifier:
    """That of the graph's first output."""
    output, variables = graph.outputs[0], variables_of(graph)
    head = head_of(Graph(graph.inputs, (output,)), layers)
    first = head[0] if head and head[0].contracts else None
    if first is None or len(first.weights) > 1 or getattr(first.node.operation, "groups", 1) > 1:
        _refuse_fixed_layer(output, after=-1)
        raise UnsupportedError(
            "the model does not end in a dense layer or a convolution: add one with add_head=True"
        )
    (name,), node = first.weights, first.node
    weight = variables[name]
    position = int(node.inputs[0] in flowing_values(graph.nodes))
    operand = node.inputs[position]
    along = operand.rank - 2 + position - isinstance(node.operation, ConvTranspose)
    classes = operand.shape[along]
    if classes not in output.shape:  # If it is, what follows may be a mere resize.
        _refuse_fixed_layer(output, after=node.serial)
    others = [each for layer in head for each in layer.parameters if each != name]
    shared = any(name in layer.parameters for layer in layers if layer is not first)
    axes = [axis for axis, extent in enumerate(weight.shape) if extent == classes]
    axes = [axis for axis in axes if followed(weight, axis, operand)[0] == along]
    if shared or not axes:
        raise UnsupportedError(
            f"the last layer's weight {name!r} is shared, or has no axis of classes: add a new "
            "layer after it with add_head=True"
        )
    vectors = [each for each in others if variables[each].size == classes]
    biases = [each for layer in head for each in layer.biases]
    return Classifier(classes, name, axes[0], vectors, biases, _doubt(node, output))


def drawn(shape: Sequence[int], features: int, random: np.random.Generator) -> Array:
    """As PyTorch draws a linear layer's weights."""
    bound = 1 / math.sqrt(features)
    return random.uniform(-bound, bound, shape)


def with_rows(
    classifier: Classifier,
    parameters: Mapping[str, Array],
    rows: Sequence[int | None],
    random: np.random.Generator,
) -> dict[str, Array]:
    """The classifier's tensors for other classes. Each keeps an old row, or has None for a new one.

    Beside old rows, a new one starts at their mean, so that it does not win before it has learnt.
    """
    kept = {new: old for new, old in enumerate(rows) if old is not None}
    found = {}
    for name in (classifier.weight, *classifier.vectors):
        old = np.atleast_1d(parameters[name])
        axis = classifier.axis if name == classifier.weight else old.shape.index(classifier.classes)
        shape = [len(rows) if each == axis else extent for each, extent in enumerate(old.shape)]
        if name == classifier.weight:
            fresh = drawn(shape, old.size // classifier.classes, random)
        else:
            fresh = np.full(shape, float(name not in classifier.biases and not kept))
        if kept:
            known = old.take(list(kept.values()), axis)
            fresh += known.mean(axis, np.float64, keepdims=True)
            np.moveaxis(fresh, axis, 0)[list(kept)] = np.moveaxis(known, axis, 0)
        found[name] = fresh.astype(old.dtype)
    return found
