"""A model's boundary and metadata, in a form that can be cached."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from shohin.compiler.identity import ModelHandle
from shohin.specs import Quantization, TensorSpec, TrainingSettings, dtype_named


def spec_facts(specs: Sequence[TensorSpec]) -> list[dict[str, Any]]:
    return [asdict(spec) | {"dtype": spec.dtype.name} for spec in specs]


def _frozen(facts: Any) -> Any:
    """JSON turns tuples into lists."""
    if isinstance(facts, list | tuple):
        return tuple(map(_frozen, facts))
    return {key: _frozen(each) for key, each in facts.items()} if isinstance(facts, dict) else facts


def specs_from(facts: Sequence[Mapping[str, Any]]) -> tuple[TensorSpec, ...]:
    specs = []
    for each in _frozen(facts):
        quantization = each["quantization"] and Quantization(**each["quantization"])
        changed = {"dtype": dtype_named(each["dtype"]), "quantization": quantization}
        specs.append(TensorSpec(**each | changed))
    return tuple(specs)


class Description:
    def __init__(self, handle: ModelHandle, facts: Mapping[str, Any]) -> None:
        self.format: str = facts["format"]
        self.inputs = specs_from(facts["inputs"])
        self.outputs = specs_from(facts["outputs"])
        self.optional = specs_from(facts["optional"])  # Inputs that the file has a default for.
        self.operators: dict[str, int] = facts["operators"]
        self.metadata: dict[str, str] = facts["metadata"]
        self.parameters: dict[str, tuple[int, ...]] = _frozen(facts["parameters"])
        self.state: dict[str, str] = facts["state"]  # Each one's first contents, among the weights.
        self.training = facts["training"] and TrainingSettings(**_frozen(facts["training"]))
        self.classes: int | None = facts["classes"]
        self._handle = handle
        self._companions = [path for path, found in facts["companions"].items() if found]

    def digest(self) -> str:
        """A hash of the model's contents, read a little at a time."""
        hasher = hashlib.sha256()
        for piece in self._handle.pieces():
            hasher.update(piece)
        for path in self._companions:
            with open(path, "rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        return hasher.hexdigest()
