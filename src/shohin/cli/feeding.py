"""Turning the files named to `shohin run` into calls of a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shohin import text
from shohin.data.arrayfiles import DiskArray, array_file_kind, open_archive, open_array
from shohin.data.folders import files_below, main_kind
from shohin.data.foreign import why_unreadable
from shohin.data.inputs import Feed, extents_of, fits, given_shapes, parse_normalize
from shohin.data.loading import TEXT, Loader
from shohin.data.naming import is_for_training
from shohin.data.opening import TABLE_SUFFIXES, Opener
from shohin.data.records import spec_named
from shohin.data.sentences import is_conll
from shohin.data.sound import parse_features
from shohin.data.tokens import read_tokenizer
from shohin.errors import InputError
from shohin.model import Model
from shohin.specs import Array, Shape
from shohin.training.metadata import Usage

_Given: TypeAlias = dict[str, Array | Path]  # By input name: an array, an image or a sound.

_log = logging.getLogger("shohin")
_OTHER = "other arrays"
_TEXT_SHOWN = 60


@dataclass(frozen=True)
class Call:
    name: str
    pieces: list[dict[str, Array]]  # Several, where there are more samples than the model's batch.
    perceived: bool  # Whether the inputs were made of images or sounds.
    words: Sequence[tuple[str, int]] = ()  # A text's words, each with its first token's position.


class Feeder:
    def __init__(
        self,
        model: Model,
        usage: Usage,
        shapes: Mapping[str, Shape],
        normalize: str | None = None,
        features: str | None = None,
        tokenizer: Path | None = None,
    ) -> None:
        self._specs = specs = model.inputs
        self._labels = {spec.name for spec in model.outputs}  # What `fit` calls a dict's labels.
        self._must_normalize = normalize is not None
        self._must_listen, self._must_tokenize = features is not None, tokenizer is not None
        self._whole = usage.answers[0].loss == "ctc"
        preparation = usage.preparation.with_options(
            parse_normalize(normalize) if normalize else None,
            parse_features(features) if features else None,
            read_tokenizer(tokenizer) if tokenizer else None,
        )
        self._loader = Loader(specs, given_shapes(specs, shapes), preparation)
        self._feeds = {feed.spec.name: feed for feed in self._loader.feeds}

    def calls(self, arguments: Sequence[str], texts: Sequence[str] = ()) -> Iterator[Call]:
        for each in texts:
            yield self._text_call(
                each if len(each) <= _TEXT_SHOWN else f"{each[:_TEXT_SHOWN]}...", each
            )
        if self._loader.tokenizer and not any(map(_names_arrays, arguments)):
            for argument in arguments:
                yield from starmap(self._text_call, _texts_in(Path(argument)))
        elif len(self._specs) == 1:
            for argument in arguments:
                for label, contents in self._samples(argument):
                    yield self._call(label, contents)
        elif all(each.lower().endswith(".npz") for each in arguments):
            for argument in arguments:
                yield self._call(argument, self._gather([argument]))
        else:
            yield self._call(", ".join(arguments), self._gather(arguments))

    def _text_call(self, label: str, sample: Any) -> Call:
        tokenizer = self._loader.tokenizer
        if tokenizer is None:
            raise InputError(
                "the model records no tokenizer; give its tokenizer.json with --tokenizer"
            )
        if self._must_normalize or self._must_listen:
            raise InputError("--normalize and --features are for images and sounds, and not text")
        tokens = tokenizer.encode(sample)
        if tokens.cut:
            _log.warning("%s: only the first %d tokens are used", label, len(tokens.rows[0]))
        length = tokenizer.length or len(tokens.rows[0])
        pairs = zip(self._feeds.values(), tokenizer.inputs(tokens.rows, length), strict=True)
        inputs = {feed.spec.name: feed.convert(row)[None] for feed, row in pairs}
        starts = tokenizer.padded(tokens.rows[2], length, -1)
        words = list(zip(tokens.words, np.flatnonzero(starts >= 0).tolist(), strict=True))
        return Call(label, [inputs], False, words)

    def _samples(self, argument: str) -> Iterator[tuple[str, _Given]]:
        """For a model with one input: each file of a folder, each row of a table, or a file."""
        path, name = Path(argument), self._specs[0].name
        if path.is_dir():
            found = sorted(filter(main_kind(path).matches, files_below(path)))
            if not found:
                raise InputError(f"{path} holds no images or sounds")
            for file in found:
                yield file, {name: Path(file)}
        elif path.suffix.lower() in TABLE_SUFFIXES and path.exists() and not array_file_kind(path):
            columns = self._loader.preparation.columns
            rows, _ = Opener([self._feeds[name]], False, None, feature_order=columns).open(path)
            for index in range(len(rows)):
                (sample,), _ = rows.read(index)
                contents = sample if isinstance(sample, Path) else sample[None]
                yield rows.place(index), {name: contents}
        else:
            yield argument, self._gather([argument])

    def _gather(self, arguments: Sequence[str]) -> _Given:
        given: _Given = {}
        for argument in arguments:
            for name, contents in self._read(argument, given).items():
                if name in given:
                    raise InputError(f"input {name!r} is given twice")
                given[name] = contents
        return given

    def _call(self, label: str, given: _Given) -> Call:
        inputs, kinds = {}, set()
        for name, contents in given.items():
            try:
                inputs[name], kind = self._convert(name, contents)
            except InputError as error:
                raise InputError(
                    str(error) if label in str(error) else f"{label}: {error}"
                ) from None
            kinds.add(kind)
        for asked, flag, kind in (
            (self._must_normalize, "--normalize", "images"),
            (self._must_listen, "--features", "sounds"),
            (self._must_tokenize, "--tokenizer", "text"),
        ):
            if asked and kind not in kinds:
                raise InputError(f"{flag} is for {kind}, but {label} holds {min(kinds)}")
        return Call(label, self._pieces(inputs), kinds != {_OTHER})

    def _read(self, argument: str, given: _Given) -> _Given:
        name, path = None, Path(argument)
        if "=" in argument and not path.exists():
            name, file = argument.split("=", 1)
            name, path = spec_named(name, self._specs).name, Path(file)
        kind = array_file_kind(path)
        if kind == "npz":
            return {key: array.whole() for key, array in self._by_input(open_archive(path)).items()}
        name = name or next((spec.name for spec in self._specs if spec.name not in given), None)
        if name is None:
            raise InputError(f"{argument} is one too many: the model has {len(self._specs)} inputs")
        if kind is None and path.suffix.lower() in (".npy", ".npz"):
            raise InputError(f"cannot read {path}: {why_unreadable(path, 'it is damaged')}")
        return {name: path if kind is None else open_array(path).whole()}

    def _by_input(self, arrays: dict[str, DiskArray]) -> dict[str, DiskArray]:
        """An archive may be one that `fit` took, with labels and validation data."""
        known = {key: spec.name for spec in self._specs for key in (spec.name, *spec.aliases)}
        if len(self._specs) == 1 and not known.keys() & arrays.keys():
            key = "x" if "x" in arrays or len(arrays) != 1 else next(iter(arrays))
            if key in arrays:
                return {self._specs[0].name: arrays[key]}
        spare = self._labels.union(filter(is_for_training, arrays))
        wanted = [key for key in arrays if key in known or key not in spare]
        return {known.get(key, key): arrays[key] for key in wanted}

    def _convert(self, name: str, contents: Array | Path) -> tuple[Array, str]:
        """The array for the model, and whether it was made of "images" or "sounds"."""
        feed = self._feeds.get(name)
        if feed is None:  # An optional input, or a mistake: the model knows which.
            assert not isinstance(contents, Path)
            return contents, _OTHER
        spec = feed.spec
        if isinstance(contents, Path):
            if feed.is_sound(contents):
                return feed.from_waveform(feed.waveform(contents, self._whole))[None], "sounds"
            return feed.convert(contents)[None], "images"
        exact = spec.shape is None or fits(contents.shape, extents_of(spec.shape))
        if not contents.ndim or not contents.size or spec.shape == ():
            return (contents if spec.dtype.kind in "UO" else feed.typed(contents)), _OTHER
        heard = feed.is_sound(contents if contents.ndim == 1 else contents[0])
        if exact and not heard and (contents.dtype == spec.dtype or spec.dtype.kind in "UO"):
            return contents, _OTHER
        if contents.ndim == 1 if heard else not exact and _is_one_sample(feed, contents):
            contents = contents[None]
        kind = "sounds" if heard else "images" if feed.is_image(contents[0]) else _OTHER
        return feed.convert_batch(contents), kind

    def _pieces(self, inputs: dict[str, Array]) -> list[dict[str, Array]]:
        counts = {array.shape[:1] for array in inputs.values()}
        singly = all(spec.shape and spec.shape[0] == 1 for spec in self._specs)
        if not singly or len(counts) != 1 or counts <= {(), (0,), (1,)}:
            return [inputs]
        rows = range(counts.pop()[0])
        return [{name: array[row : row + 1] for name, array in inputs.items()} for row in rows]


def _names_arrays(argument: str) -> bool:
    return argument.lower().endswith((".npy", ".npz"))


def _texts_in(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line of a plain file, each file of a folder, or each row of what `fit` takes."""
    if not path.exists():
        raise InputError(f"there is no file {path}; to run on these words, put --text before them")
    if path.suffix.lower() == ".txt" and not is_conll(path):
        lines = enumerate(map(str.strip, text.read_lines(path)), 1)
        yield from ((f"{path}, line {number}", line) for number, line in lines if line)
        return
    rows, _ = Opener([TEXT], False, None, text=True).open(path)
    for index in range(len(rows)):
        yield rows.place(index), rows.read(index)[0][0]


def _is_one_sample(feed: Feed, array: Array) -> bool:
    if feed.lacks_batch_axis(array.shape) or feed.extents is None:
        return True
    if feed.channel_axis is None:
        return array.ndim == 1 and feed.width == array.size
    if array.ndim == 2:
        return array.shape == feed.size or (array.dtype == np.uint8 and feed.size is None)
    return array.ndim == 3 and array.shape[1:] != feed.size and min(array.shape[::2]) <= 4
