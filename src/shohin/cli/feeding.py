"""Turning the files named to `shohin run` into calls of a model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from shohin.errors import InputError
from shohin.specs import Array, Shape, TensorSpec
from shohin.training.data.arrayfiles import array_file_kind, open_archive, open_array
from shohin.training.data.inputs import Feed, extents_of, fits, given_shapes, parse_normalize
from shohin.training.data.records import spec_named
from shohin.training.metadata import Usage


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
        checked = given_shapes(specs, shapes)
        self._feeds = {
            spec.name: Feed(spec, checked.get(spec.name), preprocessing) for spec in specs
        }

    def calls(self, arguments: Sequence[str]) -> Iterator[Call]:
        if len(self._specs) == 1 or all(each.lower().endswith(".npz") for each in arguments):
            for argument in arguments:
                yield self._call([argument])
        else:
            yield self._call(arguments)

    def _call(self, arguments: Sequence[str]) -> Call:
        given: dict[str, Array | Path] = {}
        for argument in arguments:
            for name, contents in self._read(argument, given).items():
                if name in given:
                    raise InputError(f"input {name!r} is given twice")
                given[name] = contents
        inputs, pictures, label = {}, False, ", ".join(arguments)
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

    def _read(self, argument: str, given: Mapping[str, object]) -> dict[str, Array | Path]:
        name, path = None, Path(argument)
        if "=" in argument and not path.exists():
            name, file = argument.split("=", 1)
            name, path = spec_named(name, self._specs).name, Path(file)
        kind = array_file_kind(path)
        if kind == "npz":
            arrays = open_archive(path)
            known = {key: spec.name for spec in self._specs for key in (spec.name, *spec.aliases)}
            if len(self._specs) == 1 and not known.keys() & arrays.keys():
                key = "x" if "x" in arrays or len(arrays) != 1 else next(iter(arrays))
                if key in arrays:
                    return {self._specs[0].name: arrays[key].whole()}
            return {known.get(key, key): array.whole() for key, array in arrays.items()}
        name = name or next((spec.name for spec in self._specs if spec.name not in given), None)
        if name is None:
            raise InputError(f"{argument} is one too many: the model has {len(self._specs)} inputs")
        return {name: path if kind is None else open_array(path).whole()}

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
        return array.ndim == 1 and np.prod([extent or 0 for extent in feed.extents]) == array.size
    if array.ndim == 2:
        return array.shape == feed.size or (array.dtype == np.uint8 and feed.size is None)
    return array.ndim == 3 and array.shape[1:] != feed.size and min(array.shape[::2]) <= 4
