"""Finding the table in a text file as people and spreadsheets save it."""

from __future__ import annotations

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from shohin import text
from shohin.data.images import is_image_name
from shohin.data.sound import is_sound_name
from shohin.errors import InputError

_SAMPLE_ROWS = 40
_NUMBER = re.compile(r"[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234: a fraction or a thousand?
_SEPARATED = re.compile(r"\W{0,2}[1-9]\d{0,2}([.,'\u2019\s]\d{3})+([.,]\d+)?\W{0,2}")  # $1,234.50
_AMOUNT = re.compile(r"[-+\u2212]?[$€£¥]? ?\d[\d.,]*\s?(%|[$€£¥]|[^\W\d]{0,4}|°[CF]?|\w+/\w+)")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[-%$€£¥]|°[CF]?|\w+/\w+|[kMGcdmµμun]?(m[23²³]?|g|s|l|L|V|A|W|Hz|Pa|N|J|B|bar)"
    r"|K|h|min|sec|deg|rad|rpm|ppm|dB|px|in|ft|lbs?|mph|years?|days?"
)
_TRUTH = {"true": 1.0, "false": 0.0}


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def to_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("\u2212", "-"))


def is_value(cell: str) -> bool:
    return is_number(cell) or cell.lower() in _TRUTH


def plain(heading: str) -> str:
    """numpy.savetxt puts "# " before its header."""
    return " ".join(unicodedata.normalize("NFKC", heading).split()).casefold().removeprefix("# ")


def is_file_name(cell: str) -> bool:
    return is_image_name(cell) or is_sound_name(cell)


def _kind(cell: str) -> str:
    """Thousands separators are refused later, but must not make names of numbers."""
    if is_number(cell) or _SEPARATED.fullmatch(cell):
        return "number"
    return "file" if is_file_name(cell) else "text"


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


def _heads_prose(first: list[str], later: list[list[str]]) -> bool:
    """Whether a first row has only short names, of which none comes again."""
    again = {cell for row in later for cell in row}
    return all(len(cell.split()) <= 2 and cell not in again for cell in first)


class Sheet:
    """The delimiter, header and columns, judged from the first rows."""

    def __init__(self, path: Path, label_headings: Sequence[str], prose: bool = False) -> None:
        """With `prose`, cells may be sentences, which hold anything."""
        self.path, self._prose, self._quoted = path, prose, not prose
        self.delimiter = self._find_delimiter()
        if prose:
            self._quoted = self.delimiter != "\t" or self._quotes_pair_up()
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
        self._refuse_units(*rows[start])
        self._sample = [cells for _, cells in rows[start:] if len(cells) == self._width]
        self.columns = [column for column in range(self._width) if self._is_used(column)]
        if not self._sample or not self.columns:
            raise InputError(f"{path} has no rows of data")

    def kind(self, column: int) -> str:
        """Whether the column mostly holds a "number", the name of a "file", or other "text"."""
        return self._kinds[column] if column < self._width else "text"

    def has_amounts(self, column: int) -> bool:
        """Whether a column of text is numbers with a sign or a unit, such as 12% or 5 mm."""
        cells = list(filter(None, self.sample(column)))
        return 2 * sum(bool(_AMOUNT.fullmatch(cell)) for cell in cells) > len(cells)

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
                    + self._why_too_wide(cells)
                )
            if len(cells) == 1 < len(self.columns) and _kind(cells[0]) == "text":
                raise InputError(
                    f"{self.path}, line {line} has only {cells[0]!r}; "
                    "fill in its other cells, or remove it"
                )
            yield line, cells + [""] * (self._width - len(cells))

    def _rows(self, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Rows that are neither blank nor comments, without spaces or trailing empty cells."""
        quoting: Any = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        # In prose, a quote that is never closed would swallow the rows after it.
        rules = {"quoting": quoting, "strict": self._prose, "skipinitialspace": True}
        reader = csv.reader(text.read_lines(self.path), delimiter=delimiter, **rules)
        try:
            for row in reader:
                cells = [cell.strip().strip("\ufeff\u200b") for cell in row]
                if delimiter == " " and cells[:1] == ["#"]:
                    cells = cells[1:] if reader.line_num == 1 else []  # Headings, or a comment.
                while cells and not cells[-1]:
                    cells.pop()
                if cells and not (len(cells) == 1 and cells[0].startswith("#")):
                    yield reader.line_num, cells
        except csv.Error as error:
            advice = "; a cell with a quote in it must be quoted, with that quote doubled"
            raise InputError(
                f"{self.path}, line {reader.line_num}: {error}{advice * self._prose}"
            ) from None

    def _quotes_pair_up(self) -> bool:
        """Spreadsheets quote the cells between tabs, but most other programs leave them alone."""
        self._quoted = True
        try:
            return not any("\t" in cell for _, cells in self._rows("\t") for cell in cells)
        except InputError:
            return False

    def _why_too_wide(self, cells: list[str]) -> str:
        if self._prose:
            return f"; put quotes around text that has {self.delimiter!r} in it"
        pairs = (",".join(pair) for pair in pairwise(cells) if self.delimiter == ",")
        number = next(filter(_GROUPED.fullmatch, pairs), None)
        return f"; if {number} is one number, save it with no thousands separator" * bool(number)

    def _refuse_units(self, line: int, cells: list[str]) -> None:
        """The first row of data may really belong to the header."""
        numbered = [cell for n, cell in enumerate(cells) if cell and self.kind(n) == "number"]
        wordy = len(numbered) > 1 and not any(
            re.match(r"\W*\d|n/?a|null", c, re.I) for c in numbered
        )
        if self.header and (wordy or self._are_units(cells)):
            raise InputError(
                f"{self.path}, line {line} is a row of units or a second row of headings "
                f"({', '.join(numbered[:4])}); remove it"
            )

    def _are_units(self, cells: list[str]) -> bool:
        numbered = [cell for n, cell in enumerate(cells) if cell and self.kind(n) == "number"]
        return bool(numbered) and all(_UNIT.fullmatch(c) and c != "n/a" for c in numbered)

    def _later_rows(self, delimiter: str) -> list[list[str]]:
        """Some rows that are likely to be past any titles."""
        rows = [cells for _, cells in islice(self._rows(delimiter), _SAMPLE_ROWS)]
        return rows[len(rows) // 2 :]

    def _find_delimiter(self) -> str:
        def splits(delimiter: str) -> tuple[bool, bool]:
            """Whether most rows split at it, and whether any does."""
            split = [len(cells) > 1 for cells in self._later_rows(delimiter)]
            return (all(split) if self._prose else 2 * sum(split) > len(split)), any(split)

        # A comma comes last: where another delimiter fits as well, commas are decimal marks.
        best = max("\t;|," if self._prose else ";\t|,", key=splits)
        if self._prose or any(splits(best)):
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
            if self.header and self._are_units(cells):
                break
            # A single letter among numbers is more likely a class than the heading "y".
            words = [cell for cell in cells if not is_number(cell) and len(cell) > bool(matches)]
            labelled = any(plain(word) in label_headings for word in words)
            if wide and labelled and (len(cells) == self._width or not matches):
                self.header, start = cells, position + 1
                break
            if wide and self._prose and not typed:
                if _heads_prose(cells, [row for _, row in rows[position + 1 :]]):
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
            return self.kind(0) == "file"
        return bool(self.header[column]) or any(self.sample(column))


class Numbers:
    """Reads a table's numbers, and makes sure that its decimal mark is beyond doubt."""

    def __init__(self, sheet: Sheet) -> None:
        self._sheet = sheet
        self._first: dict[str, str] = {}  # Where each mark was first seen.
        self._certain: set[str] = set()  # Marks that cannot be thousands separators.

    def parse(self, cells: list[str], line: int, column: int) -> float:
        cell = cells[column]
        if not is_number(cell):
            if cell.lower() in _TRUTH:
                return _TRUTH[cell.lower()]
            found = f"found {cell!r}" if cell else "but the cell is empty"
            if cell.endswith("%"):
                found += "; save percentages as plain numbers, on the scale that the model takes"
            elif _kind(cell) == "number":
                found += "; save it with no thousands separators"
            elif is_number(unicodedata.normalize("NFKC", cell)):
                found += "; save it in half-width digits"
            elif _AMOUNT.fullmatch(cell):
                found += "; save it with no unit or currency sign"
            raise InputError(f"{self._sheet.place(line, column)}: expected a number, {found}")
        mark = "," if "," in cell else "." if "." in cell else None
        if mark is not None:
            if mark not in self._first:
                self._first[mark] = f"{self._sheet.place(line, column)} has {cell}"
            if not _GROUPED.fullmatch(cell):
                self._certain.add(mark)
        return to_number(cell)

    def check_marks(self) -> None:
        unusual = "." if self._sheet.delimiter == ";" else ","
        for mark, place in self._first.items():
            if mark not in self._certain and (self._certain or mark == unusual):
                raise InputError(
                    f"{place}, where {mark!r} may be a decimal mark or a thousands separator; "
                    "save numbers with no thousands separators, and with decimal points"
                )
        if len(self._first) > 1:
            raise InputError(
                f"{self._first['.']}, but {self._first[',']}: use one decimal mark throughout"
            )
