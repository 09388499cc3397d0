"""Lifetimes, and which buffers can be the same memory because a step works in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from shohin.backend.plan.steps import Run, Schedule
from shohin.backend.plan.views import Buffer


@dataclass(eq=False, slots=True)
class Home:
    """Memory that one or more buffers use in turn, from step `first` to step `last`."""

    buffers: list[Buffer]  # One that is not in the arena comes first.
    first: int
    last: int
    touched: set[int]

    @property
    def bytes(self) -> int:
        return self.buffers[0].bytes


def _in_place_pairs(step: Run) -> Iterator[tuple[Buffer, Buffer]]:
    """(read, written), where each position of the first is read before the second's is written."""
    ways = Counter(access.buffer for access in set(step.accesses))
    whole = [each for each in step.accesses if each.by_position and each.view.is_whole]
    reads = [each for each in whole if not each.writes and ways[each.buffer] == 1]
    for write in (each for each in whole if each.writes):
        for read in reads:
            if read.view.runs == write.view.runs and read.buffer.bytes == write.buffer.bytes:
                yield read.buffer, write.buffer


class _Homes:
    def __init__(self, schedule: Schedule) -> None:
        self.steps = schedule.steps
        self.of: dict[Buffer, Home] = {}
        uses = [(-1, buffer) for buffer in schedule.inputs]
        uses += [
            (n, access.buffer) for n, step in enumerate(self.steps) for access in step.accesses
        ]
        uses += [(len(self.steps), buffer) for buffer in schedule.outputs]
        for number, buffer in uses:
            if buffer not in self.of:
                self.of[buffer] = Home([buffer], number if buffer.in_arena else -1, number, set())
            self.of[buffer].touched.add(number)
            self.of[buffer].last = number if buffer.in_arena else len(self.steps)
        for start, end in schedule.loops:
            for step in self.steps[start : end + 1]:
                for home in (self.of[access.buffer] for access in step.accesses):
                    if home.first < start:  # The next turn needs it again.
                        home.last = max(home.last, end)

    def merge(self, kept: Home, other: Home) -> None:
        kept.buffers += other.buffers
        kept.touched |= other.touched
        kept.first, kept.last = min(kept.first, other.first), max(kept.last, other.last)
        self.of.update(dict.fromkeys(other.buffers, kept))

    def write_handovers_directly(self) -> None:
        """Compute a next value straight into its variable, if the old one is done with by then."""
        for number, step in enumerate(self.steps):
            if not (isinstance(step, Run) and step.is_handover):
                continue
            source, target = (self.of[access.buffer] for access in step.accesses)
            if source is target or source.last > number or source.first <= target.first:
                continue
            if any(source.first < each < number for each in target.touched):
                continue
            if source.first not in target.touched or self._overwrites(source, target):
                self.merge(target, source)

    def _overwrites(self, source: Home, target: Home) -> bool:
        step = self.steps[source.first]
        if not isinstance(step, Run):
            return False
        shared = {access.buffer for access in step.accesses if self.of[access.buffer] is target}
        safe = {read for read, written in _in_place_pairs(step) if self.of[written] is source}
        return shared <= safe

    def overwrite_dead_operands(self) -> None:
        for number, step in enumerate(self.steps):
            if not isinstance(step, Run) or step.is_handover:
                continue
            for read, written in _in_place_pairs(step):
                old, new = self.of[read], self.of[written]
                if (
                    old.last == number == new.first
                    and old is not new
                    and self._overwrites(new, old)
                ):
                    self.merge(old, new)


def find_homes(schedule: Schedule) -> dict[Buffer, Home]:
    homes = _Homes(schedule)
    homes.write_handovers_directly()
    homes.overwrite_dead_operands()
    homes.write_handovers_directly()  # Now for values that went through a chain of such steps.
    return homes.of
