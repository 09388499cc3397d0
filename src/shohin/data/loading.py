"""The way from users' data to a model's batches, for training and for running alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import images, transcripts
from shohin.data.arrayfiles import array_file_kind
from shohin.data.augmenting import Variation
from shohin.data.batches import convert_batch
from shohin.data.examples import Examples, check_room
from shohin.data.inputs import Extents, Feed, Preprocessing
from shohin.data.labels import OWN, ByOutput, Encoder, Labels, Target, label_for, positions_of
from shohin.data.masks import MaskSettings
from shohin.data.opening import Opener
from shohin.data.records import ArrayRecords, Records
from shohin.data.sound import Features, seconds_in
from shohin.data.tokens import Tokenizer, TokenRecords, is_text
from shohin.specs import Array, Shape, TensorSpec

TEXT = Feed(TensorSpec("text", None, np.dtype(str)), None, None)  # Stands in for the ids' inputs.


@dataclass(frozen=True)
class Preparation:
    """How files become a model's inputs. An export records it."""

    images: Preprocessing | None = None
    sound: Features | None = None
    tokenizer: str | None = None  # The text of a tokenizer.json.
    tokens: int | None = None  # The length to pad to, for a model that sees its padding.
    columns: tuple[str, ...] | None = None  # The headings of a table's features.

    def with_options(
        self, normalize: Preprocessing | None, features: Features | None, tokenizer: str | None
    ) -> Preparation:
        """What the user gives takes the place of what is recorded."""
        if normalize is not None and self.images is not None:
            normalize = replace(normalize, size=self.images.size)
        return replace(
            self,
            images=normalize or self.images,
            sound=features or self.sound,
            tokenizer=tokenizer or self.tokenizer,
        )


@dataclass(frozen=True)
class Output:
    """An output that has labels, as far as reading them goes."""

    loss: str  # "cross_entropy", "bce", "mse", "ctc", or OWN for a user's function.
    extents: Extents | None = None  # For one sample.
    classes: int | None = None
    class_axis: int | None = None  # Among the extents.
    names: tuple[str, ...] | None = None
    key: str | None = None  # Its name, where the labels are a dict.


class Loader:
    """Opens data for one model. What the first data settles, later data must follow."""

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        shapes: Mapping[str, Shape],
        preparation: Preparation,
        *,
        label_columns: Sequence[str] = (),
        ignore: int = -100,
        budget: int | None = None,
        raw: bool = False,
    ) -> None:
        self.preparation, self._ignore, self._budget = preparation, ignore, budget
        self._specs, self._shapes = specs, shapes
        self.feeds = self._feeds(preparation.sound)
        self._opener = Opener((), False, None, label_columns, preparation.columns, raw)
        self.tokenizer = None
        if preparation.tokenizer is not None:
            self.tokenizer = Tokenizer(preparation.tokenizer, self.feeds, preparation.tokens)
        self._tokens = self._symbols = 0  # The longest text and transcript so far.

    def open(
        self, data: Any, outputs: Sequence[Output], validation: Any = False
    ) -> tuple[Records, Records | None]:
        """`validation` is more data, or whether to take any that `data` itself sets aside."""
        main, held = self._open(self._opener, data, outputs, validation is True)
        if not isinstance(validation, bool):
            held = self._open(self._opener.after(main), validation, outputs, False)[0]
        parts = [part for part in (main, held) if part is not None]
        self._settle_lengths(parts, outputs)
        self._settle_seconds(parts)
        if self.tokenizer is not None:
            self.tokenizer.release()
            images.release_memory()
        return main, held

    def examples(
        self,
        records: Records,
        outputs: Sequence[Output],
        report: Callable[[int, int], None] | None = None,
    ) -> Examples:
        return Examples(records, self.feeds, self._encoder(outputs), self._budget, report)

    def batch(
        self,
        x: Any,
        y: Any,
        outputs: Sequence[Output],
        loss: str,
        vary: Callable[[int], Variation] | None = None,
    ) -> tuple[list[Array], Labels]:
        """A caller's own batch. `loss` is for messages."""
        if self.tokenizer is not None and (isinstance(x, str) or _starts_with_text(x)):
            x, y = ([x], None if y is None else [y]) if isinstance(x, str) else (x, y)
            records = TokenRecords(ArrayRecords("the batch", [x], y), self.tokenizer)
            self._settle_lengths([records], ())
            samples, labels = zip(*map(records.read, range(len(records))), strict=True)
            x = {feed.spec.name: [row[n] for row in samples] for n, feed in enumerate(self.feeds)}
            y = labels if records.tagged else y
        for output in outputs:
            if output.loss == "ctc" and y is not None:
                rows = label_for(y, output.key)
                width = transcripts.width_of([rows] if isinstance(rows, str) else rows)
                self._symbols = max(self._symbols, width)
        return convert_batch(self.feeds, self._encoder(outputs), loss, x, y, vary)

    def note_training(self, examples: Examples) -> None:
        """Record how these samples were prepared."""
        self._opener = self._opener.after(examples.records)
        used = replace(
            self.preparation, columns=examples.records.columns or self.preparation.columns
        )
        if examples.pictures:
            feed = next((feed for feed in self.feeds if feed.channel_axis is not None), None)
            size = self.feeds[0].size
            if feed is not None:
                shape = examples.shapes[self.feeds.index(feed)]
                size = (shape[1], shape[2]) if feed.channel_axis == 0 else (shape[0], shape[1])
            used = replace(used, images=replace(self.feeds[0].preprocessing, size=size))
        if examples.sounds:
            sound = self.feeds[0].listener.features
            if isinstance(examples.target, transcripts.Transcriber):  # It may hear any length.
                sound = replace(sound, seconds=(used.sound or Features()).seconds)
            used = replace(used, sound=sound)
        if self.tokenizer is not None and not self.tokenizer.masked:
            self.tokenizer.length = examples.shapes[0][0]
            used = replace(used, tokens=self.tokenizer.length)
        self.preparation = used

    def _feeds(self, sound: Features | None) -> list[Feed]:
        pictures = self.preparation.images
        return [Feed(spec, self._shapes.get(spec.name), pictures, sound) for spec in self._specs]

    def _open(
        self, opener: Opener, data: Any, outputs: Sequence[Output], with_validation: bool
    ) -> tuple[Records, Records | None]:
        first = outputs[0] if outputs else Output("")
        plane = () if first.extents is None else positions_of(first.extents, first.class_axis)
        size = self.feeds[0].size
        if first.loss != OWN and len(plane) == 2 and plane[0] and plane[1]:
            size = (plane[0], plane[1])
        counted = first.loss in ("cross_entropy", "bce") or (first.classes or 0) > 1
        masks = MaskSettings(
            size=size,
            classes=(first.classes or 0) if counted else None,
            ignore=self._ignore,
            reading=opener.masks.reading,
            check_room=partial(check_room, self._budget),
        )
        text = self.tokenizer is not None and _holds_text(data)
        opener = replace(
            opener,
            feeds=[TEXT] if text else self.feeds,
            labelled=None if first.loss == OWN else bool(outputs),
            output=first.extents,
            keys=[output.key for output in outputs if output.key is not None],
            text=text,
            spelled=first.loss == "ctc",
            masks=masks,
        )
        main, held = opener.open(data, with_validation)
        if self.tokenizer is None or not text:
            return main, held
        return TokenRecords(main, self.tokenizer), held and TokenRecords(held, self.tokenizer)

    def _settle_lengths(self, parts: Sequence[Records], outputs: Sequence[Output]) -> None:
        """Where the model leaves a length free, the longest sample decides it for all."""
        texts = [part for part in parts if isinstance(part, TokenRecords)]
        self._tokens = max([self._tokens, *(part.length for part in texts)])
        for part in texts:
            part.length = part.tokenizer.length or self._tokens
        for output in (output for output in outputs if output.loss == "ctc"):
            found = [transcripts.survey(part, output.key) for part in parts]
            self._symbols = max(self._symbols, *(longest for longest, _ in found))
            if alphabet := {name for _, names in found for name in names or ()}:
                parts[0].class_names = tuple(sorted(alphabet))

    def _settle_seconds(self, parts: Sequence[Records]) -> None:
        (stated, *others) = self._feeds(self.preparation.sound)
        with parts[0].naming(0):
            sample = parts[0].read(0)[0][0]
        if others or not stated.is_sound(sample) or stated.listener.length is not None:
            return
        features, longest = stated.listener.features, 0.0
        for part in parts:
            for index in range(len(part)):
                with part.naming(index):
                    (sound,), _ = part.read(index)
                    is_file = isinstance(sound, str | os.PathLike)
                    seconds = seconds_in(Path(sound)) if is_file else np.size(sound) / features.rate
                longest = max(longest, seconds)
        self.feeds = self._feeds(replace(features, seconds=longest))

    def _encoder(self, outputs: Sequence[Output]) -> Encoder | None:
        def of(output: Output) -> Encoder:
            if output.loss == "ctc":
                return transcripts.Transcriber(self._symbols, output.classes, output.names)
            extents, classes, names = output.extents, output.classes, output.names
            return Target(output.loss, extents, classes, names, self._ignore, output.class_axis)

        if outputs and outputs[0].key is not None:
            return ByOutput({str(output.key): of(output) for output in outputs})
        return of(outputs[0]) if outputs else None


def _starts_with_text(samples: Any) -> bool:
    listed = isinstance(samples, list | tuple) or getattr(samples, "ndim", 0) > 0
    return listed and is_text(next(iter(samples), None))


def _holds_text(data: Any) -> bool:
    """With a tokenizer, the data may still be arrays of ids."""
    if isinstance(data, str | os.PathLike):
        return Path(data).is_dir() or array_file_kind(Path(data)) is None
    if isinstance(data, Mapping):
        return _starts_with_text(data.get("text", data.get("x")))
    if not hasattr(data, "__len__") or not hasattr(data, "__getitem__") or not len(data):
        return False
    first = next(iter(data)) if hasattr(data, "iloc") else data[0]
    return is_text(first) or _starts_with_text(first)
