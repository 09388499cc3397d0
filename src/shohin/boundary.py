"""Sequences, optionals, maps and strings as a model's inputs and outputs.

Programs take and give only arrays of numbers, so each of these crosses in such arrays:

- A string is its position in the model's list of strings. Those that only the caller has are
  numbered on from there, for one call.
- A map is a row with a column for each key that the model knows.
- A sequence or an optional is two vectors: all its elements, end to end, and its layout. The layout
  has the number of tensors, which is -1 for an empty optional, then each one's rank and extents.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from shohin import checking
from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array, Boundary, Shape, TensorSpec

ABSENT = -1
_INT64 = np.dtype(np.int64)


def has_layout(spec: TensorSpec) -> bool:
    return bool(spec.containers) and "map" not in spec.containers


def carriers(spec: TensorSpec) -> list[TensorSpec]:
    """The arrays that an input or output crosses in."""
    dtype = _INT64 if spec.dtype.hasobject else spec.dtype
    if has_layout(spec):
        layout = TensorSpec(f"{spec.name} (layout)", (None,), _INT64)
        return [TensorSpec(spec.name, (None,), dtype), layout]
    return [TensorSpec(spec.name, (None, len(spec.keys)) if spec.keys else spec.shape, dtype)]


def shapes_in(layout: Array) -> list[Shape] | None:
    """The shapes of the tensors that a layout describes, or None for an empty optional."""
    count, *rest = layout.tolist()
    numbers = iter(rest)
    shapes = [tuple([next(numbers) for _ in range(rank)]) for rank in numbers]
    return None if count == ABSENT else shapes


def as_arrays(outputs: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Array]:
    """A model's outputs as plain arrays, to show or save: "name[key]" for each item or key."""
    arrays = {}
    for spec in specs:
        found = outputs[spec.name]
        if spec.keys:
            for key in spec.keys:
                arrays[f"{spec.name}[{key}]"] = np.array([row[key] for row in found], spec.dtype)
        elif isinstance(found, list):
            arrays.update((f"{spec.name}[{place}]", each) for place, each in enumerate(found))
        elif found is not None:
            arrays[spec.name] = found
    return arrays


def require_arrays(specs: Sequence[TensorSpec], user: str, strings: bool = False) -> None:
    """Refuse what is not an array of numbers, or of strings if `strings` allows those."""
    for spec in specs:
        if spec.containers or (spec.dtype.hasobject and not strings):
            raise UnsupportedError(f"{user} needs arrays of numbers, but the model has {spec}")


@lru_cache(maxsize=8)
def _numbers(strings: tuple[str, ...]) -> dict[str, int]:
    return {each: number for number, each in enumerate(strings)}


class Crossing:
    """Turns one call's inputs into arrays, and its resulting arrays into outputs."""

    def __init__(self, boundary: Boundary) -> None:
        self._boundary = boundary
        self._unknown: dict[str, int] = {}  # The caller's strings that the model does not have.

    def arrays(self, inputs: Any, optional: Sequence[TensorSpec]) -> dict[str, Any]:
        """`optional` are the plain inputs that the model has defaults for."""
        specs = self._boundary.inputs
        absent = {spec.name: None for spec in specs if spec.containers[:1] == ("optional",)}
        if isinstance(inputs, Mapping):
            inputs = {**absent, **inputs}
        elif len(specs) == 1 and specs[0].containers and isinstance(inputs, list | tuple):
            if len(inputs) != 1:
                name = specs[0].name
                raise InputError(f"give the {specs[0].containers[0]} as {{{name!r}: ...}}")
            inputs = {specs[0].name: inputs[0]}
        named = checking.by_name(inputs, specs, optional)
        for spec in specs:
            given = named[spec.name]
            if has_layout(spec):
                named[spec.name], named[carriers(spec)[1].name] = self._flattened(spec, given)
            elif spec.containers:
                named[spec.name] = _rows(spec, given)
            elif spec.dtype.hasobject:
                named[spec.name] = self._tensor(spec, given)
        return named

    def outputs(self, arrays: Mapping[str, Array]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for spec in self._boundary.outputs:
            array = arrays[spec.name]
            if spec.dtype.hasobject:
                strings = self._boundary.strings + tuple(self._unknown)
                array = np.array([strings[n] for n in array.flat], object).reshape(array.shape)
            if has_layout(spec):
                found[spec.name] = _unflattened(spec, array, arrays[carriers(spec)[1].name])
            elif spec.containers:
                found[spec.name] = [
                    dict(zip(spec.keys, row, strict=True)) for row in array.tolist()
                ]
            else:
                found[spec.name] = array
        return found

    def _tensor(self, spec: TensorSpec, given: Any) -> Array:
        if not spec.dtype.hasobject:
            return checking.with_type(spec, given)
        array = np.asarray(given, object)
        return np.array(self._numbered(spec, array.flat), _INT64).reshape(array.shape)

    def _numbered(self, spec: TensorSpec, strings: Iterable[Any]) -> list[int]:
        known, unknown, found = _numbers(self._boundary.strings), self._unknown, []
        for each in strings:
            if not isinstance(each, str):
                raise InputError(f"input {spec.name!r} holds {each!r}: expected strings")
            number = known.get(each)
            if number is None:
                number = unknown.setdefault(each, len(known) + len(unknown))
            found.append(number)
        return found

    def _flattened(self, spec: TensorSpec, given: Any) -> tuple[Array, Array]:
        nothing = np.zeros(0, carriers(spec)[0].dtype)
        if given is None and spec.containers[0] == "optional":
            return nothing, np.array([ABSENT], _INT64)
        if "sequence" not in spec.containers:
            given = [given]
        elif not isinstance(given, list | tuple):
            found = type(given).__name__
            raise InputError(f"input {spec.name!r} is a sequence: expected a list, found {found}")
        tensors = [self._tensor(spec, each) for each in given]
        layout = [len(tensors)]
        for tensor in tensors:
            if "sequence" not in spec.containers:  # Exporters state one element's shape for all.
                checking.check_shape(spec, tensor.shape)
            layout += [tensor.ndim, *tensor.shape]
        return np.concatenate([nothing, *map(np.ravel, tensors)]), np.array(layout, _INT64)


def _rows(spec: TensorSpec, given: Any) -> Array:
    """One map, or a list of them. Keys that the model does not know are left out, by its rule."""
    maps = given if isinstance(given, list | tuple) else [given]
    kind = str if isinstance(spec.keys[0], str) else int | np.integer
    for each in maps:
        if not isinstance(each, Mapping) or not all(isinstance(key, kind) for key in each):
            example = spec.keys[0]
            raise InputError(f"input {spec.name!r} must be a dict with keys such as {example!r}")
    rows = [[each.get(key, 0) for key in spec.keys] for each in maps]
    return checking.with_type(replace(spec, containers=()), rows).reshape(-1, len(spec.keys))


def _unflattened(spec: TensorSpec, elements: Array, layout: Array) -> Array | list[Array] | None:
    shapes = shapes_in(layout)
    if shapes is None:
        return None
    parts = np.split(elements, np.cumsum([math.prod(shape) for shape in shapes], dtype=int))
    tensors = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=False)]
    return tensors if "sequence" in spec.containers else tensors[0]
