"""Loading a model and running it."""

from __future__ import annotations

import itertools
import logging
import os
import queue
import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from shohin import checking
from shohin.compiler.bundles import InferenceBundle
from shohin.compiler.client import compile, described
from shohin.compiler.identity import ModelHandle, ModelLike
from shohin.compiler.jobs import Budget, Contents, Inference
from shohin.compiler.precision import checked_precision
from shohin.errors import InputError
from shohin.runtime import abi, limits
from shohin.runtime.pool import thread_count
from shohin.runtime.workspace import Executable, StepTime, Workspace
from shohin.specs import Array, Loading, TensorSpec

__all__ = ["Model", "load"]

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array
_KEPT_PROGRAMS = 32  # For the shapes used last; the others are in the cache folder.
_models: weakref.WeakSet[Model] = weakref.WeakSet()


class _Caller:
    """What one running call has to itself: a workspace, with the programs bound to it."""

    def __init__(self, threads: int) -> None:
        self.workspace = Workspace(threads)
        self.programs: dict[object, tuple[Executable, str]] = {}  # The one used last is last.
        self.usual: Executable | None = None  # The last program, if it needs only its one input.

    def load(self, bundle: InferenceBundle) -> tuple[Executable, str]:
        program, needs = bundle.programs["run"], bundle.footprint
        if len(self.programs) >= _KEPT_PROGRAMS:
            del self.programs[next(iter(self.programs))]
        # The caller holds a copy of each port. The system can drop the pages of frozen weights.
        ports = sum(port.bytes for port in (*program.inputs, *program.outputs))
        limits.require(needs.arena + needs.weights - needs.frozen + ports, "the model")
        return Executable(program, self.workspace), bundle.asks

    def seed(self, call: int, entropy: int) -> bool:
        """Whether the model draws random numbers."""
        variables, random = self.workspace.variables, False
        for name, number in ((abi.CALL_COUNTER, call), (abi.ENTROPY, entropy)):
            if name in variables:
                variables[name].array((), np.dtype(np.uint32))[...], random = number % 2**32, True
        return random


class Model:
    """A loaded model. Make one with `load`.

    Calls from several threads run side by side, unless the model keeps state between its calls.
    """

    def __init__(self, model: ModelLike, threads: int | None = None) -> None:
        self._start(ModelHandle(model), threads, None)

    def _start(self, handle: ModelHandle, threads: int | None, budget: Budget | None) -> None:
        self._threads, self._budget = thread_count(threads), budget
        self._description = described(handle)
        self._handle = handle
        self._bundle = lru_cache(_KEPT_PROGRAMS)(lambda job: compile(handle, job, None, budget))
        self._output_names = [spec.name for spec in self._description.outputs]
        self._only_input = self._description.inputs[0].name if self._description.inputs else ""
        self._calls = itertools.count(1)
        self._entropy = int.from_bytes(os.urandom(4))
        self._first = _Caller(self._threads)  # It has the state, if there is any.
        self._open_turns()
        _models.add(self)
        self.reset_state()
        if self._description.training and self._description.training.untrained:
            logging.getLogger("shohin").warning(
                "the model has no saved weights, so it runs with its initialisers' values"
            )

    def _open_turns(self) -> None:
        """A call takes a turn and an idle caller. More calls than cores would only take memory."""
        alone = self._description.state or self._budget
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(1 if alone else max(len(os.sched_getaffinity(0)), 2)):
            self._turns.put(None)
        self._idle = [self._first]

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
        self._turns.get()
        try:
            self._first.workspace.start_variables(self._description.state)
        finally:
            self._turns.put(None)

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """The outputs by name, in the model's order, for inputs by name, in order, or just one.

        The first call with each new shape compiles, or loads from the cache.
        """
        only = inputs.get(self._only_input) if type(inputs) is dict and len(inputs) == 1 else inputs
        caller = self._take()
        try:
            executable = caller.usual
            # The same call as last time is kept cheap: a tiny model runs in a few microseconds.
            if (
                executable is not None
                and type(only) is np.ndarray
                and only.shape == (port := executable.inputs[0]).shape
                and only.dtype == port.dtype
            ):
                port[...] = only
            else:
                executable = self._ready(caller, *self._checked(inputs))
            executable.run()
            if len(outputs := executable.outputs) == 1:
                return {self._output_names[0]: outputs[0].copy()}
            return dict(zip(self._output_names, map(np.ndarray.copy, outputs), strict=True))
        finally:
            self._idle.append(caller)
            self._turns.put(None)

    def profile(self, inputs: Inputs, repeats: int = 10) -> list[StepTime]:
        """Each kernel's median time over `repeats` calls, in running order."""
        if repeats < 1:
            raise InputError(f"repeats must be at least 1, not {repeats}")
        arrays, optional = self._checked(inputs)
        runs: dict[Executable, list[list[float]]] = {}
        caller = self._take()
        try:
            for _ in range(repeats):
                executable = self._ready(caller, arrays, optional)
                runs.setdefault(executable, []).append(executable.run_timed())
        finally:
            self._idle.append(caller)
            self._turns.put(None)
        return executable.step_times(runs[executable])

    def _take(self) -> _Caller:
        self._turns.get()
        try:
            return self._idle.pop()
        except IndexError:
            return _Caller(self._threads)

    def _checked(self, inputs: Inputs) -> tuple[list[Array], tuple[TensorSpec, ...]]:
        specs, optional = self._description.inputs, self._description.optional
        named = checking.by_name(inputs, specs, optional)
        given = tuple(spec for spec in optional if spec.name in named)
        return [checking.with_type(spec, named[spec.name]) for spec in (*specs, *given)], given

    def _ready(
        self, caller: _Caller, arrays: list[Array], optional: tuple[TensorSpec, ...]
    ) -> Executable:
        """The program for these inputs, filled with them."""
        specs, call = self._description.inputs, next(self._calls)
        shapes = tuple(array.shape for array in arrays)
        answers: tuple[Contents, ...] = ()
        while True:
            key = shapes, optional, answers
            if (found := caller.programs.pop(key, None)) is None:
                for spec, shape in zip((*specs, *optional), shapes, strict=True):
                    checking.check_shape(spec, shape)
                others = tuple(
                    zip((spec.name for spec in optional), shapes[len(specs) :], strict=True)
                )
                job = Inference(shapes[: len(specs)], others, answers, threads=self._threads)
                found = caller.load(self._bundle(job))
            executable, asks = caller.programs[key] = found
            random = caller.seed(call, self._entropy)
            for port, array in zip(executable.inputs, arrays, strict=True):
                port[...] = array
            if not asks:
                plain = len(arrays) == 1 and not (optional or answers or random)
                caller.usual = executable if plain else None
                return executable
            executable.run()
            (answer,) = executable.outputs
            answers += ((answer.shape, answer.dtype.name, answer.tobytes()),)


def _after_fork() -> None:
    for model in _models:  # The child has none of the threads that had turns.
        model._open_turns()


os.register_at_fork(after_in_child=_after_fork)


def open_model(handle: ModelHandle, threads: int | None, budget: Budget | None = None) -> Model:
    """For this package's own ways in, which read a model with more options than `load` has."""
    model = Model.__new__(Model)
    model._start(handle, threads, budget)
    return model


def load(
    model: ModelLike,
    threads: int | None = None,
    precision: str = "float32",
    *,
    signature: str | None = None,
) -> Model:
    """Load a model from its path or its bytes. By default it runs on all the cores it may use.

    With `precision="bfloat16"`, products take bfloat16 operands and are summed in float32, where
    the processor has such instructions. `signature` picks one of a TFLite file's, whose names the
    inputs and outputs then have.
    """
    loading = Loading(checked_precision(precision), signature=signature)
    return open_model(ModelHandle(model, loading), threads)
