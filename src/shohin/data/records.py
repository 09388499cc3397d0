"""Samples as the user has them, before they are fitted to a model."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from shohin.checking import by_name
from shohin.data.arrayfiles import DiskArray
from shohin.data.disk import DiskBytes
from shohin.errors import InputError
from shohin.specs import Array, TensorSpec


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Named:
    """A label for each pixel or token: positions in `names`, with -1 for none, or else numbers."""

    choices: Array
    names: Sequence[str] | None = None


class Pair(NamedTuple):
    """Two texts that make one sample, such as a question and an answer."""

    first: str
    second: str


class Records(ABC):
    """An input is an array, an image, or the path of an image or a sound.

    A label is an array, a number, text, a `Named`, or a dict of these.
    """

    name: str
    class_names: tuple[str, ...] | None = None  # Where they are known without reading labels.
    columns: tuple[str, ...] | None = None  # The names of a table's features.
    is_table = False
    known_pixels = False  # Whether 8-bit arrays are certain to be images.
    computed = False  # Whether user code makes each sample, perhaps slowly or at random.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> tuple[list[Any], Any]:
        """One sample's inputs, in the model's order, and its label or None."""

    def label(self, index: int) -> Any:
        return self.read(index)[1]

    def place(self, index: int) -> str:
        """Where a person finds this sample."""
        return f"sample {index} of {self.name}"

    @contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Put the sample's place in front of any complaint about it."""
        try:
            yield
        except InputError as error:
            place = self.place(index)
            raise InputError(str(error) if place in str(error) else f"{place}: {error}") from None


class ArrayRecords(Records):
    """An array for each input and one of labels, with the samples on their first axes."""

    def __init__(
        self,
        name: str,
        inputs: Sequence[Indexable],
        labels: Indexable | Mapping[str, Indexable] | None,
    ) -> None:
        self.name = name
        self._inputs = [_unmapped(rows) for rows in inputs]
        parts = labels if isinstance(labels, Mapping) else {} if labels is None else {None: labels}
        self._labels = {key: _unmapped(rows) for key, rows in parts.items()}
        counts = [len(rows) for rows in inputs]
        if len(set(counts)) > 1:
            raise InputError(f"the inputs in {name} have different numbers of samples: {counts}")
        for key, rows in self._labels.items():
            if len(rows) != counts[0]:
                which = "" if key is None else f" for {key!r}"
                raise InputError(f"{name} has {counts[0]} samples but {len(rows)} labels{which}")

    def __len__(self) -> int:
        return len(self._inputs[0])

    def read(self, index: int) -> tuple[list[Any], Any]:
        return [rows[index] for rows in self._inputs], self.label(index)

    def label(self, index: int) -> Any:
        if None in self._labels:
            return self._labels[None][index]
        return {key: rows[index] for key, rows in self._labels.items()} or None


class ComputedRecords(Records):
    """Any object with a length whose items are (x, y), or x alone if the loss takes no labels."""

    name = "the data set"
    computed = True

    def __init__(
        self, items: Indexable, specs: Sequence[TensorSpec], labelled: bool | None
    ) -> None:
        self._items, self._specs, self._labelled = items, specs, labelled

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> tuple[list[Any], Any]:
        item = self._items[index]
        extra = isinstance(item, tuple) and (
            len(item) > len(self._specs) or isinstance(item[0], Mapping | list | tuple)
        )
        if not (extra if self._labelled is None else self._labelled):
            if isinstance(item, tuple) and len(self._specs) == 1 and len(item) in (1, 2):
                item = item[0]  # Any label is not needed.
            return in_model_order(item, self._specs), None
        if isinstance(item, tuple | list):
            if len(item) == 2:
                return in_model_order(item[0], self._specs), item[1]
            if len(item) == len(self._specs) + 1:
                return list(item[:-1]), item[-1]
        raise InputError(f"expected a pair (x, y), found {type(item).__name__}")


class RawRecords(Records):
    """NNTrainer's files: each sample is its inputs and then its label, as float32."""

    def __init__(self, path: Path, parts: Sequence[tuple[int | None, ...] | None]) -> None:
        self.name = str(path)
        if any(part is None or None in part for part in parts):
            raise InputError(f"{path} has no header, so the model's shapes must all be fixed")
        sizes = [math.prod(extent or 1 for extent in part or ()) for part in parts]
        file = DiskBytes(path)
        count, rest = divmod(file.size, 4 * sum(sizes))
        if rest:
            raise InputError(
                f"{path} has {file.size} bytes, which is not a whole number of samples "
                f"of {' + '.join(map(str, sizes))} float32 values"
            )
        self._rows = DiskArray(self.name, file, 0, (count, sum(sizes)), np.dtype("<f4"))
        self._cuts = np.cumsum(sizes[:-1])

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, index: int) -> tuple[list[Any], Any]:
        *inputs, label = np.split(self._rows[index], self._cuts)
        return inputs, label


def in_model_order(inputs: Any, specs: Sequence[TensorSpec]) -> list[Any]:
    """One entry for each input of the model, from a mapping, a list or the only input itself."""
    listed = len(specs) == 1 and isinstance(inputs, list | tuple)
    if listed and (len(inputs) > 1 or specs[0].dtype.kind == "U"):
        return [inputs]  # A list of samples.
    named = by_name(inputs, specs)
    return [named[spec.name] for spec in specs]


def spec_named(name: str, specs: Sequence[TensorSpec]) -> TensorSpec:
    for spec in specs:
        if name == spec.name or name in spec.aliases:
            return spec
    names = ", ".join(repr(spec.name) for spec in specs)
    raise InputError(f"the model has no input {name!r}: expected {names}")


def _unmapped(rows: Indexable) -> Indexable:
    """Read a memory-mapped file instead of touching its pages, which would stay resident."""
    if (
        isinstance(rows, np.memmap)
        and isinstance(rows.base, mmap.mmap)  # The whole mapping: a slice keeps the old offset.
        and rows.mode == "r"
        and rows.flags.c_contiguous
        and rows.filename is not None
        and Path(rows.filename).is_file()
    ):
        file = DiskBytes(Path(rows.filename))
        return DiskArray(file.name, file, rows.offset, rows.shape, rows.dtype)
    return rows
