"""An IR model as a `Source`."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from shohin import ops
from shohin.errors import InputError
from shohin.formats.coding import Coding
from shohin.formats.files import ModelFile, map_file
from shohin.formats.heads import Head
from shohin.formats.openvino import boundary, document, operators
from shohin.formats.openvino.classes import follow_shapes
from shohin.formats.openvino.coding import read_coding
from shohin.formats.openvino.constants import Contents, stored_constants
from shohin.formats.openvino.document import Layer
from shohin.formats.openvino.heads import add_head
from shohin.formats.openvino.lowering import Lowering, bind
from shohin.formats.openvino.parameters import in_order_of_use, trained_constants
from shohin.formats.openvino.writing import write_model
from shohin.formats.source import Lowered, Opener, Source, lowering
from shohin.ir.core import Value
from shohin.ir.staging import ValueNeeded, answering
from shohin.specs import Array, TensorSpec


class OpenVinoModel(Source):
    def __init__(self, root: Element, contents: Contents, companions: Sequence[Path]) -> None:
        self._version = document.ir_version(root)
        self._network = network = document.network(root)
        self._bound = bind(network)
        self._constants = stored_constants(network)
        self._trained = trained_constants(network, self._constants)
        self._use(contents)
        self.format = f"OpenVINO IR, version {self._version}"
        self.companions = companions
        self.inputs = boundary.input_specs(network.of_kind("parameter"), self._version)
        self.outputs = boundary.output_specs(network.of_kind("result"), self._version)
        self.operators = Counter(layer.type for layer in self._bound if layer.kind != "result")
        self.state, self.growing = operators.initial_state(network)
        self.metadata = boundary.read_metadata(root.find("rt_info"))

    def _use(self, contents: Contents) -> None:
        self._contents = contents
        self.parameters, self.statistics, self.buffers = map(contents.arrays, self._trained)
        self._coding = Coding(self.parameters.__getitem__)
        if len(contents.binary):
            self._coding = read_coding(self._network, self._constants, contents.array)
        self.ranges = list(self._coding.ranges)
        if self._coding.weights:
            order = in_order_of_use(list(self._network.walk()), self._constants)
            names = [self._constants[layer].name for layer in order]
            self.parameters = self._coding.among(self.parameters, names)

    def attach(self, file: ModelFile) -> None:
        """Map the .bin beside the file, unless the model has no constants."""
        constants = list(self._constants.values())
        if any(stored.end > stored.offset for stored in constants):
            name = f"{file.path.stem if file.path else 'model'}.bin"
            self.companions = [file.neighbour(name)]
            contents = Contents(map_file(self.companions[0]).contents, {})
            contents.check(constants, name)
            self._use(contents)

    def infer_outputs(self) -> None:
        """Where the inputs' shapes are fixed, check every layer and work out the outputs'.

        OpenVINO does not read the shapes on ports, so they may be missing or stale.
        """
        shapes = [
            [each for each in spec.shape or () if isinstance(each, int)] for spec in self.inputs
        ]
        pairs = list(zip(self.inputs, shapes, strict=True))
        if self.growing or any(spec.shape != tuple(shape) for spec, shape in pairs):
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
        tensors = self._coding.stand_ins(tensors)

        def constant(layer: Layer) -> Value:
            stored = self._constants[layer]
            return tensors.get(stored.name) or self._contents.value(stored)

        network, one_pass = self._network, Lowering(self._bound, constant, tensors)
        arguments = dict(zip(network.of_kind("parameter"), inputs, strict=True))
        outputs = [
            ops.cast(value, boundary.output_type(result, value.dtype, self._version))
            for result, value in one_pass.run(network, arguments).items()
        ]
        updates = {
            name: ops.cast(value, self.growing.get(name, value.dtype))
            for name, value in one_pass.updates.items()
            if name in self.state or name in self.growing
        }
        return Lowered(outputs, updates)

    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        known = {*self.parameters, *self.statistics, *self.buffers, *self.ranges}
        if strangers := sorted(tensors.keys() - known):
            raise InputError(f"the model has no parameter named {strangers[0]!r}")
        tensors = self._coding.contents(tensors)
        trained = {stored.name: stored for stored in self._constants.values()}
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
        return self._edited(root, replaced)

    def step_of(self, name: str) -> Array | None:
        return self._coding.step_of(name)

    def with_head(self, head: Head) -> Source:
        root = copy.deepcopy(self._network.element)
        return self._edited(
            root, {**self._contents.replaced, **add_head(document.network(root), head)}
        )

    def _edited(self, root: Element, replaced: Mapping[str, Array]) -> Source:
        model = OpenVinoModel(root, Contents(self._contents.binary, replaced), self.companions)
        model.infer_outputs()
        return model

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        network = document.network(copy.deepcopy(self._network.element))
        write_model(network, self._contents, open_file, metadata)


def read_model(file: ModelFile) -> Source:
    with lowering(file.name):
        root = document.parse_xml(file.contents)
        model = OpenVinoModel(root, Contents(memoryview(b""), {}), ())
    model.attach(file)
    model.infer_outputs()
    return model
