"""Gives every buffer of the arena an offset.

Where sizes are free, buffers are fitted at typical sizes, and keep that order from bottom to top:
at each call, one starts where the highest of those that it rests on ends.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from shohin.backend.kernels.kernel import round_up
from shohin.backend.plan.reuse import Home, find_homes
from shohin.backend.plan.sheets import SheetWriter
from shohin.backend.plan.steps import Schedule
from shohin.backend.plan.views import Buffer
from shohin.ir import extents
from shohin.runtime import sheet
from shohin.runtime.abi import ALIGNMENT
from shohin.specs import Array

KINDS = ("activations", "gradients", "scratch")
_LARGEST_TYPICAL = 1 << 48  # Bytes. A lot of such buffers still adds up within int64.
_LOT = 4096  # Buffers that are fitted together, in quadratic time. Few models have more.


def _size(home: Home) -> int:
    return round_up(_typical_bytes(home), ALIGNMENT)


def _typical_bytes(home: Home) -> int:
    """What grows faster counts for more, so that it never comes to rest on its like in a pile."""
    if not extents.is_free(home.bytes):
        return home.bytes
    return min(extents.nominal(home.bytes) << 2 * extents.degree(home.bytes), _LARGEST_TYPICAL)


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
    # With free sizes: what each rests on, lowest first. Its offset is then only a lower limit.
    supports: dict[Home, list[Home]] = field(default_factory=dict)

    def cells(self, writer: SheetWriter) -> tuple[dict[Home, int], list[int]]:
        """The cells of the offsets, and of the bytes that each stage of a call needs."""
        starts: dict[Home, int] = {}
        ends: dict[Home, int] = {}
        sizes = [writer.cell(self.size)]
        for stage, lot in itertools.groupby(self.supports, _stage):
            floor, homes = sizes[-1], list(lot)
            for home in homes:
                below = [ends[each] for each in self.supports[home]]
                own = writer.cell(self.offsets[home]) if self.offsets[home] or not stage else floor
                starts[home] = writer.combine(sheet.MOST, below) if below else own
                size = writer.cell(round_up(home.bytes, ALIGNMENT))
                ends[home] = writer.combine(sheet.ADD, [starts[home], size])
            covered = {each for home in homes for each in self.supports[home]}
            tops = [ends[home] for home in homes if home not in covered]
            sizes += [floor] * (stage + 1 - len(sizes))
            sizes.append(writer.combine(sheet.MOST, [floor, *tops]))
        return starts, sizes[1:] or sizes

    def at(self, symbols: Sequence[int]) -> Arena:
        """The offsets of one call."""
        if not self.supports:
            return self
        writer = SheetWriter(len(symbols))
        starts, sizes = self.cells(writer)
        cells = writer.sheet.filled(symbols)
        offsets = {home: cells[cell] for home, cell in starts.items()}
        return Arena(self.homes, offsets, cells[sizes[-1]], self.steps)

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
    homes = find_homes(schedule)
    movable = [home for home in dict.fromkeys(homes.values()) if home.buffers[0].in_arena]
    if not any(extents.is_free(home.bytes) for home in movable):
        size, offsets = _best_fit(movable)
        return Arena(homes, offsets, size, len(schedule.steps))
    # What the data decide lies above the rest, which so stays where it is when that is found.
    supports: dict[Home, list[Home]] = {}
    for _, lot in itertools.groupby(sorted(movable, key=_stage), _stage):
        supports |= _stacked(_best_fit(list(lot))[1])
    return Arena(homes, dict.fromkeys(movable, 0), 0, len(schedule.steps), supports)


def _stage(home: Home) -> int:
    return extents.stage_of(home.bytes)


def _best_fit(homes: Sequence[Home]) -> tuple[int, dict[Home, int]]:
    """The best of several orders, since none wins on every graph."""
    sizes = {home: _typical_bytes(home) for home in homes}
    orders = [
        sorted(homes, key=lambda home: -sizes[home]),
        sorted(homes, key=lambda home: -sizes[home] * (home.last - home.first + 1)),
        sorted(homes, key=lambda home: (home.first - home.last, -sizes[home])),
    ]
    return min(map(_first_fit, orders), key=lambda placed: placed[0])


def _stacked(offsets: dict[Home, int]) -> dict[Home, list[Home]]:
    """Each rests on its neighbour below whenever either is born, which orders all that coexist."""
    supports: dict[Home, list[Home]] = {
        home: [] for home in sorted(offsets, key=offsets.__getitem__)
    }
    alive: list[Home] = []
    for home in sorted(offsets, key=lambda home: home.first):
        if not home.bytes:
            continue
        alive = [each for each in alive if each.last >= home.first]
        place = bisect.bisect(alive, offsets[home], key=offsets.__getitem__)
        alive.insert(place, home)
        for lower, upper in itertools.pairwise(alive[max(place - 1, 0) : place + 2]):
            supports[upper].append(lower)
    return supports
