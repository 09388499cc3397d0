"""A training job's bundle: the way that fits the budget, and its programs' code."""

from __future__ import annotations

import gc
from dataclasses import replace

from shohin.backend.kernels.winograd import WinogradKernel
from shohin.backend.kernels.winograd_gradient import WinogradGradientKernel
from shohin.backend.plan.paging import SMALLEST_PAGED
from shohin.backend.plan.steps import Run
from shohin.compiler import drafts
from shohin.compiler.bundles import (
    Choices,
    Estimate,
    Footprint,
    Paging,
    Trained,
    TrainingBundle,
)
from shohin.compiler.drafts import Draft, examine, parts_of
from shohin.compiler.jobs import Budget, Training
from shohin.compiler.pipeline import Planned
from shohin.compiler.search import Candidate, Search, refusal
from shohin.compiler.toolchain import Toolchain, code_bytes
from shohin.compiler.trainable import Trainable
from shohin.errors import MemoryBudgetError
from shohin.runtime.abi import WEIGHTS
from shohin.runtime.memory import PAGE
from shohin.runtime.program import Program
from shohin.sizes import MEBIBYTE, format_size
from shohin.transforms.autodiff import optimizers

_CYCLES_PER_KEPT_BYTE = 6  # To hash a sample or read its features back, with a margin.


def training_bundle(
    model: Trainable, job: Training, tools: Toolchain, budget: Budget | None
) -> TrainingBundle:
    bundle = TrainingBundle(
        programs={},
        tensors={
            name: Trained(
                stored.array.shape,
                stored.order,
                model.variables[name].dtype,
                stored.is_statistic,
                tools.save(stored.contents),
            )
            for name, stored in model.tensors.items()
        },
        moments=tuple(optimizers.moment_prefixes(job.task.optimizer)),
        choices=job.choices or Choices(),
        paging=job.paging or Paging.NOTHING,
    )
    return _Programs(model, job, tools, bundle).within(budget) if job.programs else bundle


class _Programs:
    def __init__(
        self, model: Trainable, job: Training, tools: Toolchain, bundle: TrainingBundle
    ) -> None:
        assert job.shapes is not None
        self._model, self._job, self._tools, self._bundle = model, job, tools, bundle
        self._shapes = job.shapes
        self._behaviour = None if job.programs == ("run",) else examine(model, job)
        self._latest: dict[tuple[str, Choices], Draft | None] = {}
        self._sizes = {
            prefix + name: tensor.size * tensor.dtype.itemsize
            for name, tensor in bundle.tensors.items()
            for prefix in (WEIGHTS, *(() if tensor.is_statistic else bundle.moments))
        }

    def _parts(self, choices: Choices) -> int:
        return parts_of(self._shapes, choices)

    def _draft(self, name: str, choices: Choices) -> Draft | None:
        """None if it needs a frozen prefix, and none can be split off."""
        if (name, choices) not in self._latest:
            if self._latest:
                self._latest.clear()
                gc.collect()  # Graphs are cycles, and the next should not stand beside the last.
            self._latest[name, choices] = drafts.draft(
                self._model, self._job, name, choices, self._tools
            )
        return self._latest[name, choices]

    def _paged_variables(self, paging: Paging) -> frozenset[str]:
        return frozenset(
            name
            for name, size in self._sizes.items()
            if size >= SMALLEST_PAGED
            and (Paging.WEIGHTS if name.startswith(WEIGHTS) else Paging.OPTIMISER) in paging
        )

    def _with_paging(self, planned: Planned, paging: Paging) -> Planned:
        if paging & ~Paging.FROZEN:
            is_paged = self._paged_variables(paging).__contains__
            batch = Paging.BATCH in paging and not self._job.after_prefix
            planned = planned.with_paged(is_paged, Paging.GRADIENTS in paging, batch)
        return planned.with_released() if Paging.FROZEN in paging else planned

    def _measured(self, planned: Planned, choices: Choices, paging: Paging) -> Candidate:
        cost, paged = planned.cost(self._parts(choices)), self._paged_variables(paging)
        held = {n: -(-size // PAGE) * PAGE for n, size in self._sizes.items() if n not in paged}
        trained = sum(size for name, size in held.items() if name.startswith(WEIGHTS))
        footprint = Footprint(
            weights=trained + cost.constants,
            optimiser=sum(held.values()) - trained,
            arena=planned.arena.size,
            code=code_bytes(cost),
            frozen=cost.constants,
        )
        kernels = (step.kernel for step in planned.schedule.steps if isinstance(step, Run))
        has_winograd = any(isinstance(k, WinogradKernel | WinogradGradientKernel) for k in kernels)
        return Candidate(choices, paging, footprint, cost.cycles, has_winograd)

    def _candidate(self, choices: Choices, paging: Paging) -> Candidate:
        draft = self._draft(self._job.programs[0], choices)
        assert draft is not None
        return self._measured(self._with_paging(draft.planned, paging), choices, paging)

    def _choose(self, budget: Budget | None) -> tuple[Candidate, float]:
        """The way to take a step, and how much slower it is than the fastest."""
        divisible = self._behaviour and self._behaviour.divisible
        search = Search(self._candidate, self._shapes[0][0] if divisible else 1)
        found = fastest = search.fastest()
        if (choices := self._job.choices) is None:
            found = search.within(budget, fastest) if budget else fastest
        elif budget is None:
            found = self._candidate(choices, Paging.NOTHING)
        else:  # They are a checkpoint's, and others would round differently.
            found = search.paged_to_fit(choices, budget)
            if found.footprint.total > budget.room + budget.slack:
                raise refusal(budget, found.footprint)
        return found, max(found.cycles / fastest.cycles, 1.0)

    def _prefix_saves_time(self, choices: Choices) -> bool:
        if (draft := self._draft("prefix", choices)) is None:
            return False
        graph = draft.planned.graph
        boundary = sum(value.type.bytes for value in (*graph.inputs, *graph.outputs))
        return draft.planned.cost(self._parts(choices)).cycles >= boundary * _CYCLES_PER_KEPT_BYTE

    def within(self, budget: Budget | None) -> TrainingBundle:
        """The first program decides the way, and the others follow it."""
        bundle, slowdown = replace(self._bundle, behaviour=self._behaviour), 1.0
        if self._job.paging is None:
            found, slowdown = self._choose(budget)
            bundle = replace(bundle, choices=found.choices, paging=found.paging)
        choices, paging = bundle.choices, bundle.paging
        if self._job.after_prefix and not self._prefix_saves_time(choices):
            return bundle
        programs: dict[str, Program] = {}
        paged, footprints = set(self._paged_variables(paging)), []
        for name in self._job.programs:
            draft = self._draft(name, choices)
            assert draft is not None
            planned, ports = self._with_paging(draft.planned, paging), draft.ports
            footprints.append(self._measured(planned, choices, paging).footprint)
            if budget and (over := footprints[-1].total - budget.room - budget.slack) > 0:
                raise MemoryBudgetError(
                    f"the program {name!r} takes {format_size(budget.total + over)}, which is "
                    f"more than the budget of {format_size(budget.total)}",
                    budget.total + over + 2 * MEBIBYTE,
                )
            if not programs:
                cost, arena = planned.cost(self._parts(choices)), planned.arena
                timeline, placements = arena.timeline(), arena.alternatives()
                estimate = Estimate(cost.cycles, slowdown, cost.written, timeline, placements)
                bundle = replace(bundle, estimate=estimate)
            program = self._tools.program(planned)
            programs[name] = program.with_ports(ports) if ports else program
            paged |= planned.paged
            del draft, planned
        footprint = max(footprints, key=lambda each: each.total)
        return replace(bundle, programs=programs, footprint=footprint, paged=frozenset(paged))
