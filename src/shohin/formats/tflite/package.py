"""nnpackage: one or more models and a manifest, in a folder or a zip."""

from __future__ import annotations

import graphlib
import json
import posixpath
import zipfile
from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.files import map_file
from shohin.formats.source import Lowered, ModelFile, Opener, Source, lowering
from shohin.formats.tflite import MANIFEST
from shohin.formats.tflite.archive import member_bytes, open_archive, unzipping
from shohin.formats.tflite.registry import raw, real
from shohin.formats.tflite.source import FlatBufferSource, read_model
from shohin.formats.tflite.writing import write_model
from shohin.graph.core import Value, require
from shohin.graph.dtypes import is_float
from shohin.specs import Array, TensorSpec

Item = TypeVar("Item")
Port = tuple[int, int]  # A model's number, and a position among its inputs or outputs.
LARGEST_MANIFEST = 2**20


@dataclass(frozen=True)
class Container:
    """A package's files, by their paths from its root. Nothing is ever extracted."""

    names: Sequence[str]
    open: Callable[[str], ModelFile]
    zip_root: str | None  # The folder that the files have inside a zip; None for no zip.


@dataclass(frozen=True)
class Wiring:
    files: Sequence[str]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    connections: Mapping[Port, Port]  # From each input to the output that feeds it.
    order: Sequence[int]


def read_folder(folder: Path) -> Source:
    if not (folder / MANIFEST).is_file():
        raise ModelError(f"{folder} is a folder, but no nnpackage: it has no {MANIFEST}")
    anchor = ModelFile(memoryview(b""), folder / "nnpackage")
    names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    source = _read(Container(sorted(names), lambda name: map_file(anchor.neighbour(name)), None))
    source.companions = [folder / name for name in (MANIFEST, *source.wiring.files)]
    return source


def read_archive(file: ModelFile) -> Source:
    with unzipping(file.name):
        archive = open_archive(file.contents)
    found = [name for name in archive.namelist() if f"/{name}".endswith(f"/{MANIFEST}")]
    if not found:
        raise ModelError(f"{file.name} is a zip, but no nnpackage: it has no {MANIFEST}")
    root = min(found, key=len).removesuffix(MANIFEST)
    members = {
        member.filename.removeprefix(root): member
        for member in archive.infolist()
        if member.filename.startswith(root) and not member.filename.endswith("/")
    }

    def open_member(name: str) -> ModelFile:
        require(name in members, f"{file.name} lacks {name!r}, which its manifest names")
        with unzipping(file.name):
            contents = member_bytes(archive, members[name], file.contents)
        return ModelFile(contents, Path(file.path or "", name))

    return _read(Container(list(members), open_member, root))


def _listed(manifest: Any, key: str, kind: type[Item]) -> list[Item]:
    items = manifest.get(key, []) if isinstance(manifest, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise ModelError(f"the package's {MANIFEST} has no proper list {key!r}")
    return items


def _read(container: Container) -> Package:
    text = container.open(MANIFEST).contents[:LARGEST_MANIFEST]
    try:
        manifest = json.loads(bytes(text))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"the package's {MANIFEST} is not JSON: {error}") from None
    files = [posixpath.normpath(name) for name in _listed(manifest, "models", str)]
    require(files, f"the package's {MANIFEST} lists no model")
    # Without a boundary of its own, a package means its first model.
    files = files if "pkg-inputs" in manifest else files[:1]
    require(len(set(files)) == len(files), f"the package's {MANIFEST} lists a model twice")
    for kind in _listed(manifest, "model-types", str)[: len(files)]:
        if kind not in ("tflite", "circle"):
            raise UnsupportedError(f"the package has a model of type {kind!r}")
    models = [read_model(container.open(name)) for name in files]
    return Package(container, _wiring(manifest, files, models), models)


def _wiring(manifest: Any, files: Sequence[str], models: Sequence[Source]) -> Wiring:
    inputs, outputs = (
        {
            f"{n}:0:{k}": (n, k)
            for n, model in enumerate(models)
            for k in range(len(getattr(model, side)))
        }
        for side in ("inputs", "outputs")
    )
    if "pkg-inputs" not in manifest:
        return Wiring(files, list(inputs.values()), list(outputs.values()), {}, [0])

    def port(text: object, ports: Mapping[str, Port]) -> Port:
        if not isinstance(text, str) or text not in ports:
            raise ModelError(f"the package's {MANIFEST} names {text!r}, which no model has")
        return ports[text]

    given = [port(text, inputs) for text in _listed(manifest, "pkg-inputs", str)]
    taken = [port(text, outputs) for text in _listed(manifest, "pkg-outputs", str)]
    edges = [
        (port(text, inputs), port(edge.get("from"), outputs))
        for edge in _listed(manifest, "model-connect", dict)
        for text in _listed(edge, "to", str)
    ]
    require(
        taken and sorted([*given, *(target for target, _ in edges)]) == sorted(inputs.values()),
        f"the package's {MANIFEST} must feed every input once, and have an output",
    )
    needs = {n: [start[0] for end, start in edges if end[0] == n] for n in range(len(models))}
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise ModelError("the package's models feed each other in a cycle") from None
    return Wiring(files, given, taken, dict(edges), order)


class _Prefixed(Mapping[str, Array]):
    """A model's tensors under their names in the package, still made only when asked for."""

    def __init__(self, prefix: str, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self.names = {prefix + name: name for name in arrays}

    def __getitem__(self, name: str) -> Array:
        return self.arrays[self.names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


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
        self.parameters = self._joined([model.parameters for model in models])
        self.state = self._joined([model.state for model in models])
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

    def _joined(self, arrays: Sequence[Mapping[str, Array]]) -> Mapping[str, Array]:
        # A ChainMap lists its last mapping's keys first.
        parts: list[Any] = [_Prefixed(self.prefixes[n], arrays[n]) for n in self.wiring.order]
        return ChainMap(*reversed(parts))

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

    def calibration_values(
        self, inputs: Sequence[Value], tensors: Mapping[str, Value]
    ) -> Mapping[str, Value]:
        found = {}
        for number, arguments, _ in self._lower_each(inputs, tensors):
            prefix = self.prefixes[number]
            values = self.models[number].calibration_values(arguments, _within(prefix, tensors))
            found.update({prefix + name: value for name, value in values.items()})
        return found

    def _with_models(self, change: Callable[[FlatBufferSource, str], FlatBufferSource]) -> Source:
        changed = Package(
            self.container, self.wiring, list(map(change, self.models, self.prefixes))
        )
        changed.companions = self.companions
        return changed

    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        return self._with_models(lambda model, prefix: model.with_tensors(_within(prefix, tensors)))

    def with_ranges(self, ranges: Mapping[str, tuple[float, float]]) -> Source:
        return self._with_models(lambda model, prefix: model.with_ranges(_within(prefix, ranges)))

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        root = self.container.zip_root
        if root is None:
            for name in self.container.names:
                self._write_member(name, open_file(f"/{name}"), metadata)
            return
        with zipfile.ZipFile(open_file(""), "w") as archive:
            for name in self.container.names:
                with archive.open(zipfile.ZipInfo(root + name), "w") as member:
                    self._write_member(name, member, metadata)

    def _write_member(self, name: str, file: IO[bytes], metadata: Mapping[str, str]) -> None:
        if name not in self.wiring.files:
            file.write(self.container.open(name).contents)
            return
        number = self.wiring.files.index(name)
        write_model(self.models[number].model, file, {} if number else metadata)
