"""An ONNX model as a `Source`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ValueInfoProto

from shohin import boundary, ops
from shohin.errors import InputError, ModelError, ShohinError, UnsupportedError
from shohin.formats.heads import Head
from shohin.formats.onnx import containers, editing, low_rank, parameters, pytorch
from shohin.formats.onnx.coding import read_coding
from shohin.formats.onnx.document import Document, text
from shohin.formats.onnx.heads import add_head
from shohin.formats.onnx.lowering import Item, Pass, lower_body
from shohin.formats.onnx.parsing import Parser, default_opset
from shohin.formats.source import Lowered, Opener, Source
from shohin.ir.core import Value
from shohin.ir.staging import ValueNeeded
from shohin.specs import Array, Boundary, DType, TensorSpec, TrainingSettings, filled

_DATA_SUFFIX = ".data"


class OnnxModel(Source):
    def __init__(self, document: Document) -> None:
        editing.untie_settings(document)
        self._document = document
        self._destination: Path | None = None
        proto, parser = document.proto, Parser(document)
        self._body = body = parser.model()
        self._coding = read_coding(body)
        opset = default_opset(proto.opset_import)
        self.format = "ONNX" if opset is None else f"ONNX, opset {opset}"
        self.operators = dict(parser.operators)
        listed = {text(each.name): each for each in proto.graph.input}
        if len(listed) < len(proto.graph.input):
            raise ModelError("two of the graph's inputs have the same name")
        if not body.outputs:
            raise ModelError("the graph has no outputs")
        self._read_boundary([listed[name] for name in body.inputs], tuple(parser.strings))
        self.defaults = {name: body.stored[name].array for name in listed if name in body.stored}
        constants = pytorch.constants_of(proto.graph)
        self.parameters, self.buffers, self.statistics = parameters.classify(body, constants)
        self.ranges = list(self._coding.ranges)
        if self._coding.weights:
            self.parameters = self._coding.among(self.parameters, parameters.in_order_of_use(body))
        if editing.uses_batch_statistics(document):
            self.training = TrainingSettings(batch_norm=True)
        self.metadata = {text(each.key): text(each.value) for each in proto.metadata_props}
        self.compressed = set(low_rank.compressed_layers(proto.graph))
        self.companions = list(document.companions)

    def _read_boundary(self, inputs: Sequence[ValueInfoProto], strings: tuple[str, ...]) -> None:
        stated = [containers.declared(each, "input") for each in inputs]
        contents = containers.follow(self._body, {each.name: each for each in stated}, strings)
        self._takes = tuple(containers.completed(each, contents) for each in stated)
        self.inputs = [each for spec in self._takes for each in boundary.carriers(spec)]
        outputs = self._document.proto.graph.output
        found = (
            {} if all(each.type.WhichOneof("value") for each in outputs) else self._output_types()
        )
        found |= dict.fromkeys(contents.strings, np.dtype(object))
        stated = [
            TensorSpec(text(each.name), None, found[each.name])
            if each.name in found and not each.type.WhichOneof("value")
            else containers.declared(each, "output")
            for each in outputs
        ]
        self._gives = tuple(containers.completed(each, contents) for each in stated)
        self.outputs = [each for spec in self._gives for each in boundary.carriers(spec)]
        if any(each.containers or each.dtype.hasobject for each in self._takes + self._gives):
            self.boundary = Boundary(self._takes, self._gives, strings)
        try:
            boundary.require_arrays(self._takes, "training")
        except UnsupportedError as error:
            self.training = TrainingSettings(refusals=(str(error),))

    def _results(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> list[Item]:
        carriers = iter(inputs)
        arguments = [containers.unpacked(spec, carriers) for spec in self._takes]
        return lower_body(self._body, arguments, {}, Pass(self._coding.stand_ins(tensors)))

    def _output_types(self) -> dict[str, DType]:
        """Find the outputs' types by lowering once.

        People add outputs by name alone, with no type.
        """
        inputs = [ops.argument(filled(each.shape or ()), each.dtype) for each in self.inputs]
        try:
            results = self._results(inputs, {})
        except (ShohinError, ValueNeeded):
            return {}
        pairs = zip(self._body.outputs, results, strict=True)
        return {name: value.dtype for name, value in pairs if isinstance(value, Value)}

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        pairs = zip(self._gives, self._results(inputs, tensors), strict=True)
        return Lowered([each for spec, item in pairs for each in containers.packed(spec, item)])

    def with_tensors(self, tensors: Mapping[str, Array]) -> OnnxModel:
        document = self._document.copy()
        body = Parser(document).model()
        stored = {each.name: each for each in body.all_stored()}
        reshaped = {}
        for name, array in self._coding.contents(tensors).items():
            target = stored.get(name)
            if target is None or target.proto is None:
                raise InputError(f"the model has no tensor named {name!r}")
            if array.ndim != target.array.ndim:
                raise InputError(f"{name!r} has {target.array.ndim} axes, not {array.ndim}")
            if array.shape != target.array.shape:
                reshaped[name] = (target.array.shape, array.shape)
            document.store(target.proto, array)
        if reshaped:
            editing.follow_shapes(document, body, reshaped)
        return OnnxModel(document)

    def step_of(self, name: str) -> Array | None:
        return self._coding.step_of(name)

    def with_head(self, head: Head) -> OnnxModel:
        document = self._document.copy()
        add_head(document, head, [spec.name for spec in self.inputs])
        return OnnxModel(document)

    def out_of_training_mode(self) -> OnnxModel:
        document = self._document.copy()
        return OnnxModel(document) if editing.leave_training_mode(document) else self

    def with_factors(self, factors: Mapping[str, tuple[Array, Array]]) -> OnnxModel:
        document = self._document.copy()
        low_rank.add_factors(document, factors)
        return OnnxModel(document)

    def destined_for(self, path: Path) -> OnnxModel:
        model = copy.copy(self)
        model._destination = path
        return model

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        document = self._document.copy()
        entries = document.proto.metadata_props
        existing = {entry.key: entry for entry in entries}
        for key, value in metadata.items():
            (existing[key] if key in existing else entries.add(key=key)).value = value
        if not document.fits_one_file():
            if self._destination is None:
                raise UnsupportedError("an ONNX model of over 2 GiB must be exported to a path")
            name = self._destination.with_suffix(_DATA_SUFFIX).name
            document.move_tensors_out(open_file(_DATA_SUFFIX), name)
        document.write(open_file(""))
