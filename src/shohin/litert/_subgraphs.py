"""One subgraph of an interpreter: its tensors' contents, and the loaded models that run it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from shohin.compiler.identity import ModelHandle
from shohin.formats.tflite.model import Model as Parsed
from shohin.formats.tflite.model import Tensor
from shohin.formats.tflite.storage import decode
from shohin.litert._errors import BadValue, CannotRun, as_litert_raises
from shohin.model import Model, open_model
from shohin.specs import Array, Loading, Shape


def _variables(model: Model) -> dict[str, Array]:
    """The bytes of the tensors that last from call to call, in the model's own memory."""
    pages = model._first.workspace.variables
    return {name: np.asarray(pages[name]) for name in model._description.state}


class Shared:
    """What an interpreter's subgraphs have in common. Each loaded model has its own copy of the
    variables, so their contents are handed on whenever another model is about to run."""

    def __init__(self, origin: Path | bytes, parsed: Parsed, threads: int, keeps_all: bool) -> None:
        self.origin, self.parsed, self.threads, self.keeps_all = origin, parsed, threads, keeps_all
        self._holder: Model | None = None
        self._variables: dict[str, Array] = {}

    def hand_variables_to(self, model: Model) -> None:
        if model is self._holder:
            return
        if self._holder is not None:
            self._variables |= {
                name: each.copy() for name, each in _variables(self._holder).items()
            }
        for name, contents in _variables(model).items():
            contents[...] = self._variables.get(name, contents)
        self._holder = model


class LoadedSubgraph:
    def __init__(self, shared: Shared, number: int) -> None:
        parsed = shared.parsed
        self._shared, self._graph = shared, parsed.subgraphs[number]
        signatures = {n: each for n, each in parsed.signatures.items() if each.subgraph == number}
        self._signature = next(iter(signatures), None) if number else None
        self._parsed = parsed if self._signature is None else parsed.choosing(self._signature)
        wanted = {index for each in signatures.values() for index in each.outputs.values()}
        wanted &= self._graph.makers.keys()
        if shared.keeps_all:
            wanted |= {index for index in self._graph.makers if self._is_plain(index)}
        self._revealed = sorted({*wanted, *self._graph.outputs}.difference(self._parsed.outputs))
        self._stated = {index: self._graph.tensors[index].shape for index in self._graph.inputs}
        self._shapes = dict(self._stated)
        self._allocated: tuple[Shape, ...] | None = None  # The inputs' shapes, when last allocated.
        self._is_ready = False
        self._contents: dict[int, Array] = {}
        self._models: dict[bool, Model] = {}
        self._inferred = lru_cache(16)(self._infer_shapes)

    def _is_plain(self, index: int) -> bool:
        return self._graph.tensors[index].type_name not in ("COMPLEX64", "RESOURCE")

    def _tensor(self, index: int) -> Tensor:
        if not 0 <= index < len(self._graph.tensors):
            raise BadValue(f"there is no tensor {index}: there are {len(self._graph.tensors)}")
        return self._graph.tensors[index]

    def shape(self, index: int) -> Shape:
        stated = self._tensor(index).shape
        if index in self._shapes:
            return self._shapes[index]
        if index in self._contents:
            return tuple(self._contents[index].shape)
        if self._allocated in (None, tuple(self._stated.values())):
            return stated
        inferred: dict[int, Shape] = self._inferred(self._allocated)
        return inferred.get(index, stated)

    def _infer_shapes(self, shapes: Sequence[Shape]) -> dict[int, Shape]:
        from shohin.formats.tflite.source import FlatBufferSource
        from shohin.ir.staging import ValueNeeded

        try:
            with as_litert_raises():
                return FlatBufferSource(self._parsed).tensor_shapes(shapes)
        except ValueNeeded:  # As in LiteRT, such shapes are known only after a run.
            return {}

    def resize(self, index: int, shape: Shape, strict: bool) -> None:
        tensor = self._tensor(index)
        if index not in self._shapes:
            raise BadValue(f"tensor {index}, {tensor.name!r}, is not an input")
        if min(shape, default=0) < 0:
            raise BadValue(f"{tensor.name!r} cannot have the shape {list(shape)}")
        if strict and not _fits(shape, tensor):
            raise CannotRun(
                f"cannot resize {tensor.name!r} to {list(shape)}: with strict=True, "
                f"only the extents of -1 in {list(tensor.signature)} may change"
            )
        if shape != self._shapes[index]:
            self._shapes[index], self._is_ready = shape, False

    def allocate(self) -> None:
        if self._is_ready:
            return
        tensors = self._graph.tensors
        resized = not all(_fits(shape, tensors[index]) for index, shape in self._shapes.items())
        if resized not in self._models:
            revealed = tuple(tensors[index].name for index in self._revealed)
            loading = Loading(signature=self._signature, any_shapes=resized, revealed=revealed)
            with as_litert_raises():
                handle = ModelHandle(self._shared.origin, loading)
                self._models[resized] = open_model(handle, self._shared.threads)
        self._model = self._models[resized]
        results = (*self._parsed.outputs, *self._revealed)
        self._results = dict(zip(results, (each.name for each in self._model.outputs), strict=True))
        self._contents = {i: np.zeros(shape, tensors[i].dtype) for i, shape in self._shapes.items()}
        self._allocated, self._is_ready = tuple(self._shapes.values()), True
        self.reset_variables()

    def reset_variables(self) -> None:
        """Variable tensors, such as an LSTM's. LiteRT leaves resource variables as they are."""
        for index, tensor in enumerate(self._graph.tensors if self._is_ready else ()):
            if tensor.is_variable and tensor.name in _variables(self._model):
                self.contents(index)[...] = tensor.zero_point if tensor.is_quantized else 0

    def contents(self, index: int) -> Array:
        """The tensor's own memory, not a copy."""
        if self._is_ready and index in self._contents:
            return self._contents[index]
        tensor = self._tensor(index)
        if tensor.stored is not None:
            return decode(tensor)
        if not self._is_ready:
            raise BadValue(f"{tensor.name!r} has no memory yet: call allocate_tensors() first")
        if tensor.is_variable and tensor.name in _variables(self._model):
            self._shared.hand_variables_to(self._model)
            return _variables(self._model)[tensor.name].view(tensor.dtype).reshape(tensor.shape)
        if index not in self._results:
            raise BadValue(
                f"{tensor.name!r} is an inner tensor, which is not kept: "
                "make the interpreter with experimental_preserve_all_tensors=True"
            )
        return self._contents.setdefault(index, np.zeros(self.shape(index), tensor.dtype))

    def set(self, index: int, value: object) -> None:
        target, array, tensor = self.contents(index), np.asarray(value), self._tensor(index)
        if tensor.stored is not None:
            raise BadValue(f"cannot set {tensor.name!r}: it is a constant")
        if (array.dtype, array.shape) != (target.dtype, target.shape):
            raise BadValue(
                f"cannot set {tensor.name!r}: expected {target.dtype.name} {list(target.shape)}, "
                f"found {array.dtype.name} {list(array.shape)}"
            )
        target[...] = array

    def invoke(self) -> None:
        if not self._is_ready:
            raise CannotRun("the model is not ready: call allocate_tensors() first")
        self._shared.hand_variables_to(self._model)
        inputs = [self._contents[index] for index in self._shapes]
        with as_litert_raises():
            results = self._model.run(inputs[0] if len(inputs) == 1 else inputs)
        for index, name in self._results.items():
            self._contents[index] = results[name]


def _fits(shape: Shape, tensor: Tensor) -> bool:
    pairs = zip(shape, tensor.signature, strict=False)
    return len(shape) == len(tensor.shape) and all(stated in (-1, n) for n, stated in pairs)
