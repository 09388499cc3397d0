"""The engine under a Trainer: it plans, compiles and runs steps on one store of weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from shohin import checking
from shohin.compiler.client import Compiler
from shohin.compiler.description import specs_from
from shohin.compiler.identity import ModelLike
from shohin.compiler.requests import Choices, Examine, Export, Prepare, Task, Train
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime import memory as system
from shohin.runtime.cache import cache_folder
from shohin.runtime.pool import thread_count
from shohin.runtime.session import Executable, Session, StepTime
from shohin.specs import Array, OptimizerSettings, Shape, TensorSpec
from shohin.training.budget import Candidate, Demands, Search
from shohin.training.memory import MEBIBYTE, format_size
from shohin.training.paging import paging_folder
from shohin.training.plan import Plan
from shohin.training.store import Store
from shohin.training.targets import Measurement, fill_labels, measure

__all__ = ["Learner", "Measurement", "Plan"]

_HEADROOM = 4 * MEBIBYTE  # For what the interpreter touches later: library pages, small arrays.
_KEPT_SHAPES = 8


@dataclass
class _Shaped:
    """The programs for batches of one shape."""

    request: Train
    behaviour: dict[str, Any]
    candidate: Candidate
    slowdown: float
    programs: dict[str, tuple[Executable, dict[str, Any]]] = field(default_factory=dict)


class Learner:
    def __init__(
        self,
        model: ModelLike,
        *,
        loss: str,
        optimizer: OptimizerSettings,
        batch_size: int,
        train: str | Sequence[str],
        classes: int | None,
        memory: int | None,
        reserve: int,
        threads: int | None,
        seed: int,
        batch_norm: str,
        clip_norm: float | None,
        sum_over_batch: bool,
        folder: Path | None,
        choices: Mapping[str, Any] | None,
    ) -> None:
        if loss not in ("cross_entropy", "mse", "bce") and not str(loss).startswith("output:"):
            raise InputError(f"loss is {loss!r}: expected cross_entropy, mse, bce or output:NAME")
        if batch_norm not in ("frozen", "train"):
            raise InputError(f"batch_norm is {batch_norm!r}: expected 'frozen' or 'train'")
        what = train if isinstance(train, str) else tuple(train)
        self._task = Task(loss, optimizer, what, classes, batch_norm == "train", seed, clip_norm)
        self._batch_size, self._sum_over_batch = batch_size, sum_over_batch
        self._budget, self._reserve, self._folder = memory, reserve, folder
        self._fixed = dict(choices) if choices else None
        self._session = Session(thread_count(threads))
        self._compiler = Compiler(model, True if memory else None, with_classes=True)
        self.inputs = self._compiler.description.inputs
        self._shaped: dict[tuple[Shape, ...], _Shaped] = {}
        self._main: _Shaped | None = None
        self._store: Store | None = None
        self._interpreter = system.resident() + _HEADROOM

    # The trained tensors.

    def _stored(self, shapes: tuple[Shape, ...] | None = None) -> Store:
        if self._store is None:
            orders = self._fixed and tuple((n, tuple(o)) for n, o in self._fixed["orders"].items())
            self._prepared = Prepare(self._task, shapes, orders or None)
            answer = self._compiler.ask(self._prepared)
            self._facts, self._store = answer.facts, Store(self._session, answer)
        return self._store

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        if self._task.classes is None:
            return self._compiler.description.outputs
        self._stored()
        return specs_from(self._facts["outputs"])

    @property
    def needs_calibration(self) -> bool:
        self._stored()
        return bool(self._facts["needs_calibration"])

    @property
    def absorbed_activation(self) -> bool:
        return bool(self._main and self._main.behaviour["absorbed"])

    @property
    def state_names(self) -> list[str]:
        return list(self._stored().types)

    @property
    def trained_names(self) -> list[str]:
        return self._stored().trained_names

    def tensor(self, name: str) -> AbstractContextManager[Array]:
        return self._stored().tensor(name)

    def weights(self) -> dict[str, Array]:
        with self._session.lock:
            return self._stored().weights()

    def set_weights(self, weights: Mapping[str, Array]) -> None:
        with self._session.lock:
            self._stored().set_weights(weights)

    # Planning.

    def prepare(self, shapes: Sequence[Sequence[int]]) -> None:
        """Plan and compile for full batches of these shapes."""
        with self._session.lock, self._compiler.working():
            self._main = self._for_shapes(tuple(tuple(map(int, shape)) for shape in shapes))
            if self._budget:  # Later, the compiler's process would stand beside a full arena.
                self._compiler.ask(replace(self._main.request, purpose="evaluate"))
            self._program(self._main, "step")

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> _Shaped:
        if shapes not in self._shaped:
            for spec, shape in zip(self.inputs, shapes, strict=True):
                checking.check_shape(spec, shape, any_batch=True)
            if len(self._shaped) >= (1 if self._budget else _KEPT_SHAPES):
                oldest = next(
                    (k for k, each in self._shaped.items() if each is not self._main), None
                )
                self._shaped.pop(oldest or (), None)
            with self._compiler.working():
                self._shaped[shapes] = self._choose(shapes)
        return self._shaped[shapes]

    def _choose(self, shapes: tuple[Shape, ...]) -> _Shaped:
        store = self._stored(shapes)
        examined = Examine(self._prepared, shapes)
        behaviour = self._compiler.ask(examined).facts
        request = Train(examined, "step", Choices(), self._session.threads, plan_only=True)
        folder = paging_folder(self._folder) if self._budget or self._fixed else None
        sizes = store.bytes(store.trained_names), store.bytes(store.moment_names)
        search = Search(
            lambda choices: self._compiler.ask(replace(request, choices=choices)).facts,
            Demands(self._interpreter, self._reserve, *sizes),
            shapes[0][0] if behaviour["separable"] else 1,
            behaviour["separable"],
            can_page=folder is not None and bool(store.moment_names),
        )
        fastest = search.fastest()
        if self._fixed and self._fixed["shapes"] == [list(shape) for shape in shapes]:
            found = search.resumed(Choices(**self._fixed["step"]), self._budget)
        else:
            found = search.within(self._budget) if self._budget else fastest
        if found.paged != (store.folder is not None):
            for shaped in (*self._shaped.values(), *filter(None, [self._main])):
                shaped.programs.clear()
            self._shaped.clear()
            store.page_to(folder if found.paged else None)
        request = replace(request, choices=found.choices, paged=found.paged, plan_only=False)
        return _Shaped(request, behaviour, found, found.cycles / fastest.cycles)

    def _program(self, shaped: _Shaped, purpose: str) -> Executable:
        if purpose not in shaped.programs:
            answer = self._compiler.ask(replace(shaped.request, purpose=purpose))
            assert answer.program is not None
            needed = (
                shaped.candidate.peak - shaped.candidate.facts["arena"] + answer.program.arena_bytes
            )
            if self._budget and needed > self._budget + _HEADROOM // 4:
                message = (
                    f"computing the {purpose} takes {format_size(needed)}, which is over budget"
                )
                raise MemoryBudgetError(message, needed + MEBIBYTE)
            store = self._stored()
            for name in store.types:
                store.pages(name)
            executable = Executable(answer.program, answer.weights, self._session)
            shaped.programs[purpose] = executable, answer.facts
        return shaped.programs[purpose][0]

    @property
    def _planned(self) -> _Shaped:
        assert self._main is not None, "prepare comes first"
        return self._main

    @property
    def choices(self) -> dict[str, Any]:
        """All that a resumed run must repeat to get the same bits."""
        request = self._planned.request
        shapes = [list(shape) for shape in request.examined.shapes]
        return {"shapes": shapes, "step": asdict(request.choices), "orders": self._stored().orders}

    @property
    def plan(self) -> Plan:
        shaped, store = self._planned, self._stored()
        self._program(shaped, "step")
        found, facts = shaped.candidate, shaped.programs["step"][1]
        timeline = facts["timeline"]
        fullest = int(np.argmax(np.sum(list(timeline.values()), axis=0)))
        arena = {kind: sizes[fullest] for kind, sizes in timeline.items()}
        arena["scratch"] += facts["arena"] - sum(arena.values())  # The gaps between buffers.
        kinds = found.fixed | arena
        order = ("weights", "optimiser", *arena, "data", "interpreter")
        return Plan(
            peak=found.peak,
            budget=self._budget,
            by_kind={kind: kinds[kind] for kind in order},
            batch_size=self._batch_size,
            micro_batch=found.choices.micro_batch or self._batch_size,
            recomputed_segments=found.choices.segments,
            lean_algorithms=not (found.choices.winograd and found.choices.hoist),
            paged=found.demands.moments if found.paged else 0,
            slowdown=max(shaped.slowdown, 1.0),
            trained_parameters=store.parameter_count,
            arena=facts["arena"],
            placements=facts["placements"],
            timeline=timeline,
            compile_peak=self._compiler.peak,
        )

    # Running.

    def _filled(
        self, purpose: str, inputs: Sequence[Array], labels: Array | None
    ) -> tuple[Executable, _Shaped, int]:
        """The program for this batch, holding it; and how many samples it has."""
        arrays = [checking.with_type(*pair) for pair in zip(self.inputs, inputs, strict=True)]
        shapes = tuple(array.shape for array in arrays)
        if self._main is None:
            self.prepare(shapes)
        shaped, count = self._planned, shapes[0][0] if shapes and shapes[0] else 1
        full = shaped.request.examined.shapes
        short = all(
            a[1:] == b[1:] and a[0] == count <= b[0] for a, b in zip(shapes, full, strict=True) if a
        )
        if count == 0:
            raise InputError("the batch is empty")
        if not (shaped.behaviour["separable"] and short):
            shaped = self._for_shapes(shapes)
        executable = self._program(shaped, purpose)
        ports = [_joined(port) for port in executable.inputs[: None if purpose != "step" else -1]]
        rows = len(ports[-1])
        count = count if shaped.behaviour["separable"] else rows
        for port, array in zip(ports, arrays, strict=False):
            if port.size == array.size:
                port[...] = array.reshape(port.shape)
            else:  # Padding repeats a real sample, which cannot overflow where zeros might.
                port[:count], port[count:] = array, array[0]
        ports[-1][:count], ports[-1][count:] = 1 if self._sum_over_batch else 1 / count, 0
        if len(ports) > len(arrays) + 1:
            given = None if labels is None else np.asarray(labels)
            fill_labels(self._task.loss, ports[-2], given, count, shaped.behaviour)
        elif labels is not None:
            raise InputError(f"with loss={self._task.loss!r} the model takes its labels as inputs")
        return executable, shaped, count

    def _run(
        self, purpose: str, inputs: Sequence[Array], labels: Array | None, rate: float = 0
    ) -> tuple[Executable, Measurement]:
        executable, shaped, count = self._filled(purpose, inputs, labels)
        targets = _joined(executable.inputs[len(self.inputs)])[:count].copy()
        if purpose == "step":
            executable.inputs[-1][...] = rate
        executable.run()
        loss, scores = executable.outputs[:2]
        scores = scores.reshape(shaped.behaviour["output_shape"])[:count]
        return executable, measure(self._task.loss, float(loss), scores, targets, shaped.behaviour)

    def step(self, inputs: Sequence[Array], labels: Array | None, rate: float) -> Measurement:
        with self._session.lock:
            executable, measured = self._run("step", inputs, labels, rate)
            if math.isfinite(measured.loss) and np.isfinite(executable.outputs[2]):
                return measured
        what = (
            "a gradient is not finite"
            if math.isfinite(measured.loss)
            else f"the loss is {measured.loss}"
        )
        cause = "lower the learning rate, clip the gradients, or check the inputs' scale"
        for spec, array in zip(self.inputs, inputs, strict=True):
            if not np.isfinite(array).all():
                cause = f"input {spec.name!r} has NaN or infinite values"
        raise InputError(f"{what}, so the weights were left as they were: {cause}")

    def evaluate(self, inputs: Sequence[Array], labels: Array | None) -> Measurement:
        with self._session.lock:
            return self._run("evaluate", inputs, labels)[1]

    def gradients(self, inputs: Sequence[Array], labels: Array | None) -> dict[str, Array]:
        with self._session.lock:
            stored, store = self._run("gradients", inputs, labels)[0].outputs[2:], self._stored()
            pairs = zip(store.weight_names, stored, strict=True)
            return {name: store.in_file_layout(name, array).copy() for name, array in pairs}

    def profile(self, repeats: int = 3) -> list[StepTime]:
        """Each kernel's time in a step on zeros. Its loss is made NaN, so it changes nothing."""
        with self._session.lock:
            executable, runs = self._program(self._planned, "step"), []
            for _ in range(repeats):
                for port in executable.inputs:
                    port[...] = 0
                executable.inputs[-2][...] = np.nan
                runs.append(executable.run_timed())
            return executable.step_times(runs)

    # Exporting.

    def _ranges(self, batches: Iterable[Sequence[Array]]) -> dict[str, tuple[float, float]]:
        shaped = self._planned
        ranges: dict[str, tuple[float, float]] = {}
        shapes = tuple(
            (spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1, *shape[1:])
            for spec, shape in zip(self.inputs, shaped.request.examined.shapes, strict=True)
        )
        single = replace(shaped.request, examined=Examine(self._prepared, shapes), paged=False)
        calibrating = replace(shaped, request=single, programs={})
        executable = self._program(calibrating, "calibrate")
        for batch in batches:
            for first in range(0, len(batch[0]), shapes[0][0]):
                for port, array in zip(executable.inputs, batch, strict=True):
                    port[...] = np.resize(array[first : first + len(port)], port.shape)
                executable.run()
                names = calibrating.programs["calibrate"][1]["names"]
                for name, (low, high) in zip(names, executable.outputs, strict=True):
                    seen = ranges.get(name, (math.inf, -math.inf))
                    ranges[name] = min(seen[0], float(low)), max(seen[1], float(high))
        return ranges

    def export(
        self,
        path: str | os.PathLike[str],
        metadata: Mapping[str, str],
        calibration: Callable[[], Iterable[Sequence[Array]]] | None,
    ) -> None:
        import tempfile

        with self._session.lock, self._compiler.working():
            store = self._stored()
            if self.needs_calibration and calibration is None:
                raise InputError(
                    "a quantised model is calibrated on its training data: train first"
                )
            ranges = self._ranges(calibration()) if calibration and self.needs_calibration else {}
            self._session.arena.release()
            try:
                with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".part") as state:
                    for name in store.trained_names:
                        state.write(np.asarray(store.pages(name)).data)
                    state.flush()
                    target = str(Path(path).absolute())
                    self._compiler.ask(
                        Export(self._prepared, target, state.name, dict(metadata), ranges)
                    )
            except OSError as error:
                raise InputError(
                    f"cannot export by way of {cache_folder()}: {error.strerror}"
                ) from None

    def close(self) -> None:
        self._shaped.clear()
        self._main = self._store = None
        self._session = Session(self._session.threads)


def _joined(port: Array) -> Array:
    """A step's inputs are [micro-batches, samples, ...]."""
    return port.reshape(-1, *port.shape[2:])
