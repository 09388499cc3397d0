"""ONNX's backend interface, for tools that drive any runtime through it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

import shohin
from shohin.errors import InputError, UnsupportedError
from shohin.formats.onnx.registry import NEWEST_OPSET


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto, threads: int | None) -> None:
        self._model = shohin.load(model.SerializeToString(), threads=threads)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list, a dictionary or one array."""
        if options:
            raise InputError(f"run takes no options, but was given {', '.join(options)}")
        specs = self._model.inputs
        if isinstance(inputs, list | tuple) and len(inputs) == len(specs):
            inputs = {
                spec.name: each if spec.containers else np.asarray(each)
                for spec, each in zip(specs, inputs, strict=True)
            }
        results = self._model.run(inputs)
        names = [each.name for each in self._model.outputs]
        outputs: Any = base.namedtupledict("Outputs", names)
        ordered: tuple[Any, ...] = outputs(*(results[name] for name in names))
        return ordered


class ShohinBackend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
        try:
            cls.prepare(model, device, **options)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """The one option is `threads`. The standard's test runner passes its own here too."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"Shohin runs on the CPU, not on {device}")
        return PreparedModel(model, options.get("threads"))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[Any, tuple[int, ...]]] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Run one node, in the opset `opset_version` or else the newest."""
        names = list(filter(None, node.input))
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise InputError(f"the node has {len(names)} inputs, but was given {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(contents) for name, contents in inputs.items()}
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        for output, (dtype, _) in zip(outputs, outputs_info or (), strict=False):
            output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        described = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        opset = options.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        model = helper.make_model(
            helper.make_graph([node], node.op_type, described, outputs),
            opset_imports=[helper.make_opsetid("", opset)],
        )
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **options).run(arrays)


is_compatible = ShohinBackend.is_compatible
prepare = ShohinBackend.prepare
run_model = ShohinBackend.run_model
run_node = ShohinBackend.run_node
supports_device = ShohinBackend.supports_device
