"""A trainer's programs: planned within its budget for each shape of batch, and kept loaded."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from shohin.compiler.client import Compiler
from shohin.compiler.requests import Choices, Examine, Prepare, Train
from shohin.errors import MemoryBudgetError
from shohin.runtime import limits
from shohin.runtime.workspace import Executable, Workspace
from shohin.sizes import MEBIBYTE, format_size
from shohin.specs import Shape
from shohin.training.budget import Candidate, Demands, Search
from shohin.training.paging import paging_folder
from shohin.training.plan import Plan
from shohin.training.store import Store

_KEPT_SHAPES = 8


@dataclass(frozen=True)
class Room:
    budget: int | None
    interpreter: int  # These two are the bytes that are not ours to plan.
    data: int
    folder: Path | None  # The state folder, for what waits on disk.


@dataclass
class Shaped:
    """The plan for batches of one shape, and its programs so far."""

    request: Train
    behaviour: dict[str, Any]
    candidate: Candidate
    slowdown: float
    loaded: dict[tuple[str, bool], tuple[Executable, dict[str, Any]]] = field(default_factory=dict)

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.request.examined.shapes


@dataclass
class Programs:
    compiler: Compiler
    workspace: Workspace
    store: Store
    prepared: Prepare
    room: Room
    resumed: Mapping[str, Any] | None  # A checkpoint's shapes, and its choices for them.
    _shaped: dict[tuple[Shape, ...], Shaped] = field(default_factory=dict)

    def for_shapes(self, shapes: tuple[Shape, ...]) -> Shaped:
        if self.room.budget and self._shaped and next(reversed(self._shaped)) != shapes:
            # Each plan counts on having the budget to itself.
            self._unload()
            self.workspace.arena.release()
        with self.compiler.working():
            known = shapes in self._shaped
            self._shaped[shapes] = self._shaped.pop(shapes) if known else self._choose(shapes)
        if len(self._shaped) > _KEPT_SHAPES:
            del self._shaped[next(iter(self._shaped))]
        return self._shaped[shapes]

    def _unload(self) -> None:
        for shaped in self._shaped.values():
            shaped.loaded.clear()

    def _choose(self, shapes: tuple[Shape, ...]) -> Shaped:
        store, examined = self.store, Examine(self.prepared, shapes)
        behaviour = self.compiler.ask(examined).facts
        request = Train(examined, "step", Choices(), self.workspace.threads, plan_only=True)
        folder = (
            paging_folder(self.room.folder) if self.room.budget and store.moment_names else None
        )
        sizes = store.bytes(store.trained_names), store.bytes(store.moment_names)
        search = Search(
            lambda choices: self.compiler.ask(replace(request, choices=choices)).facts,
            Demands(self.room.interpreter, self.room.data, *sizes),
            shapes[0][0] if behaviour["divisible"] else 1,
            can_page=folder is not None,
        )
        found = fastest = search.fastest()
        if self.resumed and self.resumed["shapes"] == [list(shape) for shape in shapes]:
            found = search.resumed(Choices(**self.resumed["step"]), self.room.budget)
        elif self.room.budget:
            found = search.within(self.room.budget)
        # Frozen weights do not count here, because the system can drop their pages.
        advice = "; with memory= (--memory) set below that, it plans to take less"
        limits.require(found.peak - found.facts["constants"], "training", advice)
        if found.paged and folder and store.folder is None:
            self._unload()
            store.page_to(folder)
        request = replace(request, choices=found.choices, plan_only=False)
        return Shaped(request, behaviour, found, found.cycles / fastest.cycles)

    def request(self, shaped: Shaped, purpose: str, after_prefix: bool = False) -> Train:
        paged = self.store.folder is not None
        return replace(shaped.request, purpose=purpose, paged=paged, after_prefix=after_prefix)

    def get(
        self, shaped: Shaped, purpose: str, after_prefix: bool = False
    ) -> tuple[Executable, dict[str, Any]]:
        """A program, and the compiler's facts about it."""
        if (purpose, after_prefix) not in shaped.loaded:
            answer = self.compiler.ask(self.request(shaped, purpose, after_prefix))
            assert answer.program is not None
            needed = shaped.candidate.peak_with(answer.program.arena_bytes)
            if (
                self.room.budget
                and needed > max(self.room.budget, shaped.candidate.peak) + MEBIBYTE
            ):
                raise MemoryBudgetError(
                    f"the program for {purpose!r} takes {format_size(needed)}, which is more than "
                    f"the budget of {format_size(self.room.budget)}",
                    needed + MEBIBYTE,
                )
            for name in self.store.types:
                self.store.pages(name)
            executable = Executable(answer.program, answer.weights, self.workspace)
            shaped.loaded[purpose, after_prefix] = executable, answer.facts
        return shaped.loaded[purpose, after_prefix]

    def report(self, shaped: Shaped) -> Plan:
        batch_size = shaped.shapes[0][0] if shaped.shapes and shaped.shapes[0] else 1
        found, facts = shaped.candidate, self.get(shaped, "step")[1]
        timeline = facts["timeline"]
        fullest = int(np.argmax(np.sum(list(timeline.values()), axis=0)))
        arena = {kind: sizes[fullest] for kind, sizes in timeline.items()}
        arena["scratch"] += facts["arena"] - sum(arena.values())  # The gaps between buffers.
        kinds = found.fixed | arena
        order = ("weights", "optimiser", *arena, "data", "interpreter")
        return Plan(
            peak=found.peak,
            budget=self.room.budget,
            by_kind={kind: kinds[kind] for kind in order},
            batch_size=batch_size,
            micro_batch=found.choices.micro_batch or batch_size,
            recomputed_segments=found.choices.segments,
            lean_algorithms=not (found.choices.winograd and found.choices.hoist),
            paged=found.demands.moments if found.paged else 0,
            slowdown=max(shaped.slowdown, 1.0),
            trained_parameters=self.store.parameter_count,
            arena=facts["arena"],
            placements=facts["placements"],
            timeline=timeline,
            compile_peak=self.compiler.peak,
        )
