"""Turning the files named to `shohin run` into calls of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from shohin.data.arrayfiles import DiskArray, array_file_kind, open_archive, open_array
from shohin.data.folders import files_below
from shohin.data.foreign import why_unreadable
from shohin.data.images import is_image_name
from shohin.data.inputs import Feed, extents_of, fits, given_shapes, parse_normalize
from shohin.data.naming import is_for_training
from shohin.data.opening import TABLE_SUFFIXES, Opener
from shohin.data.records import spec_named
from shohin.errors import InputError
from shohin.specs import Array, Shape, TensorSpec
from shohin.training.metadata import Usage

_Given: TypeAlias = dict[str, Array | Path]  # By input name: an array, or the path of an image.


@dataclass(frozen=True)
class Call:
    name: str
    pieces: list[dict[str, Array]]  # Several, where there are more samples than the model's batch.
    pictures: bool


class Feeder:
    def __init__(
        self,
        specs: Sequence[TensorSpec],
        usage: Usage,
        shapes: Mapping[str, Shape],
        normalize: str | None,
    ) -> None:
        self._specs, self._must_normalize = specs, normalize is not None
        preprocessing = usage.preprocessing_with(parse_normalize(normalize) if normalize else None)
        self._feature_order = usage.feature_order
        checked = given_shapes(specs, shapes)
        self._feeds = {
            spec.name: Feed(spec, checked.get(spec.name), preprocessing) for spec in specs
        }

    def calls(self, arguments: Sequence[str]) -> Iterator[Call]:
        if len(self._specs) == 1:
            for argument in arguments:
                for label, contents in self._samples(argument):
                    yield self._call(label, contents)
        elif all(each.lower().endswith(".npz") for each in arguments):
            for argument in arguments:
                yield self._call(argument, self._gather([argument]))
        else:
            yield self._call(", ".join(arguments), self._gather(arguments))

    def _samples(self, argument: str) -> Iterator[tuple[str, _Given]]:
        """For a model with one input: each image of a folder, each row of a table, or a file."""
        path, name = Path(argument), self._specs[0].name
        if path.is_dir():
            found = sorted(filter(is_image_name, files_below(path)))
            if not found:
                raise InputError(f"{path} holds no images")
            for image in found:
                yield image, {name: Path(image)}
        elif path.suffix.lower() in TABLE_SUFFIXES and path.exists() and not array_file_kind(path):
            opener = Opener([self._feeds[name]], False, None, feature_order=self._feature_order)
            rows, _ = opener.open(path)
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
        inputs, pictures = {}, False
        for name, contents in given.items():
            try:
                inputs[name], is_picture = self._convert(name, contents)
            except InputError as error:
                raise InputError(
                    str(error) if label in str(error) else f"{label}: {error}"
                ) from None
            pictures |= is_picture
        if self._must_normalize and not pictures:
            raise InputError(f"--normalize is for images, but {label} holds other arrays")
        return Call(label, self._pieces(inputs), pictures)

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
        wanted = [key for key in arrays if key in known or not is_for_training(key)]
        return {known.get(key, key): arrays[key] for key in wanted}

    def _convert(self, name: str, contents: Array | Path) -> tuple[Array, bool]:
        """The array for the model, and whether it was made of images."""
        feed = self._feeds.get(name)
        if isinstance(contents, Path):
            assert feed is not None
            return feed.convert(contents)[None], True
        if feed is None:  # An optional input, or a mistake: the model knows which.
            return contents, False
        spec = feed.spec
        exact = spec.shape is None or fits(contents.shape, extents_of(spec.shape))
        if exact and (contents.dtype == spec.dtype or spec.dtype.kind in "UO"):
            return contents, False
        if not contents.ndim or not contents.size or spec.shape == ():
            return feed.typed(contents), False
        if not exact and _is_one_sample(feed, contents):
            contents = contents[None]
        return feed.convert_batch(contents), feed.is_image(contents[0])

    def _pieces(self, inputs: dict[str, Array]) -> list[dict[str, Array]]:
        counts = {array.shape[:1] for array in inputs.values()}
        singly = all(spec.shape and spec.shape[0] == 1 for spec in self._specs)
        if not singly or len(counts) != 1 or counts <= {(), (0,), (1,)}:
            return [inputs]
        rows = range(counts.pop()[0])
        return [{name: array[row : row + 1] for name, array in inputs.items()} for row in rows]


def _is_one_sample(feed: Feed, array: Array) -> bool:
    if feed.lacks_batch_axis(array.shape) or feed.extents is None:
        return True
    if feed.channel_axis is None:
        return array.ndim == 1 and feed.width == array.size
    if array.ndim == 2:
        return array.shape == feed.size or (array.dtype == np.uint8 and feed.size is None)
    return array.ndim == 3 and array.shape[1:] != feed.size and min(array.shape[::2]) <= 4
