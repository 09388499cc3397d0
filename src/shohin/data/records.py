"""Samples as the user has them, before they are fitted to a model."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shohin.checking import by_name
from shohin.data.arrayfiles import DiskArray
from shohin.data.disk import DiskBytes
from shohin.errors import InputError
from shohin.specs import TensorSpec


class Indexable(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Records(ABC):
    """An input is an array, an image or an image's path. A label is an array, a number or text."""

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


class ArrayRecords(Records):
    """An array for each input and one of labels, with the samples on their first axes."""

    def __init__(self, name: str, inputs: Sequence[Indexable], labels: Indexable | None) -> None:
        self.name = name
        self._inputs = [_unmapped(rows) for rows in inputs]
        self._labels = None if labels is None else _unmapped(labels)
        counts = [len(rows) for rows in inputs]
        if len(set(counts)) > 1:
            raise InputError(f"the inputs in {name} have different numbers of samples: {counts}")
        if labels is not None and len(labels) != counts[0]:
            raise InputError(f"{name} has {counts[0]} samples but {len(labels)} labels")

    def __len__(self) -> int:
        return len(self._inputs[0])

    def read(self, index: int) -> tuple[list[Any], Any]:
        return [rows[index] for rows in self._inputs], self.label(index)

    def label(self, index: int) -> Any:
        return None if self._labels is None else self._labels[index]


class ComputedRecords(Records):
    """Any object with a length whose items are (x, y), or x alone if the loss takes no labels."""

    name = "the data set"
    computed = True

    def __init__(self, items: Indexable, specs: Sequence[TensorSpec], labelled: bool) -> None:
        self._items, self._specs, self._labelled = items, specs, labelled

    def __len__(self) -> int:
        return len(self._items)

    def read(self, index: int) -> tuple[list[Any], Any]:
        item = self._items[index]
        if not self._labelled:
            if isinstance(item, tuple) and len(item) == len(self._specs) == 1:
                item = item[0]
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
    if len(specs) == 1 and isinstance(inputs, list | tuple) and len(inputs) > 1:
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
