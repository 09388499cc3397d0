"""Chooses the fastest way to take a step that fits in memory, for Python and for C alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from shohin.compiler.bundles import Choices, Footprint, Paging
from shohin.compiler.jobs import Budget
from shohin.errors import MemoryBudgetError
from shohin.sizes import MEBIBYTE, format_size

_SEGMENTS = (2, 4, 8, 16, 32)
_WORTH_TRYING = 1.15  # Planning another way takes seconds, so it must be able to gain this much.
_HOPELESS = 4  # Times the room: with such an arena, a smaller micro-batch is the better cure.
_MODEST = 1024 * MEBIBYTE  # Of an arena, where there is no budget.
_CACHE_FRIENDLY = 96 * MEBIBYTE  # An arena up to this gains nothing from being smaller.

# From what costs least to what costs most, in time and in wear on the disk.
_STATE = Paging.FROZEN | Paging.OPTIMISER
_LADDER = (
    Paging.NOTHING,
    Paging.FROZEN,
    Paging.OPTIMISER,
    _STATE,
    _STATE | Paging.GRADIENTS,
    _STATE | Paging.GRADIENTS | Paging.WEIGHTS,
    ~Paging.NOTHING,
)


@dataclass(frozen=True)
class Candidate:
    choices: Choices
    paging: Paging
    footprint: Footprint
    cycles: float
    has_winograd: bool = True


@dataclass(frozen=True)
class Search:
    candidate: Callable[[Choices, Paging], Candidate]
    batch: int  # 1 where it may not be cut into micro-batches.

    def micro_batches(self) -> list[int]:
        """The whole batch, and then its divisors from the largest down."""
        small = [size for size in range(1, math.isqrt(self.batch) + 1) if self.batch % size == 0]
        divisors = {*small, *(self.batch // size for size in small)} - {self.batch}
        return [0, *sorted(divisors, reverse=True)]

    def fastest(self) -> Candidate:
        """With no budget: the whole batch at once, unless smaller parts are kinder to the cache."""
        whole, *smaller = self.micro_batches()
        found = self.candidate(Choices(whole), Paging.NOTHING)
        for size in smaller:
            if found.footprint.arena <= _CACHE_FRIENDLY:
                break
            following = self.candidate(Choices(size), Paging.NOTHING)
            if following.cycles >= found.cycles:
                break
            found = following
        # A little speed is not worth gigabytes, as for a batch of long sequences.
        per_sample = found.footprint.arena / (found.choices.micro_batch or self.batch)
        if found.footprint.arena > _MODEST and smaller:
            size = next((each for each in smaller if each * per_sample <= _MODEST), smaller[-1])
            if size != found.choices.micro_batch:
                modest = self.candidate(Choices(size), Paging.NOTHING)
                found = modest if modest.cycles < _WORTH_TRYING * found.cycles else found
        return found

    def paged_to_fit(self, choices: Choices, budget: Budget) -> Candidate:
        """With the least paging that fits or, if none does, with the most."""
        *lesser, most = dict.fromkeys(each & budget.pageable for each in _LADDER)
        leanest = self.candidate(choices, most)
        if leanest.footprint.total > budget.room:
            return leanest
        candidates = (self.candidate(choices, paging) for paging in lesser)
        return next((each for each in candidates if each.footprint.total <= budget.room), leanest)

    def _leaner(self, size: int, budget: Budget) -> Iterator[Candidate]:
        """Ever smaller and slower ways with one size of micro-batch. Each keeps those changes
        before it that saved something."""
        last = self.paged_to_fit(Choices(size), budget)
        yield last
        changes: list[dict[str, Any]] = [{"hoist": False}] * bool(size)
        changes += [{"winograd": False}] * last.has_winograd
        # So many segments keep at least that share of the arena.
        room = budget.room - (last.footprint.total - last.footprint.arena - last.footprint.frozen)
        *fewer, before_last, most = _SEGMENTS
        counts = [*(n for n in fewer if last.footprint.arena <= room * n), before_last, most]
        for change in changes + [{"segments": count} for count in counts]:
            found = self.paged_to_fit(replace(last.choices, **change), budget)
            yield found
            saves = found.footprint.total < last.footprint.total or found.paging != last.paging
            if saves:
                last = found
            elif "segments" in change and change["segments"] > counts[0]:
                return

    def within(self, budget: Budget, fastest: Candidate) -> Candidate:
        """The quickest way that fits. Planning takes time too, so hopeless ones are skipped."""
        if fastest.footprint.total <= budget.room:
            return fastest
        best, smallest, sizes = None, fastest, self.micro_batches()
        for size in sizes[sizes.index(fastest.choices.micro_batch) :]:
            share = (size or self.batch) / (fastest.choices.micro_batch or self.batch)
            if size != sizes[-1] and fastest.footprint.arena * share > _HOPELESS * budget.room:
                continue
            for found in self._leaner(size, budget):
                needs, choices = found.footprint, found.choices
                smallest = min(smallest, found, key=lambda each: each.footprint.total)
                if needs.total <= budget.room:
                    best = min(best or found, found, key=lambda each: each.cycles)
                # A leaner way is slower, and can be better only by paging less.
                unpaged = self.candidate(choices, Paging.NOTHING).cycles
                if best and unpaged * _WORTH_TRYING >= best.cycles:
                    break
                # It saves at most the packed weights, and a part of the arena.
                packs_once = size and choices.hoist
                least = needs.total - needs.frozen - needs.arena * (0.75 if packs_once else 0.6)
                if size != sizes[-1] and least > budget.room:
                    break
        if best is None:
            raise refusal(budget, smallest.footprint)
        return best


def refusal(budget: Budget, smallest: Footprint) -> MemoryBudgetError:
    # A mebibyte more, as the interpreter's size differs from run to run.
    minimum = -(-(budget.interpreter + budget.data + smallest.total) // MEBIBYTE) + 1
    parts = {
        "weights": smallest.weights,
        "optimiser": smallest.optimiser,
        "data": budget.data,
        "interpreter": budget.interpreter + smallest.code,
        "activations and gradients": smallest.arena,
    }
    advice = ['training fewer weights (train="head", "last:N", "bias" or "lora:RANK")']
    advice += ["smaller inputs", "a smaller batch"]
    if Paging.WEIGHTS not in budget.pageable:
        advice.append("a state folder on a disk, where weights and their gradients could wait")
    return MemoryBudgetError(
        f"training does not fit in {format_size(budget.total)}: the smallest budget that does is "
        f"{minimum}MiB ("
        + ", ".join(f"{kind} {format_size(size)}" for kind, size in parts.items())
        + f"). What would lower it: {'; '.join(advice)}",
        minimum * MEBIBYTE,
    )
