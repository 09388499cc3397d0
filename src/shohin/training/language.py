"""Feeding a language model, whose labels are its own next tokens."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from shohin.compiler.bundles import Description
from shohin.compiler.identity import ModelHandle
from shohin.data.arrayfiles import DiskArray, open_array
from shohin.data.disk import Spool
from shohin.data.examples import Batch, Examples
from shohin.data.inputs import Feed, as_array
from shohin.data.records import Records, in_model_order
from shohin.data.splitting import split
from shohin.errors import InputError
from shohin.losses import Scores
from shohin.losses.language import NextToken
from shohin.specs import Array, Shape, format_shape
from shohin.training.feeding import Callback, Feeding, reporter
from shohin.training.options import Options

_USUAL_LENGTH = 256  # Of the samples of a text file, and for a plan without data.
_LEAST_STEP = 16
_FOR_OTHER_MODELS = (
    *("classes", "add_head", "add_classes", "normalize", "augment", "features", "tokenizer"),
)


def _padded_length(length: int) -> int:
    """There are four for each doubling, so that samples of like lengths share a program."""
    step = max(1 << (length - 1).bit_length() >> 3, _LEAST_STEP)
    return length + -length % step


def _padded(rows: Sequence[Array], length: int, filler: int) -> Array:
    """At the end, where causal attention keeps it from every token that counts."""
    whole = np.full((len(rows), length), filler, np.int64)
    for target, row in zip(whole, rows, strict=True):
        target[: len(row)] = row
    return whole


class _Sequences(Records):
    """Ids and their labels, on disk. They are padded to `length` as they are read."""

    def __init__(self, name: str, samples: Iterable[tuple[str, Array]], ignored: int) -> None:
        self.name, self.length, self._ignored = name, 0, ignored
        self._rows, self._places = Spool(), Spool()
        for place, rows in samples:
            self._rows.append(rows.astype(np.int64).tobytes())
            self._places.append(os.fsencode(place))
            self.length = max(self.length, rows.shape[1])
        if not self.length:
            raise InputError(f"{name} has no samples")

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> tuple[list[Any], Any]:
        ids, labels = np.frombuffer(self._rows[index], np.int64).reshape(2, 1, -1)
        return [*_padded([*ids], self.length, 0)], _padded([*labels], self.length, self._ignored)[0]

    def own_length(self, index: int) -> int:
        return len(self._rows[index]) // 16

    def place(self, index: int) -> str:
        return os.fsdecode(self._places[index])


class _AsTheyAre:
    classifies = False

    def encode(self, label: Any) -> Array:
        return as_array(label)

    def classes_in(self, encoded: Array) -> None:
        return None


class _Trimmed(Examples):
    """Each batch is only as long as its own samples need."""

    def batches(self, *arguments: Any, **options: Any) -> Iterator[Batch]:
        assert isinstance(self.records, _Sequences)
        for batch in super().batches(*arguments, **options):
            length = _padded_length(max(map(self.records.own_length, batch.indices)))
            ids, labels = (as_array(each)[:, :length] for each in (*batch.inputs, batch.labels))
            yield Batch([ids], labels, batch.indices)


class LanguageFeeding(Feeding):
    def __init__(
        self,
        model: ModelHandle,
        description: Description,
        options: Options,
        examine: Callable[[Sequence[Shape]], Sequence[Scores]],
    ) -> None:
        super().__init__(description, options, examine)
        assert isinstance(options.loss, NextToken)
        self._model, self._ignored = model, options.loss.ignore_label
        (spec, *others), logits = description.inputs, description.outputs[0].shape or (None,)
        if others or spec.dtype.kind != "i" or not isinstance(logits[-1], int):
            raise InputError(
                "next_token is for a model that takes only ids, and gives their logits"
            )
        self._vocabulary = logits[-1]
        unused = {name: getattr(options, name) for name in _FOR_OTHER_MODELS}
        for name, setting in (unused | {"label_column": options.label_columns}).items():
            if setting:
                raise InputError(f"{name} does not apply to a language model")
        stated = (spec.shape or (None,))[-1]
        self._fixed = stated if isinstance(stated, int) else None
        self._given = self.feeds[0].width  # The user's or the file's number of tokens.
        architecture = description.metadata.get("general.architecture")
        context = description.metadata.get(f"{architecture}.context_length", _USUAL_LENGTH)
        self._longest = self._given or int(context)

    def _length(self, longest: int) -> int:
        return self._fixed or min(_padded_length(longest), self._longest)

    def stated_batch(self, pictures: bool) -> tuple[list[Shape], int]:
        return self.full_batch([(self._given or self._length(_USUAL_LENGTH),)], False)

    def training_data(
        self, data: Any, validation: Any, callback: Callback | None, by_class: bool = True
    ) -> tuple[Examples, Examples | None]:
        if validation is not None and not isinstance(validation, Real):
            training, held = self._together([data, validation], callback)
            return training, held
        if not 0 <= (fraction := float(validation or 0)) < 1:
            raise InputError(f"validation is {validation!r}; expected a fraction below 1, or data")
        (training,) = self._together([data], callback)
        return split(training, fraction, self.options.seed, False) if fraction else (training, None)

    def evaluation_data(self, data: Any) -> Examples:
        return self._together([data], None)[0]

    def batch(
        self, x: Any, y: Any, step: int | None = None
    ) -> tuple[list[Array], Any, list[Shape]]:
        """Rows may differ in length. A short batch is not filled up, as each row costs too much."""
        if y is not None and _is_text(x):
            raise InputError("text has its own labels, so it takes no y")
        x = [x] if isinstance(x, str) else x
        samples = [rows for _, rows in self._samples(x if y is None else (x, y))]
        if not samples:
            raise InputError("the batch is empty")
        ids, labels = zip(*samples, strict=True)
        length = self._length(max(map(len, ids)))
        inputs = _padded(ids, length, 0).astype(self.feeds[0].spec.dtype)
        return [inputs], _padded(labels, length, self._ignored), [inputs.shape]

    def _together(self, parts: Sequence[Any], callback: Callback | None) -> list[Examples]:
        """All have one length, so that one program serves them."""
        names = [str(part) if isinstance(part, str | os.PathLike) else "the data" for part in parts]
        sets = [
            _Sequences(name, self._samples(part), self._ignored)
            for name, part in zip(names, parts, strict=True)
        ]
        length = self._length(max(each.length for each in sets))
        for each in sets:
            each.length = length
        feeds = [Feed(self.feeds[0].spec, (1, length), None)]
        # Other lengths take a second program, which a tight budget has no room to compile.
        kind = Examples if self.options.memory or self._fixed else _Trimmed
        return [kind(each, feeds, _AsTheyAre(), report=reporter(each, callback)) for each in sets]

    def _samples(self, data: Any) -> Iterator[tuple[str, Array]]:
        """Each one's place, and its ids above its labels."""
        samples = self._of_text(data) if _is_text(data) else self._of_ids(data)
        for place, ids, labels in samples:
            if len(ids) > self._longest:
                raise InputError(
                    f"{place} has {len(ids)} tokens, and a sample may have {self._longest}"
                )
            given = np.concatenate([ids, labels[labels != self._ignored]])
            if (wrong := given[(given < 0) | (given >= self._vocabulary)]).size:
                raise InputError(
                    f"{place}: {wrong[0]} is no token: ids go from 0 to {self._vocabulary - 1}"
                )
            yield place, np.stack([ids, labels])

    def _of_text(self, data: Any) -> Iterator[tuple[str, Array, Array]]:
        from shohin.formats.files import ModelFile
        from shohin.language.corpus import Reader
        from shohin.language.opening import container_of

        file = container_of(ModelFile(self._model.contents, self._model.path))
        window = min(self._given or _USUAL_LENGTH, self._longest)
        listed = [data] if isinstance(data, Mapping) else data
        try:
            for sample in Reader(file, self._longest, window).samples(listed):
                tokens = np.array(sample.tokens)
                labels = np.full(len(tokens), self._ignored)
                for span in sample.learnt:
                    labels[span.start : span.stop] = tokens[span.start : span.stop]
                yield sample.place, tokens[:-1], labels[1:]
        finally:
            self._model.release()

    def _of_ids(self, data: Any) -> Iterator[tuple[str, Array, Array]]:
        x, y = data if isinstance(data, tuple) and len(data) == 2 else (data, None)
        if isinstance(x, Mapping):
            (x,) = in_model_order(x, [self.feeds[0].spec])
        rows, label_rows = _rows(x), None if y is None else _rows(y)
        if label_rows is not None and len(label_rows) != len(rows):
            raise InputError(f"there are {len(rows)} rows of ids, and {len(label_rows)} of labels")
        for index in range(len(rows)):
            place = f"sample {index}"
            ids = _whole_numbers(rows[index], place)
            if label_rows is None:
                labels = np.append(ids[1:], self._ignored)
            elif len(labels := _whole_numbers(label_rows[index], place)) != len(ids):
                raise InputError(f"{place} has {len(ids)} ids, and {len(labels)} labels")
            yield place, ids, labels


def _is_text(data: Any) -> bool:
    """As opposed to ids."""
    if isinstance(data, str | os.PathLike):
        return not os.fspath(data).lower().endswith(".npy")
    if isinstance(data, Mapping):
        return not {"messages", "prompt", "text"}.isdisjoint(data)
    if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], str | os.PathLike):
        return _is_text(data[0])
    first = next(iter(data), None) if hasattr(data, "__len__") and np.iterable(data) else None
    return isinstance(first, str) or (isinstance(first, Mapping) and _is_text(first))


def _rows(given: Any) -> Any:
    """One sequence of ids is a row."""
    rows = open_array(Path(given)) if isinstance(given, str | os.PathLike) else given
    if not hasattr(rows, "__getitem__") or getattr(rows, "shape", None) == ():
        raise InputError(f"expected ids, text or chats, found {type(given).__name__}")
    if len(rows) and not np.ndim(rows[0]):
        return [rows.whole() if isinstance(rows, DiskArray) else rows]
    return rows


def _whole_numbers(row: Any, place: str) -> Array:
    array = as_array(row)
    if array.ndim != 1 or array.dtype.kind not in "iu" or not array.size:
        found = f"{array.dtype} {format_shape(array.shape)}"
        raise InputError(f"{place}: expected a row of whole numbers, found {found}")
    return array.astype(np.int64)
