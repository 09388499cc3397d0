"""Which of a table's columns are its labels, its paths, its texts and its features."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shohin.data.delimited import Sheet, is_number, is_value, plain, to_number
from shohin.errors import InputError

_log = logging.getLogger("shohin")
LABEL_HEADINGS = ("label", "labels", "class", "target", "category", "y")
TAG_HEADINGS = ("tags", "ner_tags", "pos_tags")
TEXT_HEADINGS = (
    *("text", "sentence", "tokens", "words", "review", "message", "utterance"),
    *("text1", "text2", "text_a", "text_b", "sentence1", "sentence2", "premise", "hypothesis"),
)
_TRANSCRIPT_HEADINGS = ("text", "transcript", "transcription", "sentence", "word", "words")
_ROW_NUMBER_HEADINGS = ("id", "index")
_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Wanted:
    """What a model and its loss need from a table."""

    labelled: bool | None  # None if the loss takes labels only where there are some.
    label_columns: Sequence[str] = ()
    keys: Sequence[str] = ()  # The outputs that each have labels of their own.
    order: Sequence[str] | None = None  # The headings of the table that the model was trained on.
    width: int | None = None  # How many features the model takes.
    text: bool = False  # Whether the inputs are sentences.
    spelled: bool = False  # Whether the labels are text, as for ctc, even if it is all digits.

    @property
    def headings(self) -> Sequence[str]:
        """Words that mark a row as the header."""
        usual = (*(TAG_HEADINGS * self.text), *(_TRANSCRIPT_HEADINGS * self.spelled))
        texts = ("text", "sentence") * self.text
        return [*(self.label_columns or self.keys or (*LABEL_HEADINGS, *usual)), *texts]


def of_labels(sheet: Sheet, wanted: Wanted) -> dict[str, list[int]]:
    """By output, or else under the key ""."""
    if wanted.keys:
        return {key: _of_output(sheet, key, wanted.keys) for key in wanted.keys}
    if wanted.label_columns:  # With a loss that takes no labels, this leaves them out.
        return {"": [_column(sheet, name) for name in wanted.label_columns]}
    if wanted.labelled is False:
        return {}
    if wanted.text or wanted.spelled:
        return {"": [_beside_text(sheet, wanted)]}
    numbers = [column for column in sheet.columns if sheet.kind(column) != "text"]
    if wanted.labelled is None and len(numbers) == len(sheet.columns) in (1, wanted.width):
        return {}
    return {"": _of_classes(sheet, wanted.width)}


def _of_output(sheet: Sheet, key: str, keys: Sequence[str]) -> list[int]:
    """The column that is headed as the output is named, or those such as box_x and box_y."""
    form = re.compile(rf"{re.escape(plain(key))}([\W_].*|\d+)")
    others = set(map(plain, keys))
    found = [n for n in sheet.columns if sheet.heading(n) == plain(key)] or [
        n
        for n in sheet.columns
        if form.fullmatch(sheet.heading(n)) and sheet.heading(n) not in others
    ]
    if not found:
        raise InputError(
            f"{sheet.path} has no labels for the output {key!r}: head their column {key!r}, or "
            f"several {key}_1, {key}_2 and so on; its columns are {_listed(sheet, sheet.columns)}"
        )
    return found


def _beside_text(sheet: Sheet, wanted: Wanted) -> int:
    names = [name for name in wanted.headings if not (wanted.text and name in TEXT_HEADINGS)]
    for name in names:
        if name in map(sheet.heading, sheet.columns):
            return _column(sheet, name)
    spare = (*_ROW_NUMBER_HEADINGS, *(TEXT_HEADINGS * wanted.text))
    others = [n for n in sheet.columns if sheet.heading(n) not in spare and sheet.kind(n) != "file"]
    others = _filled(sheet, others)
    if (
        len(others) == 2
        and wanted.text
        and not set(TEXT_HEADINGS) & set(map(sheet.heading, sheet.columns))
    ):
        return min(others, key=lambda column: len(set(" ".join(sheet.sample(column)).split())))
    if len(others) != 1 or len(sheet.columns) == 1:
        raise _no_label(sheet)
    return others[0]


def of_texts(sheet: Sheet, labels: Sequence[int]) -> list[int]:
    """One column, or two that make pairs."""
    others = [n for n in sheet.columns if n not in labels and sheet.kind(n) != "number"]
    found = [n for n in others if sheet.heading(n) in TEXT_HEADINGS]
    if not found:
        spaced = [
            n for n in others if " ".join(sheet.sample(n)).count(" ") > 2 * len(sheet.sample(n))
        ]
        found = others if len(others) == 1 else spaced
    if not 0 < len(found) < 3:
        raise InputError(
            f"{sheet.path}: cannot tell which column is the text, of "
            f"{_listed(sheet, sheet.columns)}; head it 'text', or a pair 'text1' and 'text2'"
        )
    if len(found) == 2 and sheet.heading(found[0]) not in TEXT_HEADINGS:
        _log.warning("%s: taking columns %s as a pair of texts", sheet.path, _listed(sheet, found))
    return found


def _of_classes(sheet: Sheet, width: int | None) -> list[int]:
    headings = [sheet.heading(column) for column in sheet.columns]
    for name in LABEL_HEADINGS:
        if name in headings and not (name == "y" and _y_is_a_coordinate(sheet, width)):
            return [_column(sheet, name)]
    candidates = [column for column in sheet.columns if sheet.kind(column) == "text"]
    candidates = [column for column in candidates if not sheet.has_amounts(column)]
    candidates = _filled(sheet, candidates)
    if len(sheet.columns) == 2 and not candidates:
        candidates = [column for column in sheet.columns if sheet.kind(column) != "file"]
    if len(candidates) == 1:
        return candidates
    ends = [column for column in (sheet.columns[0], sheet.columns[-1]) if _counts(sheet, column)]
    if ends == [sheet.columns[-1]]:
        _log.warning("%s: taking the last column as the label", sheet.path)
        return ends
    raise _no_label(sheet)


def _filled(sheet: Sheet, columns: list[int]) -> list[int]:
    """Labels are in every row, and remarks only in some."""
    return [column for column in columns if all(sheet.sample(column))] or columns


def _no_label(sheet: Sheet) -> InputError:
    return InputError(
        f"{sheet.path}: cannot tell which column is the label, of {_listed(sheet, sheet.columns)}; "
        "head it 'label', or choose it with the option `label_column`"
    )


def of_files(sheet: Sheet, labels: Sequence[int]) -> int | None:
    found = [n for n in sheet.columns if n not in labels and sheet.kind(n) == "file"]
    if len(found) > 1:
        raise InputError(f"{sheet.path} has several columns of paths")
    return found[0] if found else None


def of_features(
    sheet: Sheet, labels: Sequence[int], order: Sequence[str] | None, width: int | None
) -> list[int]:
    others = [column for column in sheet.columns if column not in labels]
    features = [
        n for n in others if sheet.kind(n) == "number" or any(map(is_value, sheet.sample(n)))
    ]
    if order and sheet.header and len(named := _named(sheet, others, order)) == len(order):
        for column in sorted(set(features) - set(named)):
            if sheet.heading(column) not in (*_ROW_NUMBER_HEADINGS, *LABEL_HEADINGS):
                _log.warning("%s: left out column %s", sheet.path, sheet.name(column))
        return named
    if len(features) != width:  # These are refused by line, with the reason.
        features = [n for n in others if n in features or sheet.has_amounts(n)]
    if not features:
        raise InputError(
            f"{sheet.path} has no column of numbers or paths; for text, give the option `tokenizer`"
        )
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
    if order and sheet.header and not all(is_number(sheet.heading(n)) for n in features):
        raise _other_headings(sheet, features, order)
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


def _named(sheet: Sheet, columns: Sequence[int], order: Sequence[str]) -> list[int]:
    """The columns with these headings. "Petal width" is petal_width, and twins go in turn."""
    remaining, found = list(columns), []
    for heading in order:
        exact = [n for n in remaining if sheet.heading(n) == plain(heading)]
        alike = [n for n in remaining if _letters(sheet.heading(n)) == _letters(heading)]
        for column in exact[:1] or alike[: len(alike) == 1]:
            found.append(column)
            remaining.remove(column)
    return found


def _letters(heading: str) -> str:
    return re.sub(r"[\s_.()\[\]-]", "", plain(heading))


def _other_headings(sheet: Sheet, features: list[int], order: Sequence[str]) -> InputError:
    missing = [repr(heading) for heading in order if not _named(sheet, features, [heading])]
    strangers = [column for column in features if column not in _named(sheet, features, order)]
    return InputError(
        f"{sheet.path} lacks the column {', '.join(missing[:_NAMES_SHOWN]) or 'that is repeated'}, "
        "which the model was trained on"
        + (f", and has {_listed(sheet, strangers)}" if strangers else "")
        + "; head them as in training, or remove the header to take them by position"
    )


def _listed(sheet: Sheet, columns: Sequence[int]) -> str:
    names = [sheet.name(column) for column in columns]
    if len(names) > _NAMES_SHOWN:
        names[_NAMES_SHOWN - 2 : -1] = ["..."]
    return ", ".join(names)
