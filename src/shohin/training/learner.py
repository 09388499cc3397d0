"""The engine under a Trainer: it plans, compiles and runs steps on one store of weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from shohin import checking
from shohin.compiler.client import Compiler
from shohin.compiler.requests import Prepare
from shohin.errors import InputError
from shohin.runtime import memory
from shohin.runtime.pool import thread_count
from shohin.runtime.workspace import Executable, StepTime, Workspace
from shohin.sizes import MEBIBYTE
from shohin.specs import Array, Shape
from shohin.training import exporting
from shohin.training.features import Features, kept_features
from shohin.training.options import Options
from shohin.training.plan import Plan
from shohin.training.ports import Measurement, fill_inputs, fill_labels, joined, measure
from shohin.training.programs import Programs, Room, Shaped
from shohin.training.store import Store

_HEADROOM = 3 * MEBIBYTE  # For what the interpreter touches later: library pages, small arrays.


class Learner:
    """`classes` is the size of a new classifier, and `reserve` the bytes left for the data.
    `choices` are those of a checkpoint, or of the learner that this one takes over from."""

    def __init__(
        self,
        compiler: Compiler,
        options: Options,
        classes: int | None,
        reserve: int,
        choices: Mapping[str, Any] | None,
    ) -> None:
        self._compiler, self._options, self._task = compiler, options, options.task(classes)
        self._inputs, self._fixed = compiler.description.inputs, choices
        self._workspace = Workspace(thread_count(options.threads))
        folder = options.state if options.state and options.state.is_dir() else None
        self._room = Room(options.memory, memory.resident() + _HEADROOM, reserve, folder)
        self._main: Shaped | None = None
        self._made: Programs | None = None
        self._features: Features | None = None

    # The trained tensors.

    def _programs(self, shapes: tuple[Shape, ...] | None = None) -> Programs:
        if self._made is None:
            fixed = self._fixed
            orders = (
                tuple((n, tuple(order)) for n, order in fixed["orders"].items()) if fixed else None
            )
            prepared = Prepare(self._task, shapes or self._given_shapes(), orders)
            store = Store(self._workspace, self._compiler.ask(prepared))
            self._made = Programs(
                self._compiler, self._workspace, store, prepared, self._room, fixed
            )
        return self._made

    def _given_shapes(self) -> tuple[Shape, ...] | None:
        """Before any batch: the user's, if they leave no extent free but the batch's."""
        given, shapes = self._options.shapes, []
        for spec in self._inputs if given else ():
            stated = given.get(spec.name, spec.shape)
            if stated is None or not all(isinstance(extent, int) for extent in stated[1:]):
                return None
            shapes.append(tuple(extent if isinstance(extent, int) else 1 for extent in stated))
        return tuple(shapes) or None

    def _stored(self) -> Store:
        return self._programs().store

    @property
    def needs_calibration(self) -> bool:
        return self._stored().needs_calibration

    @property
    def absorbed_activation(self) -> bool:
        return bool(self._main and self._main.behaviour["absorbed"])

    @property
    def unreached(self) -> list[str]:
        """The chosen weights that the loss has no gradient for."""
        return list(self._planned.behaviour["unreached"])

    @property
    def state_names(self) -> list[str]:
        return list(self._stored().types)

    @property
    def trained_names(self) -> list[str]:
        return self._stored().trained_names

    def tensor(self, name: str) -> AbstractContextManager[Array]:
        return self._stored().tensor(name)

    def weights(self) -> dict[str, Array]:
        with self._workspace.lock:
            return self._stored().weights()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        with self._workspace.lock:
            self._stored().set_weights(weights)

    # Planning.

    def prepare(self, shapes: Sequence[Sequence[int]]) -> None:
        """Plan and compile for full batches of these shapes."""
        with self._workspace.lock, self._compiler.working():
            self._main = shaped = self._for_shapes(tuple(tuple(map(int, each)) for each in shapes))
            programs = self._programs()
            if self._room.budget:  # Later, the compiler's process would stand beside a full arena.
                self._compiler.ask(programs.request(shaped, "evaluate"))
            programs.get(shaped, "step")

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> Shaped:
        for spec, shape in zip(self._inputs, shapes, strict=True):
            checking.check_shape(spec, shape, any_batch=True)
        return self._programs(shapes).for_shapes(shapes)

    @property
    def _planned(self) -> Shaped:
        assert self._main is not None, "prepare comes first"
        return self._main

    @property
    def choices(self) -> dict[str, Any]:
        """All that a resumed run must repeat to get the same bits."""
        shaped = self._planned
        shapes, step = [list(shape) for shape in shaped.shapes], asdict(shaped.request.choices)
        return {"shapes": shapes, "step": step, "orders": self._stored().orders}

    @property
    def plan(self) -> Plan:
        return self._programs().report(self._planned)

    @contextmanager
    def repeating(self, samples: int) -> Iterator[None]:
        """Meanwhile, this many samples will come again and again, so keep what the frozen
        layers make of them, if that saves time and there is room. The results stay the same."""
        self._features = kept_features(self._programs(), self._planned, samples)
        try:
            yield
        finally:
            if self._features:
                self._features.close()
            self._features = None

    # Running.

    def _filled(
        self, purpose: str, inputs: Sequence[Array], labels: Array | None
    ) -> tuple[Executable, Shaped, int, Array]:
        """The program for this batch, holding it; its plan; its samples; and their labels."""
        arrays = [checking.with_type(*pair) for pair in zip(self._inputs, inputs, strict=True)]
        shapes = tuple(array.shape for array in arrays)
        count = shapes[0][0] if shapes and shapes[0] else 1
        if count == 0:
            raise InputError("the batch is empty")
        if self._main is None:
            self.prepare(shapes)
        main, programs = self._planned, self._programs()
        padded = main.behaviour["separable"] and count <= main.shapes[0][0]
        padded = padded and shapes == tuple((count, *shape[1:]) for shape in main.shapes)
        shaped = programs.for_shapes(main.shapes) if padded else self._for_shapes(shapes)
        executable = self._features.filled(purpose, arrays) if self._features and padded else None
        if executable is None:
            executable = programs.get(shaped, purpose)[0]
            fill_inputs(executable.inputs, arrays)
        *_, targets, shares = map(joined, executable.inputs[: -1 if purpose == "step" else None])
        count = count if shaped.behaviour["separable"] else len(shares)
        shares[:count], shares[count:] = 1 if self._options.sum_over_batch else 1 / count, 0
        if not self._task.loss.startswith("output:"):
            given = None if labels is None else np.asarray(labels)
            fill_labels(self._task.loss, targets, given, count, shaped.behaviour)
            return executable, shaped, count, targets[:count].copy()
        if labels is not None:
            raise InputError(f"with loss={self._task.loss!r} the model takes its labels as inputs")
        return executable, shaped, count, np.empty(0)

    def _run(
        self, purpose: str, inputs: Sequence[Array], labels: Array | None, rate: float = 0
    ) -> tuple[Executable, Measurement]:
        executable, shaped, count, targets = self._filled(purpose, inputs, labels)
        if purpose == "step":
            executable.inputs[-1][...] = rate
        executable.run()
        loss, scores = executable.outputs[:2]
        scores = scores.reshape(shaped.behaviour["output_shape"])[:count]
        return executable, measure(self._task.loss, float(loss), scores, targets, shaped.behaviour)

    def step(self, inputs: Sequence[Array], labels: Array | None, rate: float) -> Measurement:
        with self._workspace.lock:
            executable, measured = self._run("step", inputs, labels, rate)
            if math.isfinite(measured.loss) and np.isfinite(executable.outputs[2]):
                return measured
        what = (
            "a gradient is not finite"
            if math.isfinite(measured.loss)
            else f"the loss is {measured.loss}"
        )
        cause = "lower the learning rate, clip the gradients, or check the inputs' scale"
        for spec, array in zip(self._inputs, inputs, strict=True):
            if not np.isfinite(array).all():
                cause = f"input {spec.name!r} has NaN or infinite values"
        raise InputError(f"{what}, so the weights were left as they were: {cause}")

    def evaluate(self, inputs: Sequence[Array], labels: Array | None) -> Measurement:
        with self._workspace.lock:
            return self._run("evaluate", inputs, labels)[1]

    def gradients(self, inputs: Sequence[Array], labels: Array | None) -> dict[str, Array]:
        with self._workspace.lock:
            stored, store = self._run("gradients", inputs, labels)[0].outputs[2:], self._stored()
            pairs = zip(store.weight_names, stored, strict=True)
            return {name: store.in_file_layout(name, array).copy() for name, array in pairs}

    def profile(self, repeats: int = 3) -> list[StepTime]:
        """Each kernel's time in a step on zeros. Its loss is made NaN, so it changes nothing."""
        with self._workspace.lock:
            executable, runs = self._programs().get(self._planned, "step")[0], []
            for _ in range(repeats):
                for port in executable.inputs:
                    port[...] = 0
                executable.inputs[-2][...] = np.nan
                runs.append(executable.run_timed())
            return executable.step_times(runs)

    def export(
        self,
        path: Path,
        metadata: Mapping[str, str],
        calibration: Callable[[], Iterable[Sequence[Array]]] | None,
    ) -> None:
        with self._workspace.lock, self._compiler.working():
            ranges = {}
            if self.needs_calibration:
                if calibration is None:
                    raise InputError(
                        "a quantised model is calibrated on its training data: train first"
                    )
                ranges = exporting.calibrate(self._programs(), self._planned, calibration())
            exporting.export(self._programs(), path, metadata, ranges)

    def close(self) -> None:
        self._main = self._made = None
        self._workspace = Workspace(self._workspace.threads)
