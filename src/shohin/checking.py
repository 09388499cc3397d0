"""Checks what callers pass against a model's inputs, before any generated code sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shohin.errors import InputError
from shohin.specs import Array, Shape, TensorSpec, format_shape


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(repr(spec.name) for spec in specs) or "none"


def by_name(
    given: Any, specs: Sequence[TensorSpec], optional: Sequence[TensorSpec] = ()
) -> dict[str, Any]:
    """The caller's mapping, list or single array, under the inputs' own names."""
    if not isinstance(given, Mapping):
        many = isinstance(given, list | tuple)
        # For a model of one input, nested lists of numbers are that input.
        if many and len(specs) == 1 and not any(hasattr(each, "shape") for each in given):
            many = not given
        values = list(given) if many else [given]
        if len(values) != len(specs):
            raise InputError(
                f"expected {len(specs)} inputs ({_listed(specs)}), found {len(values)}"
            )
        return {spec.name: value for spec, value in zip(specs, values, strict=True)}
    names = {alias: spec.name for spec in specs for alias in spec.aliases}
    names |= {spec.name: spec.name for spec in (*specs, *optional)}
    named = {}
    for name, value in given.items():
        if name not in names:
            raise InputError(f"the model has no input {name!r}: expected {_listed(specs)}")
        if names[name] in named:
            raise InputError(f"input {names[name]!r} is given twice, under different names")
        named[names[name]] = value
    if missing := [spec for spec in specs if spec.name not in named]:
        raise InputError(f"no value for input {_listed(missing)}: expected {_listed(specs)}")
    return named


def with_type(spec: TensorSpec, value: Any) -> Array:
    """Floats convert to other floats and integers to other integers, if their values fit."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {spec.name!r} is not an array: {error}") from None
    if array.dtype == spec.dtype:
        return array
    kinds = [
        "float" if "float" in name else "int" if "int" in name else name
        for name in (array.dtype.name, spec.dtype.name)
    ]
    complaint = f"input {spec.name!r} has type {array.dtype.name}: expected {spec.dtype.name}"
    plain_numbers = not hasattr(value, "dtype") and kinds == ["int", "float"]
    if kinds[0] != kinds[1] and not plain_numbers:
        raise InputError(complaint + (", as raw quantised values" if spec.quantization else ""))
    with np.errstate(all="ignore"):
        converted = array.astype(spec.dtype)
        floats = kinds[1] == "float"
        fits = np.isfinite(converted) == np.isfinite(array) if floats else converted == array
    if not np.all(fits):
        raise InputError(f"{complaint}, which cannot hold its values")
    return converted


def fits_shape(spec: TensorSpec, shape: Shape, any_batch: bool = False) -> bool:
    if spec.shape is None:
        return True
    pairs = list(zip(spec.shape, shape, strict=False))[any_batch:]
    return len(spec.shape) == len(shape) and all(a == b for a, b in pairs if isinstance(a, int))


def check_shape(spec: TensorSpec, shape: Shape, any_batch: bool = False) -> None:
    if fits_shape(spec, shape, any_batch):
        return
    assert spec.shape is not None
    hint = ""
    if fits_shape(spec, (1, *shape), True):
        hint = "; add a batch axis in front"
    elif len(shape) > 2 and fits_shape(spec, (shape[0], shape[-1], *shape[1:-1]), any_batch):
        hint = "; the channels go second, not last"
    elif len(shape) > 2 and fits_shape(spec, (shape[0], *shape[2:], shape[1]), any_batch):
        hint = "; the channels go last, not second"
    expected = format_shape(("batch", *spec.shape[1:]) if any_batch and spec.shape else spec.shape)
    raise InputError(f"input {spec.name!r} has shape {list(shape)}: expected {expected}{hint}")
