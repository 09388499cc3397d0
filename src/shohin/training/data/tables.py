"""CSV files: features or image paths, with a label column."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shohin.errors import InputError
from shohin.training.data.delimited import Numbers, Sheet, is_number, is_value, plain
from shohin.training.data.disk import Spool
from shohin.training.data.images import is_image_name
from shohin.training.data.records import Records

_log = logging.getLogger("shohin")
_LABEL_HEADINGS = ("label", "labels", "class", "target", "category", "y")
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}


class TableRecords(Records):
    """The file is parsed once into a spool, so that rows can be read in any order."""

    is_table = True

    def __init__(
        self,
        path: Path,
        labelled: bool,
        label_columns: Sequence[str],
        feature_order: Sequence[str] | None = None,
    ) -> None:
        self.name, self._folder = str(path), path.absolute().parent
        sheet = Sheet(path, [*label_columns] or _LABEL_HEADINGS)
        labels = _label_columns(sheet, label_columns) if labelled else []
        features = [column for column in sheet.columns if column not in labels]
        pictures = [column for column in features if sheet.kind(column) == "image"]
        if not pictures:
            features = _without_remarks(sheet, features)
        if len(pictures) > 1 or not features:
            found = (
                "several columns of image paths"
                if pictures
                else "no column of numbers or image paths"
            )
            raise InputError(f"{path} has {found}")
        self._has_images = bool(pictures)
        if sheet.header is not None and not pictures:
            features = _ordered(sheet, features, feature_order)
            self.columns = tuple(plain(sheet.header[column]) for column in features)
        named = len(labels) == 1 and sheet.kind(labels[0]) != "number"
        self._notes, self._features = Spool(), Spool()
        numbers = Numbers(sheet)
        for line, cells in sheet.rows():
            label: Any = [numbers.parse(cells, line, column) for column in labels if not named]
            if named:
                label = cells[labels[0]]
                if label.lower() in _MISSING:
                    raise InputError(f"{sheet.place(line, labels[0])}: the label is missing")
            picture = cells[pictures[0]] if pictures else None
            if picture is None:
                row = [numbers.parse(cells, line, column) for column in features]
                self._features.append(np.array(row, np.float64).tobytes())
            elif not is_image_name(picture):
                raise InputError(f"{sheet.place(line, pictures[0])}: {picture!r} is not an image")
            self._notes.append(json.dumps([line, label or None, picture]).encode())
        numbers.check_marks()

    def __len__(self) -> int:
        return len(self._notes)

    def read(self, index: int) -> tuple[list[Any], Any]:
        _, label, picture = json.loads(self._notes[index])
        if self._has_images:
            return [self._folder / picture.replace("\\", "/")], label
        return [np.frombuffer(self._features[index], np.float64)], label

    def label(self, index: int) -> Any:
        return json.loads(self._notes[index])[1]

    def place(self, index: int) -> str:
        return f"{self.name}, line {json.loads(self._notes[index])[0]}"


def _label_columns(sheet: Sheet, asked: Sequence[str]) -> list[int]:
    headings = [plain(heading) for heading in sheet.header or ()]
    if asked:
        return [_column(sheet, headings, name) for name in asked]
    for name in _LABEL_HEADINGS:
        if name in headings:
            return [_column(sheet, headings, name)]
    candidates = [column for column in sheet.columns if sheet.kind(column) == "text"]
    if len(sheet.columns) == 2 and not candidates:
        candidates = [column for column in sheet.columns if sheet.kind(column) != "image"]
    if len(candidates) == 1:
        return candidates
    ends = [column for column in (sheet.columns[0], sheet.columns[-1]) if _counts(sheet, column)]
    if ends == [sheet.columns[-1]]:
        _log.warning("%s: taking the last column as the label", sheet.path)
        return ends
    raise InputError(
        f"{sheet.path}: cannot tell which column is the label; head it 'label', "
        "or give its heading or number with the option `label_column`"
    )


def _without_remarks(sheet: Sheet, columns: list[int]) -> list[int]:
    """Leaving out a real feature cannot pass unnoticed: the rest would not fit the model."""
    kept = [column for column in columns if any(map(is_value, sheet.sample(column)))]
    for column in columns:
        if column not in kept:
            _log.warning("%s: left out column %s, which is text", sheet.path, sheet.name(column))
    return kept


def _counts(sheet: Sheet, column: int) -> bool:
    return all(re.fullmatch(r"\d+([.,]0*)?", cell) for cell in sheet.sample(column))


def _column(sheet: Sheet, headings: list[str], name: str) -> int:
    if headings.count(plain(name)) > 1:
        raise InputError(f"{sheet.path} has several columns headed {name!r}")
    if plain(name) in headings:
        return headings.index(plain(name))
    if name.isdecimal() and int(name) - 1 in sheet.columns:
        return int(name) - 1
    known = ", ".join(map(repr, sheet.header[:20])) if sheet.header else "numbered from 1"
    raise InputError(f"{sheet.path} has no column {name!r}; its columns are {known}")


def _ordered(sheet: Sheet, features: list[int], order: Sequence[str] | None) -> list[int]:
    """Match the columns of the table that was trained on, by heading."""
    headings = [plain(sheet.header[column]) for column in features] if sheet.header else []
    if order is None or headings == list(order) or all(map(is_number, headings)):
        return features
    if sorted(headings) != sorted(order) or len(set(headings)) < len(headings):
        different = ", ".join(map(repr, sorted(set(headings) ^ set(order))))
        raise InputError(f"{sheet.path} and the training data differ in columns: {different}")
    return [features[headings.index(name)] for name in order]
