"""Writes free extents as the rows of a sheet, each part once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from shohin.ir import extents
from shohin.ir.extents import Atom, Symbol
from shohin.runtime import sheet
from shohin.runtime.sheet import Conditions, Sheet

_OPERATIONS = {"quotient": sheet.DIVIDE, "most": sheet.MOST, "least": sheet.LEAST}


class SheetWriter:
    def __init__(self, symbols: int) -> None:
        self._cells = [1] * symbols
        self._rows: dict[tuple[int, int, int], int] = {}
        self._known: dict[extents.Terms, int] = {}

    @property
    def sheet(self) -> Sheet:
        return Sheet(self._cells, [(*row, result) for row, result in self._rows.items()])

    def _new(self, start: int) -> int:
        self._cells.append(start)
        return len(self._cells) - 1

    def combine(self, operation: int, cells: Iterable[int]) -> int:
        """The cell that folds these cells with one of the sheet's operations."""

        def row(left: int, right: int) -> int:
            if (operation, left, right) not in self._rows:
                self._rows[operation, left, right] = self._new(0)
            return self._rows[operation, left, right]

        return reduce(row, cells)

    def cell(self, number: int) -> int:
        terms = extents.terms_of(number)
        if terms not in self._known:
            self._known[terms] = (
                self.combine(sheet.ADD, [self._term(*term) for term in terms])
                if extents.is_free(number)
                else self._new(number)
            )
        return self._known[terms]

    def _term(self, atoms: Sequence[Atom], factor: int) -> int:
        scale = [] if factor == 1 and atoms else [self.cell(factor)]
        return self.combine(sheet.MULTIPLY, [*map(self._atom, atoms), *scale])

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return atom.number
        return self.combine(_OPERATIONS[atom.function], map(self.cell, atom.operands))


def conditions_for(naturals: Sequence[int]) -> Conditions:
    """The conditions that none of these is negative."""
    by_count: dict[int, list[int]] = {}
    for each in naturals:
        count = max((symbol.number + 1 for symbol in extents.symbols_of(each)), default=0)
        by_count.setdefault(count, []).append(each)
    writer = SheetWriter(max(by_count, default=0))
    checks = [
        (count, writer.combine(sheet.LEAST, map(writer.cell, by_count[count])))
        for count in sorted(by_count)
    ]
    return Conditions(writer.sheet, checks)
