"""An IR model as a `Source`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from shohin.errors import InputError, ModelError, UnsupportedError
from shohin.formats.files import map_file
from shohin.formats.openvino import boundary, document, operators, registry
from shohin.formats.openvino.classes import follow_shapes
from shohin.formats.openvino.constants import Arrays, Contents, stored_constants, trained_constants
from shohin.formats.openvino.document import Layer, Network, Port
from shohin.formats.openvino.writer import write_model
from shohin.formats.source import Lowered, ModelFile, Opener, Source, lowering
from shohin.graph import ops
from shohin.graph.core import Value, require
from shohin.graph.staging import ValueNeeded, answering
from shohin.specs import Array, TensorSpec

Binding = tuple[registry.Operator, dict[str, Any]]


def _bind(network: Network) -> dict[Layer, Binding]:
    """Each layer's operator and attributes. Everything unsupported is reported together."""
    bound: dict[Layer, Binding] = {}
    unknown: Counter[str] = Counter()
    refusals: dict[str, str] = {}
    for layer in network.walk():
        if layer.kind in ("const", "parameter"):
            require(not layer.inputs, f"{layer} cannot have inputs")
            require(len(layer.outputs) == 1, f"{layer} must have one output")
        elif (operator := registry.find(layer)) is None:
            unknown[f"{layer.type} ({layer.version})"] += 1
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


class OpenVinoModel(Source):
    def __init__(self, root: Element, contents: Contents, companions: Sequence[Path]) -> None:
        self._version = document.ir_version(root)
        self._network = network = document.network(root)
        self._bound = _bind(network)
        self._constants = stored_constants(network)
        self._trained = trained_constants(network, self._constants)
        self._use(contents)
        self.format = f"OpenVINO IR, version {self._version}"
        self.companions = companions
        self.inputs = boundary.input_specs(network.of_kind("parameter"), self._version)
        self.outputs = boundary.output_specs(network.of_kind("result"), self._version)
        self.operators = Counter(layer.type for layer in self._bound if layer.kind != "result")
        self.state = operators.initial_state(network)
        self.metadata = boundary.read_metadata(root.find("rt_info"))

    def _use(self, contents: Contents) -> None:
        self._contents = contents
        self.parameters, self.statistics = (Arrays(each, contents) for each in self._trained)

    def attach(self, file: ModelFile) -> None:
        """Map the .bin beside the file, unless the model has no constants."""
        constants = list(self._constants.values())
        if any(stored.end > stored.offset for stored in constants):
            name = f"{file.path.stem if file.path else 'model'}.bin"
            self.companions = [file.neighbour(name)]
            self._use(Contents(map_file(self.companions[0]).contents, {}))
            self._contents.check(constants, name)

    def infer_outputs(self) -> None:
        """Where the inputs' shapes are fixed, check every layer and work out the outputs'.

        OpenVINO does not read the shapes on ports, so they may be missing or stale.
        """
        shapes = [
            [each for each in spec.shape or () if isinstance(each, int)] for spec in self.inputs
        ]
        pairs = list(zip(self.inputs, shapes, strict=True))
        if any(spec.shape != tuple(shape) for spec, shape in pairs):
            return
        tensors = {name: ops.constant(array) for name, array in self.state.items()}
        for stored in self._trained[0]:
            tensors[stored.name] = ops.variable(stored.name, stored.shape, stored.type.computed)
        with suppress(ValueNeeded), answering([]):
            inputs = [ops.argument(shape, spec.dtype) for spec, shape in pairs]
            found = zip(self.outputs, self.lower(inputs, tensors).outputs, strict=True)
            self.outputs: Sequence[TensorSpec] = [
                replace(spec, shape=value.shape, dtype=value.dtype) for spec, value in found
            ]

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        updates: dict[str, Value] = {}

        def run(network: Network, arguments: Mapping[Layer, Value]) -> dict[Layer, Value]:
            values: dict[Port, Value] = {}
            results = {}
            for layer in network.layers:
                with lowering(str(layer)):
                    if layer in self._bound:
                        made = apply(layer, [values[port] for port in layer.inputs])
                    else:
                        made = [leaf(layer, arguments)]
                values.update((Port(layer, position), each) for position, each in enumerate(made))
                if layer.kind == "result":
                    results[layer] = made[0]
            return results

        def leaf(layer: Layer, arguments: Mapping[Layer, Value]) -> Value:
            if layer in self._constants:
                stored = self._constants[layer]
                return tensors.get(stored.name) or ops.constant(self._contents.array(stored))
            require(layer in arguments, "the port map gives it no value")
            return ops.widen(arguments[layer])

        def apply(layer: Layer, operands: Sequence[Value]) -> Sequence[Value]:
            operator, attributes = self._bound[layer]
            if "scope" in operator.keywords:
                attributes = {**attributes, "scope": registry.Scope(layer, run, tensors, updates)}
            made = operator.function(*operands, **attributes)
            made = [made] if isinstance(made, Value) else made
            require(
                len(made) >= len(layer.outputs),
                f"expected {len(made)} outputs, found {len(layer.outputs)}",
            )
            return made

        network = self._network
        results = run(network, dict(zip(network.of_kind("parameter"), inputs, strict=True)))
        outputs = [
            ops.cast(
                results[layer], boundary.output_type(layer, results[layer].dtype, self._version)
            )
            for layer in network.of_kind("result")
        ]
        return Lowered(outputs, updates)

    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        trained = {stored.name: stored for group in self._trained for stored in group}
        if strangers := sorted(tensors.keys() - trained.keys()):
            raise InputError(f"the model has no parameter named {strangers[0]!r}")
        arrays = {name: np.asarray(tensors[name], trained[name].type.computed) for name in tensors}
        replaced = {**self._contents.replaced, **arrays}
        shapes = {
            name: each.shape for name, each in arrays.items() if each.shape != trained[name].shape
        }
        if not shapes:
            model = copy.copy(self)
            model._use(Contents(self._contents.binary, replaced))
            return model
        root = copy.deepcopy(self._network.element)
        replaced |= follow_shapes(document.network(root), shapes, self._contents)
        model = OpenVinoModel(root, Contents(self._contents.binary, replaced), self.companions)
        model.infer_outputs()
        return model

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        network = document.network(copy.deepcopy(self._network.element))
        write_model(network, self._contents, open_file, metadata)


def read_model(file: ModelFile) -> Source:
    model = OpenVinoModel(document.parse_xml(file.contents), Contents(memoryview(b""), {}), ())
    model.attach(file)
    model.infer_outputs()
    return model
