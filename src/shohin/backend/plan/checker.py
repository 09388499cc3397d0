"""Proves that no two live buffers overlap, without trusting the planner's lifetimes.

It plays the steps, each loop twice, and tracks whose bytes each address holds. Writing a buffer
evicts those that it overlaps, and reading one that was evicted is the fault.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from shohin.backend.plan.arena import Arena
from shohin.backend.plan.steps import Access, Jump, Schedule, Step
from shohin.backend.plan.views import Buffer, View
from shohin.ir.extents import current_judge, value_at

Address = Callable[[Buffer], tuple[Buffer | None, int]]


class PlanError(AssertionError):
    """A bug in the planner."""


def _playing_order(steps: list[Step]) -> Iterator[int]:
    places = {step: number for number, step in enumerate(steps)}
    repeated: set[int] = set()
    number = 0
    while number < len(steps):
        yield number
        step = steps[number]
        if isinstance(step, Jump) and places[step.target] < number and number not in repeated:
            repeated.add(number)
            number = places[step.target]
        else:
            number += 1


def _reach(access: Access) -> tuple[int, int]:
    """The first byte that a view touches, and the byte after its last."""
    view = access.view
    spans = [(extent - 1) * stride for extent, stride in view.runs]
    low = view.offset + sum(span for span in spans if span < 0)
    high = view.offset + sum(span for span in spans if span > 0) + 1
    return low * view.dtype.itemsize, high * view.dtype.itemsize


def _check_step(number: int, step: Step, address: Address) -> None:
    for access in step.accesses:
        low, high = _reach(access)
        if access.view.size and (low < 0 or high > access.buffer.bytes):
            raise PlanError(f"step {number} reaches outside a buffer")
        if access.writes and access.buffer.contents is not None:
            raise PlanError(f"step {number} writes a constant")
    for write in (access for access in step.accesses if access.writes):
        region, start = address(write.buffer)
        for other in step.accesses:
            other_region, other_start = address(other.buffer)
            apart = (
                start + write.buffer.bytes <= other_start
                or other_start + other.buffer.bytes <= start
            )
            if other.buffer is write.buffer or other_region is not region or apart:
                continue
            same = (start, _reach(write), write.view.runs) == (
                other_start,
                _reach(other),
                other.view.runs,
            )
            if other.writes or not (same and write.by_position and other.by_position):
                raise PlanError(f"step {number} overwrites one of its own operands")


def _for_call(schedule: Schedule, symbols: Sequence[int]) -> tuple[Schedule, dict[Buffer, Buffer]]:
    """The schedule with every size an integer, and the buffer that each new one stands for."""

    @cache
    def value(number: int) -> int:
        return value_at(number, symbols)

    @cache
    def buffer(free: Buffer) -> Buffer:
        fixed = replace(free, bytes=value(free.bytes)) if free.in_arena else free
        originals[fixed] = free
        return fixed

    def access(free: Access) -> Access:
        runs = tuple((value(extent), value(stride)) for extent, stride in free.view.runs)
        view = View(buffer(free.buffer), free.view.dtype, runs, value(free.view.offset))
        return replace(free, view=view)

    originals: dict[Buffer, Buffer] = {}
    steps = [
        replace(step, accesses=list(map(access, step.accesses))) if step.accesses else step
        for step in schedule.steps
    ]
    ports = (list(map(buffer, each)) for each in (schedule.inputs, schedule.outputs))
    return Schedule(steps, *ports), originals


def check_call(schedule: Schedule, arena: Arena, symbols: Sequence[int] | None = None) -> None:
    """Check a plan at these values of its symbols: by default, those of the call at hand."""
    if symbols is None and (judge := current_judge.get()) is not None:
        symbols = judge.values
    if not symbols:
        check(schedule, arena.address, arena.size)
        return
    (schedule, originals), arena = _for_call(schedule, symbols), arena.at(symbols)
    check(schedule, lambda buffer: arena.address(originals[buffer]), arena.size)


def check(schedule: Schedule, address: Address, arena_bytes: int) -> None:
    residents: dict[Buffer | None, list[tuple[int, int, Buffer]]] = {}
    present: set[Buffer] = set()
    first_writers: dict[Buffer, int] = {}

    def admit(buffer: Buffer) -> None:
        region, start = address(buffer)
        stop = start + buffer.bytes
        if start < 0 or stop > (arena_bytes if region is None else region.bytes):
            raise PlanError("a buffer lies outside its region")
        if buffer.bytes:
            listed = residents.setdefault(region, [])
            low = bisect.bisect_right(listed, start, key=lambda entry: entry[1])
            high = bisect.bisect_left(listed, stop, key=lambda entry: entry[0])
            present.difference_update(entry[2] for entry in listed[low:high])
            listed[low:high] = [(start, stop, buffer)]
        present.add(buffer)

    def require(buffer: Buffer, when: str) -> None:
        if buffer.bytes and buffer not in present:
            raise PlanError(f"a buffer of {buffer.bytes} bytes is overwritten or unset {when}")

    used = dict.fromkeys(access.buffer for step in schedule.steps for access in step.accesses)
    stored = [buffer for buffer in used if not buffer.in_arena]
    for buffer in (*stored, *schedule.inputs):
        admit(buffer)
    for number, step in enumerate(schedule.steps):
        _check_step(number, step, address)
    for number in _playing_order(schedule.steps):
        accesses = schedule.steps[number].accesses
        for access in accesses:
            # A later writer of a part counts on what the earlier ones wrote.
            partial = (
                access.writes
                and access.view.size * access.view.dtype.itemsize < access.buffer.bytes
            )
            first = first_writers.setdefault(access.buffer, number) if access.writes else None
            if access.reads or (partial and first != number):
                require(access.buffer, f"at step {number}")
        for access in accesses:
            if access.writes:
                admit(access.buffer)
    for buffer in (*stored, *schedule.outputs):
        require(buffer, "at the end")
