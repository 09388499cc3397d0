"""A model's forward pass, for an export."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from shohin import checking
from shohin.backend.codegen.target import Target
from shohin.compiler.bundles import Description
from shohin.compiler.client import compile
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Inference
from shohin.deploy.layout import Deployment, Entry
from shohin.deploy.ranges import FreeExtent, ranges_for
from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array, Shape, TensorSpec, settled

Ranged: TypeAlias = tuple[int | range, ...]  # A shape, some of whose extents C gives at the call.


def by_input(given: Mapping[str, Any], specs: Sequence[TensorSpec]) -> dict[str, Any]:
    """Some of the inputs' settings, under their own names in place of aliases."""
    names = {name: spec.name for spec in specs for name in (*spec.aliases, spec.name)}
    for name in given:
        if name not in names:
            listed = ", ".join(repr(spec.name) for spec in specs)
            raise InputError(f"the model has no input {name!r}: expected {listed}")
    return {names[name]: setting for name, setting in given.items()}


def fixed_shape(spec: TensorSpec, given: Shape | None) -> Shape:
    if given is not None:
        checking.check_shape(spec, given)
        return given
    # A free batch, as nearly every TFLite file has, is 1. A lone free axis may be no batch.
    if (fixed := settled(spec.shape)) is None or (len(fixed) == 1 and fixed != spec.shape):
        raise InputError(f"input {spec} has free dimensions, so compiling needs its --shape")
    return fixed


def _free_extents(specs: Sequence[TensorSpec], shapes: Sequence[Ranged]) -> list[FreeExtent]:
    """Dimensions of different inputs are one extent if they have the same name and range."""
    found: dict[object, FreeExtent] = {}
    symbols = itertools.count()
    for spec, shape in zip(specs, shapes, strict=True):
        stated = spec.shape or (None,) * len(shape)
        for axis, (name, values) in enumerate(zip(stated, shape, strict=True)):
            if not isinstance(values, range):
                continue
            if isinstance(name, int):
                raise InputError(f"dimension {axis} of input {spec} is fixed, so it takes no range")
            key = (name, values) if name and stated.count(name) == 1 else (spec.name, axis)
            description, earlier = f"dimension {axis} of {spec.name}", found.get(key)
            description = f"{earlier.description} and {description}" if earlier else description
            shared = earlier.symbols if earlier else ()
            found[key] = FreeExtent(description, values, (*shared, next(symbols)))
    return list(found.values())


def _largest(shape: Ranged) -> Shape:
    return tuple(each[-1] if isinstance(each, range) else each for each in shape)


def _constant_input(spec: TensorSpec, contents: Any) -> Array:
    array = checking.with_type(spec, contents)
    if array.size == 1 and spec.shape is not None:
        array = array.reshape([1] * len(spec.shape))
    checking.check_shape(spec, array.shape)
    return array


def initial_state(description: Description) -> dict[str, Array]:
    """The variables that do not start as zeros."""
    state = description.state.items()
    return {name: np.asarray(first) for name, first in state if not isinstance(first, int)}


def deploy_inference(
    model: ModelHandle,
    description: Description,
    target: Target,
    threads: int,
    shapes: Mapping[str, Ranged],
    constants: Mapping[str, Any],
) -> Deployment:
    """Inputs that have `constants` are built in, as are the file's defaults for optional ones."""
    specs = {spec.name: spec for spec in (*description.inputs, *description.optional)}
    shapes = by_input(shapes, description.inputs)
    fixed = {
        name: _constant_input(specs[name], contents)
        for name, contents in by_input(constants, list(specs.values())).items()
    }
    if both := sorted(shapes.keys() & fixed.keys()):
        raise InputError(f"input {both[0]!r} is a constant, so it takes no --shape")
    if description.growing:
        name = description.growing[0].name
        raise UnsupportedError(f"the variable {name!r} changes its shape, which an export's cannot")
    ranged: list[Ranged] = []
    for spec in description.inputs:
        given = fixed[spec.name].shape if spec.name in fixed else shapes.get(spec.name)
        largest = fixed_shape(spec, None if given is None else _largest(given))
        ranged.append(largest if given is None else given)
    extents = _free_extents(description.inputs, ranged)
    job = Inference(
        tuple(tuple(None if isinstance(n, range) else n for n in shape) for shape in ranged),
        symbols=tuple(n[-1] for shape in ranged for n in shape if isinstance(n, range)),
        fixes_one_row=False,
        constants=tuple((name, (a.shape, a.dtype.name, a.tobytes())) for name, a in fixed.items()),
        threads=threads,
    )
    bundle = compile(model, job, target)
    if bundle.fixing is not None:
        # If the largest shape does not fit the model at all, this says so in numbers.
        compile(model, replace(job, shapes=tuple(map(_largest, ranged)), symbols=()), target)
        raise UnsupportedError(f"{bundle.fixing.reason}, so --shape cannot give that a range")
    if bundle.asks:
        raise UnsupportedError(
            f"{bundle.asks}, and an export's shapes follow from its inputs'; if an input's "
            "value settles it, give that with --constant NAME=VALUE"
        )
    free = [spec for spec in description.inputs if spec.name not in fixed]
    run = Entry(bundle.programs["run"], free, description.outputs)
    ranges = run.program.sizing and ranges_for(run.program.sizing, extents)
    return Deployment(target, run, initial=initial_state(description), ranges=ranges)
