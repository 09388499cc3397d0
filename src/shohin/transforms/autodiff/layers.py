"""What a parameter is, and which layer it belongs to, whatever format it came from.

A format offers `parameters`, the tensors that its operators could learn, and `buffers`, which
train only when named. How the graph uses them decides the rest, here and nowhere else.
"""

from __future__ import annotations

import difflib
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np

from shohin.errors import InputError
from shohin.ir.composites import BatchNorm
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Node, Value, Variable
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import Graph, ancestors
from shohin.ir.indexing import Gather
from shohin.ir.movement import Concat, Pad, Reshape, Slice, Transpose
from shohin.ir.quantized import Quantize
from shohin.ops.endings import flowing_values
from shohin.specs import Array, Shape

_AFFINE = ("add", "subtract", "multiply", "divide")
_WEAKEST_MASK = -100  # Swin's. Other models add -10,000, the lowest float or minus infinity.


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
    made_of = _made_of(graph)
    active: dict[Value, Layer | None] = dict.fromkeys(graph.inputs)
    layers: list[Layer] = []
    for node in graph.nodes:
        names = list(dict.fromkeys(n for value in node.inputs for n in made_of.get(value, ())))
        names = [name for name in names if name in variables]
        flowing = [active[value] for value in node.inputs if value in active]
        if not flowing:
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
    """The last dense or convolutional layer before each output, and the layers after it."""
    found: dict[Node, Layer] = {}
    for output in graph.outputs:
        before = set(ancestors([output]))
        feeding = [layer for layer in layers if layer.node in before]
        last = max(
            (n for n, each in enumerate(feeding) if each.contracts), default=len(feeding) - 1
        )
        found.update((layer.node, layer) for layer in feeding[last:])
    return list(found.values())


def input_statistics(graph: Graph, layers: Sequence[Layer]) -> list[str]:
    """The mean and scale that a model applies to its raw input, before any layer."""
    if not any(layer.contracts for layer in layers):
        return []
    raw, found = set(graph.inputs), []
    flowing, made_of = flowing_values(graph.nodes), _made_of(graph)
    for node in graph.nodes:
        data = [value for value in node.inputs if value in flowing]
        if not data or not raw.issuperset(data):
            continue
        others = [value for value in node.inputs if value not in flowing]
        if isinstance(node.operation, Map) and node.operation.function in _AFFINE:
            # A whole table that is added holds embeddings of positions.
            vectors = all(max(value.shape, default=1) == value.size for value in others)
            if len(data) > 1 or not (vectors or node.operation.function in ("subtract", "divide")):
                continue
            found += [name for value in others for name in made_of.get(value, ())]
        elif any(value in made_of for value in others) or not _keeps_raw(node):
            continue
        raw.update(node.outputs)
    elsewhere = {n for layer in layers if layer.node.outputs[0] not in raw for n in layer.weights}
    return [name for name in dict.fromkeys(found) if name not in elsewhere]


def _keeps_raw(node: Node) -> bool:
    """Whether it only converts, rearranges or resizes."""
    if isinstance(node.operation, Gather):
        return node.inputs[1].array is not None
    moves = Cast | Quantize | Reshape | Transpose | Slice | Pad | Concat
    return isinstance(node.operation, moves) or node.operation == Map("clip")


def _made_of(graph: Graph) -> dict[Value, list[str]]:
    """The variables behind each value that no input reaches."""
    flowing = flowing_values(graph.nodes)
    found = {value: [name] for name, value in variables_of(graph).items()}
    for node in graph.nodes:
        names = list(dict.fromkeys(n for value in node.inputs for n in found.get(value, ())))
        # The scale of rounded weights comes from them, but does not stand for them.
        if names and node.outputs[0] not in flowing and node.operation != Map("stop_gradient"):
            found.update(dict.fromkeys(node.outputs, names))
    return found


def is_mask(array: Array) -> bool:
    """Whether it holds only zeros and one very low number, which a softmax turns into zero."""
    if array.ndim < 2 or (array.flat[0] != 0 and array.flat[0] > _WEAKEST_MASK):
        return False  # Without reading a weight's pages.
    lowest = array.min()
    return bool(lowest <= _WEAKEST_MASK and np.all((array == 0) | (array == lowest)))


def masks(graph: Graph, parameters: Mapping[str, Array], among: Container[str]) -> list[str]:
    made_of, flowing = _made_of(graph), flowing_values(graph.nodes)
    sums = (n for n in graph.nodes if n.operation == Map("add") and n.output in flowing)
    added = (name for node in sums for value in node.inputs for name in made_of.get(value, ()))
    return [name for name in dict.fromkeys(added) if name in among and is_mask(parameters[name])]


@dataclass(frozen=True)
class Tie:
    """A parameter that is a copy of another, which an exporter stored twice."""

    original: str
    order: Shape  # Of the original's axes in the copy.


def ties(
    layers: Sequence[Layer],
    parameters: Mapping[str, Array],
    shapes: Mapping[str, Shape],
    trained: Collection[str],
) -> dict[str, Tie]:
    """Matrices that equal an embedding table, or the transpose of an earlier matrix.

    Other equal matrices are left alone: a new model's layers may be clones that should part.
    """
    tables = {n for each in layers if isinstance(each.node.operation, Gather) for n in each.weights}
    matrices = [
        n for each in layers if isinstance(each.node.operation, Matmul) for n in each.weights
    ]
    found: dict[str, Tie] = {}
    alike: dict[tuple[object, ...], list[str]] = {}
    forms = {tuple(sorted(shapes[name])) for name in trained if name in shapes}
    for name in dict.fromkeys([*sorted(tables), *matrices]):
        form = tuple(sorted(shapes[name]))
        if form not in forms or len(form) != 2 or form[0] < 2:
            continue
        array = parameters[name]
        if array[0, 0] == array[-1, -1] == array[0, 1]:
            continue
        earlier = alike.setdefault((form, array[0, 0], array[-1, -1]), [])
        for other in earlier if name not in tables else ():
            same = np.array_equal(parameters[other], array)
            if (same and other in tables) or (
                not same and np.array_equal(parameters[other].T, array)
            ):
                found[name] = Tie(other, (0, 1) if same else (1, 0))
                break
        else:
            earlier.append(name)
    return found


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


def named(
    train: str | Sequence[str], parameters: Collection[str], buffers: Collection[str]
) -> set[str]:
    """What `train` asks for by name. A glob that fits no parameter may be meant for buffers."""
    found = set(patterns_of(train))
    for pattern in patterns_of(train):
        if buffers and not any(fnmatchcase(name, pattern) for name in parameters):
            found.update(name for name in buffers if fnmatchcase(name, pattern))
    return found


def select(
    train: str | Sequence[str],
    graph: Graph,
    layers: Sequence[Layer],
    names: Collection[str],
    buffers: Collection[str],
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
                close = (
                    difflib.get_close_matches(pattern, [*names, *buffers], 3, 0.4)
                    or list(names)[-3:]
                )
                raise InputError(
                    f"train={pattern!r} matches no parameter: expected all, head, last:N, bias, "
                    f"lora:RANK or globs of names such as {', '.join(map(repr, close))}"
                )
            chosen.update(matches)
    return [name for name in names if name in chosen]
