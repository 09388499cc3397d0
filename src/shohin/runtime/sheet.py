"""The arithmetic that takes a call's free dimensions to its extents, offsets and tasks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

ADD, MULTIPLY, DIVIDE, MOST, LEAST = range(5)
ROW_WORDS = 4
LARGEST = 2**31  # No symbol reaches it, and no tensor of a free shape has that many elements.
_MEANINGS = (operator.add, operator.mul, lambda a, b: a // b if b > 0 else 0, max, min)


class Sheet(NamedTuple):
    """Numbered cells. The first are the symbols, and the others constants or results of rows."""

    cells: Sequence[int]  # As they start.
    rows: Sequence[Sequence[int]]  # An operation, the cells of its two operands, and its own.

    def filled(self, symbols: Sequence[int]) -> list[int]:
        """Every cell, in exact arithmetic. Generated code does the same to lay out a call."""
        cells = [*symbols, *self.cells[len(symbols) :]]
        for operation, left, right, result in self.rows:
            cells[result] = _MEANINGS[operation](cells[left], cells[right])
        return cells


class Conditions(NamedTuple):
    """What the symbols must satisfy for a program to be the one for a call."""

    sheet: Sheet
    checks: Sequence[Sequence[int]]  # How many symbols it needs, and a cell that is not negative.

    def hold(self, symbols: Sequence[int]) -> bool:
        """Whether none fails, of those that these symbols decide."""
        cells = self.sheet.filled(symbols[: self.needed])
        return all(cells[cell] >= 0 for count, cell in self.checks if count <= len(symbols))

    @property
    def needed(self) -> int:
        """How many symbols it takes to decide them all."""
        return self.checks[-1][0] if self.checks else 0
