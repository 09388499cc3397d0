"""Labels as people have them, turned into what the loss takes."""

from __future__ import annotations

import logging
import math
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from shohin.data.inputs import Extents, as_array, check_finite, fits
from shohin.data.records import Named, Records
from shohin.errors import InputError
from shohin.specs import Array, format_shape

Labels: TypeAlias = Array | dict[str, Array] | None

_log = logging.getLogger("shohin")
OWN = "own"  # As a loss's name, it stands for a user's function, which takes labels as they are.
_IGNORING = "; the option `ignore_label` leaves such positions out"
_MOST_NAMES = 100_000
_USUAL_CLASS_SIZE = 3  # Among classes this large, one of a single sample may be a slip.
_ROW_SUM_TOLERANCE = 0.02  # Lets rows through that were rounded to two decimals.


def label_text(label: Any) -> str | None:
    """The label's words, or None if it is not text."""
    if isinstance(label, Named | Mapping):
        return None
    if not isinstance(label, str):
        array = as_array(label)
        label = array.item() if array.size == 1 and array.dtype.kind in "USOT" else None
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
    return unicodedata.normalize("NFC", " ".join(label.split())) if isinstance(label, str) else None


def label_for(label: Any, key: str | None) -> Any:
    """One output's part of a sample's labels. With no key, it is all of them."""
    if key is None:
        return label
    if not isinstance(label, Mapping) or key not in label:
        found = _listed(list(label)) if isinstance(label, Mapping) else "no names"
        raise InputError(f"the labels must be a dict that has {key!r}, but they have {found}")
    return label[key]


def names_among(labels: Iterable[str]) -> tuple[str, ...] | None:
    """In sorted order, or None where all are numbers."""
    names = sorted(labels)
    return tuple(names) if any(_number(name) is None for name in names) else None


def find_class_names(records: Records, key: str | None = None) -> tuple[str, ...] | None:
    """The names in sorted order, or None where the labels are numbers."""

    def text_at(index: int) -> str | None:
        with records.naming(index):
            return label_text(label_for(records.label(index), key))

    if records.class_names is not None:
        return records.class_names
    if text_at(0) is None:
        return None
    spellings: dict[str, str] = {}
    merged = set()
    lonely: dict[str, int] = {}  # Where each label is that has been seen only once.
    first_number = first_word = None
    for index in range(len(records)):
        text = text_at(index)
        if not text:
            raise InputError(f"{records.place(index)}: the label is missing")
        if _number(text) is None:
            first_word = first_word or f"{records.place(index)} has {text!r}"
        else:
            first_number = first_number or f"{records.place(index)} has {text!r}"
            if not first_word and len(spellings) >= _MOST_NAMES:
                continue
        if _folded(text) in spellings:
            lonely.pop(spellings[_folded(text)], None)
        else:
            lonely[text] = index
        usual = spellings.setdefault(_folded(text), text)
        if usual != text and text not in merged:
            merged.add(text)
            _log.warning("%s: taking the label %r to mean %r", records.place(index), text, usual)
        if len(spellings) > _MOST_NAMES:
            raise InputError(f"{records.name} has over {_MOST_NAMES} different labels")
    if first_word is None:
        return None
    # Digits and letters are the classes of character recognition; otherwise a mix is a slip.
    if first_number and any(len(name) > 1 for name in spellings):
        raise InputError(f"the labels mix numbers and names: {first_number}, but {first_word}")
    if lonely and len(records) >= _USUAL_CLASS_SIZE * len(spellings):
        text, index = next(iter(lonely.items()))
        _log.warning("%s: no other sample has the label %r", records.place(index), text)
    return tuple(sorted(spellings.values()))


class Encoder(Protocol):
    classifies: bool  # Whether the labels can only be classes, and never places.

    def encode(self, label: Any) -> Labels:
        """One sample's label, checked, as its loss takes it."""

    def classes_in(self, encoded: Array) -> Array | None:
        """The class of the sample, or of each counted position. None if the label is no class."""


class ByOutput:
    """Encodes a dict of labels, each for its own output. The first output's are the classes."""

    def __init__(self, encoders: Mapping[str, Encoder]) -> None:
        self._encoders = encoders
        self.classifies = next(iter(encoders.values())).classifies

    def encode(self, label: Any) -> Labels:
        if isinstance(label, Mapping) and (spare := [k for k in label if k not in self._encoders]):
            raise InputError(f"there are labels for {_listed(spare)}, but no loss")
        encoded = {}
        for key, encoder in self._encoders.items():
            part = label_for(label, key)
            try:
                encoded[key] = as_array(encoder.encode(part))
            except InputError as error:
                raise InputError(f"output {key!r}: {error}") from None
        return encoded

    def classes_in(self, encoded: Array) -> Array | None:
        return next(iter(self._encoders.values())).classes_in(encoded)


class Target:
    """Encodes labels for a loss and one sample's output, as class numbers or as float rows."""

    def __init__(
        self,
        loss: str,
        output: Extents | None,
        classes: int | None,
        names: Sequence[str] | None,
        ignore: int = -100,
        class_axis: int | None = None,
    ) -> None:
        """`class_axis` is one of `output`'s, and matters where each pixel or token has a class."""
        self._loss, self._output, self._ignore, self._class_axis = loss, output, ignore, class_axis
        self._names, self.classifies = names, loss in ("cross_entropy", "bce")
        self._numbers = {_folded(name): number for number, name in enumerate(names or ())}
        self._numbers |= {label_text(name) or "": n for n, name in enumerate(names or ())}
        axes = None if output is None else [extent for extent in output if extent != 1]
        self._is_row = axes is not None and len(axes) <= 1
        self._classes = (axes[0] if axes else 1) if self._is_row else None
        self._classes = self._classes or classes

    def encode(self, label: Any) -> Labels:
        if self._loss == OWN and isinstance(label, Mapping):
            return {key: self._array(label[key]) for key in sorted(label)}
        return None if self._loss == OWN and label is None else self._array(label)

    def _array(self, label: Any) -> Array:
        if label is None:
            raise InputError(f"the loss {self._loss!r} needs labels")
        if isinstance(label, Mapping):
            raise InputError(
                f"the labels are a dict, but the loss {self._loss!r} takes one array; "
                "give a loss for each output, or a function"
            )
        text = label_text(label)
        spread = text is None and not isinstance(label, Named) and not self._is_row
        if spread and as_array(label).dtype.kind in "UT":  # A name for each position.
            names, choices = np.unique(label, return_inverse=True)
            label = Named(choices, names.tolist())
        if isinstance(label, Named):
            array = self._at_each_position(label)
        else:
            array = as_array(label if text is None else self._named(text))
        if array.dtype.kind == "O" and array.size == 1:
            array = as_array(array.item())
        if not np.can_cast(array.dtype, np.longdouble):
            raise InputError(f"labels must be numbers or one class name, found {array.dtype.name}")
        check_finite(array, "the label")
        if self._loss == OWN:
            return array.astype(np.int64) if text is not None and array % 1 == 0 else array
        if self._loss == "cross_entropy":
            return self._for_cross_entropy(array)
        if array.size == 1 and self._is_row and (self._classes or 1) > 1:
            array = np.arange(self._classes or 1) == self._class_numbers(array).item()
        if self._loss == "bce" and not (array.min() >= 0 and array.max() <= 1):
            raise InputError(f"bce takes labels from 0 to 1, found {array.min()} to {array.max()}")
        row = self._like_output(array)
        if row is None:
            raise self._shape_error(array)
        return row

    def classes_in(self, encoded: Array) -> Array | None:
        if self._loss == "cross_entropy" and encoded.dtype.kind != "f":
            counted: Array = encoded[encoded != self._ignore]
            return counted
        if self._loss == OWN:
            return encoded.ravel() if encoded.size == 1 and encoded.dtype.kind in "iu" else None
        if self._loss != "cross_entropy" and not np.isin(encoded, (0, 1)).all():
            return None
        if self._classes == 1:
            return encoded.astype(np.int64).ravel()
        if self._loss != "cross_entropy" and (not self._is_row or encoded.sum() != 1):
            return None
        return np.ravel(encoded.argmax(None if self._is_row else self._class_axis))

    def _at_each_position(self, label: Named) -> Array:
        array = label.choices
        if label.names is not None:
            array = np.array([*map(self._named, label.names), self._ignore])[array]
        axis = self._class_axis
        if self._output is None or self._loss == OWN:
            return array if label.names is None else array.astype(np.int64)
        if self._is_row:
            raise InputError(
                f"it has a label for each {'pixel' if array.ndim == 2 else 'word'}, but the "
                f"model's output for a sample is {format_shape(self._output)}"
            )
        plane = positions_of(self._output, axis)
        if array.ndim == len(plane) == 2:  # A model may give its masks smaller than its images.
            for along, extent in enumerate(plane):
                have, count = array.shape[along], extent or array.shape[along]
                array = array.take((2 * np.arange(count) + 1) * have // (2 * count), along)
        if self._loss != "cross_entropy" and axis is not None and (self._output[axis] or 1) > 1:
            rows = self._class_numbers(array)[..., None] == np.arange(self._output[axis] or 1)
            array = np.moveaxis(rows, -1, axis)
        return array

    def _named(self, text: str) -> float:
        number: float | None = self._numbers.get(text, self._numbers.get(_folded(text)))
        if number is None:
            number = _number(text)
        if number is None:
            known = "the model's classes have no names, so give class numbers"
            if self._names:
                known = f"the classes are {_listed(self._names)}"
            raise InputError(f"{text!r} is not a known class; {known}")
        return number

    def _for_cross_entropy(self, array: Array) -> Array:
        if array.size == 1:
            return self._class_numbers(array).reshape(())
        if not self._is_row:  # A class for each pixel or token, or a distribution for each.
            whole = self._output is not None and array.ndim == len(self._output)
            row = self._like_output(array) if whole else None
            return self._class_numbers(array) if row is None else row
        row = self._like_output(array)
        if row is None:
            raise self._shape_error(array)
        if row.min() < 0 or abs(row.sum() - 1) > _ROW_SUM_TOLERANCE:
            raise InputError(
                f"cross_entropy takes rows of probabilities that sum to 1, found one from "
                f"{row.min():g} to {row.max():g} that sums to {row.sum():g}; "
                "for several classes at once, use the loss 'bce'"
            )
        return row

    def _class_numbers(self, array: Array) -> Array:
        if array.dtype.kind == "f" and (fractions := array[array != np.rint(array)]).size:
            raise InputError(
                f"the label {fractions[0]:g} is not a class number; "
                f"to predict quantities, use the loss 'mse' and a label for each output"
            )
        counted = array[array != self._ignore] if self._loss == "cross_entropy" else array
        lowest, highest = int(counted.min(initial=0)), int(counted.max(initial=0))
        if lowest < 0:
            raise InputError(
                f"the label {lowest} is out of range: class numbers start at 0"
                + _IGNORING * (array.size > 1)
            )
        if self._classes is not None and highest >= self._classes:
            advice = "; the option `classes` gives it a new classifier"
            if highest == self._classes:
                advice = (
                    f"; if yours are numbered from 1, subtract 1; if not{advice.replace(';', ',')}"
                )
            raise InputError(
                f"the label {highest} is out of range: the model's {self._classes} classes are "
                f"numbered 0 to {self._classes - 1}{advice}"
                + _IGNORING
                * (array.size > 1 and highest == 255)
            )
        return array.astype(np.int64)

    def _like_output(self, array: Array) -> Array | None:
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
        output = self._output
        if output is None or fits(array.shape, output):
            return array
        found = tuple(extent for extent in array.shape if extent != 1)
        if not fits(found, tuple(extent for extent in output if extent != 1)):
            return None
        remaining = iter(found)
        return array.reshape([1 if extent == 1 else next(remaining) for extent in output])

    def _shape_error(self, array: Array) -> InputError:
        advice = "; the option `classes` gives it a new classifier" if self._is_row else ""
        return InputError(
            f"the label has shape {format_shape(array.shape)}, but the model's output for a "
            f"sample is {format_shape(self._output)}{advice}"
        )


def positions_of(output: Extents, class_axis: int | None) -> Extents:
    """An output's axes other than its classes, such as a mask's height and width."""
    return tuple(n for axis, n in enumerate(output) if axis != class_axis and n != 1)


def knows_all(known: Sequence[str], names: Sequence[str]) -> bool:
    return {_folded(name) for name in names} <= {_folded(name) for name in known}


def _folded(name: str) -> str:
    """Case and a full stop are slips in a word, but they tell single letters apart."""
    name = unicodedata.normalize("NFKC", " ".join(name.split()) or name)
    name = name.removesuffix(".") if len(name) > 2 else name
    return name.casefold() if len(name) > 1 else name


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
