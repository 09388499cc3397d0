"""Writing an ONNX model with QuantizeLinear and DequantizeLinear around its 8-bit steps."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, inliner, version_converter

from shohin.errors import InputError, UnsupportedError
from shohin.formats.onnx.document import Document, all_graphs
from shohin.formats.onnx.model import OnnxModel
from shohin.formats.onnx.parsing import default_opset
from shohin.formats.onnx.steps import Finder, Nodes, attributes, names_read
from shohin.formats.onnx.tensors import type_code
from shohin.formats.quantizable import Grid, Quantizable, Step, Stored, Weights, Writer
from shohin.formats.source import Source
from shohin.specs import Array

_OPSET, _IR_VERSION = 13, 7  # The first with a scale for each channel.
_SIGNS_OF_INTEGERS = ("Quant", "QLinear", "Integer", "NBits", "QGemm", "QAttention")


class QuantizableOnnx(Quantizable):
    rounds_last_layers = False

    def __init__(self, model: OnnxModel) -> None:
        for kind in model.operators:
            if any(sign in kind.replace("quant", "Quant") for sign in _SIGNS_OF_INTEGERS):
                raise InputError(f"the model is quantised already: it has {kind}")
        self._document = _up_to_date(model._document.copy())
        self.steps = Finder(self._document).steps()
        self.outputs = [each.name for each in self._document.proto.graph.output]

    def writer(self) -> Writer:
        return _Writer(self._document.copy())


def _up_to_date(document: Document) -> Document:
    """With its functions written out, its nodes in order, and an opset that has what we add."""
    proto = document.proto
    if proto.functions:
        proto.CopyFrom(inliner.inline_local_functions(proto))
    _sort(proto.graph)
    proto.ir_version = max(proto.ir_version, _IR_VERSION)
    if (opset := default_opset(proto.opset_import) or _OPSET) < _OPSET:
        try:
            converted = version_converter.convert_version(proto, _OPSET)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise UnsupportedError(
                f"quantising needs opset {_OPSET}, and the model's {opset} cannot be raised: "
                f"{error}"
            ) from None
        for field in ("node", "initializer"):
            proto.graph.ClearField(field)
            getattr(proto.graph, field).extend(getattr(converted.graph, field))
        proto.ClearField("opset_import")
        proto.opset_import.extend(converted.opset_import)
    return document


def _sort(graph: GraphProto) -> None:
    """Runtimes take nodes in any order, though the standard does not."""
    makers = {name: number for number, node in enumerate(graph.node) for name in node.output}
    needs = {
        number: [makers[name] for name in names_read(node) if name in makers]
        for number, node in enumerate(graph.node)
    }
    if any(earlier > number for number in needs for earlier in needs[number]):
        nodes = [_copy(graph.node[number]) for number in TopologicalSorter(needs).static_order()]
        graph.ClearField("node")
        graph.node.extend(nodes)


class _Writer(Writer):
    def __init__(self, document: Document) -> None:
        self._document, self._graph = document, document.proto.graph
        self._names = {
            name
            for graph in all_graphs(self._graph)
            for group in (
                (each.name for each in (*graph.input, *graph.initializer, *graph.node)),
                (name for node in graph.node for name in node.output),
            )
            for name in group
        }
        self._nodes: list[NodeProto] = []
        self._grids: dict[str, Grid] = {}
        self._made: dict[object, str] = {}  # Constants and their nodes, so that each is there once.

    def _unused(self, name: str) -> str:
        found, count = name, 1
        while found in self._names:
            found, count = f"{name}.{count}", count + 1
        self._names.add(found)
        return found

    def _constant(self, name: str, array: Array) -> str:
        key = (name, hashlib.sha256(array.tobytes()).digest(), array.shape, array.dtype)
        if key not in self._made:
            self._made[key] = self._unused(name)
            tensor = self._graph.initializer.add(name=self._made[key])
            tensor.data_type = type_code(array.dtype)
            self._document.store(tensor, array)
        return self._made[key]

    def _node(self, kind: str, inputs: Sequence[str], output: str, **settings: Any) -> str:
        self._nodes.append(helper.make_node(kind, inputs, [output], **settings))
        return output

    def _dequantized(self, inputs: Sequence[str], **settings: Any) -> str:
        key = (*inputs, *settings.values())
        if key not in self._made:
            output = self._unused(f"{inputs[0]}.real")
            self._made[key] = self._node("DequantizeLinear", inputs, output, **settings)
        return self._made[key]

    def _parameters(self, rounded: str) -> list[str]:
        grid = self._grids[rounded]
        return [
            self._constant(f"{rounded}.scale", np.array(grid.scale, np.float32)),
            self._constant(f"zero_point.{grid.zero_point}", np.array(grid.zero_point, np.uint8)),
        ]

    def new_tensor(self, like: str, grid: Grid | None = None) -> str:
        name = self._unused(like if grid is None else f"{like}.uint8")
        if grid is not None:
            self._grids[name] = grid
        return name

    def quantize(self, real: str, rounded: str, factors: Array | None) -> None:
        if factors is not None:
            operands = [real, self._constant(f"{real}.factors", factors)]
            real = self._node("Mul", operands, self.new_tensor(real))
        self._node("QuantizeLinear", [real, *self._parameters(rounded)], rounded)

    def dequantize(self, rounded: str, real: str) -> None:
        self._node("DequantizeLinear", [rounded, *self._parameters(rounded)], real)

    def choose(self, first: str, second: str, chosen: str) -> None:
        switch = self._unused(f"{chosen}.switch")
        self._graph.input.append(helper.make_tensor_value_info(switch, TensorProto.BOOL, []))
        self._node("Where", [switch, first, second], chosen)

    def _weights(self, original: Weights, stored: Stored) -> str:
        if stored.scales is None:
            return self._constant(original.name, stored.weights)
        # ONNX Runtime rewrites these in place for some processors, so layers must not share them.
        parts = [
            self._constant(f"{original.name}.int8", stored.weights),
            self._constant(f"{original.name}.scale", stored.scales),
            self._constant(f"{original.name}.zero_point", np.zeros(stored.scales.shape, np.int8)),
        ]
        return self._dequantized(parts, axis=original.axis)

    def _bias(self, step: Step, x: str, stored: Stored) -> str:
        assert stored.bias is not None
        name = f"{step.weights[0].name}.bias"
        if stored.scales is None or step.kind == "MatMul":
            return self._constant(name, stored.bias)
        scales = stored.scales * np.float32(self._grids[x].scale)
        levels = np.rint(stored.bias / scales.astype(np.float64)).astype(np.int32)
        parts = [self._constant(name, levels), self._constant(f"{name}.scale", scales)]
        return self._dequantized(parts, axis=0)

    def add(
        self,
        step: Step,
        inputs: Sequence[str],
        outputs: Sequence[str],
        stored: Sequence[Stored] = (),
    ) -> None:
        nodes: Nodes = step.original
        node = _copy(nodes.main)
        results = [self.new_tensor(name) if name in self._grids else name for name in outputs]
        takes_rows = node.op_type == "Gather" and attributes(node).get("axis", 0) == 0
        if takes_rows and stored and stored[0].scales is not None:
            self._gather_rows(node, step.weights[0].name, stored[0], results[0])
            return
        for slot, name in enumerate(inputs):
            is_rounded = name in self._grids
            node.input[slot] = (
                self._dequantized([name, *self._parameters(name)]) if is_rounded else name
            )
        for slot, original, each in zip(nodes.slots, step.weights, stored, strict=True):
            node.input[slot] = self._weights(original, each)
        chain = [node]
        if step.product is not None and step.product.bias is not None:
            bias = self._bias(step, inputs[0], stored[0])
            if step.kind == "MatMul":
                chain.append(helper.make_node("Add", ["", bias], [""]))
            else:
                node.input[:] = [*node.input[:2], bias]
                kept = [each for each in node.attribute if each.name not in ("alpha", "beta")]
                node.ClearField("attribute")
                node.attribute.extend(kept)
        if nodes.clamp is not None:
            chain.append(_copy(nodes.clamp))
        for earlier, later in itertools.pairwise(chain):
            earlier.output[0] = later.input[0] = self.new_tensor(step.outputs[0])
        remaining = iter(results)
        chain[-1].output[:] = [
            next(remaining) if name or len(chain) > 1 else "" for name in chain[-1].output
        ]
        self._nodes += chain
        for real, name in zip(results, outputs, strict=True):
            if real != name:
                self.quantize(real, name, None)

    def _gather_rows(self, node: NodeProto, name: str, stored: Stored, result: str) -> None:
        """Runtimes would dequantise a whole embedding for each call, so the rows come first."""
        assert stored.scales is not None
        scales = stored.scales.reshape(-1, *[1] * (stored.weights.ndim - 1))
        levels, factors = (
            self._node(
                "Gather", [self._constant(label, each), node.input[1]], self.new_tensor(result)
            )
            for label, each in ((f"{name}.int8", stored.weights), (f"{name}.scale", scales))
        )
        floats = self._node("Cast", [levels], self.new_tensor(result), to=TensorProto.FLOAT)
        self._node("Mul", [floats, factors], result)

    def finish(self, revealed: Sequence[str] = ()) -> Source:
        graph = self._graph
        for name in revealed:
            graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, None))
        needed, kept = {each.name for each in graph.output}, []
        for node in reversed(self._nodes):
            if not needed.isdisjoint(node.output):
                needed.update(names_read(node))
                kept.append(node)
        graph.ClearField("node")
        graph.node.extend(reversed(kept))
        gone = {each.name for each in graph.initializer} - needed
        made = {name for node in kept for name in node.output}
        for entries, is_stale in (
            (graph.initializer, gone.__contains__),
            (graph.input, gone.__contains__),
            (graph.value_info, lambda name: name not in made),
        ):
            for position in reversed(range(len(entries))):
                if is_stale(entries[position].name):
                    del entries[position]
        return OnnxModel(self._document)


def _copy(node: NodeProto) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    return copy
