"""Text with labels in the forms that are not tables: JSON lines, and CoNLL's word on each line."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from shohin import text
from shohin.data.columns import LABEL_HEADINGS, TAG_HEADINGS, TEXT_HEADINGS, Wanted
from shohin.data.disk import Spool
from shohin.data.records import Pair, Records
from shohin.errors import InputError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_PROBED_LINES = 200


class SentenceRecords(Records):
    def __init__(self, path: Path, wanted: Wanted) -> None:
        self.name, self._items = str(path), Spool()
        self.is_table = path.suffix.lower() in JSON_SUFFIXES
        for item in _json_lines(path, wanted) if self.is_table else _conll(path):
            self._items.append(json.dumps(item).encode())

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> tuple[list[Any], Any]:
        _, texts, label = json.loads(self._items[index])
        return [Pair(*texts) if len(texts) == 2 else texts[0]], label

    def place(self, index: int) -> str:
        return f"{self.name}, line {json.loads(self._items[index])[0]}"


def is_conll(path: Path) -> bool:
    """By its suffix, or by short lines of equally many words, in blocks."""
    if path.suffix.lower() in _CONLL_SUFFIXES:
        return True
    if path.suffix.lower() not in (".txt", ".tsv"):
        return False
    lines = [line.split() for line in islice(text.read_lines(path), _PROBED_LINES)]
    blocks = [list(block) for filled, block in groupby(lines, bool) if filled]
    widths = {len(line) for block in blocks for line in block}
    return len(blocks) > 2 and len(widths) == 1 and widths <= {2, 3, 4}


def _conll(path: Path) -> Iterator[tuple[int, list[Any], Any]]:
    """The first column has the words and the last their labels. A blank line ends a sentence."""
    lines = ((number, line.split()) for number, line in enumerate(text.read_lines(path), 1))
    for filled, block in groupby(lines, lambda line: bool(line[1])):
        rows = [(n, cells) for n, cells in block if filled and cells[0] != "-DOCSTART-"]
        rows = [(n, cells) for n, cells in rows if cells[0] != "#" or "=" not in cells]
        for number, cells in rows:
            if len(cells) < 2:
                raise InputError(f"{path}, line {number}: expected a word and its label")
        if rows:
            yield rows[0][0], [[cells[0] for _, cells in rows]], [cells[-1] for _, cells in rows]


def _json_lines(path: Path, wanted: Wanted) -> Iterator[tuple[int, list[Any], Any]]:
    fields: tuple[list[str], list[str]] | None = None
    for number, entry in _objects(path):
        place = f"{path}, line {number}"
        if not isinstance(entry, dict):
            raise InputError(f'{place}: expected an object such as {{"text": ..., "label": ...}}')
        entry = {key.strip().lower(): value for key, value in entry.items()}
        texts, labels = fields = fields or _fields(place, entry, wanted)
        if missing := [key for key in (*texts, *labels) if entry.get(key) in (None, "")]:
            raise InputError(f"{place} has no {missing[0]!r}")
        found = [entry[key] for key in labels]
        label = dict(zip(wanted.keys, found, strict=True)) if wanted.keys else found or None
        yield number, [entry[key] for key in texts], found[0] if label == found[:1] else label


def _objects(path: Path) -> Iterator[tuple[int, Any]]:
    """One on each line, or else those of one array, each with the line on which it starts."""
    lines = enumerate(text.read_lines(path), 1)
    for number, line in lines:
        try:
            if line.lstrip().startswith("["):
                yield from _items(line + "".join(rest for _, rest in lines), number)
            elif line.strip():
                yield number, json.loads(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            number += getattr(error, "lineno", 1) - 1 if line.lstrip().startswith("[") else 0
            cause = getattr(error, "msg", error)
            raise InputError(f"{path}, line {number} is not JSON: {cause}") from None


def _items(array: str, line: int) -> Iterator[tuple[int, Any]]:
    counted, end = 0, array.index("[") + 1
    for _ in json.loads(array):
        start = next(at for at in range(end, len(array)) if array[at] not in ", \t\r\n")
        item, end = json.JSONDecoder().raw_decode(array, start)
        line, counted = line + array.count("\n", counted, start), start
        yield line, item


def _fields(place: str, entry: dict[str, Any], wanted: Wanted) -> tuple[list[str], list[str]]:
    """The keys of the text, or of a pair of texts, and those of the labels."""

    def among(headings: Sequence[str]) -> list[str]:
        return [heading for heading in headings if heading in entry]

    labels = [name.lower() for name in wanted.keys or wanted.label_columns]
    labels = labels or among((*LABEL_HEADINGS, *TAG_HEADINGS))[:1]
    others = [key for key, value in entry.items() if key not in labels and isinstance(value, str)]
    texts = among(("tokens", "words"))[:1] or among(TEXT_HEADINGS) or others
    keys = ", ".join(map(repr, entry))
    if not 0 < len(texts) < 3:
        raise InputError(f"{place}: cannot tell which of {keys} is the text; call it 'text'")
    if wanted.labelled and not labels:
        raise InputError(
            f"{place}: cannot tell which of {keys} is the label; "
            "call it 'label', or choose it with the option `label_column`"
        )
    return texts, [] if wanted.labelled is False else labels
