"""Telling what kind of data set the user gave, and opening it."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shohin.errors import InputError
from shohin.training.data.arrayfiles import DiskArray, array_file_kind, open_archive, open_array
from shohin.training.data.disk import DiskBytes
from shohin.training.data.folders import FolderRecords, entries, subfolders
from shohin.training.data.inputs import Extents, Feed, as_array
from shohin.training.data.records import (
    ArrayRecords,
    ComputedRecords,
    Indexable,
    Records,
    in_model_order,
)

_INPUT_WORDS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0")
_LABEL_WORDS = ("y", "labels", "label", "targets", "target", "arr_1")
_TRAINING_WORDS = ("train", "training")
_VALIDATION_WORDS = ("val", "valid", "validation")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_ARRAY_NAME = re.compile(r".*(\.npy|idx\d-\w+(\.gz)?)", re.IGNORECASE)


@dataclass(frozen=True)
class Opener:
    """Opens data for one model."""

    feeds: Sequence[Feed]
    labelled: bool
    output: Extents | None  # One sample's output, which sizes the labels of a raw file.
    label_columns: Sequence[str] = ()
    feature_order: Sequence[str] | None = None
    raw: bool = False  # Whether the model names data files, which are raw whatever their suffix.

    def open(self, data: Any, with_validation: bool = False) -> tuple[Records, Records | None]:
        """The samples, and if asked for, those that the data itself sets aside for validation."""
        main, validation = self._open(data, with_validation)
        for records in (main, validation):
            if records is not None and not len(records):
                raise InputError(f"{records.name} has no samples")
        return main, validation

    def _open(self, data: Any, with_validation: bool) -> tuple[Records, Records | None]:
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            if path.is_dir():
                return self._folder(path, with_validation)
            return self._file(path, with_validation)
        pair = isinstance(data, tuple | list) and len(data) == 2
        pair = pair and not all(isinstance(item, tuple) for item in data)
        if pair and (self.labelled or data[1] is None):
            return self._arrays("the data", *data), None
        if isinstance(data, Mapping | np.ndarray) or (
            isinstance(data, tuple) and len(data) == len(self.feeds) and not self.labelled
        ):
            if self.labelled:
                raise InputError("the data has no labels: give a pair (x, y)")
            return self._arrays("the data", data, None), None
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return ComputedRecords(data, [feed.spec for feed in self.feeds], self.labelled), None
        raise InputError(
            f"the data is a {type(data).__name__}; expected (x, y), a path, "
            "or a data set with __len__ and __getitem__"
        )

    def _arrays(self, name: str, inputs: Any, labels: Any) -> Records:
        given = in_model_order(inputs, [feed.spec for feed in self.feeds])
        rows = [_rows(each) for each in given]
        label_rows = None if labels is None else _rows(labels)
        if all(
            hasattr(each, "shape") and feed.lacks_batch_axis(tuple(each.shape))
            for feed, each in zip(self.feeds, rows, strict=True)
        ):
            rows = [_whole(each)[None] for each in rows]
            if label_rows is not None and _whole(label_rows).shape[:1] != (1,):
                label_rows = _whole(label_rows)[None]
        for each in (*rows, label_rows):
            if getattr(each, "shape", None) == ():
                raise InputError(f"{name} has a single number where a list of samples belongs")
        records = ArrayRecords(name, rows, label_rows)
        records.known_pixels = any(
            isinstance(each, str | os.PathLike) and array_file_kind(Path(each)) == "idx"
            for each in given
        )
        return records

    def _folder(self, folder: Path, with_validation: bool) -> tuple[Records, Records | None]:
        inside = subfolders(folder)
        training = [path for name, path in inside.items() if name.lower() in _TRAINING_WORDS]
        held = [path for name, path in inside.items() if name.lower() in _VALIDATION_WORDS]
        # A class may be called "train" too, but then it holds images, not folders or arrays.
        if training and (subfolders(training[0]) or _array_files(training[0])):
            validation = self._folder(held[0], False)[0] if held and with_validation else None
            return self._folder(training[0], False)[0], validation
        files = {} if inside else _array_files(folder)
        if files:
            return self._named(str(folder), files, with_validation)
        if not self.labelled or len(self.feeds) > 1:
            raise InputError(
                f"{folder} is read as class folders of images, which need a model "
                "with one input and a loss that takes labels"
            )
        return FolderRecords(folder), None

    def _file(self, path: Path, with_validation: bool) -> tuple[Records, Records | None]:
        kind = array_file_kind(path)
        if kind == "npz":
            return self._named(str(path), open_archive(path), with_validation)
        if kind is not None:
            labels = _labels_beside(path) if self.labelled else None
            return self._arrays(str(path), path, labels), None
        if path.suffix.lower() in _TABLE_SUFFIXES:
            from shohin.training.data.tables import TableRecords

            if len(self.feeds) > 1:
                raise InputError(f"a table feeds one input, but the model has {len(self.feeds)}")
            return TableRecords(path, self.labelled, self.label_columns, self.feature_order), None
        if path.suffix.lower() == ".dat" or self.raw:
            return _RawRecords(path, [feed.extents for feed in self.feeds] + [self.output]), None
        raise InputError(
            f"{path} is not a data set; expected a folder of class folders, "
            "or a .npy, .npz, .csv, IDX or NNTrainer .dat file"
        )

    def _named(
        self, name: str, arrays: Mapping[str, Any], with_validation: bool
    ) -> tuple[Records, Records | None]:
        main = self._part(name, arrays, ("", *_TRAINING_WORDS))
        if main is None:
            inputs = " and ".join(repr(feed.spec.name) for feed in self.feeds)
            raise InputError(
                f"{name} holds {', '.join(map(repr, arrays)) or 'nothing'}; expected {inputs}"
                + (" (or 'x')" if len(self.feeds) == 1 else "")
                + (", and labels called 'y' or 'labels'" if self.labelled else "")
            )
        return main, self._part(name, arrays, _VALIDATION_WORDS) if with_validation else None

    def _part(self, name: str, arrays: Mapping[str, Any], parts: Sequence[str]) -> Records | None:
        """The samples in arrays such as x and y, x_val and y_val, or train-images and -labels."""
        by_key = {_key(key): array for key, array in arrays.items()}

        def find(words: Sequence[str], part: str) -> Any:
            keys = [key for word in words for key in (f"{word}_{part}", f"{part}_{word}")]
            return next((by_key[_key(key)] for key in keys if _key(key) in by_key), None)

        usual = _INPUT_WORDS if len(self.feeds) == 1 else ()
        for part in parts:
            inputs = [
                find([feed.spec.name, *feed.spec.aliases, *usual], part) for feed in self.feeds
            ]
            labels = find(_LABEL_WORDS, part) if self.labelled else None
            if all(each is not None for each in inputs) and self.labelled == (labels is not None):
                named = {
                    feed.spec.name: each for feed, each in zip(self.feeds, inputs, strict=True)
                }
                return self._arrays(name, named, labels)
        return None


class _RawRecords(Records):
    """NNTrainer's files: each sample is its inputs and then its label, as float32."""

    def __init__(self, path: Path, parts: Sequence[Extents | None]) -> None:
        self.name = str(path)
        if any(part is None or None in part for part in parts):
            raise InputError(f"{path} has no header, so the model's shapes must all be fixed")
        sizes = [math.prod(extent or 1 for extent in part or ()) for part in parts]
        file = DiskBytes(path)
        count, rest = divmod(file.size, 4 * sum(sizes))
        if rest:
            raise InputError(
                f"{path} has {file.size} bytes, which is not a whole number of samples "
                f"of {' + '.join(map(str, sizes))} float32 values"
            )
        self._rows = DiskArray(self.name, file, 0, (count, sum(sizes)), np.dtype("<f4"))
        self._cuts = np.cumsum(sizes[:-1])

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> tuple[list[Any], Any]:
        *inputs, label = np.split(self._rows[index], self._cuts)
        return inputs, label


def _rows(given: Any) -> Indexable:
    if isinstance(given, str | os.PathLike):
        return open_array(Path(given))
    if isinstance(given, list | tuple) or (hasattr(given, "shape") and not hasattr(given, "iloc")):
        rows: Indexable = given
        return rows
    return as_array(given)  # Among others pandas, whose [] does not go by position.


def _whole(rows: Indexable) -> Any:
    return rows.whole() if isinstance(rows, DiskArray) else as_array(rows)


def _key(name: str) -> str:
    name = re.sub(r"\.npy$|[-.]idx\d-\w+(\.gz)?$", "", name.lower())
    return name.replace("-", "_").strip("_")


def _array_files(folder: Path) -> dict[str, Path]:
    names = sorted(entry.name for entry in entries(folder) if _ARRAY_NAME.fullmatch(entry.name))
    return {name: folder / name for name in names}


def _labels_beside(path: Path) -> Path:
    """The file named like this one but for labels: y_train.npy beside x_train.npy."""
    key, files = _key(path.name), _array_files(path.parent)
    wanted = [
        re.sub(rf"(?<![a-z]){word}(?![a-z])", label, key)
        for label in _LABEL_WORDS
        for word in _INPUT_WORDS
    ]
    by_key = {_key(name): file for name, file in files.items()}
    for name in [*wanted, f"{key}_labels"]:
        if name != key and name in by_key:
            return by_key[name]
    raise InputError(
        f"found no labels beside {path}: name the files alike, as in x.npy and y.npy, "
        "or give both (--labels FILE, or a pair of paths)"
    )
