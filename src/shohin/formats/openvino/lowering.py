"""From layers to graph values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.openvino import registry
from shohin.formats.openvino.document import Layer, Network, Port
from shohin.formats.source import lowering
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import random

# A loop's body is lowered up to three times, so nested ones multiply.
MAXIMUM_TENSORS = 2**20

Binding = tuple[registry.Operator, dict[str, Any]]


def bind(network: Network) -> dict[Layer, Binding]:
    """Each layer's operator and attributes. Everything unsupported is reported together."""
    bound: dict[Layer, Binding] = {}
    unknown: set[str] = set()
    refusals: dict[str, str] = {}
    for layer in network.walk():
        looped = layer.bodies["body"].walk() if "body" in layer.bodies else ()
        if any(each.kind in ("randomuniform", "multinomial") for each in looped):
            refusals["random"] = f"{layer}: random numbers inside a loop are not supported"
        if layer.kind in ("const", "parameter"):
            require(not layer.inputs, f"{layer} cannot have inputs")
            require(len(layer.outputs) == 1, f"{layer} must have one output")
        elif (operator := registry.find(layer)) is None:
            unknown.add(f"{layer.type} ({layer.version})")
        else:
            try:
                bound[layer] = operator, operator.arguments(layer)
            except UnsupportedError as error:
                refusals.setdefault(f"{layer.type}: {error}", f"{layer}: {error}")
            except ModelError as error:
                raise ModelError(f"{layer}: {error}") from None
    listed = [f"unsupported operators: {', '.join(sorted(unknown))}"] if unknown else []
    if listed or refusals:
        raise UnsupportedError("; ".join([*listed, *refusals.values()]))
    return bound


@dataclass
class Lowering:
    """One pass over a model. `updates` gathers the values that its variables are assigned."""

    bound: Mapping[Layer, Binding]
    constant: Callable[[Layer], Value]
    tensors: Mapping[str, Value]
    updates: dict[str, Value] = field(default_factory=dict)
    keys: tuple[Value, Value] = field(default_factory=lambda: (random.call_key(), random.entropy()))
    _count: int = 0

    def run(self, network: Network, arguments: Mapping[Layer, Value]) -> dict[Layer, Value]:
        """The values of the Results, given those of the Parameters."""
        values: dict[Port, Value] = {}
        for layer in network.layers:
            with lowering(str(layer)):
                if layer.kind == "const":
                    made: Sequence[Value] = [self.constant(layer)]
                elif layer.kind == "parameter":
                    require(layer in arguments, "the port map gives it no value")
                    made = [ops.widen(arguments[layer])]
                else:
                    made = self._apply(layer, [values[port] for port in layer.inputs])
            self._count += len(made)
            if self._count > MAXIMUM_TENSORS:
                raise ModelError(f"the layers unfold to more than {MAXIMUM_TENSORS:,} tensors")
            values.update((Port(layer, position), each) for position, each in enumerate(made))
        return {layer: values[Port(layer, 0)] for layer in network.of_kind("result")}

    def _apply(self, layer: Layer, operands: Sequence[Value]) -> Sequence[Value]:
        operator, attributes = self.bound[layer]
        if "scope" in operator.keywords:
            scope = registry.Scope(layer, self.run, self.tensors, self.updates, *self.keys)
            attributes = {**attributes, "scope": scope}
        made = operator.function(*operands, **attributes)
        made = [made] if isinstance(made, Value) else made
        require(
            len(made) >= len(layer.outputs),
            f"expected {len(made)} outputs, found {len(layer.outputs)}",
        )
        return made
