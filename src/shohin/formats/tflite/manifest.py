"""An nnpackage's manifest: which models it has, and how they feed each other."""

from __future__ import annotations

import graphlib
import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.source import Source
from shohin.formats.tflite import MANIFEST
from shohin.ir.shapes import require

Item = TypeVar("Item")
Port = tuple[int, int]  # A model's number, and a position among its inputs or outputs.
LARGEST_MANIFEST = 2**20


@dataclass(frozen=True)
class Wiring:
    files: Sequence[str]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    connections: Mapping[Port, Port]  # From each input to the output that feeds it.
    order: Sequence[int]


def _listed(table: Any, key: str, kind: type[Item]) -> list[Item]:
    items = table.get(key, []) if isinstance(table, dict) else None
    if not isinstance(items, list) or not all(isinstance(item, kind) for item in items):
        raise ModelError(f"{MANIFEST} needs a list under the key {key!r}")
    return items


def _ports(counts: Sequence[int]) -> dict[str, Port]:
    """Every port, under the name that a manifest uses: model:subgraph:position."""
    return {f"{n}:0:{k}": (n, k) for n, count in enumerate(counts) for k in range(count)}


def _port(name: object, ports: Mapping[str, Port]) -> Port:
    if not isinstance(name, str) or name not in ports:
        raise ModelError(f"{MANIFEST} names {name!r}, which no model has")
    return ports[name]


class Manifest:
    def __init__(self, contents: memoryview) -> None:
        require(len(contents) <= LARGEST_MANIFEST, f"{MANIFEST} is over {LARGEST_MANIFEST} bytes")
        try:
            self.table = json.loads(bytes(contents))
        except (ValueError, RecursionError) as error:
            raise ModelError(f"{MANIFEST} is not JSON: {error}") from None
        files = [posixpath.normpath(name) for name in _listed(self.table, "models", str)]
        require(files, f"{MANIFEST} lists no model")
        # A package that lists no inputs and outputs of its own runs its first model.
        self.has_boundary = "pkg-inputs" in self.table
        self.files = files if self.has_boundary else files[:1]
        require(len(set(self.files)) == len(self.files), f"{MANIFEST} lists a model twice")
        for kind in _listed(self.table, "model-types", str)[: len(self.files)]:
            if kind not in ("tflite", "circle"):
                raise UnsupportedError(f"the package has a model of type {kind!r}")

    def wiring(self, models: Sequence[Source]) -> Wiring:
        inputs = _ports([len(model.inputs) for model in models])
        outputs = _ports([len(model.outputs) for model in models])
        if not self.has_boundary:
            return Wiring(self.files, list(inputs.values()), list(outputs.values()), {}, [0])
        given = [_port(name, inputs) for name in _listed(self.table, "pkg-inputs", str)]
        taken = [_port(name, outputs) for name in _listed(self.table, "pkg-outputs", str)]
        edges = [
            (_port(name, inputs), _port(edge.get("from"), outputs))
            for edge in _listed(self.table, "model-connect", dict)
            for name in _listed(edge, "to", str)
        ]
        require(
            taken and sorted([*given, *(end for end, _ in edges)]) == sorted(inputs.values()),
            f"{MANIFEST} must feed every input once, and have an output",
        )
        needs: dict[int, list[int]] = {number: [] for number in range(len(models))}
        for end, start in edges:
            needs[end[0]].append(start[0])
        try:
            order = list(graphlib.TopologicalSorter(needs).static_order())
        except graphlib.CycleError:
            raise ModelError("the package's models feed each other in a cycle") from None
        return Wiring(self.files, given, taken, dict(edges), order)
