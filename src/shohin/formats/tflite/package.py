"""nnpackage: one or more models and a manifest, as one Source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from shohin.errors import UnsupportedError
from shohin.formats.files import ModelFile
from shohin.formats.heads import Head
from shohin.formats.source import LazyArrays, Lowered, Opener, Source, lowering
from shohin.formats.tflite import MANIFEST
from shohin.formats.tflite.containers import Container, Folder, Zip
from shohin.formats.tflite.layer import raw, real
from shohin.formats.tflite.manifest import Manifest, Port, Wiring
from shohin.formats.tflite.source import FlatBufferSource, read_model
from shohin.formats.tflite.writing import write_model
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.shapes import require
from shohin.specs import Array, TensorSpec

Item = TypeVar("Item")


def read_folder(folder: Path) -> Source:
    with lowering(str(folder)):
        return _read(Folder(folder))


def read_archive(file: ModelFile) -> Source:
    with lowering(file.name):
        return _read(Zip(file))


def _read(container: Container) -> Package:
    manifest = Manifest(container.open(MANIFEST))
    models = [read_model(container.open(name), repr(name)) for name in manifest.files]
    return Package(container, manifest.wiring(models), models)


def _within(prefix: str, named: Mapping[str, Item]) -> dict[str, Item]:
    return {name.removeprefix(prefix): named[name] for name in named if name.startswith(prefix)}


class Package(Source):
    """With several models, every name starts with its model's number and a colon."""

    def __init__(self, container: Container, wiring: Wiring, models: Sequence[FlatBufferSource]):
        self.container, self.wiring, self.models = container, wiring, models
        self.prefixes = [f"{n}:" if len(models) > 1 else "" for n in range(len(models))]
        self.format = f"nnpackage of {', '.join(model.format for model in models)}"
        self.inputs = [self._renamed(n, models[n].inputs[k]) for n, k in wiring.inputs]
        self.outputs = [self._renamed(n, models[n].outputs[k]) for n, k in wiring.outputs]
        self.operators = sum((Counter(model.operators) for model in models), Counter())
        parameters = self._joined(
            lambda model: {n: partial(model.parameters.__getitem__, n) for n in model.parameters}
        )
        self.parameters = LazyArrays(parameters, self._joined(lambda model: model.parameter_types))
        self.buffers = self._joined(lambda model: model.buffers)
        self.ranges = list(self._joined(lambda model: dict.fromkeys(model.ranges)))
        self.state = self._joined(lambda model: model.state)
        self.companions = container.paths([MANIFEST, *wiring.files])
        self.metadata = models[0].metadata
        self.training = models[0].training
        if self.training and self.training.trained:
            trained = tuple(self.prefixes[0] + name for name in self.training.trained)
            self.training = replace(self.training, trained=trained)

    def _renamed(self, number: int, spec: TensorSpec) -> TensorSpec:
        prefix = self.prefixes[number]
        return replace(
            spec, name=prefix + spec.name, aliases=tuple(prefix + a for a in spec.aliases)
        )

    def _joined(self, entries: Callable[[Source], Mapping[str, Item]]) -> dict[str, Item]:
        """Every model's entries under their names in the package, in running order."""
        return {
            self.prefixes[number] + name: entry
            for number in self.wiring.order
            for name, entry in entries(self.models[number]).items()
        }

    def _lower_each(
        self, inputs: Sequence[Value], tensors: Mapping[str, Value]
    ) -> Iterator[tuple[int, list[Value], Lowered]]:
        """Each model's number, its inputs and its results, in running order."""
        given = dict(zip(self.wiring.inputs, inputs, strict=True))
        for number in self.wiring.order:
            model = self.models[number]
            arguments = [given[number, position] for position in range(len(model.inputs))]
            with lowering(self.wiring.files[number]):
                lowered = model.lower(arguments, _within(self.prefixes[number], tensors))
                for end, start in self.wiring.connections.items():
                    if start[0] == number:
                        given[end] = self._handed_over(
                            lowered.outputs[start[1]], start, end, tensors
                        )
            yield number, arguments, lowered

    def _handed_over(
        self, value: Value, start: Port, end: Port, tensors: Mapping[str, Value]
    ) -> Value:
        """An output in the type of the input that it feeds, unless gradients must pass."""
        giver, taker = (self.models[number].model.main for number, _ in (start, end))
        given, wanted = giver.tensors[giver.outputs[start[1]]], taker.tensors[taker.inputs[end[1]]]
        if given.is_quantized:
            value = real(value, given)
        earlier = self.wiring.order[: self.wiring.order.index(end[0])]
        trained = any(
            self.prefixes[n] + name in tensors
            for n in earlier
            for name in self.models[n].parameters
        )
        if trained and wanted.is_quantized and is_float(value.dtype):
            return value
        value = raw(value, wanted)
        require(
            value.dtype == wanted.dtype, f"{given.dtype} cannot feed an input of {wanted.dtype}"
        )
        return value

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        results = {number: lowered for number, _, lowered in self._lower_each(inputs, tensors)}
        updates = {
            self.prefixes[number] + name: value
            for number, lowered in results.items()
            for name, value in lowered.updates.items()
        }
        return Lowered([results[n].outputs[k] for n, k in self.wiring.outputs], updates)

    def _with_models(self, change: Callable[[FlatBufferSource, str], FlatBufferSource]) -> Source:
        return Package(self.container, self.wiring, list(map(change, self.models, self.prefixes)))

    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        return self._with_models(lambda model, prefix: model.with_tensors(_within(prefix, tensors)))

    def step_of(self, name: str) -> Array | None:
        pairs = zip(self.models, self.prefixes, strict=True)
        model, prefix = next(pair for pair in pairs if name.startswith(pair[1]))
        return model.step_of(name.removeprefix(prefix))

    def with_head(self, head: Head) -> Source:
        if len(self.models) > 1:
            raise UnsupportedError("cannot add a head to a package of several models")
        wiring = replace(self.wiring, outputs=[(0, 0)])
        return Package(self.container, wiring, [self.models[0].with_head(head)])

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        files = self.wiring.files
        with closing(self.container.copies(open_file, files)) as copies:
            for name, file in copies:
                if name not in files:
                    file.write(self.container.open(name))
                    continue
                number = files.index(name)
                write_model(self.models[number].model, file, {} if number else metadata)
