"""Labels as people have them, turned into what the loss takes."""

from __future__ import annotations

import logging
import math
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from shohin.data.inputs import Extents, as_array, check_finite, fits
from shohin.data.records import Records
from shohin.errors import InputError
from shohin.specs import Array, format_shape

_log = logging.getLogger("shohin")
_MOST_NAMES = 100_000
_USUAL_CLASS_SIZE = 3  # Among classes this large, one of a single sample may be a slip.
_ROW_SUM_TOLERANCE = 0.02  # Lets rows through that were rounded to two decimals.


def label_text(label: Any) -> str | None:
    """The label's words, or None if it is not text."""
    if not isinstance(label, str):
        array = as_array(label)
        label = array.item() if array.size == 1 and array.dtype.kind in "USOT" else None
        if isinstance(label, bytes):
            label = label.decode(errors="replace")
    return unicodedata.normalize("NFC", " ".join(label.split())) if isinstance(label, str) else None


def find_class_names(records: Records) -> tuple[str, ...] | None:
    """The names in sorted order, or None where the labels are numbers."""
    if records.class_names is not None:
        return records.class_names
    if label_text(records.label(0)) is None:
        return None
    spellings: dict[str, str] = {}
    merged = set()
    lonely: dict[str, int] = {}  # Where each label is that has been seen only once.
    first_number = first_word = None
    for index in range(len(records)):
        text = label_text(records.label(index))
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


class Target:
    """Encodes labels for a loss and one sample's output, as class numbers or as float rows."""

    def __init__(
        self, loss: str, output: Extents | None, classes: int | None, names: Sequence[str] | None
    ) -> None:
        self._loss, self._output = loss, output
        self._names = names
        self._numbers = {_folded(name): number for number, name in enumerate(names or ())}
        self._numbers |= {label_text(name) or "": n for n, name in enumerate(names or ())}
        axes = None if output is None else [extent for extent in output if extent != 1]
        self._is_row = axes is not None and len(axes) <= 1
        self._classes = (axes[0] if axes else 1) if self._is_row else None
        self._classes = self._classes or classes

    def encode(self, label: Any) -> Array:
        if label is None:
            raise InputError(f"the loss {self._loss!r} needs labels")
        text = label_text(label)
        array = as_array(label if text is None else self._named(text))
        if array.dtype.kind == "O" and array.size == 1:
            array = as_array(array.item())
        if not np.can_cast(array.dtype, np.longdouble):
            raise InputError(f"labels must be numbers or one class name, found {array.dtype.name}")
        check_finite(array, "the label")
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
        lowest, highest = int(array.min()), int(array.max())
        if lowest < 0:
            raise InputError(f"the label {lowest} is out of range: class numbers start at 0")
        if self._classes is not None and highest >= self._classes:
            raise InputError(
                f"the label {highest} is out of range: the model's {self._classes} classes are "
                f"numbered 0 to {self._classes - 1}; the option `classes` gives it a new classifier"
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


def knows_all(known: Sequence[str], names: Sequence[str]) -> bool:
    return {_folded(name) for name in names} <= {_folded(name) for name in known}


def _folded(name: str) -> str:
    """Case is a slip in a word, but it tells single letters apart."""
    name = unicodedata.normalize("NFKC", " ".join(name.split()))
    return name.casefold() if len(name) > 1 else name


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
