"""An export that takes its extents at the call: their ranges, and the arena that covers them."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.runtime import sheet
from shohin.runtime.program import Sizing
from shohin.runtime.sheet import Sheet
from shohin.specs import Array

_MOST_TRIED = 1 << 14  # Shapes. Beyond, they are sampled, and the object checks its own room.
_MEANINGS: dict[int, Callable[[Array, Array], Array]] = {
    sheet.ADD: np.add,
    sheet.MULTIPLY: np.multiply,
    sheet.DIVIDE: lambda a, b: np.where(b > 0, a // np.maximum(b, 1), 0),
    sheet.MOST: np.maximum,
    sheet.LEAST: np.minimum,
}


@dataclass(frozen=True)
class FreeExtent:
    """One number that C passes, for the dimensions that are these symbols."""

    description: str
    values: range
    symbols: tuple[int, ...]


@dataclass(frozen=True)
class Ranges:
    extents: Sequence[FreeExtent]
    sheet: Sheet  # The program's, with its conditions' after it.
    checks: Sequence[int]  # The cells that must not be negative.
    arena_cell: int
    arena_bytes: int

    def largest(self, cells: Sequence[int]) -> list[int]:
        """What these cells hold for the largest shape."""
        values = {symbol: each.values[-1] for each in self.extents for symbol in each.symbols}
        filled = self.sheet.filled([values[symbol] for symbol in sorted(values)])
        return [filled[cell] for cell in cells]


def _joined(sizing: Sizing) -> tuple[Sheet, list[int]]:
    first, (second, checks) = sizing.sheet, sizing.conditions

    def moved(cell: int) -> int:
        return cell if cell < sizing.conditions.needed else cell + len(first.cells)

    rows = [(operation, *map(moved, cells)) for operation, *cells in second.rows]
    whole = Sheet([*first.cells, *second.cells], [*first.rows, *rows])
    return whole, [moved(cell) for _, cell in checks]


def _tried(extents: Sequence[FreeExtent]) -> Array:
    """A row for each extent, and a column for each shape. The largest shape is the last."""
    sizes = [len(each.values) for each in extents]
    if math.prod(sizes) <= _MOST_TRIED:
        places = np.indices(sizes).reshape(len(sizes), -1)
    else:
        random = np.random.default_rng(0)
        places = np.array([[*random.integers(0, size, _MOST_TRIED), size - 1] for size in sizes])
    return np.asarray(np.add(places, [[each.values.start] for each in extents]))


def ranges_for(sizing: Sizing, extents: Sequence[FreeExtent]) -> Ranges:
    whole, checks = _joined(sizing)
    tried, suited, needs = _tried(extents), [], []
    for part in np.array_split(tried, -(-tried.shape[1] // 1024), axis=1):
        cells = np.repeat(np.array(whole.cells, np.int64)[:, None], part.shape[1], 1)
        for extent, values in zip(extents, part, strict=True):
            cells[list(extent.symbols)] = values
        for operation, left, right, result in whole.rows:
            cells[result] = _MEANINGS[operation](cells[left], cells[right])
        suited.append((cells[checks] >= 0).all(0))
        needs.append(cells[sizing.arenas[-1]])
    taken = np.concatenate(suited)
    if not taken.all():
        logging.getLogger("shohin").warning(
            "the object refuses %d of %d shapes tried in these ranges, such as that of extents %s: "
            "the model cannot run on them, or treats them otherwise than the largest",
            (~taken).sum(),
            taken.size,
            tried[:, np.argmin(taken)].tolist(),
        )
    arena_bytes = int(np.concatenate(needs)[taken].max())
    return Ranges(extents, whole, checks, sizing.arenas[-1], arena_bytes)
