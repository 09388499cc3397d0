"""Labels for the loss ctc: text or class numbers, of any length. Class 0 is the blank."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from shohin.data.inputs import as_array
from shohin.data.labels import label_for
from shohin.data.records import Records
from shohin.errors import InputError
from shohin.specs import Array

PADDING = -100
BLANK = ""  # Its name among the classes.


def survey(records: Records, key: str | None) -> tuple[int, tuple[str, ...] | None]:
    """The longest label's length, and the blank with the characters, unless labels are numbers."""
    longest, characters = 1, set[str]()
    for index in range(len(records)):
        with records.naming(index):
            symbols = _symbols(label_for(records.label(index), key))
        longest = max(longest, len(symbols))
        characters.update(symbols if isinstance(symbols, str) else ())
    return longest, (BLANK, *sorted(characters)) if characters else None


def spelled(classes: Array, names: Sequence[str] | None) -> str:
    """What the likeliest class at each time spells, with repeats merged and blanks dropped."""
    numbers = classes[(np.diff(classes, prepend=0) != 0) & (classes != 0)].tolist()
    return "".join(names[n] for n in numbers) if names else " ".join(map(str, numbers))


class Transcriber:
    """Encodes each label as a row of `width` class numbers."""

    classifies = True

    def __init__(self, width: int, classes: int | None, names: Sequence[str] | None) -> None:
        self._width, self._classes = width, classes
        self._numbers = {name: number for number, name in enumerate(names or ())}

    def encode(self, label: Any) -> Array:
        symbols = _symbols(label)
        if isinstance(symbols, str):
            if unknown := [character for character in symbols if character not in self._numbers]:
                raise InputError(f"the model's alphabet has no {unknown[0]!r}, as in {symbols!r}")
            symbols = np.array([self._numbers[character] for character in symbols], np.int64)
        wrong = (symbols < 1) | (symbols >= (self._classes or np.inf)) | (symbols % 1 != 0)
        if wrong.any():
            last = "" if self._classes is None else f" to {self._classes - 1}"
            raise InputError(
                f"the label {symbols[wrong][0]:g} is out of range: for ctc, classes are numbered "
                f"from 1{last}, 0 is the blank, and padding is {PADDING}"
            )
        if len(symbols) > self._width:
            raise InputError(f"the label has {len(symbols)} symbols, but had at most {self._width}")
        row = np.full(self._width, PADDING, np.int64)
        row[: len(symbols)] = symbols
        return row

    def classes_in(self, encoded: Array) -> None:
        return None


def width_of(labels: Sequence[Any]) -> int:
    return max(1, *(len(_symbols(label)) for label in labels))


def _symbols(label: Any) -> str | Array:
    if label is None:
        raise InputError("the loss 'ctc' needs labels")
    array = as_array(label)
    if array.dtype.kind in "UT":
        return unicodedata.normalize("NFC", "".join(array.ravel().tolist()))
    if array.dtype.kind not in "iuf" or array.ndim > 1:
        raise InputError("a label for ctc is text, or a row of class numbers")
    symbols: Array = array[array != PADDING]
    return symbols
