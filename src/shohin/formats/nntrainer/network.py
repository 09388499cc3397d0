"""The layers of a model: their types, connections and order, and the graph that they build."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.nntrainer import layers
from shohin.formats.nntrainer.backbones import RESERVED, Opaque
from shohin.formats.nntrainer.document import Section, shown, suggestion
from shohin.formats.nntrainer.registry import (
    ACTIVATIONS,
    COMMON_KEYS,
    LAYER_TYPES,
    Layer,
    LayerType,
    dimensions,
)
from shohin.formats.nntrainer.weights import Weight
from shohin.formats.source import lowering
from shohin.graph import ops
from shohin.graph.core import Value, require
from shohin.graph.dtypes import FLOAT32
from shohin.specs import Shape

LARGEST_TENSOR = 2**31  # Elements in one weight, or in one sample's tensor.
LOSS_LAYERS = ("mse", "cross_softmax", "cross_sigmoid", "constant_derivative")
_NAME = re.compile(r"[a-z0-9][a-z0-9_./-]*")
_CONNECTION = re.compile(r"([^()\s]+)\s*(?:\(\s*([0-9]{1,9})\s*\))?")
_RENAMED = {
    "output": "multiout",
    "inputlayer": "input",
    "fullyconnectedlayer": "fully_connected",
    "outputlayer": "fully_connected",
    "batchnormalizationlayer": "batch_normalization",
}
_UNSUPPORTED = (
    *("add", "subtract", "multiply", "divide", "pow", "sqrt", "sin", "cos", "tan", "negative"),
    *("matmul", "cast", "gather", "slice", "permute", "weight", "conv2dtranspose", "upsample2d"),
    *("channel_shuffle", "reduce_mean", "reduce_sum", "rnncell", "grucell", "lstmcell"),
    *("zoneout_lstmcell", "attention", "mol_attention", "multi_head_attention", "time_dist"),
    *("positional_encoding", "centroid_knn", "preprocess_flip", "preprocess_translate"),
    "preprocess_l2norm",
)


@dataclass(frozen=True)
class Node:
    keys: Section
    kind: str
    type: LayerType
    sources: tuple[tuple[str, int], ...]  # Layers and their outputs; none for a model input.
    owner: str


@dataclass(frozen=True)
class Output:
    name: str
    node: Node
    value: Value


def _check_names(sections: Sequence[Section]) -> None:
    seen: dict[str, Section] = {}
    for section in sections:
        if not _NAME.fullmatch(section.name):
            raise ModelError(
                f"{section.place()}: {shown(section.title)} is no name: expected a letter or a "
                "digit, and then those and - _ . /"
            )
        if seen.setdefault(section.name, section) is not section:
            first = seen[section.name].place()
            raise ModelError(f"{section.place()}: [{section.title}] is already on {first}")


def _check_types(sections: Sequence[Section]) -> None:
    """Names every type that is missing, not just the first."""
    missing: dict[str, str] = {}
    for section in sections:
        kind = section.text("type", "").lower()
        if kind in LAYER_TYPES or kind in missing:
            continue
        if advice := suggestion(section.name, RESERVED):
            raise ModelError(f"{section.place()}: [{section.title}] is not a layer{advice}")
        described = f"{shown(section.text('type'))} on {section.place('type')}"
        if kind in _UNSUPPORTED:
            missing[kind] = f"{described} is not supported"
        elif kind in _RENAMED:
            missing[kind] = f"{described} is outdated: NNTrainer now has {_RENAMED[kind]!r}"
        else:
            advice = suggestion(kind, LAYER_TYPES) or ", and custom layers cannot be loaded"
            missing[kind] = f"{described} is not one of NNTrainer's{advice}"
    if missing:
        error = UnsupportedError if set(missing) <= set(_UNSUPPORTED) else ModelError
        raise error("; ".join(f"layer type {problem}" for problem in missing.values()))


def _named(section: Section, key: str, name: str, known: Mapping[str, Section]) -> str:
    if name.lower() not in known:
        raise ModelError(
            f"{section.place(key)}: {key} names {shown(name)}, which is no layer"
            + suggestion(name.lower(), known)
        )
    return name.lower()


def _sources(
    section: Section, previous: Section | None, known: Mapping[str, Section]
) -> tuple[tuple[str, int], ...]:
    if "input_layers" not in section:
        if "input_shape" in section:
            return ()
        if previous is None:
            raise ModelError(f"{section.place()}: the first layer needs the key 'input_shape'")
        return ((previous.name, 0),)
    sources = []
    for item in section.items("input_layers"):
        if not (match := _CONNECTION.fullmatch(item)):
            raise section.wrong("input_layers", "names with commas between, such as a, b(1)")
        sources.append((_named(section, "input_layers", match[1], known), int(match[2] or 0)))
    return tuple(sources)


def _owner(section: Section, known: Mapping[str, Section]) -> str:
    seen = {section.name}
    while "shared_from" in section:
        section = known[_named(section, "shared_from", section.text("shared_from"), known)]
        if section.name in seen:
            raise ModelError(f"{section.place()}: shared_from goes round in a cycle")
        seen.add(section.name)
    return section.name


def _in_order(nodes: Mapping[str, Node], users: Mapping[str, list[str]]) -> list[Node]:
    """NNTrainer's order, which the .bin follows: a depth-first walk's finishing order, reversed."""
    finished: dict[str, bool] = {}
    order = []
    for start in (name for name in nodes if name not in finished):
        finished[start], path = False, [(start, iter(users[start]))]
        while path:
            name, remaining = path[-1]
            user = next(remaining, None)
            if user is None:
                finished[name] = True
                order.append(nodes[path.pop()[0]])
            elif user not in finished:
                finished[user] = False
                path.append((user, iter(users[user])))
            elif not finished[user]:
                place = nodes[user].keys.place("input_layers")
                raise ModelError(f"{place}: the layers form a cycle through {user!r}")
    return order[::-1]


def _distributed(node: Node, layer: Layer, inputs: Sequence[Value]) -> list[Value]:
    """The layer on each row of 1:time:features, as on a sample of its own."""
    x = inputs[0]
    require(
        len(inputs) == 1 and x.shape[1] == 1,
        f"distribute takes one input of 1:time:features, found {dimensions(x)}",
    )
    batch, _, time, features = x.shape
    y, *others = _outputs(node, layer, [ops.reshape(x, (batch * time, 1, 1, features))])
    require(
        not others and y.shape[1:3] == (1, 1),
        f"distribute needs one row from each step, found {dimensions(y)}",
    )
    return [ops.reshape(y, (batch, 1, time, y.shape[3]))]


def _outputs(node: Node, layer: Layer, inputs: Sequence[Value]) -> list[Value]:
    built = node.type.build(layer, *inputs)
    outputs = [built] if isinstance(built, Value) else built
    return list(map(layer.activation("activation", "none"), outputs))


def _apply(node: Node, inputs: Sequence[Value], supply: Callable[[Weight], Value]) -> list[Value]:
    keys, layer = node.keys, Layer(node.keys, node.owner, supply)
    require(
        node.type.several_inputs or len(inputs) == 1, f"it takes one input, found {len(inputs)}"
    )
    if "input_shape" in keys and keys.shape("input_shape") != inputs[0].shape[1:]:
        raise keys.wrong("input_shape", dimensions(inputs[0]))
    outputs = (_distributed if keys.flag("distribute") else _outputs)(node, layer, inputs)
    for each in (*inputs, *outputs):
        require(math.prod(each.shape[1:]) <= LARGEST_TENSOR, f"{dimensions(each)} is too large")
    return [layers.plain.flatten(layer, y) for y in outputs] if keys.flag("flatten") else outputs


class Network:
    """Making one checks the whole model, by building it once."""

    def __init__(self, sections: Sequence[Section], opaque: Mapping[str, Opaque]) -> None:
        _check_names(sections)
        self.sections, self.opaque = sections, opaque
        self.reserved = {each.name: each for each in sections if each.name in RESERVED}
        known = {each.name: each for each in sections if each.name not in RESERVED}
        _check_types([each for name, each in known.items() if name not in opaque])
        if "model" not in self.reserved or not known:
            raise ModelError("expected NNTrainer's [Model] section, and at least one layer")
        self.nodes: dict[str, Node] = {}
        previous = None
        for name, section in known.items():
            if name in opaque:
                keys = ("backbone", *(key for key in COMMON_KEYS if key != "type"))
                kind, its_type = "backbone", LayerType(opaque[name], keys, several_inputs=True)
            else:
                kind = section.text("type").lower()
                its_type = LAYER_TYPES[kind]
            section.allow(its_type.keys)
            sources = _sources(section, previous, known)
            self.nodes[name] = Node(section, kind, its_type, sources, _owner(section, known))
            previous = section
        self.users: dict[str, list[str]] = {name: [] for name in known}
        for name, node in self.nodes.items():
            for source, _ in node.sources:
                self.users[source].append(name)
        self._order = _in_order(self.nodes, self.users)
        self.loss = self.reserved["model"].choice("loss", ("cross", *LOSS_LAYERS, "none"), "none")
        self.inputs: dict[str, Shape] = {
            name: node.keys.shape("input_shape")
            for name, node in self.nodes.items()
            if not node.sources
        }
        self.weights: dict[str, Weight] = {}  # In the order of the .bin.
        arguments = [ops.argument((1, *shape), FLOAT32) for shape in self.inputs.values()]
        self.outputs = self.build(arguments, self._declare)

    def _declare(self, weight: Weight) -> Value:
        require(weight.size <= LARGEST_TENSOR, f"weights of {list(weight.shape)} are too large")
        first = self.weights.setdefault(weight.name, weight)
        require(
            first.shape == weight.shape,
            f"{weight.name!r} is shared as {list(first.shape)} and as {list(weight.shape)}",
        )
        return ops.argument(weight.shape, FLOAT32)

    def build(self, inputs: Sequence[Value], supply: Callable[[Weight], Value]) -> list[Output]:
        """The outputs are those of the layers that nothing follows, as the file lists them."""
        given = dict(zip(self.inputs, inputs, strict=True))
        require(len({x.shape[0] for x in inputs}) == 1, "the inputs have different batch sizes")
        values: dict[str, list[Value]] = {}
        for node in self._order:
            name = node.keys.name
            with lowering(f"{node.kind} {name!r}"):
                require(
                    self.nodes[node.owner].kind == node.kind,
                    f"it cannot share the weights of {node.owner!r}, which is of another type",
                )
                operands = [self._picked(values, *each) for each in node.sources] or [given[name]]
                values[name] = _apply(node, operands, supply)
                if not self.users[name] and node.kind not in LOSS_LAYERS:
                    # A loss layer that [Model] names gives the activation that it computes.
                    finish = ACTIVATIONS.get(self.loss.removeprefix("cross_"), ACTIVATIONS["none"])
                    values[name] = list(map(finish, values[name]))
        return [
            Output(name if len(values[name]) == 1 else f"{name}({number})", node, value)
            for name, node in self.nodes.items()
            if not self.users[name]
            for number, value in enumerate(values[name])
        ]

    def loss_layer(self, last: Node) -> str | None:
        """The loss layer that is this last layer, or that [Model] puts after it."""
        return next((kind for kind in (last.kind, self.loss) if kind in LOSS_LAYERS), None)

    def _picked(self, values: Mapping[str, list[Value]], name: str, number: int) -> Value:
        outputs = values[name]
        if self.nodes[name].kind == "multiout":
            return outputs[0]
        require(number < len(outputs), f"{name!r} has no output {number}: it has {len(outputs)}")
        return outputs[number]
