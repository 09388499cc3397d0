"""The graph that a model's layers build, and the weights that they ask for."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shohin import ops
from shohin.formats.nntrainer import layers
from shohin.formats.nntrainer.backbones import Opaque
from shohin.formats.nntrainer.document import RESERVED, Section
from shohin.formats.nntrainer.nodes import Node, in_order, listed_first, read_nodes, users_of
from shohin.formats.nntrainer.registry import (
    ACTIVATIONS,
    Layer,
    dimensions,
)
from shohin.formats.nntrainer.weights import Weight
from shohin.formats.source import lowering
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import require
from shohin.specs import Shape

LARGEST_TENSOR = 2**31  # Elements in one weight, or in one sample's tensor.
MAXIMUM_TENSORS = 2**20  # One split layer may make thousands of tensors.
LOSS_LAYERS = ("mse", "cross_softmax", "cross_sigmoid", "constant_derivative")


@dataclass(frozen=True)
class Output:
    name: str
    node: Node
    value: Value


def _distributed(node: Node, layer: Layer, inputs: Sequence[Value]) -> list[Value]:
    """Apply the layer to each time step of 1:time:features, as if that were a sample of its own."""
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


def _check_stated_shapes(keys: Section, inputs: Sequence[Value]) -> None:
    """A layer of several inputs may state the first one's shape, or each one's."""
    each_one = len(inputs) > 1 and len(keys.items("input_shape")) == len(inputs)
    stated = keys.items("input_shape") if each_one else [keys.text("input_shape")]
    for text, x in zip(stated, inputs, strict=False):
        if keys.with_value("input_shape", text).shape("input_shape") != x.shape[1:]:
            raise keys.wrong("input_shape", ",".join(map(dimensions, inputs[: len(stated)])))


def _apply(node: Node, inputs: Sequence[Value], supply: Callable[[Weight], Value]) -> list[Value]:
    keys, layer = node.keys, Layer(node.keys, node.owner, supply)
    require(
        node.type.several_inputs or len(inputs) == 1, f"it takes one input, found {len(inputs)}"
    )
    if "input_shape" in keys:
        _check_stated_shapes(keys, inputs)
    outputs = (_distributed if keys.flag("distribute") else _outputs)(node, layer, inputs)
    for each in (*inputs, *outputs):
        require(math.prod(each.shape[1:]) <= LARGEST_TENSOR, f"{dimensions(each)} is too large")
    return list(map(layers.plain.merged, outputs)) if keys.flag("flatten") else outputs


class Network:
    """A model's layers and weights. The constructor builds the graph once, to check all of it."""

    def __init__(self, sections: Sequence[Section], opaque: Mapping[str, Opaque]) -> None:
        self.sections, self.opaque = sections, opaque
        self.reserved = {each.name: each for each in sections if each.name in RESERVED}
        self.nodes = read_nodes(sections, opaque)
        self.users = users_of(self.nodes)
        self._order = in_order(self.nodes, self.users)
        model = self.reserved["model"]
        self.loss = model.choice("loss", ("cross", *LOSS_LAYERS, "none"), "none")
        firsts = [name for name, node in self.nodes.items() if not node.sources]
        self.inputs: dict[str, Shape] = {
            name: self.nodes[name].keys.shape("input_shape")
            for name in listed_first(model, "input_layers", firsts, "inputs")
        }
        lasts = [name for name in self.nodes if not self.users[name]]
        self._lasts = listed_first(model, "label_layers", lasts, "last layers")
        self.weights: dict[str, Weight] = {}  # In the order of their first uses.
        self.stored: dict[str, Weight] = {}  # In the order of their last uses, as in the .bin.
        arguments = [ops.argument((1, *shape), FLOAT32) for shape in self.inputs.values()]
        self.outputs = self.build(arguments, self._declare)

    def _declare(self, weight: Weight) -> Value:
        require(weight.size <= LARGEST_TENSOR, f"weights of {list(weight.shape)} are too large")
        first = self.weights.setdefault(weight.name, weight)
        self.stored[weight.name] = self.stored.pop(weight.name, first)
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
        count = 0
        for node in self._order:
            name = node.keys.name
            with lowering(f"{node.kind} {name!r}"):
                require(
                    self.nodes[node.owner].kind == node.kind,
                    f"it cannot share the weights of {node.owner!r}, which is of another type",
                )
                operands = [self._picked(values, *each) for each in node.sources] or [given[name]]
                values[name] = _apply(node, operands, supply)
                count += len(values[name])
                require(
                    count <= MAXIMUM_TENSORS, f"the layers make over {MAXIMUM_TENSORS:,} tensors"
                )
                if not self.users[name] and node.kind not in LOSS_LAYERS:
                    # A loss such as cross_softmax in [Model] also applies its activation to the
                    # output.
                    finish = ACTIVATIONS.get(self.loss.removeprefix("cross_"), ACTIVATIONS["none"])
                    values[name] = list(map(finish, values[name]))
        return [
            Output(name if len(values[name]) == 1 else f"{name}({number})", self.nodes[name], value)
            for name in self._lasts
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
