"""The compiler proper, for one model: it answers each kind of request."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.assembly import SaveWeights, assemble, raw_bytes
from shohin.compiler.description import spec_facts
from shohin.compiler.identity import file_identity
from shohin.compiler.inference import inference_graph
from shohin.compiler.pipeline import plan_graph
from shohin.compiler.requests import Answer, Describe, Infer, Request
from shohin.errors import UnsupportedError
from shohin.formats.detect import read_model
from shohin.formats.files import ModelFile
from shohin.formats.source import Source
from shohin.runtime import cache
from shohin.runtime.limits import out_of_memory
from shohin.runtime.memory import Pages
from shohin.runtime.program import Program
from shohin.specs import Array

if TYPE_CHECKING:
    from shohin.compiler.training import TrainingCompiler

# Graphs are many small objects that stay alive. At Python's own 700 allocations between
# collections, looking through them again and again takes a third of a compile.
_COLLECTION_THRESHOLD = 10_000


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    before = gc.get_threshold()
    if not 0 < before[0] < _COLLECTION_THRESHOLD:
        yield
        return
    gc.set_threshold(_COLLECTION_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*before)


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
            with _collecting_rarely():
                if isinstance(request, Describe):
                    return Answer(self._describe(request, save), None, weights)
                if isinstance(request, Infer):
                    return Answer({}, self._infer(request, save), weights)
                return Answer(*self._training.answer(request, save), weights)
        except RecursionError:
            raise UnsupportedError(f"{self._file.name} is nested too deeply") from None
        except MemoryError as error:
            raise out_of_memory("compiling", error) from None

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
        parameters = source.parameter_types if request.with_classes else {}
        return {
            "format": source.format,
            "inputs": spec_facts(source.inputs),
            "outputs": spec_facts(source.outputs),
            "optional": spec_facts(source.optional),
            "operators": dict(source.operators),
            "metadata": dict(source.metadata),
            "parameters": {name: each.shape for name, each in parameters.items()},
            "state": {name: save(array) for name, array in source.state.items()},
            "training": source.training and asdict(source.training),
            "classes": self._training.classes() if request.with_classes else None,
            "companions": {str(path): file_identity(path) for path in source.companions},
        }

    def _infer(self, request: Infer, save: SaveWeights) -> Program:
        graph, asks = inference_graph(self.source, request)
        program = assemble(plan_graph(graph, Machine(self._target, request.threads)), save)
        return replace(program, notes={"asks": asks})
