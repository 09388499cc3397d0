"""The engine under a Trainer: it plans, compiles and runs steps on one store of weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from shohin import checking
from shohin.compiler.client import Compiler
from shohin.compiler.description import specs_from
from shohin.compiler.identity import ModelLike
from shohin.compiler.requests import Export, Prepare, Task
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime import memory as system
from shohin.runtime.cache import cache_folder
from shohin.runtime.pool import thread_count
from shohin.runtime.session import Executable, Session, StepTime
from shohin.specs import Array, OptimizerSettings, Shape, TensorSpec
from shohin.training.features import FeatureFile, has_room, sample_keys
from shohin.training.memory import MEBIBYTE
from shohin.training.paging import paging_folder
from shohin.training.plan import Plan
from shohin.training.programs import Programs, Shaped
from shohin.training.store import Store
from shohin.training.targets import Measurement, fill_labels, measure

__all__ = ["Learner", "Measurement", "Plan"]

_HEADROOM = 3 * MEBIBYTE  # For what the interpreter touches later: library pages, small arrays.
_CYCLES_PER_FEATURE_BYTE = 6  # To hash a sample or read its features back, with a margin.


class _FeaturesLost(Exception):
    """The feature file took no more, so this batch goes through the whole model."""


class Learner:
    def __init__(
        self,
        model: ModelLike,
        *,
        loss: str,
        optimizer: OptimizerSettings,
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
        from_scratch: bool = False,
    ) -> None:
        if loss not in ("cross_entropy", "mse", "bce") and not str(loss).startswith("output:"):
            raise InputError(f"loss is {loss!r}: expected cross_entropy, mse, bce or output:NAME")
        if batch_norm not in ("frozen", "train"):
            raise InputError(f"batch_norm is {batch_norm!r}: expected 'frozen' or 'train'")
        what = train if isinstance(train, str) else tuple(train)
        self._task = Task(
            loss, optimizer, what, classes, batch_norm == "train", seed, clip_norm, from_scratch
        )
        self._sum_over_batch = sum_over_batch
        self._budget, self._reserve, self._folder = memory, reserve, folder
        self._fixed = dict(choices) if choices else None
        self._session = Session(thread_count(threads))
        self._compiler = Compiler(model, True if memory else None, with_classes=True)
        self.inputs = self._compiler.description.inputs
        self._main: Shaped | None = None
        self._made: Programs | None = None
        self._features: FeatureFile | None = None
        self._interpreter = system.resident() + _HEADROOM

    # The trained tensors.

    def _programs(self, shapes: tuple[Shape, ...] | None = None) -> Programs:
        if self._made is None:
            fixed = self._fixed
            orders = (
                tuple((n, tuple(order)) for n, order in fixed["orders"].items()) if fixed else None
            )
            prepared = Prepare(self._task, shapes, orders)
            answer = self._compiler.ask(prepared)
            self._facts, store = answer.facts, Store(self._session, answer)
            limits = self._budget, self._interpreter, self._reserve, self._folder
            self._made = Programs(self._compiler, self._session, store, prepared, *limits, fixed)
        return self._made

    def _stored(self) -> Store:
        return self._programs().store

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
            self._main = shaped = self._for_shapes(tuple(tuple(map(int, each)) for each in shapes))
            programs = self._programs()
            if self._budget:  # Later, the compiler's process would stand beside a full arena.
                self._compiler.ask(programs.request(shaped, "evaluate"))
            programs.get(shaped, "step")

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> Shaped:
        for spec, shape in zip(self.inputs, shapes, strict=True):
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
        self._features = self._feature_file(samples)
        try:
            yield
        finally:
            if self._features:
                self._features.close()
            self._features = None

    def _feature_file(self, samples: int) -> FeatureFile | None:
        shaped, programs = self._planned, self._programs()
        folder = paging_folder(self._folder)
        if not shaped.behaviour["has_prefix"] or folder is None:
            return None
        with self._compiler.working():
            facts = self._compiler.ask(
                replace(programs.request(shaped, "prefix"), plan_only=True)
            ).facts
            if not facts or facts["cycles"] < facts["boundary"] * _CYCLES_PER_FEATURE_BYTE:
                return None
            record = facts["features"] // shaped.shapes[0][0]
            if not has_room(folder, record * samples):
                return None
            shaped.loaded.clear()
            try:
                programs.get(shaped, "prefix")
                for purpose in ("step", "evaluate"):
                    programs.get(shaped, purpose, after_prefix=True)
            except MemoryBudgetError:
                return None
        return FeatureFile(folder, samples, record)

    # Running.

    def _place_features(
        self, file: FeatureFile, arrays: Sequence[Array], executable: Executable
    ) -> None:
        """Fill a program that starts after the frozen prefix."""
        prefix, keys = self._programs().get(self._planned, "prefix")[0], sample_keys(arrays)
        ports = [_joined(port) for port in executable.inputs[: len(prefix.outputs)]]
        if not all(file.read(key, [port[n] for port in ports]) for n, key in enumerate(keys)):
            _place([port[None] for port in prefix.inputs], arrays)
            prefix.run()
            for number, key in enumerate(keys):
                file.write(key, [each[number] for each in prefix.outputs])
            # By way of the file, as the prefix's outputs may overlap the ports in the arena.
            if not all(file.read(key, [port[n] for port in ports]) for n, key in enumerate(keys)):
                raise _FeaturesLost
        for port in ports:
            port[len(keys) :] = port[0]

    def _filled(
        self, purpose: str, inputs: Sequence[Array], labels: Array | None
    ) -> tuple[Executable, Shaped, int, Array]:
        """The program for this batch, holding it; its plan; its samples; and their labels."""
        arrays = [checking.with_type(*pair) for pair in zip(self.inputs, inputs, strict=True)]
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
        executable = None
        if self._features and padded:
            with suppress(_FeaturesLost):
                rest = programs.get(shaped, purpose, after_prefix=True)[0]
                self._place_features(self._features, arrays, rest)
                executable = rest
        if executable is None:
            executable = programs.get(shaped, purpose)[0]
            _place(executable.inputs, arrays)
        *_, targets, shares = map(_joined, executable.inputs[: -1 if purpose == "step" else None])
        count = count if shaped.behaviour["separable"] else len(shares)
        shares[:count], shares[count:] = 1 if self._sum_over_batch else 1 / count, 0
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
            executable, runs = self._programs().get(self._planned, "step")[0], []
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
            for spec, shape in zip(self.inputs, shaped.shapes, strict=True)
        )
        single = replace(shaped.request, examined=replace(shaped.request.examined, shapes=shapes))
        executable, facts = self._programs().get(
            replace(shaped, request=single, loaded={}), "calibrate"
        )
        for batch in batches:
            for first in range(0, len(batch[0]), shapes[0][0]):
                for port, array in zip(executable.inputs, batch, strict=True):
                    port[...] = np.resize(array[first : first + len(port)], port.shape)
                executable.run()
                for name, (low, high) in zip(facts["names"], executable.outputs, strict=True):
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
                        Export(
                            self._programs().prepared, target, state.name, dict(metadata), ranges
                        )
                    )
            except OSError as error:
                raise InputError(
                    f"cannot export by way of {cache_folder()}: {error.strerror}"
                ) from None

    def close(self) -> None:
        self._main = self._made = None
        self._session = Session(self._session.threads)


def _joined(port: Array) -> Array:
    """A step's inputs are [micro-batches, samples, ...]."""
    return port.reshape(-1, *port.shape[2:])


def _place(ports: Sequence[Array], arrays: Sequence[Array]) -> None:
    for port, array in zip(map(_joined, ports), arrays, strict=False):
        if port.size == array.size:
            port[...] = array.reshape(port.shape)
        else:  # Padding repeats a real sample, which cannot overflow where zeros might.
            port[: len(array)], port[len(array) :] = array, array[0]
