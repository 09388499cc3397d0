"""Telling what kind of data set the user gave, and opening it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import folders, naming
from shohin.data.arrayfiles import DiskArray, array_file_kind, open_archive, open_array
from shohin.data.columns import Wanted
from shohin.data.foreign import why_unreadable, wrong_contents
from shohin.data.inputs import Extents, Feed, as_array
from shohin.data.masks import MaskRecords, MaskSettings
from shohin.data.records import (
    ArrayRecords,
    ComputedRecords,
    Indexable,
    RawRecords,
    Records,
    in_model_order,
)
from shohin.errors import InputError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".data")
_log = logging.getLogger("shohin")


@dataclass(frozen=True)
class Opener:
    """Opens data for one model."""

    feeds: Sequence[Feed]
    labelled: bool | None  # None for a user's function, which takes labels if there are any.
    output: Extents | None  # One sample's output, which sizes the labels of a raw file.
    label_columns: Sequence[str] = ()
    feature_order: Sequence[str] | None = None  # The headings that the model was trained on.
    raw: bool = False  # Whether the model names data files, which are raw whatever their suffix.
    keys: Sequence[str] = ()  # The outputs that each have labels of their own.
    text: bool = False  # Whether the one input is text, which is yet to be tokenized.
    spelled: bool = False  # Whether the labels are text of any length, as for ctc.
    masks: MaskSettings = field(default_factory=MaskSettings)

    def open(self, data: Any, with_validation: bool = False) -> tuple[Records, Records | None]:
        """The samples, and if asked for, those that the data itself sets aside for validation."""
        main, validation = self._open(data, with_validation)
        for records in (main, validation):
            if records is not None and not len(records):
                raise InputError(f"{records.name} has no samples")
        return main, validation

    def after(self, training: Records) -> Opener:
        """For more data, which must have the training data's columns and its kind of masks."""
        reading = training.reading if isinstance(training, MaskRecords) else self.masks.reading
        order = training.columns or self.feature_order
        return replace(self, feature_order=order, masks=replace(self.masks, reading=reading))

    def _open(self, data: Any, with_validation: bool) -> tuple[Records, Records | None]:
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            if path.is_dir():
                return self._folder(path, with_validation)
            return self._file(path, with_validation)
        pair = isinstance(data, tuple | list) and len(data) == 2
        pair = pair and not all(isinstance(item, tuple) for item in data)
        inputs_alone = (
            isinstance(data, tuple) and len(data) == len(self.feeds) and not self.labelled
        )
        if pair and (self.labelled or data[1] is None):
            return self._arrays("the data", *data), None
        if pair and self.labelled is None and (not inputs_alone or _holds_inputs(data[0])):
            return self._arrays("the data", *data), None
        if isinstance(data, Mapping) and self.labelled is not False:
            return self._named("the data", data, with_validation)
        if isinstance(data, Mapping) or inputs_alone or hasattr(data, "__array__"):
            if self.labelled:
                raise InputError("the data has no labels: give a pair (x, y)")
            return self._arrays("the data", data, None), None
        if pair and isinstance(data, tuple):
            raise InputError("the loss takes no labels: give x alone, and not a pair (x, y)")
        if hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            return ComputedRecords(data, [feed.spec for feed in self.feeds], self.labelled), None
        hint = ", such as its .dataset" if hasattr(data, "dataset") else ""
        raise InputError(
            f"the data is a {type(data).__name__}; expected (x, y), a path, "
            f"or a data set with __len__ and __getitem__{hint}"
        )

    def _arrays(self, name: str, inputs: Any, labels: Any) -> Records:
        given = in_model_order(inputs, [feed.spec for feed in self.feeds])
        rows = [_rows(each) for each in given]
        if isinstance(labels, Mapping):
            parts = {key: self._label_rows(each) for key, each in labels.items()}
            if not all(getattr(each, "shape", None) != () for each in (*rows, *parts.values())):
                raise InputError(f"{name} has a single number where a list of samples belongs")
            return ArrayRecords(name, rows, parts)
        label_rows = None if labels is None else self._label_rows(labels)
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

    def _label_rows(self, labels: Any) -> Indexable:
        """A user's function takes labels as they are, so a list such as [0, 0.5] needs one type."""
        listed = isinstance(labels, list | tuple) and all(np.isscalar(each) for each in labels)
        return as_array(labels) if listed and self.labelled is None else _rows(labels)

    def _folder(self, folder: Path, with_validation: bool) -> tuple[Records, Records | None]:
        if pairs := naming.mask_folders(folder):
            return self._masked(pairs if with_validation else pairs[:1])
        if parts := naming.split_folders(folder):
            training, held = parts
            main = self._folder(training, False)[0]
            if held is None or not with_validation:
                return main, None
            return main, self.after(main)._folder(held, False)[0]
        files = {} if folders.subfolders(folder) else naming.array_files(folder)
        if files:
            return self._named(str(folder), files, with_validation)
        if len(self.feeds) > 1:
            raise InputError(
                f"{folder} is read as images or sounds, which need a model with one input; "
                "for text, give the option `tokenizer`"
            )
        kind = folders.TEXTS if self.text else folders.main_kind(folder)
        if self.spelled and any(map(folders.TEXTS.matches, folders.files_below(folder))):
            return folders.TranscribedRecords(folder, kind), None
        if self.labelled or (self.labelled is None and folders.subfolders(folder)):
            return folders.FolderRecords(folder, kind), None
        return folders.FileRecords(folder, kind), None

    def _masked(self, pairs: Sequence[tuple[Path, Path]]) -> tuple[Records, Records | None]:
        if len(self.feeds) > 1:
            raise InputError(f"images and masks feed one input, but there are {len(self.feeds)}")
        pictures, masks = pairs[0]
        main: Records
        if self.labelled is False:
            main = folders.FileRecords(pictures, folders.IMAGES)
        else:
            main = MaskRecords(pictures, masks, self.masks)
        return main, self.after(main)._masked(pairs[1:])[0] if pairs[1:] else None

    def _file(self, path: Path, with_validation: bool) -> tuple[Records, Records | None]:
        kind = array_file_kind(path)
        if kind == "npz":
            return self._named(str(path), open_archive(path), with_validation)
        if kind is not None:
            labels = naming.labels_beside(path, bool(self.labelled))
            labels = None if self.labelled is False else labels
            return self._arrays(str(path), path, labels), None
        suffix = path.suffix.lower()
        if cause := wrong_contents(path):
            raise InputError(f"cannot read {path}: {cause}")
        if self.text:
            from shohin.data import sentences

            if suffix in sentences.JSON_SUFFIXES or sentences.is_conll(path):
                return sentences.SentenceRecords(path, self._wanted()), None
        if suffix in TABLE_SUFFIXES and not (self.raw and suffix == ".data"):
            from shohin.data.tables import TableRecords

            if len(self.feeds) > 1:
                raise InputError(
                    f"a table feeds one input, but the model has {len(self.feeds)}; "
                    "for text, give the option `tokenizer`"
                )
            return TableRecords(path, self._wanted()), None
        if suffix == ".dat" or self.raw:
            return RawRecords(path, [feed.extents for feed in self.feeds] + [self.output]), None
        usual = "expected class folders, or a .npy, .npz, .csv, IDX or NNTrainer .dat file"
        raise InputError(f"{path} is not a data set: {why_unreadable(path, usual)}")

    def _wanted(self) -> Wanted:
        return Wanted(
            labelled=self.labelled,
            label_columns=self.label_columns,
            keys=self.keys,
            order=self.feature_order,
            width=self.feeds[0].width,
            text=self.text,
            spelled=self.spelled,
        )

    def _named(
        self, name: str, arrays: Mapping[str, Any], with_validation: bool
    ) -> tuple[Records, Records | None]:
        main = self._part(name, arrays, ("", *naming.TRAINING_WORDS))
        if main is None:
            called = " and ".join(map(repr, self.keys)) or "'y' or 'labels'"
            inputs = " and ".join(repr(feed.spec.name) for feed in self.feeds)
            raise InputError(
                f"{name} holds {', '.join(map(repr, arrays)) or 'nothing'}; expected {inputs}"
                + (" (or 'x')" if len(self.feeds) == 1 else "")
                + (f", and labels called {called}" if self.labelled else "")
            )
        return main, self._part(name, arrays, naming.VALIDATION_WORDS) if with_validation else None

    def _part(self, name: str, arrays: Mapping[str, Any], parts: Sequence[str]) -> Records | None:
        """The samples in arrays such as x and y, x_val and y_val, or train-images and -labels."""
        specs = [feed.spec for feed in self.feeds]
        usual = naming.INPUT_WORDS if len(specs) == 1 else ()
        unlabelled = None
        for part in parts:
            inputs = {
                spec.name: naming.find(arrays, [spec.name, *spec.aliases, *usual], part)
                for spec in specs
            }
            labels = self._labels_among(arrays, list(inputs.values()), part)
            if all(each is not None for each in inputs.values()):
                if labels is not None or not self.labelled:
                    return self._arrays(name, inputs, labels)
                unlabelled = part
        if unlabelled in naming.VALIDATION_WORDS:
            _log.warning("%s has validation inputs, but no y_%s for them", name, unlabelled)
        return None

    def _labels_among(self, arrays: Mapping[str, Any], inputs: Sequence[Any], part: str) -> Any:
        if self.labelled is False:
            return None
        labels = naming.find(arrays, naming.LABEL_WORDS, part)
        if self.keys and not isinstance(labels, Mapping):
            found = {key: naming.find(arrays, [key, f"y_{key}"], part) for key in self.keys}
            return None if any(each is None for each in found.values()) else found
        if self.labelled is None and labels is None:
            return naming.others(arrays, inputs, part) or None
        return labels


def _holds_inputs(first: Any) -> bool:
    """Whether the first of a pair has an array for each input, and is not just the first array."""
    return isinstance(first, Mapping | list | tuple)


def _rows(given: Any) -> Indexable:
    if isinstance(given, str | os.PathLike):
        return open_array(Path(given))
    if isinstance(given, list | tuple) or (hasattr(given, "shape") and not hasattr(given, "iloc")):
        rows: Indexable = given
        return rows
    return as_array(given)  # Among others pandas, whose [] does not go by position.


def _whole(rows: Indexable) -> Any:
    return rows.whole() if isinstance(rows, DiskArray) else as_array(rows)
