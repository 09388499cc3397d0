"""Loading a model and running it."""

from __future__ import annotations

import itertools
import logging
import os
import queue
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

from shohin import checking
from shohin.boundary import Crossing
from shohin.compiler.bundles import InferenceBundle
from shohin.compiler.client import described
from shohin.compiler.identity import ModelHandle, ModelLike
from shohin.compiler.jobs import Budget, Contents, Inference
from shohin.compiler.precision import checked_precision
from shohin.compiler.variants import KEPT_JOBS, Variants, continued, free_extents, outline
from shohin.errors import InputError, ModelError
from shohin.runtime import abi, limits
from shohin.runtime.free import FreeExecutable, Unsuited
from shohin.runtime.pool import thread_count
from shohin.runtime.program import Program
from shohin.runtime.workspace import Executable, StepTime, Workspace
from shohin.specs import Array, Loading, Shape, TensorSpec

__all__ = ["Model", "load"]

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | Array
Key = TypeVar("Key")
Item = TypeVar("Item")
# What leads a call to a program: its shapes, its optional inputs, and its answers so far.
_Route: TypeAlias = tuple[tuple[Shape, ...], tuple[TensorSpec, ...], tuple[Contents, ...]]
_models: weakref.WeakSet[Model] = weakref.WeakSet()


def _keep(recent: dict[Key, Item], key: Key, item: Item) -> Item:
    if len(recent) >= KEPT_JOBS:
        del recent[next(iter(recent))]
    recent[key] = item
    return item


class _Caller:
    """What one running call has to itself: a workspace, with the programs bound to it."""

    def __init__(self, threads: int) -> None:
        self.workspace = Workspace(threads)
        self.programs: dict[Program, Executable] = {}  # The one used last is last.
        self.choices: dict[_Route | None, tuple[Inference, InferenceBundle]] = {}
        self.usual: Executable | None = None  # The last program, if it needs only its one input.

    def load(self, bundle: InferenceBundle, symbols: tuple[int, ...]) -> Executable:
        program, needs = bundle.programs["run"], bundle.footprint
        executable = self.programs.pop(program, None)
        if executable is None and program.sizing:
            executable = FreeExecutable(program, self.workspace)
        elif executable is None:
            # The caller holds a copy of each port. The system can drop the pages of frozen weights.
            ports = sum(port.bytes for port in (*program.inputs, *program.outputs))
            limits.require(needs.arena + needs.weights - needs.frozen + ports, "the model")
            executable = Executable(program, self.workspace)
        _keep(self.programs, program, executable).lay_out(symbols)
        return executable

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
        self._variants = Variants(handle, budget)
        self._grown: list[Array] = []  # The state whose shape changes, once it is assigned.
        self._output_names = [spec.name for spec in self._description.outputs]
        self._only_input = self._description.inputs[0].name if self._description.inputs else ""
        self._checks_nodes = os.environ.get("SHOHIN_CHECK_NODES", "0") not in ("", "0")
        self._calls = itertools.count(1)
        self._entropy = int.from_bytes(os.urandom(4))
        self._first = _Caller(self._threads)  # It has the state, if there is any.
        self._open_turns()
        _models.add(self)
        self.reset_state()
        if (own := self._description.training) and own.untrained:
            if own.misspelling:
                raise ModelError(own.misspelling)
            logging.getLogger("shohin").warning(
                "the model has no saved weights%s, so it runs with its initialisers' values",
                "".join(f" in {path!r}" for path in own.save_paths[:1]),
            )

    def _open_turns(self) -> None:
        """A call takes a turn and an idle caller. More calls than cores would only take memory."""
        alone = self._description.state or self._description.growing or self._budget
        self._turns: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(1 if alone else max(len(os.sched_getaffinity(0)), 2)):
            self._turns.put(None)
        self._idle = [self._first]

    @property
    def inputs(self) -> list[TensorSpec]:
        return list((self._description.boundary or self._description).inputs)

    @property
    def outputs(self) -> list[TensorSpec]:
        return list((self._description.boundary or self._description).outputs)

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._description.metadata)

    def reset_state(self) -> None:
        """Put the tensors that persist between calls back as they were when the model loaded."""
        self._turns.get()
        try:
            self._first.workspace.start_variables(self._description.state)
            self._grown = []
        finally:
            self._turns.put(None)

    def run(self, inputs: Inputs) -> dict[str, Array]:
        """The outputs by name, in the model's order, for inputs by name, in order, or just one.

        The first call compiles, or loads from the cache. Other shapes then seldom need to.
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
            elif self._description.boundary:
                return self._run_across(caller, Crossing(self._description.boundary), inputs)
            else:
                return dict(zip(self._output_names, self._call(caller, inputs), strict=True))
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
        if self._description.boundary:
            inputs = Crossing(self._description.boundary).arrays(inputs, self._description.optional)
        runs: list[tuple[Executable, list[float]]] = []
        caller = self._take()
        try:
            for _ in range(repeats):
                self._call(caller, inputs, lambda each: runs.append((each, each.run_timed())))
            last = runs[-1][0]
            return last.step_times([seconds for each, seconds in runs if each is last])
        finally:
            self._idle.append(caller)
            self._turns.put(None)

    def _run_across(self, caller: _Caller, crossing: Crossing, inputs: Inputs) -> dict[str, Any]:
        """`run`, for a model that takes or gives strings, sequences or maps."""
        results = self._call(caller, crossing.arrays(inputs, self._description.optional))
        caller.usual = None
        return crossing.outputs(dict(zip(self._output_names, results, strict=True)))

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
        arrays = [checking.with_type(spec, named[spec.name]) for spec in (*specs, *given)]
        if self._grown:
            given += self._description.growing
            arrays += self._grown
        return arrays, given

    def _call(
        self, caller: _Caller, inputs: Inputs, run: Callable[[Executable], object] | None = None
    ) -> list[Array]:
        """The outputs. With `run`, which is given the filled program, a batch stays whole."""
        arrays, optional = self._checked(inputs)
        if self._checks_nodes and not optional:
            from shohin.compiler.verifying import verify_call

            verify_call(self._handle, arrays, self._threads)
        caller.usual, call = None, next(self._calls)
        route: _Route | None = (tuple(array.shape for array in arrays), optional, ())
        job, bundle = self._choose(caller, route)
        if run is None and bundle.most_samples and bundle.most_samples < len(arrays[0]):
            count = -(-len(arrays[0]) // bundle.most_samples)
            parts = zip(*(np.array_split(array, count) for array in arrays), strict=True)
            columns = zip(*(self._call(caller, part) for part in parts), strict=True)
            return list(map(np.concatenate, columns))
        for attempt in itertools.count(1):
            executable = caller.load(bundle, job.symbols[: job.free_count] if job.symbols else ())
            is_random = caller.seed(call, self._entropy)
            for port, array in zip(executable.inputs, arrays, strict=True):
                port[...] = array
            runner = run if run and not (bundle.asks or bundle.is_unfinished) else Executable.run
            try:
                runner(executable)
                found = executable.symbols if bundle.is_unfinished else None
            except Unsuited as unsuited:
                found = unsuited.symbols
            if found is not None:
                job, bundle = self._variants.find(continued(job, found, attempt))
                route = None
            elif bundle.asks:
                (answer,) = executable.outputs
                contents = answer.shape, answer.dtype.name, answer.tobytes()
                route = route and (*route[:2], (*route[2], contents))
                job, bundle = self._choose(caller, route, job, contents)
            else:
                break
        is_plain = attempt == len(arrays) == 1 and not (optional or is_random or executable.pauses)
        outputs = list(map(np.ndarray.copy, executable.outputs))
        count = len(self._output_names)
        self._grown = outputs[count:]
        caller.usual = executable if is_plain and not (self._grown or self._checks_nodes) else None
        return outputs[:count]

    def _choose(
        self, caller: _Caller, route: _Route | None, job: Inference | None = None, *answer: Contents
    ) -> tuple[Inference, InferenceBundle]:
        """The program that a call starts with or, given its job so far, that follows an answer."""
        if route in caller.choices:
            return caller.choices[route]
        if job is None:
            assert route is not None
            job = self._first_job(*route[:2])
        choice = self._variants.find(replace(job, answers=(*job.answers, *answer)))
        sizing = choice[1].programs["run"].sizing
        if route is not None and (sizing is None or sizing.symbols == choice[0].free_count):
            _keep(caller.choices, route, choice)
        return choice

    def _first_job(self, shapes: Sequence[Shape], optional: Sequence[TensorSpec]) -> Inference:
        """A budget is kept for one shape at a time, so under one there are no symbols."""
        specs, count = (*self._description.inputs, *optional), len(self._description.inputs)
        for spec, shape in zip(specs, shapes, strict=True):
            checking.check_shape(spec, shape)
        outlines = tuple(shapes if self._budget else map(outline, specs, shapes))
        return Inference(
            outlines[:count],
            tuple(zip((spec.name for spec in optional), outlines[count:], strict=True)),
            exact=self._budget is not None,
            symbols=free_extents(outlines, shapes),
            threads=self._threads,
        )


def _after_fork() -> None:
    for model in _models:  # The child has none of the threads that had turns.
        model._open_turns()


os.register_at_fork(after_in_child=_after_fork)


def open_model(handle: ModelHandle, threads: int | None, budget: Budget | None = None) -> Model:
    """For this package's own ways in, which read a model with more options than `load` has."""
    model = Model.__new__(Model)
    model._start(handle, threads, budget)
    return model


def compile_ahead(model: Model, shapes: Sequence[Shape]) -> None:
    """Have the program for such inputs in the cache, without running it."""
    model._variants.find(model._first_job(shapes, ()))


def load(
    model: ModelLike,
    threads: int | None = None,
    precision: str = "float32",
    signature: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Load a model from its path or its bytes. By default it runs on all the cores it may use.

    With `precision="bfloat16"`, products take bfloat16 operands and are summed in float32, where
    the processor has such instructions. `signature` picks one of a TFLite file's, whose names the
    inputs and outputs then have. `adapter` is what `Trainer.export_adapter` wrote for this model.
    """
    adapter_path = None if adapter is None else Path(adapter).absolute()
    loading = Loading(checked_precision(precision), signature, adapter=adapter_path)
    return open_model(ModelHandle(model, loading), threads)
