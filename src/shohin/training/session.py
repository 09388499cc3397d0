"""The inside of a Trainer: one state, and the bundles that are called on it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from shohin import checking
from shohin.compiler import entries
from shohin.compiler.bundles import Behaviour, Choices, Description, Paging, TrainingBundle
from shohin.compiler.client import compile
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Answer, Budget, Examine, Job, Layouts, Task, Training
from shohin.errors import CheckpointError, InputError, MemoryBudgetError, UnsupportedError
from shohin.losses import Labels, Loss, Measurement, Scores
from shohin.losses.base import OnOneOutput, is_real
from shohin.losses.language import NextToken
from shohin.runtime import cache, limits, memory
from shohin.runtime.abi import INPUTS
from shohin.runtime.free import FreeExecutable
from shohin.runtime.paging import is_on_disk, paging_failed
from shohin.runtime.pool import thread_count
from shohin.runtime.workspace import Executable, StepTime, Workspace
from shohin.sizes import MEBIBYTE
from shohin.specs import Array, Shape
from shohin.training.features import Features
from shohin.training.feeding import Feeding
from shohin.training.lengths import Lengths
from shohin.training.options import Options
from shohin.training.ports import fill_inputs, fill_labels, measure
from shohin.training.state import State

_log = logging.getLogger("shohin")
_HEADROOM = 5 * MEBIBYTE // 4  # For what the interpreter touches later, such as library pages.
_NOISE = MEBIBYTE  # How much the interpreter's size differs from run to run.
_KEPT_SHAPES = 8


@dataclass
class Shaped:
    """The step's bundle for batches of one shape, and those of further programs so far."""

    job: Training
    bundle: TrainingBundle
    others: dict[str, TrainingBundle] = field(default_factory=dict)
    symbols: tuple[int, ...] = ()  # If the bundle is for any length: this batch's.

    @property
    def shapes(self) -> tuple[Shape, ...]:
        assert self.job.shapes is not None
        return self.job.shapes

    @property
    def loss(self) -> Loss:
        return self.job.loss or self.job.task.loss

    @property
    def behaviour(self) -> Behaviour:
        assert self.bundle.behaviour is not None
        return self.bundle.behaviour


class Session:
    """It compiles as late as it can, since the data decides the classifier's size and the room to
    leave for loading, and a checkpoint decides the layouts. Callers hold `lock`."""

    def __init__(self, model: ModelHandle, description: Description, options: Options) -> None:
        self.model, self.description, self.options = model, description, options
        if isinstance(options.loss, NextToken):
            from shohin.training.language import LanguageFeeding

            self.feeding: Feeding = LanguageFeeding(model, description, options, self._examine)
        else:
            self.feeding = Feeding(description, options, self._examine)
        self.lock = threading.RLock()
        self.spare = 0  # Bytes of the budget that the caller has asked for.
        self.features: Features | None = None
        self.main: Shaped | None = None  # For full batches of the latest shapes.
        self._threads = thread_count(options.threads)
        self._shaped: dict[Hashable, Shaped] = {}  # The one used last is last.
        self._executables: dict[tuple[int, str], Executable] = {}
        self._loaded: TrainingBundle | None = None
        self._warned = False
        self.restart()

    def restart(self, layouts: Layouts | None = None) -> None:
        """Forget the state. The next one trains just these tensors, if a stored one says so."""
        self.unload()
        self._task, self._layouts = self.feeding.targets.task(), layouts
        self._workspace = Workspace(self._threads)
        self._state: State | None = None
        self.budget: Budget | None = None
        self.main = None
        self._shaped.clear()
        self._lengths = Lengths(self.compile, bool(self.options.memory))
        self._runs: dict[tuple[Shape, ...], TrainingBundle] = {}
        self.settled: dict[tuple[Shape, ...], Choices] = {}  # By a checkpoint, for its shapes.
        self.stored_metadata: dict[str, str] | None = None  # What its export would have recorded.

    # Steps.

    def step(self, inputs: Sequence[Array], labels: Labels, rate: float) -> Measurement:
        executable, measured = self._call("step", inputs, labels, rate)
        if math.isfinite(measured.loss) and np.isfinite(executable.port("norm")):
            self.feeding.changed = True
            return measured
        what = f"the loss is {measured.loss}"
        what = "a gradient is not finite" if math.isfinite(measured.loss) else what
        cause = "lower the learning rate, clip the gradients, or check the inputs' scale"
        for spec, array in zip(self.description.inputs, inputs, strict=True):
            if not np.isfinite(array).all():
                cause = f"input {spec.name!r} has NaN or infinite values"
        raise InputError(f"{what}, so the weights were left as they were: {cause}")

    def evaluate(self, inputs: Sequence[Array], labels: Labels) -> Measurement:
        return self._call("evaluate", inputs, labels)[1]

    def gradients(self, inputs: Sequence[Array], labels: Labels) -> dict[str, Array]:
        stored = self._call("gradients", inputs, labels)[0].ports("gradient")
        return {name: self.state.in_file_layout(name, each).copy() for name, each in stored.items()}

    def _call(
        self, program: str, inputs: Sequence[Array], labels: Labels, rate: float = 0
    ) -> tuple[Executable, Measurement]:
        """Fill the program's ports with a batch, run it, and measure its scores."""
        specs = self.description.batch_inputs
        arrays = [checking.with_type(*pair) for pair in zip(specs, inputs, strict=True)]
        count = len(arrays[0]) if arrays and arrays[0].ndim else 1
        if count == 0:
            raise InputError("the batch is empty")
        self.feeding.targets.expect(labels)
        shapes, executable = tuple(array.shape for array in arrays), None
        shaped = self._of_any_length(program, shapes) or self.for_batch(shapes, count)
        if self.features and shaped is self.features.shaped:
            executable = self.features.filled(program, arrays)
        if executable is None:
            executable = self.executable(self.bundle_with(program, shaped), program)
            executable.lay_out(shaped.symbols)
            fill_inputs(list(executable.ports("input").values()), arrays)
        loss, behaviour = shaped.loss, shaped.behaviour
        fill_labels(executable, loss, behaviour, count, labels, self.options.sum_over_batch)
        if program == "step":
            executable.port("rate")[...] = rate
        self.run(executable)
        return executable, measure(executable, loss, behaviour, count, labels)

    def run(self, executable: Executable) -> None:
        for name, paged in self._workspace.on_disk.items():
            if name.startswith(INPUTS):
                paged.pages.release()
        executable.run()
        self._require_whole()

    def _require_whole(self) -> None:
        if self._state is not None and paging_failed(self._workspace):
            raise CheckpointError(
                f"the disk of {self._state.folder} failed while weights were paged, so the "
                "trainer's are lost; start again from the last checkpoint"
            )

    def run_bundle(self, shapes: tuple[Shape, ...]) -> TrainingBundle:
        if shapes not in self._runs:
            for spec, shape in zip(self.description.inputs, shapes, strict=True):
                checking.check_shape(spec, shape)
            job = replace(self.job(shapes), programs=("run",))
            if self.main:  # So that the state stays where the steps want it.
                lean = Choices(winograd=self.main.bundle.choices.winograd)
                job = job.like(self.main.bundle, "run", choices=lean)
            if len(self._runs) >= _KEPT_SHAPES:
                self._runs.clear()
                self.unload()
            self._adopt(bundle := self.compile(job))
            self._runs[shapes] = bundle
        return self._runs[shapes]

    def infer(self, inputs: Sequence[Array]) -> dict[str, Array]:
        """The model's outputs, with the weights as they are now."""
        shapes = tuple(array.shape for array in inputs)
        free = self._of_any_length("run", shapes)
        bundle = free.bundle if free else self.run_bundle(shapes)
        first = self.description.state.items()
        self._workspace.start_variables(
            {n: f for n, f in first if n not in self._workspace.variables}
        )
        executable = self.executable(bundle, "run")
        executable.lay_out(free.symbols if free else ())
        for port, array in zip(executable.inputs, inputs, strict=True):
            port[...] = array
        self.run(executable)
        return {name: array.copy() for name, array in executable.ports("output").items()}

    def profile(self, shaped: Shaped, repeats: int) -> list[StepTime]:
        """Each kernel's time in a step on zeros. Its loss is made NaN, so it changes nothing."""
        executable, runs = self.executable(shaped.bundle, "step"), []
        for _ in range(repeats):
            for port in executable.inputs:
                port[...] = 0
            executable.port("share")[...] = np.nan
            runs.append(executable.run_timed())
        return executable.step_times(runs)

    # Bundles.

    def ready(self, shapes: Sequence[Shape], data: int) -> Shaped:
        """Plan and compile for full batches of these shapes, leaving `data` bytes to load them."""
        self._follow_classes()
        data += self.spare
        if self.budget is None or data > self.budget.data + _NOISE // 4:
            self._measure(data)
        shapes = tuple(tuple(map(int, each)) for each in shapes)
        self.main = self._for_shapes(shapes)
        if not self._warned:
            self._warned = True
            self._warn(self.main)
        return self.main

    def admit(self, shapes: Sequence[Shape], data: int) -> None:
        """As `ready`, but other lengths keep the plan, unless a budget meets a longer batch."""
        self._follow_classes()
        pairs = list(zip(shapes, self.main.shapes, strict=True)) if self.main else []
        differ = any(new[1:] != old[1:] for new, old in pairs)
        grows = any(math.prod(new) > math.prod(old) for new, old in pairs)
        if not differ or (self.options.memory and grows):
            self.ready(shapes, data)

    def for_batch(self, shapes: tuple[Shape, ...], count: int) -> Shaped:
        """A short batch is padded, where the model keeps its samples apart."""
        main = self.main or self.ready(shapes, 0)
        padded = main.behaviour.separable and count <= main.shapes[0][0]
        padded = padded and shapes == tuple((count, *shape[1:]) for shape in main.shapes)
        return self._for_shapes(main.shapes if padded else shapes)

    def _of_any_length(self, program: str, shapes: tuple[Shape, ...]) -> Shaped | None:
        """The program for a batch whose lengths are not the full batch's, if there is one."""
        main, specs = self.main, self.description.batch_inputs
        if main is None or all(a[1:] == b[1:] for a, b in zip(shapes, main.shapes, strict=True)):
            return None
        if program == "run":
            specs = list(self.description.inputs)
        elif main.behaviour.separable and len({n[0] for n in shapes}) == 1:
            shapes = tuple((max(n[0], main.shapes[0][0]), *n[1:]) for n in shapes)
        for spec, shape in zip(specs, shapes, strict=True):
            checking.check_shape(spec, shape, any_batch=program != "run")
        job = replace(
            main.job, shapes=shapes, loss=None if program == "run" else self.loss_for(shapes)
        )
        found = self._lengths.find(job, main.bundle, program, specs)
        return Shaped(job, found.bundle, symbols=found.symbols) if found else None

    def loss_for(self, shapes: Sequence[Shape]) -> Loss:
        """The loss to compile, for labels like the latest."""
        targets, samples = self.feeding.targets, shapes[0][0] if shapes and shapes[0] else 1
        return targets.loss.fitted(targets.form, samples, lambda: self._examine(shapes))

    def _examine(self, shapes: Sequence[Shape]) -> tuple[Scores, ...]:
        return self.compile(Examine(self.task, tuple(shapes)))

    def _for_shapes(self, shapes: tuple[Shape, ...]) -> Shaped:
        key = shapes, self.feeding.targets.loss, self.feeding.targets.form
        if shapes in self.settled and key not in self._shaped:
            with contextlib.suppress(MemoryBudgetError, UnsupportedError):  # Going on matters more.
                self._shaped[key] = self._plan(shapes, self.settled[shapes])
        self._shaped[key] = (
            self._shaped.pop(key) if key in self._shaped else self._plan(shapes, None)
        )
        if len(self._shaped) > _KEPT_SHAPES:
            del self._shaped[next(iter(self._shaped))]
            self.unload()
        return self._shaped[key]

    def _plan(self, shapes: tuple[Shape, ...], choices: Choices | None) -> Shaped:
        specs = self.description.batch_inputs
        for spec, shape in zip(specs, shapes, strict=True):
            checking.check_shape(spec, shape, any_batch=True)
        sizes = (math.prod(n) * spec.dtype.itemsize for spec, n in zip(specs, shapes, strict=True))
        limits.require(sum(sizes), "one batch", "; use a smaller batch")
        # Under a budget, compiling is dear, since the state must make way for it.
        programs = ("step", "evaluate") if self.options.memory else ("step",)
        job = replace(
            self.job(shapes), programs=programs, choices=choices, loss=self.loss_for(shapes)
        )
        bundle = self.compile(job)
        assert self.budget is not None
        needs = self.budget.interpreter + self.budget.data + bundle.footprint.total
        advice = "; with memory= (--memory) set below that, it plans to take less"
        limits.require(needs - bundle.footprint.frozen, "training", advice)
        self._adopt(bundle)
        return Shaped(job, bundle)

    def job(self, shapes: tuple[Shape, ...] | None) -> Training:
        return Training(self.task, shapes, layouts=self._layouts, threads=self._threads)

    def bundle_with(self, program: str, shaped: Shaped) -> TrainingBundle:
        if program not in shaped.bundle.programs and program not in shaped.others:
            # The gradients that a caller asks for are outside the budget, and so is their source.
            trained = sum(map(self.state.size, self.state.trained_names))
            beyond = 2 * trained if program == "gradients" else 0
            shaped.others[program] = self.compile(shaped.job.like(shaped.bundle, program), beyond)
        return shaped.others.get(program, shaped.bundle)

    def compile(self, job: Job[Answer], beyond: int = 0) -> Answer:
        budget = None
        if self.options.memory:
            budget = self.budget or self._measure(0)
            if isinstance(job, Training) and job.choices is not None:  # No other way would do.
                budget = replace(budget, slack=_NOISE + beyond)
        return compile(self.model, job, None, budget, self._make_room)

    def executable(self, bundle: TrainingBundle, program: str) -> Executable:
        if self._loaded is None or bundle.programs is not self._loaded.programs:
            if self.options.memory:  # Each bundle counts on having the budget to itself.
                self.unload()
            if self.options.memory or self._loaded is None:
                self.state.arrange(bundle)
            self._loaded = bundle
        if Paging.BATCH in bundle.paging:  # The batch is in memory while it is written.
            self._workspace.arena.release()
        key = id(bundle.programs[program]), program
        if key not in self._executables:
            kind = FreeExecutable if bundle.programs[program].sizing else Executable
            self._executables[key] = kind(bundle.programs[program], self._workspace)
        return self._executables[key]

    def unload(self) -> None:
        """Give back the memory that calls take. The next one takes it again."""
        for executable in self._executables.values():
            executable.release()
        self._executables.clear()
        self._loaded = None

    def _make_room(self) -> None:
        if self.options.memory:
            self.unload()
            if self._state is not None:
                self._state.leave_memory()

    def _measure(self, data: int) -> Budget:
        """What the process holds now, apart from what bundles account for."""
        if self.options.memory or self.budget is None:
            self.unload()
            interpreter = memory.resident() - (self._state.resident_bytes if self._state else 0)
            pageable = self._pageable() if self.options.memory else Paging.NOTHING
            if self.options.memory:
                self._shaped.clear()
                self._runs.clear()
            total = self.options.memory or 0
            self.budget = Budget(total, interpreter + _HEADROOM, data, pageable)
        self.budget = replace(self.budget, data=data)
        return self.budget

    def _pageable(self) -> Paging:
        if entries.prepared_target():  # The disks that matter are the device's.
            return ~Paging.NOTHING
        written = ~Paging.FROZEN if self.disk() else Paging.NOTHING
        return written | Paging.FROZEN if all(map(is_on_disk, cache.shelves())) else written

    def disk(self) -> Path | None:
        """A folder on a disk, for what waits outside memory."""
        if state := self.options.state:  # It may not have been made yet.
            near = next(each for each in (state, *state.parents) if each.is_dir())
            if os.access(near, os.W_OK) and is_on_disk(near):
                return near
        with contextlib.suppress(InputError):
            if is_on_disk(folder := cache.cache_folder()):
                return folder
        return None

    def _warn(self, shaped: Shaped) -> None:
        first, loss = shaped.behaviour.scores[0].name, self.options.loss
        picks = isinstance(loss, OnOneOutput) and loss.takes_labels and not self.options.add_head
        if picks and sum(map(is_real, self.description.outputs)) > 1:
            _log.warning("the model has several outputs; the loss takes the first, %r", first)
        if names := shaped.behaviour.unreached:
            listed = ", ".join(map(repr, names[:3]))
            if len(names) > 3:
                listed += f" and {len(names) - 3} more"
            _log.warning("no gradient reaches %s, which will not change", listed)
        for warning in (*shaped.behaviour.warnings, *shaped.bundle.warnings):
            _log.warning("%s", warning)

    # The state.

    def _follow_classes(self) -> None:
        if self._task != self.feeding.targets.task():
            self.restart()

    @property
    def task(self) -> Task:
        self._follow_classes()
        return self._task

    @property
    def shapes(self) -> tuple[Shape, ...] | None:
        """Some that the model takes: the latest batch's, or else the user's."""
        return self.main.shapes if self.main else self.feeding.given_shapes()

    @property
    def state(self) -> State:
        self._follow_classes()
        self._require_whole()  # Lest they be saved, or exported.
        return self._state or self._adopt(self.compile(self.job(self.shapes)))

    def _adopt(self, bundle: TrainingBundle) -> State:
        if self._state is None:
            folder = self.disk() if self.options.memory else None
            self._state, self._layouts = State(self._workspace, bundle, folder), bundle.layouts
        elif self._state.folder is None and self.options.memory:
            self._state.folder = self.disk()
        return self._state
