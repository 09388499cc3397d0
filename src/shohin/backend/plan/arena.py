"""Gives every buffer of the arena an offset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.backend.kernels.kernel import round_up
from shohin.backend.plan.reuse import Home, find_homes
from shohin.backend.plan.steps import Schedule
from shohin.backend.plan.views import Buffer
from shohin.runtime.abi import ALIGNMENT
from shohin.specs import Array

KINDS = ("activations", "gradients", "scratch")
_LOT = 4096  # Buffers that are fitted together, in quadratic time. Few models have more.


def _size(home: Home) -> int:
    return round_up(home.bytes, ALIGNMENT)


def _first_fit(homes: Sequence[Home]) -> tuple[int, dict[Home, int]]:
    """The bytes that they take, and their offsets. Each lot lies above the one before."""
    size = 0
    offsets: dict[Home, int] = {}
    for start in range(0, len(homes), _LOT):
        lot = homes[start : start + _LOT]
        placed = _lowest_offsets(lot)
        offsets |= {home: size + offset for home, offset in zip(lot, placed, strict=True)}
        size = max(offsets[home] + _size(home) for home in lot)
    return size, offsets


def _lowest_offsets(homes: Sequence[Home]) -> list[int]:
    """Put each, in turn, at the lowest offset that is free for its whole life."""
    first, last, sizes = (
        np.array(column, np.int64)
        for column in ([h.first for h in homes], [h.last for h in homes], list(map(_size, homes)))
    )
    offsets = np.zeros(len(homes), np.int64)
    for number, home in enumerate(homes):
        (rivals,) = np.nonzero((first[:number] <= home.last) & (last[:number] >= home.first))
        rivals = rivals[np.argsort(offsets[rivals])]
        free_from = np.concatenate([[0], np.maximum.accumulate(offsets[rivals] + sizes[rivals])])
        (gaps,) = np.nonzero(offsets[rivals] - free_from[:-1] >= sizes[number])
        offsets[number] = free_from[gaps[0] if len(gaps) else -1]
    return list(map(int, offsets))


@dataclass(frozen=True)
class Arena:
    homes: dict[Buffer, Home]
    offsets: dict[Home, int]
    size: int
    steps: int

    def address(self, buffer: Buffer) -> tuple[Buffer | None, int]:
        """The constant or variable that holds it, or None for the arena; and the offset there."""
        home = self.homes[buffer]
        return (None, self.offsets[home]) if home in self.offsets else (home.buffers[0], 0)

    def _alive(self, homes: Iterable[Home]) -> Array:
        changes = np.zeros(self.steps + 3, np.int64)
        for home in homes:
            changes[home.first + 1] += _size(home)
            changes[home.last + 2] -= _size(home)
        return np.cumsum(changes)[:-1]

    def timeline(self) -> dict[str, list[int]]:
        """The bytes alive before the call, at each step and after it, by kind."""
        return {
            kind: self._alive(h for h in self.offsets if h.buffers[0].kind == kind).tolist()
            for kind in KINDS
        }

    def alternatives(self) -> dict[str, int]:
        """What no placement can beat, and what the simple ones would take."""
        return {
            "lower_bound": int(self._alive(self.offsets).max()),
            "first_fit": _first_fit(sorted(self.offsets, key=lambda home: home.first))[0],
            "bump": sum(round_up(each.bytes, ALIGNMENT) for each in self.homes if each.in_arena),
        }


def place(schedule: Schedule) -> Arena:
    """The best of several orders, since none wins on every graph."""
    homes = find_homes(schedule)
    movable = [home for home in dict.fromkeys(homes.values()) if home.buffers[0].in_arena]
    orders = [
        sorted(movable, key=lambda home: -home.bytes),
        sorted(movable, key=lambda home: -home.bytes * (home.last - home.first + 1)),
        sorted(movable, key=lambda home: (home.first - home.last, -home.bytes)),
    ]
    size, offsets = min(map(_first_fit, orders), key=lambda placed: placed[0])
    return Arena(homes, offsets, size, len(schedule.steps))
