"""A model's forward pass, for an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shohin import checking
from shohin.backend.codegen.target import Target
from shohin.compiler.bundles import Description
from shohin.compiler.client import compile
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Inference
from shohin.deploy.layout import Deployment, Entry
from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array, Shape, TensorSpec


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
    stated = spec.shape
    if stated is not None and len(stated) > 1 and not isinstance(stated[0], int):
        stated = (1, *stated[1:])  # A free batch, as nearly every TFLite file has.
    fixed = tuple(extent for extent in stated or () if isinstance(extent, int))
    if fixed != stated:
        raise InputError(f"input {spec} has free dimensions, so compiling needs its --shape")
    return fixed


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
    shapes: Mapping[str, Shape],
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
    job = Inference(
        tuple(
            fixed[spec.name].shape
            if spec.name in fixed
            else fixed_shape(spec, shapes.get(spec.name))
            for spec in description.inputs
        ),
        constants=tuple((name, (a.shape, a.dtype.name, a.tobytes())) for name, a in fixed.items()),
        threads=threads,
    )
    bundle = compile(model, job, target)
    if bundle.asks:
        raise UnsupportedError(
            f"{bundle.asks}, and an export has fixed shapes; if an input's value settles it, "
            "give that with --constant NAME=VALUE"
        )
    free = [spec for spec in description.inputs if spec.name not in fixed]
    run = Entry(bundle.programs["run"], free, description.outputs)
    return Deployment(target, run, initial=initial_state(description))
