"""Finding the table in a text file as people and spreadsheets save it."""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from shohin.data.images import is_image_name
from shohin.errors import InputError

_SAMPLE_ROWS = 40
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a fraction or a thousand?
_SEPARATED = re.compile(r"\W{0,2}[1-9]\d{0,2}([.,'\u2019\s]\d{3})+([.,]\d+)?\W{0,2}")  # $1,234.50
_TRUTH = {"true": 1.0, "false": 0.0}


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def to_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in _TRUTH


def plain(heading: str) -> str:
    """numpy.savetxt puts "# " before its header."""
    return " ".join(heading.split()).casefold().removeprefix("# ")


def _kind(cell: str) -> str:
    """Thousands separators are refused later, but must not make names of numbers."""
    if is_number(cell) or _SEPARATED.fullmatch(cell):
        return "number"
    return "image" if is_image_name(cell) else "text"


def _numbers_columns(first: list[str], later: list[list[str]]) -> bool:
    """Whether a first row is pandas' headings for unnamed columns: 0,1,2,3 or 0,1,2,species."""
    cells = first if first[0] else first[1:]  # The row numbers have no heading.
    counting = [str(number) for number in range(len(cells))]
    if len(cells) < 3 or cells[:-1] != counting[:-1]:
        return False
    if not is_number(cells[-1]):
        return len(cells) > 3 and all(row[-1] != cells[-1] for row in later)
    # Two frames side by side start again from 0, which shows only among fractions.
    fractions = all(not cell.isdecimal() for row in later for cell in row[-len(cells) : -1])
    return cells == counting or (cells[-1] == "0" and len(cells) > 3 and fractions)


class Sheet:
    """The delimiter, header and columns, judged from the first rows."""

    def __init__(self, path: Path, label_headings: Sequence[str]) -> None:
        self.path = path
        with path.open("rb") as file:
            self._encoding = json.detect_encoding(file.read(4))
        self.delimiter = self._find_delimiter()
        rows = list(islice(self._rows(self.delimiter), _SAMPLE_ROWS))
        if not rows:
            raise InputError(f"{path} is empty")
        later = self._later_rows(self.delimiter)
        self._width = Counter(map(len, later)).most_common(1)[0][0]
        later = [cells for cells in later if len(cells) == self._width]
        self._kinds = [
            Counter(_kind(cells[column]) for cells in later).most_common(1)[0][0]
            for column in range(self._width)
        ]
        self.header: list[str] | None = None
        start = self._find_header(rows, {plain(heading) for heading in label_headings})
        if start == len(rows):
            raise InputError(f"{path} has no rows of data")
        self._first_line = rows[start][0]
        self._sample = [cells for _, cells in rows[start:] if len(cells) == self._width]
        self.columns = [column for column in range(self._width) if self._is_used(column)]
        if not self._sample or not self.columns:
            raise InputError(f"{path} has no rows of data")

    def kind(self, column: int) -> str:
        """Whether the column mostly holds a "number", an "image" path or other "text"."""
        return self._kinds[column] if column < self._width else "text"

    def sample(self, column: int) -> list[str]:
        return [cells[column] for cells in self._sample if column < len(cells)]

    def name(self, column: int) -> str:
        return repr(self.header[column]) if self.header else str(column + 1)

    def heading(self, column: int) -> str:
        return plain(self.header[column]) if self.header else ""

    def place(self, line: int, column: int) -> str:
        return f"{self.path}, line {line}, column {self.name(column)}"

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Each row of data with its line number."""
        for line, cells in self._rows(self.delimiter):
            if line < self._first_line or cells == self.header:  # Joined files repeat the header.
                continue
            if len(cells) > self._width:
                raise InputError(
                    f"{self.path}, line {line}: expected {self._width} cells, found {len(cells)}"
                )
            yield line, cells + [""] * (self._width - len(cells))

    def _rows(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Rows that are neither blank nor comments, without spaces or trailing empty cells."""
        with self.path.open(encoding=self._encoding, errors="replace", newline="") as file:
            reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
            try:
                for row in reader:
                    cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
                    if delimiter == " " and cells[:1] == ["#"]:
                        cells = cells[1:] if reader.line_num == 1 else []  # Headings, or a comment.
                    while cells and not cells[-1]:
                        cells.pop()
                    if any("\ufffd" in cell or "\0" in cell for cell in cells):
                        raise InputError(
                            f"{self.path}, line {reader.line_num}: this is not UTF-8 or UTF-16 "
                            'text; save the table as "CSV UTF-8"'
                        )
                    if cells and not (len(cells) == 1 and cells[0].startswith("#")):
                        yield reader.line_num, cells
            except csv.Error as error:
                raise InputError(f"{self.path}, line {reader.line_num}: {error}") from None

    def _later_rows(self, delimiter: str) -> list[list[str]]:
        """Some rows that are likely to be past any titles."""
        rows = [cells for _, cells in islice(self._rows(delimiter), _SAMPLE_ROWS)]
        return rows[len(rows) // 2 :]

    def _find_delimiter(self) -> str:
        def splits(delimiter: str) -> tuple[bool, bool]:
            """Whether most rows split at it, and whether any does."""
            split = [len(cells) > 1 for cells in self._later_rows(delimiter)]
            return 2 * sum(split) > len(split), any(split)

        # A comma comes last: where another delimiter fits as well, commas are decimal marks.
        best = max(";\t|,", key=splits)
        if any(splits(best)):
            return best
        # Spaces, as numpy.savetxt writes them, unless they are only those within names.
        rows = self._later_rows(" ")
        spaced = all(sum(map(is_number, cells)) >= max(1, len(cells) - 1) for cells in rows)
        return " " if spaced and all(splits(" ")) else best

    def _find_header(self, rows: list[tuple[int, list[str]]], label_headings: set[str]) -> int:
        """Set the header if there is one, and return the position of the first row of data."""
        typed = [column for column, kind in enumerate(self._kinds) if kind != "text"]
        start = 0
        for position, (_, cells) in enumerate(rows):
            # How many cells hold a number or an image where the data does.
            matches = sum(_kind(cells[n]) == self._kinds[n] for n in typed if n < len(cells))
            wide = len(cells) >= self._width
            # A single letter among numbers is more likely a class than the heading "y".
            words = [cell for cell in cells if not is_number(cell) and len(cell) > bool(matches)]
            labelled = any(plain(word) in label_headings for word in words)
            if wide and labelled and (len(cells) == self._width or not matches):
                self.header, start = cells, position + 1
                break
            numbered = position == 0 and _numbers_columns(cells, [row for _, row in rows[1:]])
            if wide and typed and (numbered or not matches):
                self.header, start = cells, position + 1
            elif matches and (wide or self.header or matches > 1):
                break
            elif self.header is None:
                start = position + 1  # A title.
        if self.header is not None:
            # Columns that are empty in most rows are still the table's.
            self._kinds += ["text"] * (len(self.header) - self._width)
            filled, self._width = self._width, len(self.header)
            for _, cells in rows[start:]:
                cells += [""] * (self._width - len(cells)) if len(cells) >= filled else []
        return start

    def _is_used(self, column: int) -> bool:
        if self.header is None:
            return any(self.sample(column))
        # pandas writes its row numbers as a first column with no heading.
        if column == 0 and self.heading(0) in ("", "unnamed: 0"):
            return self.kind(0) == "image"
        return bool(self.header[column]) or any(self.sample(column))


class Numbers:
    """Reads a table's numbers, and makes sure that its decimal mark is beyond doubt."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._first: dict[str, str] = {}  # Where each mark was first seen.
        self._certain = False

    def parse(self, cells: list[str], line: int, column: int) -> float:
        cell = cells[column]
        if not is_number(cell):
            if cell.lower() in _TRUTH:
                return _TRUTH[cell.lower()]
            found = f"found {cell!r}" if cell else "but the cell is empty"
            found += "; save it with no thousands separators" * (_kind(cell) == "number")
            raise InputError(f"{self._sheet.place(line, column)}: expected a number, {found}")
        mark = "," if "," in cell else "." if "." in cell else None
        if mark is not None:
            if mark not in self._first:
                self._first[mark] = f"{self._sheet.place(line, column)} has {cell}"
            self._certain = self._certain or not _GROUPED.fullmatch(cell)
        return to_number(cell)

    def check_marks(self) -> None:
        if len(self._first) > 1:
            raise InputError(
                f"{self._first['.']}, but {self._first[',']}: use one decimal mark throughout, "
                "and no thousands separators"
            )
        unusual = "." if self._sheet.delimiter == ";" else ","
        if unusual in self._first and not self._certain:
            raise InputError(
                f"{self._first[unusual]}, where {unusual!r} may be a decimal mark or a thousands "
                "separator; save the table with commas between cells and decimal points"
            )
