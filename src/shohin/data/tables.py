"""CSV files: features or image paths, with a label column."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import columns
from shohin.data.delimited import Numbers, Sheet
from shohin.data.disk import Spool
from shohin.data.images import is_image_name
from shohin.data.records import Records
from shohin.errors import InputError

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "-", "?"}


class TableRecords(Records):
    """The file is parsed once into a spool, so that rows can be read in any order."""

    is_table = True

    def __init__(
        self,
        path: Path,
        labelled: bool,
        label_columns: Sequence[str],
        feature_order: columns.FeatureOrder | None,
        width: int | None,
    ) -> None:
        """`width` is how many features the model takes, if that is fixed."""
        self.name, self._folder = str(path), path.absolute().parent
        sheet = Sheet(path, [*label_columns] or columns.LABEL_HEADINGS)
        labels = columns.of_labels(sheet, label_columns, width) if labelled else []
        pictures = columns.of_images(sheet, labels)
        features = []
        if pictures is None:
            features = columns.of_features(sheet, labels, feature_order, width)
            self.columns = tuple(map(sheet.heading, features)) if sheet.header else None
        named = len(labels) == 1 and sheet.kind(labels[0]) != "number"
        self._notes, self._features = Spool(), Spool()
        numbers = Numbers(sheet)
        for line, cells in sheet.rows():
            label: Any = [numbers.parse(cells, line, column) for column in labels if not named]
            if named:
                label = cells[labels[0]]
                if label.lower() in _MISSING:
                    raise InputError(f"{sheet.place(line, labels[0])}: the label is missing")
            picture = None if pictures is None else cells[pictures]
            if pictures is None:
                row = [numbers.parse(cells, line, column) for column in features]
                self._features.append(np.array(row, np.float64).tobytes())
            elif not is_image_name(cells[pictures]):
                raise InputError(f"{sheet.place(line, pictures)}: {picture!r} is not an image")
            self._notes.append(json.dumps([line, label or None, picture]).encode())
        numbers.check_marks()

    def __len__(self) -> int:
        return len(self._notes)

    def read(self, index: int) -> tuple[list[Any], Any]:
        _, label, picture = json.loads(self._notes[index])
        if picture is not None:
            return [self._folder / picture.replace("\\", "/")], label
        return [np.frombuffer(self._features[index], np.float64)], label

    def label(self, index: int) -> Any:
        return json.loads(self._notes[index])[1]

    def place(self, index: int) -> str:
        return f"{self.name}, line {json.loads(self._notes[index])[0]}"
