"""An ONNX model as a `Source`."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ValueInfoProto

from shohin import ops
from shohin.errors import InputError, ModelError, ShohinError, UnsupportedError
from shohin.formats.onnx import editing, parameters, pytorch
from shohin.formats.onnx.document import Document, text
from shohin.formats.onnx.lowering import Pass, lower_body, tensors_only
from shohin.formats.onnx.parsing import Parser, default_opset
from shohin.formats.onnx.tensors import element_type
from shohin.formats.source import Lowered, Opener, Source
from shohin.ir.core import Value
from shohin.ir.staging import ValueNeeded
from shohin.specs import Array, DType, TensorSpec

_DATA_SUFFIX = ".data"


def _spec(info: ValueInfoProto, side: str, otherwise: DType | None = None) -> TensorSpec:
    name, kind = text(info.name), info.type.WhichOneof("value")
    if kind is None:
        if otherwise is None:
            raise ModelError(f"{side} {name!r} has no type")
        return TensorSpec(name, None, otherwise)
    if kind != "tensor_type":
        found = kind.removesuffix("_type").replace("_", " ")
        raise UnsupportedError(f"{side} {name!r} is of {found} type: only tensors are supported")
    stated = info.type.tensor_type
    # Some exporters write -1 for a free dimension.
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else text(each.dim_param) or None
        for each in stated.shape.dim
    )
    try:
        dtype = element_type(stated.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{side} {name!r}: {error}") from None
    return TensorSpec(name, shape if stated.HasField("shape") else None, dtype)


class OnnxModel(Source):
    def __init__(self, document: Document) -> None:
        editing.untie_settings(document)
        self._document = document
        self._destination: Path | None = None
        proto, parser = document.proto, Parser(document)
        self._body = body = parser.model()
        self.format = f"ONNX, opset {default_opset(proto.opset_import)}"
        self.operators = dict(parser.operators)
        listed = {text(each.name): each for each in proto.graph.input}
        if len(listed) < len(proto.graph.input):
            raise ModelError("two of the graph's inputs have the same name")
        if not body.outputs:
            raise ModelError("the graph has no outputs")
        self.inputs = [_spec(listed[name], "input") for name in body.inputs]
        untyped = any(not each.type.WhichOneof("value") for each in proto.graph.output)
        found = self._output_types() if untyped else {}
        self.outputs = [_spec(each, "output", found.get(each.name)) for each in proto.graph.output]
        self.defaults = {name: body.stored[name].array for name in listed if name in body.stored}
        constants = pytorch.constants_of(proto.graph)
        self.parameters, self.buffers, self.statistics = parameters.classify(body, constants)
        self.metadata = {text(each.key): text(each.value) for each in proto.metadata_props}
        self.companions = list(document.companions)

    def _output_types(self) -> dict[str, DType]:
        """Found by a trial: people expose an inner value by adding its bare name to the outputs."""
        inputs = [
            ops.argument([n if isinstance(n, int) else 1 for n in each.shape or ()], each.dtype)
            for each in self.inputs
        ]
        try:
            results = lower_body(self._body, inputs, {}, Pass({}))
        except (ShohinError, ValueNeeded):
            return {}
        pairs = zip(self._body.outputs, results, strict=True)
        return {name: value.dtype for name, value in pairs if isinstance(value, Value)}

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        results = lower_body(self._body, inputs, {}, Pass(tensors))
        outputs = tensors_only(results, "the model's outputs")
        for spec, value in zip(self.outputs, outputs, strict=True):
            if value.dtype != spec.dtype:
                raise ModelError(
                    f"output {spec.name!r} is declared as {spec.dtype}, but is {value.dtype}"
                )
        return Lowered(outputs)

    def with_tensors(self, tensors: Mapping[str, Array]) -> OnnxModel:
        document = self._document.copy()
        body = Parser(document).model()
        stored = {each.name: each for each in body.all_stored()}
        reshaped = {}
        for name, array in tensors.items():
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
