"""ONNX Runtime's Python interface over Shohin: `import shohin.ort as onnxruntime`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

import shohin
from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array, TensorSpec

_CPU = "CPUExecutionProvider"
_TYPE_NAMES = {"float32": "float", "float64": "double", "float8_e8m0fnu": "float8e8m0"}


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    """`intra_op_num_threads` sets the threads.

    The others tune ONNX Runtime's own machinery, which has no counterpart here. Options that would
    ask for a result, such as a profile or an optimised file, do not exist, so setting one fails.
    """

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0


@dataclass(frozen=True)
class NodeArg:
    name: str
    shape: list[int | str | None]
    type: str


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


def get_available_providers() -> list[str]:
    return [_CPU]


def get_device() -> str:
    return "CPU"


def _argument(spec: TensorSpec) -> NodeArg:
    name = _TYPE_NAMES.get(spec.dtype.name, spec.dtype.name.replace("_", ""))
    return NodeArg(spec.name, list(spec.shape or ()), f"tensor({name})")


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Other providers, with their options, give way to the CPU's, as they do where absent."""
        names = [each if isinstance(each, str) else each[0] for each in providers or ()]
        if absent := [name for name in names if name != _CPU]:
            warnings.warn(f"{', '.join(absent)} is not available: using {_CPU}", stacklevel=2)
        self._options = sess_options or SessionOptions()
        self._origin = path_or_bytes if isinstance(path_or_bytes, bytes) else Path(path_or_bytes)
        self._model = shohin.load(self._origin, threads=self._options.intra_op_num_threads or None)
        self._types = {each.name: each.dtype for each in self._model.inputs}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: None = None,
    ) -> list[Array]:
        if run_options is not None:
            raise UnsupportedError("run options are not supported")
        known = [each.name for each in self._model.outputs]
        for name in output_names or ():
            if name not in known:
                raise InputError(f"the model has no output {name!r}, only {', '.join(known)}")
        # Nested lists have no type of their own, so they take the input's.
        feed = {
            name: np.asarray(given, self._types.get(name) if isinstance(given, list) else None)
            for name, given in input_feed.items()
        }
        results = self._model.run(feed)
        return [results[name] for name in output_names or known]

    def get_inputs(self) -> list[NodeArg]:
        return [_argument(each) for each in self._model.inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [_argument(each) for each in self._model.outputs]

    def get_providers(self) -> list[str]:
        return [_CPU]

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        from shohin.formats.files import ModelFile, map_file
        from shohin.formats.onnx.document import Document

        origin = self._origin
        file = map_file(origin) if isinstance(origin, Path) else ModelFile(memoryview(origin), None)
        model = Document.read(file).proto
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.domain,
            model.doc_string,
            model.graph.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )
