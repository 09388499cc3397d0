"""Finds the layers of a graph from how its parameters are used, whatever format it came from."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from shohin import ops
from shohin.errors import InputError, UnsupportedError
from shohin.ir.composites import BatchNorm
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Node, Value, Variable, without_repeats
from shohin.ir.elementwise import Map
from shohin.ir.graphs import Graph, ancestors, replay


@dataclass
class Layer:
    node: Node  # Where its weights first meet the activations.
    weights: list[str]
    biases: list[str] = field(default_factory=list)

    @property
    def parameters(self) -> list[str]:
        return self.weights + self.biases

    @property
    def contracts(self) -> bool:
        return isinstance(self.node.operation, Conv | ConvTranspose | Matmul)


def variables_of(graph: Graph) -> dict[str, Value]:
    return {n.operation.name: n.output for n in graph.nodes if isinstance(n.operation, Variable)}


def find_layers(graph: Graph, parameters: Container[str]) -> list[Layer]:
    """The layers in running order. The graph has a variable named for each parameter."""
    variables = {name: value for name, value in variables_of(graph).items() if name in parameters}
    made_of: dict[Value, list[str]] = {value: [name] for name, value in variables.items()}
    active: dict[Value, Layer | None] = dict.fromkeys(graph.inputs)
    layers: list[Layer] = []
    for node in graph.nodes:
        names = list(dict.fromkeys(n for value in node.inputs for n in made_of.get(value, ())))
        flowing = [active[value] for value in node.inputs if value in active]
        if not flowing:
            made_of.update(dict.fromkeys(node.outputs if names else (), names))
            continue
        owner = max(filter(None, flowing), key=lambda layer: layer.node.serial, default=None)
        vectors = all(max(variables[n].shape, default=1) == variables[n].size for n in names)
        if names and owner and vectors and node.operation in (Map("add"), Map("subtract")):
            owner.biases += names
        elif names:
            shifts = (
                made_of.get(node.inputs[2], []) if isinstance(node.operation, BatchNorm) else []
            )
            owner = Layer(node, [name for name in names if name not in shifts], list(shifts))
            layers.append(owner)
        active.update(dict.fromkeys(node.outputs, owner))
    return layers


def head_of(graph: Graph, layers: Sequence[Layer]) -> list[Layer]:
    """The last dense or convolutional layer before the first output, and the layers after it."""
    before = set(ancestors(graph.outputs[:1]))
    feeding = [layer for layer in layers if layer.node in before]
    last = max((n for n, layer in enumerate(feeding) if layer.contracts), default=len(feeding) - 1)
    return feeding[last:]


@dataclass(frozen=True)
class Classifier:
    classes: int
    weight: str
    axis: int  # The weight's axis of classes, as the file has it.
    vectors: list[str]  # The parameters that have a value for each class.
    biases: list[str]  # Those of them that are added; the others multiply.


def _refuse_fixed_layer(graph: Graph, after: int) -> None:
    products = [n for n in ancestors(graph.outputs[:1]) if isinstance(n.operation, Conv | Matmul)]
    last = products[-1] if products else None
    if last and last.serial > after and any(value.array is not None for value in last.inputs):
        raise UnsupportedError(
            f"the last layer, {last.origin}, has fixed weights, as quantised ones are, so it "
            "cannot be replaced: fine-tune the float model, and quantise that"
        )


def find_classifier(graph: Graph, layers: Sequence[Layer]) -> Classifier:
    head, variables = head_of(graph, layers), variables_of(graph)
    first = head[0] if head and isinstance(head[0].node.operation, Conv | Matmul) else None
    if first is None or len(first.weights) > 1:
        _refuse_fixed_layer(graph, after=-1)
        raise UnsupportedError("the model does not end in a dense layer or a convolution")
    (name,), node = first.weights, first.node
    weight = variables[name]
    position = int(weight.node in ancestors(node.inputs[1:]))
    operand, along = node.inputs[position], -1 if position else -2
    classes = operand.shape[along]
    if classes not in graph.outputs[0].shape:  # If it is, what follows may be a mere resize.
        _refuse_fixed_layer(graph, after=node.serial)
    others = [each for layer in head for each in layer.parameters if each != name]
    shared = any(name in layer.parameters for layer in layers if layer is not first)
    for axis in (axis for axis, extent in enumerate(weight.shape) if extent == classes):
        # Number the rows of the file's tensor, and see whether they come out as the classes.
        numbers = ops.along_axis(ops.constant(np.arange(classes), weight.dtype), axis, weight.rank)
        traced = replay(ancestors([operand]), {weight: ops.broadcast(numbers, weight.shape)})
        array = traced[operand].array
        if array is not None and not shared:
            rows = np.moveaxis(without_repeats(array), along, 0)
            rows = rows.reshape(len(rows), -1)
            if np.all(rows == rows[:, :1]):
                vectors = [each for each in others if variables[each].size == classes]
                biases = [each for layer in head for each in layer.biases]
                return Classifier(classes, name, axis, vectors, biases)
    raise UnsupportedError(f"the last layer's weight {name!r} is shared, or has no axis of classes")


def lora_rank(train: str | Sequence[str]) -> int:
    return _count(train, "lora:")


def _count(train: str | Sequence[str], prefix: str) -> int:
    if not isinstance(train, str) or not train.startswith(prefix):
        return 0
    number = train.removeprefix(prefix)
    if not number.isdecimal() or int(number) < 1:
        raise InputError(f"train={train!r}: expected {prefix}N, with N a whole number from 1")
    return int(number)


def patterns_of(train: str | Sequence[str]) -> Sequence[str]:
    return [train] if isinstance(train, str) else train


def select(
    train: str | Sequence[str], graph: Graph, layers: Sequence[Layer], names: Collection[str]
) -> list[str]:
    """The parameters that `train` picks, in the file's order."""
    if train == "all":
        return list(names)
    if lora_rank(train):
        return []
    if train == "bias":
        chosen = {name for layer in layers for name in layer.biases}
    elif train == "head" or _count(train, "last:"):
        count = _count(train, "last:")
        if count > len(layers):
            raise InputError(f"train={train!r}: the model has {len(layers)} layers with weights")
        picked = layers[-count:] if count else head_of(graph, layers)
        chosen = {name for layer in picked for name in layer.parameters}
    else:
        chosen = set()
        for pattern in patterns_of(train):
            matches = (
                [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            )
            if not matches:
                close = difflib.get_close_matches(pattern, names, 3, 0.4) or list(names)[-3:]
                raise InputError(
                    f"train={pattern!r} matches no parameter: expected all, head, last:N, bias, "
                    f"lora:RANK or globs of names such as {', '.join(map(repr, close))}"
                )
            chosen.update(matches)
    return [name for name in names if name in chosen]
