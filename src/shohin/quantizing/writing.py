"""The three models that quantising writes: to measure, to keep, and to find what is to blame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.formats.quantizable import Grid, Role, Step, Stored, Writer
from shohin.formats.source import Source
from shohin.quantizing.assignment import Assignment
from shohin.quantizing.measuring import Measurements
from shohin.quantizing.weights import balanced, rounded_layer, rounded_table
from shohin.specs import Array


def _floats(step: Step) -> list[Stored]:
    bias = None if step.product is None else step.product.bias
    return [Stored(each.array, bias) for each in step.weights]


def float_model(assignment: Assignment, revealed: Sequence[str]) -> Source:
    writer = assignment.network.writer()
    for step in assignment.network.steps:
        writer.add(step, step.inputs, step.outputs, _floats(step))
    return writer.finish(revealed)


@dataclass(frozen=True)
class Recipe:
    """One way to quantise a model."""

    assignment: Assignment
    measured: Measurements
    grids: Mapping[str, Grid]
    factors: Mapping[str, Array]  # What the channels of some tensors are multiplied by.

    def _is_rounded(self, step: Step) -> bool:
        has_tables = bool(step.weights) and step not in self.assignment.kept_float
        return has_tables or step in self.assignment.integer

    def _balanced(self, layer: Step) -> Stored:
        (x,), (y,) = layer.inputs, layer.outputs
        after = self.factors.get(y) if y in self.assignment.born_rounded else None
        return balanced(layer, self.factors.get(x), after)

    def _rounded(self, step: Step) -> list[Stored]:
        if step.role != Role.LAYER:
            return [rounded_table(each) for each in step.weights]
        (x,), (y,) = step.inputs, step.outputs
        channels, factors = self.measured.channels[step], np.ravel(self.factors.get(x, 1))
        means, peaks = channels.means * factors, channels.peaks.max(0) * factors
        result = self.grids[y] if y in self.assignment.born_rounded else None
        return [rounded_layer(step, self._balanced(step), means, peaks, self.grids[x], result)]

    def _add_rounded(
        self, writer: Writer, step: Step, outputs: Sequence[str], rounded: dict[str, str]
    ) -> None:
        """`rounded` has the name of each tensor's 8-bit version, and gains those that are made."""
        inputs, born = step.inputs, self.assignment.born_rounded
        if step in self.assignment.integer:
            for name in step.inputs:
                if name not in rounded:
                    rounded[name] = writer.new_tensor(name, self.grids[name])
                    factors = None if name in born else self.factors.get(name)
                    writer.quantize(name, rounded[name], factors)
            inputs = tuple(rounded[name] for name in step.inputs)
        made = {
            name: writer.new_tensor(name, self.grids[name]) for name in step.outputs if name in born
        }
        pairs = list(zip(step.outputs, outputs, strict=True))
        writer.add(
            step, inputs, [made.get(name, real) for name, real in pairs], self._rounded(step)
        )
        for name, real in pairs:
            if name in made:
                writer.dequantize(made[name], real)  # The writer drops those that nothing reads.
        rounded.update(made)

    def model(self) -> Source:
        writer = self.assignment.network.writer()
        rounded: dict[str, str] = {}
        for step in self.assignment.network.steps:
            if self._is_rounded(step):
                self._add_rounded(writer, step, step.outputs, rounded)
            else:
                writer.add(step, step.inputs, step.outputs, _floats(step))
        return writer.finish()

    def switched_model(self) -> tuple[Source, list[Step]]:
        """A float model, and the step that each of its further inputs turns to 8 bits."""
        writer, switched = self.assignment.network.writer(), []
        for step in self.assignment.network.steps:
            if not self._is_rounded(step) or step.role == Role.MOVING:
                writer.add(step, step.inputs, step.outputs, _floats(step))
                continue
            inexact, exact = ([writer.new_tensor(name) for name in step.outputs] for _ in range(2))
            self._add_rounded(writer, step, inexact, {})
            stored = _floats(step)
            if step.role == Role.LAYER:
                (x,), (y,), born = step.inputs, step.outputs, self.assignment.born_rounded
                stored = [
                    balanced(step, *(self.factors.get(n) if n in born else None for n in (x, y)))
                ]
            writer.add(step, step.inputs, exact, stored)
            for names in zip(inexact, exact, step.outputs, strict=True):
                writer.choose(*names)
                switched.append(step)
        return writer.finish(), switched
