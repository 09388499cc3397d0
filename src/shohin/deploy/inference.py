"""Compiles a model's forward pass for an export."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shohin import checking, ops
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.assembly import assemble, raw_bytes
from shohin.compiler.inference import forward_graph
from shohin.compiler.pipeline import plan_graph
from shohin.deploy.layout import Deployment, Entry
from shohin.errors import InputError, UnsupportedError
from shohin.formats.source import Source
from shohin.ir.core import Value
from shohin.ir.graphs import Graph
from shohin.ir.staging import ValueNeeded
from shohin.runtime.cache import digest
from shohin.runtime.program import Program
from shohin.specs import Array, Shape, TensorSpec


@dataclass
class Builder:
    """Makes programs for one machine. They share one copy of each constant."""

    machine: Machine
    constants: dict[str, memoryview] = field(default_factory=dict)

    def save(self, array: Array) -> str:
        contents = raw_bytes(array)
        name = digest(contents)
        self.constants[name] = contents
        return name

    def program(self, graph: Graph, winograd: bool = True) -> Program:
        return assemble(plan_graph(graph, self.machine, winograd), self.save)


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


def _constant_input(spec: TensorSpec, contents: Any) -> Value:
    array = checking.with_type(spec, contents)
    if array.size == 1 and spec.shape is not None:
        array = array.reshape([1] * len(spec.shape))
    checking.check_shape(spec, array.shape)
    return ops.constant(array)


def exported_graph(source: Source, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Graph:
    try:
        return forward_graph(source, inputs, tensors)
    except ValueNeeded as needed:
        raise UnsupportedError(
            f"{needed}, and an export has fixed shapes; if an input's value settles it, "
            "give that with --constant NAME=VALUE"
        ) from None


def deploy_inference(
    source: Source, machine: Machine, shapes: Mapping[str, Shape], constants: Mapping[str, Any]
) -> Deployment:
    """Inputs that have `constants` are built in, as are the file's defaults for optional ones."""
    specs = {spec.name: spec for spec in (*source.inputs, *source.optional)}
    shapes = by_input(shapes, source.inputs)
    fixed = {
        name: _constant_input(specs[name], contents)
        for name, contents in by_input(constants, list(specs.values())).items()
    }
    if both := sorted(shapes.keys() & fixed.keys()):
        raise InputError(f"input {both[0]!r} is a constant, so it takes no --shape")
    free = [spec for spec in source.inputs if spec.name not in fixed]
    inputs = [
        fixed.pop(spec.name)
        if spec.name in fixed
        else ops.argument(fixed_shape(spec, shapes.get(spec.name)), spec.dtype, spec.name)
        for spec in source.inputs
    ]
    builder = Builder(machine)
    run = Entry(builder.program(exported_graph(source, inputs, fixed)), free, source.outputs)
    return Deployment(machine.target, builder.constants, run, initial=source.state)
