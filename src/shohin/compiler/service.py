"""The compiler proper, for one model: it answers each kind of request."""

from __future__ import annotations

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.codegen.target import host_target
from shohin.compiler.assembly import SaveWeights, assemble, raw_bytes
from shohin.compiler.description import spec_facts
from shohin.compiler.identity import file_identity
from shohin.compiler.pipeline import plan_graph
from shohin.compiler.requests import Answer, Describe, Infer, Request
from shohin.errors import InputError, UnsupportedError
from shohin.formats.detect import read_model
from shohin.formats.source import ModelFile, Source
from shohin.graph import ops
from shohin.graph.core import Graph, ShapeError
from shohin.graph.staging import ValueNeeded, answering
from shohin.kernels.contract import Machine
from shohin.rewrites.batching import in_parts, is_same_for_fewer, keeps_samples_apart
from shohin.runtime import cache
from shohin.runtime.memory import Pages
from shohin.runtime.program import Program
from shohin.specs import Array, TensorSpec, dtype_named

if TYPE_CHECKING:
    from shohin.compiler.training import TrainingCompiler

_LARGEST_TENSOR = 16 << 20  # Bytes: about half of a large last-level cache.


class Service:
    def __init__(self, contents: memoryview, path: Path | None) -> None:
        self._file = ModelFile(contents, path)
        self._target = host_target()
        self._names: dict[object, str] = {}  # Of the views of the file that are in the cache.

    @cached_property
    def source(self) -> Source:
        return read_model(self._file)

    @cached_property
    def _training(self) -> TrainingCompiler:
        from shohin.compiler.training import TrainingCompiler

        return TrainingCompiler(self.source, self._target)

    def answer(self, request: Request) -> Answer:
        weights: dict[str, Pages] = {}

        def save(array: Array) -> str:
            name, weights[name] = self._stored(array)
            return name

        try:
            if isinstance(request, Describe):
                return Answer(self._describe(request, save), None, weights)
            if isinstance(request, Infer):
                return Answer({}, self._infer(request, save), weights)
            return Answer(*self._training.answer(request, save), weights)
        except RecursionError:
            raise UnsupportedError(f"{self._file.name} is nested too deeply") from None

    def _stored(self, array: Array) -> tuple[str, Pages]:
        """A mere view of the file is packed and hashed once, however many shapes use it."""
        if not np.may_share_memory(array, np.frombuffer(self._file.contents, np.uint8)):
            return cache.save_weights(raw_bytes(array))
        view = array.ctypes.data, array.shape, array.strides, array.dtype
        name = self._names.get(view)
        pages = cache.load_weights(name, array.nbytes) if name else None
        if name is None or pages is None:
            name, pages = cache.save_weights(raw_bytes(array))
            self._names[view] = name
        return name, pages

    def _describe(self, request: Describe, save: SaveWeights) -> dict[str, Any]:
        source = self.source
        optional = [TensorSpec(name, a.shape, a.dtype) for name, a in source.defaults.items()]
        wanted = request.with_classes
        return {
            "format": source.format,
            "inputs": spec_facts(source.inputs),
            "outputs": spec_facts(source.outputs),
            "optional": spec_facts(optional),
            "operators": dict(source.operators),
            "metadata": dict(source.metadata),
            "parameters": {name: a.shape for name, a in source.parameters.items()}
            if wanted
            else {},
            "state": {name: save(array) for name, array in source.state.items()},
            "training": source.training and asdict(source.training),
            "classes": self._training.classes() if wanted else None,
            "companions": {str(path): file_identity(path) for path in source.companions},
        }

    def _infer(self, request: Infer, save: SaveWeights) -> Program:
        source = self.source
        pairs = list(zip(source.inputs, request.shapes, strict=True))
        inputs = [ops.argument(shape, spec.dtype, spec.name) for spec, shape in pairs]
        optional = {
            n: ops.argument(shape, source.defaults[n].dtype) for n, shape in request.optional
        }
        state = {name: ops.variable(name, a.shape, a.dtype) for name, a in source.state.items()}
        arguments = (*inputs, *optional.values())
        answers = [
            np.frombuffer(contents, dtype_named(dtype)).reshape(shape)
            for shape, dtype, contents in request.answers
        ]
        try:
            with answering(answers):
                lowered = source.lower(inputs, optional | state)
            graph, asks = Graph(arguments, tuple(lowered.outputs), lowered.updates), False
        except ValueNeeded as needed:
            graph, asks = Graph(arguments, (needed.value,)), True
        except ShapeError as error:
            if not answers and all(spec.shape == shape for spec, shape in pairs):
                raise
            given = ", ".join(f"{spec.name!r} of shape {list(shape)}" for spec, shape in pairs)
            raise InputError(f"the model cannot run on {given}: {error}") from None
        if not (asks or answers or optional or state):
            graph = self._in_micro_batches(graph)
        program = assemble(plan_graph(graph, Machine(self._target, request.threads)), save)
        return replace(program, notes={"asks": asks})

    def _in_micro_batches(self, graph: Graph) -> Graph:
        """A large batch runs in parts whose tensors stay in the cache, if that changes nothing."""
        size = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else 1
        largest = max(
            (node.outputs[0].type.bytes for node in graph.nodes if node.inputs), default=0
        )
        fitting = max(size * _LARGEST_TENSOR // max(largest, 1), 1)
        if fitting >= size or not keeps_samples_apart(graph, size):
            return graph
        micro = max(each for each in range(1, fitting + 1) if size % each == 0)
        inputs = tuple(ops.argument((micro, *each.shape[1:]), each.dtype) for each in graph.inputs)
        try:
            part = Graph(inputs, tuple(self.source.lower(inputs, {}).outputs))
        except (ShapeError, ValueNeeded):
            return graph
        # Very small parts of a batch of many rows would waste the kernels' tiles.
        usable = 4 * micro > fitting and is_same_for_fewer(graph, part)
        return in_parts(part, size // micro) if usable else graph
