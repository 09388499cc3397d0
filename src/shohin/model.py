"""Loading a model and running it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from shohin import checking
from shohin.compiler.client import Compiler
from shohin.compiler.identity import ModelLike
from shohin.compiler.requests import Infer
from shohin.errors import InputError
from shohin.runtime import limits
from shohin.runtime.abi import CALL_COUNTER
from shohin.runtime.pool import thread_count
from shohin.runtime.program import Program
from shohin.runtime.workspace import Executable, StepTime, Workspace
from shohin.specs import Array, Shape, TensorSpec

__all__ = ["Model", "load"]

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array
_KEPT_PROGRAMS = 32  # For the shapes used last; the others are in the cache folder.


class Model:
    """A loaded model. Make one with `load`. Calls from several threads take turns."""

    def __init__(self, model: ModelLike, threads: int | None = None) -> None:
        self._workspace = Workspace(thread_count(threads))
        self._compiler = Compiler(model)
        self._description = self._compiler.description
        self._programs: dict[tuple[Any, ...], Executable] = {}
        self._output_names = [spec.name for spec in self._description.outputs]
        self._only_input = self._description.inputs[0].name if self._description.inputs else ""
        self._usual: Executable | None = None  # The last program, if it needs only its one input.
        self._calls = 0
        self._key: Array | None = None
        self.reset_state()
        if self._description.training and self._description.training.untrained:
            import logging

            logging.getLogger("shohin").warning(
                "the model has no saved weights, so it runs with its initialisers' values"
            )

    @property
    def inputs(self) -> list[TensorSpec]:
        return list(self._description.inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list(self._description.outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._description.metadata)

    def reset_state(self) -> None:
        """Put the tensors that persist between calls back as they were when the model loaded."""
        with self._workspace.lock:
            for name, stored in self._description.state.items():
                first = self._compiler.first_answer.weights[stored]
                np.asarray(self._workspace.variable(name, first.size))[:] = np.asarray(first)

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """The outputs by name, in the model's order, for inputs by name, in order, or just one.

        The first call with each new shape compiles, or loads from the cache.
        """
        only = inputs.get(self._only_input) if type(inputs) is dict and len(inputs) == 1 else inputs
        with self._workspace.lock:
            executable = self._usual
            # The same call as last time is kept cheap: a tiny model runs in a few microseconds.
            if (
                executable is not None
                and type(only) is np.ndarray
                and only.shape == (port := executable.inputs[0]).shape
                and only.dtype == port.dtype
            ):
                port[...] = only
            else:
                executable = self._ready(*self._checked(inputs))
            executable.run()
            if len(outputs := executable.outputs) == 1:
                return {self._output_names[0]: outputs[0].copy()}
            return dict(zip(self._output_names, map(np.ndarray.copy, outputs), strict=True))

    def profile(self, inputs: Inputs, repeats: int = 10) -> list[StepTime]:
        """Each kernel's median time over `repeats` calls, in running order."""
        if repeats < 1:
            raise InputError(f"repeats must be at least 1, not {repeats}")
        arrays, optional = self._checked(inputs)
        runs: dict[Executable, list[list[float]]] = {}
        with self._workspace.lock:
            for _ in range(repeats):
                executable = self._ready(arrays, optional)
                runs.setdefault(executable, []).append(executable.run_timed())
        return executable.step_times(runs[executable])

    def _checked(self, inputs: Inputs) -> tuple[list[Array], tuple[TensorSpec, ...]]:
        specs, optional = self._description.inputs, self._description.optional
        named = checking.by_name(inputs, specs, optional)
        given = tuple(spec for spec in optional if spec.name in named)
        return [checking.with_type(spec, named[spec.name]) for spec in (*specs, *given)], given

    def _ready(self, arrays: list[Array], optional: tuple[TensorSpec, ...]) -> Executable:
        """The program for these inputs, filled with them."""
        shapes = tuple(array.shape for array in arrays)
        answers: tuple[tuple[Shape, str, bytes], ...] = ()
        self._calls += 1
        while True:
            key = shapes, optional, answers
            executable = self._programs.pop(key, None) or self._load(*key)
            self._programs[key] = executable
            if self._key is not None:
                self._key[...] = self._calls % 2**32
            for port, array in zip(executable.inputs, arrays, strict=True):
                port[...] = array
            if not executable.program.notes["asks"]:
                plain = len(arrays) == 1 and not (optional or answers) and self._key is None
                self._usual = executable if plain else None
                return executable
            executable.run()
            (answer,) = executable.outputs
            answers += ((answer.shape, answer.dtype.name, answer.tobytes()),)

    def _load(
        self,
        shapes: tuple[Shape, ...],
        optional: tuple[TensorSpec, ...],
        answers: tuple[tuple[Shape, str, bytes], ...],
    ) -> Executable:
        count = len(self._description.inputs)
        for spec, shape in zip((*self._description.inputs, *optional), shapes, strict=True):
            checking.check_shape(spec, shape)
        replaced = tuple(zip((spec.name for spec in optional), shapes[count:], strict=True))
        answer = self._compiler.ask(
            Infer(shapes[:count], self._workspace.threads, replaced, answers)
        )
        assert answer.program is not None
        if len(self._programs) >= _KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        limits.require(_needed_bytes(answer.program), "the model")
        executable = Executable(answer.program, answer.weights, self._workspace)
        if CALL_COUNTER in self._workspace.variables:
            self._key = self._workspace.variables[CALL_COUNTER].array((), np.dtype(np.uint32))
        return executable


def _needed_bytes(program: Program) -> int:
    """The least that a call takes. Frozen weights do not count: the system can drop their pages."""
    variables = sum(region.bytes for region in program.regions if region.is_variable)
    ports = (*program.inputs, *program.outputs)  # The caller holds a copy of each.
    return program.arena_bytes + variables + sum(port.bytes for port in ports)


def load(model: ModelLike, threads: int | None = None) -> Model:
    """Load a model from its path or its bytes. By default it runs on all the cores it may use."""
    return Model(model, threads)
