"""Chooses the fastest way to take a step that fits in memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from shohin.compiler.requests import Choices
from shohin.errors import MemoryBudgetError
from shohin.sizes import MEBIBYTE, format_size

_SEGMENTS = (2, 4, 8, 16)
_KERNEL_BYTES, _STEP_BYTES = 3500, 2500  # Code and tables, for the step and for evaluation.
_PAGED_WINDOW = 5 * MEBIBYTE // 2  # Of paged state that is mapped while a part is updated.
_PAGING_CYCLES_PER_BYTE = 0.7
_CACHE_FRIENDLY = 96 * MEBIBYTE  # An arena up to this gains nothing from being smaller.
_NOISE = MEBIBYTE  # How much the interpreter's size differs from run to run.


@dataclass(frozen=True)
class Demands:
    """What is needed whatever the choices."""

    interpreter: int
    data: int
    weights: int
    moments: int


@dataclass(frozen=True)
class Candidate:
    choices: Choices
    paged: bool
    facts: dict[str, Any]
    demands: Demands

    @property
    def fixed(self) -> dict[str, int]:
        """The bytes of each kind that lie outside the arena."""
        demands, facts = self.demands, self.facts
        program = facts["kernels"] * _KERNEL_BYTES + facts["steps"] * _STEP_BYTES
        return {
            "weights": demands.weights + facts["constants"],
            "optimiser": min(_PAGED_WINDOW, demands.moments) if self.paged else demands.moments,
            "data": demands.data,
            "interpreter": demands.interpreter + program,
        }

    @property
    def peak(self) -> int:
        return self.peak_with(self.facts["arena"])

    def peak_with(self, arena: int) -> int:
        return sum(self.fixed.values()) + arena

    @property
    def cycles(self) -> float:
        paging = self.demands.moments * _PAGING_CYCLES_PER_BYTE if self.paged else 0
        return float(self.facts["cycles"] + paging)


@dataclass(frozen=True)
class Search:
    """`plan` gives the compiler's facts for some choices."""

    plan: Callable[[Choices], dict[str, Any]]
    demands: Demands
    batch: int  # 1 where it may not be cut into micro-batches.
    can_page: bool

    def candidate(self, choices: Choices, paged: bool = False) -> Candidate:
        return Candidate(choices, paged, self.plan(choices), self.demands)

    def _micro_batches(self) -> list[int]:
        divisors = [size for size in range(self.batch // 2, 0, -1) if self.batch % size == 0]
        return [0, *divisors]

    def fastest(self) -> Candidate:
        """With no budget: the whole batch at once, unless smaller parts are kinder to the cache."""
        best, *smaller = self._micro_batches()
        found = self.candidate(Choices(best))
        for size in smaller:
            if found.facts["arena"] <= _CACHE_FRIENDLY:
                break
            following = self.candidate(Choices(size))
            if following.cycles >= found.cycles:
                break
            found = following
        return found

    def _leaner(self, choices: Choices) -> Iterator[Choices]:
        """Ever smaller and slower ways with one size of micro-batch."""
        yield choices
        if choices.micro_batch:
            yield (choices := replace(choices, hoist=False))
        yield (choices := replace(choices, winograd=False))
        if choices.micro_batch == self._micro_batches()[-1]:
            yield from (replace(choices, segments=count) for count in _SEGMENTS)

    def within(self, budget: int) -> Candidate:
        """The quickest plan that fits. Planning takes time too, so hopeless ones are skipped."""
        smallest = fastest = self.fastest()
        if fastest.peak <= budget:
            return fastest
        best: Candidate | None = None
        sizes = self._micro_batches()
        for size in sizes[sizes.index(fastest.choices.micro_batch) :]:
            for choices in self._leaner(Choices(size)):
                found = self.candidate(choices)
                if best and found.cycles >= best.cycles:
                    break
                lean = replace(found, paged=self.can_page)
                smallest = min(smallest, lean, key=lambda each: each.peak)
                if fitting := [each for each in (found, lean) if each.peak <= budget]:
                    best = min(filter(None, [best, fitting[0]]), key=lambda each: each.cycles)
                # Leaner algorithms save at most the packed weights, and a part of the arena.
                least = lean.peak_with(found.facts["arena"] // 3) - found.facts["constants"]
                if found.peak <= budget or (size != sizes[-1] and least > budget):
                    break
        if best is None:
            raise self.refusal(budget, smallest)
        return best

    def resumed(self, choices: Choices, budget: int | None) -> Candidate:
        """The choices that a checkpoint was made with, since others would round differently."""
        found = self.candidate(choices)
        if budget and found.peak > budget:
            found = replace(found, paged=self.can_page)
            if found.peak > budget + _NOISE:
                return self.within(budget)  # The budget was lowered: going on matters more.
        return found

    def refusal(self, budget: int, smallest: Candidate) -> MemoryBudgetError:
        minimum = -(-(smallest.peak + _NOISE) // MEBIBYTE) * MEBIBYTE
        parts = smallest.fixed | {"activations and gradients": smallest.facts["arena"]}
        advice = ['training fewer weights (train="head", "last:N", "bias" or "lora:RANK")']
        advice += ["smaller inputs", "a smaller batch"]
        if self.demands.moments and not self.can_page:
            advice.append("a state folder on a disk, where the optimiser could wait")
        return MemoryBudgetError(
            f"training does not fit in {format_size(budget)}: the smallest budget that does is "
            f"{minimum // MEBIBYTE}MiB ("
            + ", ".join(f"{kind} {format_size(size)}" for kind, size in parts.items())
            + f"). What would lower it: {'; '.join(advice)}",
            minimum,
        )
