"""CSV files: features, text, or the paths of images or sounds, with labels."""

from __future__ import annotations

import json
import re
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import columns
from shohin.data.delimited import Numbers, Sheet, is_file_name
from shohin.data.disk import Spool
from shohin.data.records import Pair, Records
from shohin.errors import InputError
from shohin.specs import Array

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}
_TOTAL = re.compile(
    r"(.* )?((sub|grand ?)?totals?|sum|summe|gesamt(ergebnis|summe)?|totale|totaal|somme|suma"
    r"|合計|合计|总计|합계|итого)( g\w+l)?\W*",
    re.IGNORECASE,
)
_AVERAGE = re.compile(r"(average|avg|mean|median|mittelwert|moyenne|promedio)\W*", re.IGNORECASE)
_FOOT_ROWS = 4


class TableRecords(Records):
    """The file is parsed once into a spool, so that rows can be read in any order."""

    is_table = True

    def __init__(self, path: Path, wanted: columns.Wanted) -> None:
        self.name, self._folder = str(path), path.absolute().parent
        self._sheet = sheet = Sheet(path, wanted.headings, prose=wanted.text)
        self._numbers, self._spelled = Numbers(sheet), wanted.spelled
        groups = columns.of_labels(sheet, wanted)
        labels = [column for group in groups.values() for column in group]
        texts = columns.of_texts(sheet, labels) if wanted.text else []
        files = None if texts else columns.of_files(sheet, labels)
        features = []
        if files is None and not texts:
            features = columns.of_features(sheet, labels, wanted.order, wanted.width)
            self.columns = tuple(map(sheet.heading, features)) if sheet.header else None
        self._notes, self._features = Spool(), Spool()
        totals = _Totals(
            sheet, {0, sheet.columns[0], *labels} - {*(labels * wanted.spelled), *texts}
        )
        for line, cells in sheet.rows():
            totals.check_words(line, cells)
            label: Any = {key: self._label(line, cells, group) for key, group in groups.items()}
            inputs: Any = [self._text(line, cells, column) for column in texts] or None
            if files is not None:
                inputs = cells[files]
                if not is_file_name(inputs):
                    raise InputError(f"{sheet.place(line, files)}: {inputs!r} is no image or sound")
            elif features:
                row = np.array([self._numbers.parse(cells, line, column) for column in features])
                self._features.append(row.tobytes())
                totals.add(line, row)
            self._notes.append(json.dumps([line, label.get("", label) or None, inputs]).encode())
        totals.check_foot()
        self._numbers.check_marks()

    def __len__(self) -> int:
        return len(self._notes)

    def read(self, index: int) -> tuple[list[Any], Any]:
        _, label, inputs = json.loads(self._notes[index])
        if isinstance(inputs, str):
            return [self._folder / inputs.replace("\\", "/")], label
        if inputs is not None:
            return [Pair(*inputs) if len(inputs) == 2 else inputs[0]], label
        return [np.frombuffer(self._features[index], np.float64)], label

    def label(self, index: int) -> Any:
        return json.loads(self._notes[index])[1]

    def place(self, index: int) -> str:
        return f"{self.name}, line {json.loads(self._notes[index])[0]}"

    def _label(self, line: int, cells: list[str], group: Sequence[int]) -> Any:
        if len(group) > 1 or (self._sheet.kind(group[0]) == "number" and not self._spelled):
            return [self._numbers.parse(cells, line, column) for column in group]
        cell = cells[group[0]]
        if not cell or (cell.lower() in _MISSING and not self._spelled):
            raise InputError(f"{self._sheet.place(line, group[0])}: the label is missing")
        return cell if self._spelled else _unlisted(cell)

    def _text(self, line: int, cells: list[str], column: int) -> Any:
        if not cells[column]:
            raise InputError(f"{self._sheet.place(line, column)}: the text is missing")
        return _unlisted(cells[column])


def _unlisted(cell: str) -> Any:
    """pandas saves a list of words or of labels as Python writes it."""
    if cell.startswith("[") and cell.endswith("]") and ("," in cell or "'" in cell):
        from ast import literal_eval

        try:
            items = literal_eval(cell)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return cell
        if isinstance(items, list) and all(isinstance(item, str | int | float) for item in items):
            return items
    return cell


class _Totals:
    """Finds the rows that sum a table up, which must not become samples or classes.

    A class may well be called "total" or "average", but then several rows have it.
    """

    def __init__(self, sheet: Sheet, named_in: set[int]) -> None:
        self._sheet, self._columns = sheet, named_in
        self._seen: Counter[tuple[int, str]] = Counter()
        self._lines: dict[tuple[int, str], int] = {}
        self._foot: deque[int] = deque(maxlen=_FOOT_ROWS)
        self._sums, self._rows = np.zeros(()), 0
        self._last: tuple[int, Array] | None = None

    def check_words(self, line: int, cells: list[str]) -> None:
        self._foot.append(line)
        for column in self._columns:
            if _TOTAL.fullmatch(cell := cells[column]) or _AVERAGE.fullmatch(cell):
                if self._sheet.kind(column) != "text":
                    raise self._refusal(line, f"the row {cell!r}")
                self._seen[column, cell] += 1
                self._lines[column, cell] = line

    def add(self, line: int, row: Array) -> None:
        self._sums, self._rows, self._last = self._sums + row, self._rows + 1, (line, row)

    def check_foot(self) -> None:
        for (column, cell), line in self._lines.items():
            if self._seen[column, cell] == 1 and (_TOTAL.fullmatch(cell) or line in self._foot):
                raise self._refusal(line, f"the row {cell!r}")
        if self._last is not None and self._rows > 4:  # A total in any language, or with no name.
            line, row = self._last
            if np.count_nonzero(row) > 1 and np.allclose(self._sums, 2 * row, 1e-3, 0):
                raise self._refusal(line, "this row")

    def _refusal(self, line: int, row: str) -> InputError:
        return InputError(
            f"{self._sheet.path}, line {line}: {row} is a total of other rows, not a sample; "
            "remove it"
        )
