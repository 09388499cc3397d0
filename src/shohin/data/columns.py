"""Which of a table's columns are its labels, its image paths and its features."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from shohin.data.delimited import Sheet, is_number, is_value, plain, to_number
from shohin.errors import InputError

_log = logging.getLogger("shohin")
LABEL_HEADINGS = ("label", "labels", "class", "target", "category", "y")
_ROW_NUMBER_HEADINGS = ("id", "index")
_NAMES_SHOWN = 12


class FeatureOrder(NamedTuple):
    """The headings of the table that the model was trained on."""

    headings: tuple[str, ...]
    required: bool  # If not, a table with other headings is taken by position.


def of_labels(sheet: Sheet, asked: Sequence[str], width: int | None) -> list[int]:
    if asked:
        return [_column(sheet, name) for name in asked]
    headings = [sheet.heading(column) for column in sheet.columns]
    for name in LABEL_HEADINGS:
        if name in headings and not (name == "y" and _y_is_a_coordinate(sheet, width)):
            return [_column(sheet, name)]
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
        f"{sheet.path}: cannot tell which column is the label, of {_listed(sheet, sheet.columns)}; "
        "head it 'label', or choose it with the option `label_column`"
    )


def of_images(sheet: Sheet, labels: Sequence[int]) -> int | None:
    found = [n for n in sheet.columns if n not in labels and sheet.kind(n) == "image"]
    if len(found) > 1:
        raise InputError(f"{sheet.path} has several columns of image paths")
    return found[0] if found else None


def of_features(
    sheet: Sheet, labels: Sequence[int], order: FeatureOrder | None, width: int | None
) -> list[int]:
    others = [column for column in sheet.columns if column not in labels]
    features = [
        n for n in others if sheet.kind(n) == "number" or any(map(is_value, sheet.sample(n)))
    ]
    if not features:
        raise InputError(f"{sheet.path} has no column of numbers or image paths")
    # Leaving out a real feature cannot pass unnoticed: the rest would not fit the model.
    for column in sorted(set(others) - set(features)):
        _log.warning("%s: left out column %s, which is text", sheet.path, sheet.name(column))
    spare = _ROW_NUMBER_HEADINGS if labels else (*_ROW_NUMBER_HEADINGS, *LABEL_HEADINGS)
    coordinate = "y" if _y_is_a_coordinate(sheet, width) else None
    doubtful = [n for n in features if sheet.heading(n) in spare and sheet.heading(n) != coordinate]
    if doubtful and len(features) - len(doubtful) == width:
        _log.warning("%s: left out column %s", sheet.path, _listed(sheet, doubtful))
        features = [column for column in features if column not in doubtful]
    elif doubtful and width in (None, len(features)):
        _log.warning("%s: taking column %s as a feature", sheet.path, _listed(sheet, doubtful))
    features = _ordered(sheet, features, order)
    if width not in (None, len(features)):
        label = f"; the label is {_listed(sheet, labels)}, which the option `label_column` changes"
        raise InputError(
            f"the model takes {width} features, but {sheet.path} has {len(features)}, "
            f"in columns {_listed(sheet, features)}{label if labels else ''}"
        )
    return features


def _y_is_a_coordinate(sheet: Sheet, width: int | None) -> bool:
    """In x,y,z,speed it is, and in x,y,colour for a model that takes two features."""
    numbers = [sheet.heading(column) for column in sheet.columns if sheet.kind(column) == "number"]
    if "y" not in numbers or "x" not in numbers[: numbers.index("y")]:
        return False
    return numbers[-1] != "y" or len(numbers) == width


def _counts(sheet: Sheet, column: int) -> bool:
    numbers = (to_number(cell) if is_number(cell) else -1.0 for cell in sheet.sample(column))
    return all(number >= 0 and number.is_integer() for number in numbers)


def _column(sheet: Sheet, name: str) -> int:
    headings = [plain(heading) for heading in sheet.header or ()]
    if headings.count(plain(name)) > 1:
        raise InputError(f"{sheet.path} has several columns headed {name!r}")
    if plain(name) in headings:
        return headings.index(plain(name))
    if name.isdecimal() and int(name) - 1 in sheet.columns:
        return int(name) - 1
    known = _listed(sheet, sheet.columns)
    raise InputError(f"{sheet.path} has no column {name!r}; its columns are {known}")


def _ordered(sheet: Sheet, features: list[int], order: FeatureOrder | None) -> list[int]:
    headings = [sheet.heading(column) for column in features] if sheet.header else []
    if order is None or tuple(headings) == order.headings or all(map(is_number, headings)):
        return features
    if sorted(headings) == sorted(order.headings) and len(set(headings)) == len(headings):
        return [features[headings.index(name)] for name in order.headings]
    different = ", ".join(map(repr, sorted(set(headings) ^ set(order.headings))))
    complaint = f"{sheet.path} and the training data differ in columns: {different}"
    if order.required:
        raise InputError(complaint)
    _log.warning("%s; taking them by position", complaint)
    return features


def _listed(sheet: Sheet, columns: Sequence[int]) -> str:
    names = [sheet.name(column) for column in columns]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN - 2 : -1] = ["..."]
    return ", ".join(names)
