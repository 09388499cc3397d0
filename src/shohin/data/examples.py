"""A data set fitted to a model: checked once from end to end, then read in batches."""

from __future__ import annotations

import copy
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import images
from shohin.data.converted import Converted
from shohin.data.disk import Spool
from shohin.data.inputs import Feed
from shohin.data.labels import Target
from shohin.data.order import Shuffle
from shohin.data.records import Records
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime.memory import resident
from shohin.specs import Array, Shape, format_shape

# An image that takes more than this to decode is decoded once, before training takes its memory,
# and kept on disk at the model's size. That copy is seldom larger than the photo's own file.
_DECODING_ROOM = 1 << 20
_PROBES = 32  # Samples checked beforehand where user code computes them.
_SPLIT_TURN = -1  # Epochs shuffle with turns from 0.


def loading_bytes(feeds: Sequence[Feed], shapes: Sequence[Shape], pictures: bool) -> int:
    """What reading batches of these shapes adds to the process's memory."""
    total = _DECODING_ROOM if pictures else 0
    for feed, shape in zip(feeds, shapes, strict=True):
        # The batch, and one sample on its way there: as float64 and float32 at worst.
        total += math.prod(shape) * feed.spec.dtype.itemsize + 12 * math.prod(shape[1:])
    return total


@dataclass(frozen=True)
class Batch:
    """Views of buffers that the next batch overwrites."""

    inputs: list[Array]
    labels: Array | None
    indices: list[int]


class BatchBuffers:
    """One batch's memory, shared by training, validation and calibration."""

    def __init__(self) -> None:
        self._buffers: dict[int, Array] = {}

    def array(self, slot: int, rows: int, like: Array) -> Array:
        size = rows * like.nbytes
        if slot not in self._buffers or self._buffers[slot].size < size:
            self._buffers.pop(slot, None)
            self._buffers[slot] = np.empty(size, np.uint8)
        return self._buffers[slot][:size].view(like.dtype).reshape(rows, *like.shape)


class Examples:
    def __init__(
        self,
        records: Records,
        feeds: Sequence[Feed],
        target: Target | None,
        budget: int | None = None,
        report: Callable[[int, int], None] | None = None,
    ) -> None:
        """Read every sample, so that a bad one is named now. `report` is told the progress."""
        self.records, self._feeds, self._target, self._budget = records, feeds, target, budget
        self.shapes: list[Shape] = []  # Of one sample's inputs, and then of its label.
        self.pictures = False
        self.bare_pixels = False  # Whether 8-bit arrays were taken for images without being sure.
        self._shrunk: Spool | None = None  # Pixels of the large images, and b"" for the others.
        self._selection: tuple[Shuffle, int] | None = None
        self._count = count = len(records)
        self._converted = Converted(count)
        checked = range(0, count, -(-count // _PROBES)) if records.computed else range(count)
        checksum = zlib.crc32(str(count).encode())
        for position, index in enumerate(checked):
            arrays = self._sample(index, first_time=not records.computed)
            if records.computed and not all(map(np.array_equal, arrays, self._sample(index))):
                arrays = []  # It is augmented at random, so it cannot identify the data.
            if not records.computed:
                self._converted.append(arrays)
            for array in arrays:
                checksum = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, checksum)
            if report is not None:
                report(position + 1, len(checked))
        self.digest = f"{count} samples, checksum {checksum:08x}"

    def __len__(self) -> int:
        return self._count

    def split(self, fraction: float, seed: int) -> tuple[Examples, Examples]:
        """The samples to train on, and a seeded share of them held out."""
        held = max(1, round(fraction * self._count))
        if held >= self._count:
            raise InputError(
                f"holding out {fraction:g} of {self._count} sample(s) leaves none to train on"
            )
        shuffle = Shuffle(self._count, seed, _SPLIT_TURN)
        return self._part(shuffle, held, self._count - held), self._part(shuffle, 0, held)

    def batches(
        self, size: int, buffers: BatchBuffers, order: Shuffle | None = None, start: int = 0
    ) -> Iterator[Batch]:
        for first in range(start, self._count, size):
            positions = range(first, min(first + size, self._count))
            indices = [self._index(each if order is None else order[each]) for each in positions]
            stacks: list[Array] = []
            for row, index in enumerate(indices):
                for slot, array in enumerate(self._converted.read(index) or self._sample(index)):
                    if not row:
                        stacks.append(buffers.array(slot, size, array)[: len(indices)])
                    stacks[slot][row] = array
            labels = None if self._target is None else stacks.pop()
            yield Batch(stacks, labels, indices)

    def _part(self, shuffle: Shuffle, start: int, count: int) -> Examples:
        part = copy.copy(self)
        part._selection, part._count = (shuffle, start), count
        part.digest = f"{count} of {self.digest}"
        return part

    def _index(self, position: int) -> int:
        if self._selection is None:
            return position
        shuffle, start = self._selection
        return shuffle[start + position]

    def _sample(self, index: int, first_time: bool = False) -> list[Array]:
        with self._naming(index):
            inputs, label = self.records.read(index)
            arrays = [
                self._convert(index, feed, sample, first_time)
                for feed, sample in zip(self._feeds, inputs, strict=True)
            ]
            if self._target is not None:
                arrays.append(self._target.encode(label))
            shapes = [array.shape for array in arrays]
            self.shapes = self.shapes or shapes
            for found, usual in zip(shapes, self.shapes, strict=True):
                if found != usual:
                    advice = "give the input's shape" if self.pictures else "pad them"
                    raise InputError(
                        f"it has shape {format_shape(found)}, but the first sample has "
                        f"{format_shape(usual)}; samples must be of one size, so {advice}"
                    )
        return arrays

    def _convert(self, index: int, feed: Feed, sample: Any, first_time: bool) -> Array:
        if not feed.is_image(sample):
            return feed.convert(sample)
        self.pictures = True
        if not isinstance(sample, str | os.PathLike):
            self.bare_pixels = hasattr(sample, "shape") and not self.records.known_pixels
        elif feed.size is not None and len(self._feeds) == 1:
            if first_time:
                return feed.from_pixels(self._decode_and_keep(index, feed, Path(sample)))
            if self._shrunk is not None and index < len(self._shrunk):
                kept = np.frombuffer(self._shrunk[index], np.uint8)
                if kept.size:
                    return feed.from_pixels(kept.reshape(*feed.size, feed.channels))
        return feed.convert(sample)

    def _decode_and_keep(self, index: int, feed: Feed, path: Path) -> Array:
        large = False

        def announce(size: int) -> None:
            nonlocal large
            large = size > _DECODING_ROOM
            if large and self._budget is not None:
                images.release_memory()
                if (needed := resident() + size) > self._budget:
                    raise MemoryBudgetError(
                        f"decoding {path} takes a budget of {-(-needed >> 20) + 1}MiB; "
                        "scale it down, or save it as a baseline JPEG",
                        needed + (1 << 20),
                    )

        pixels = images.decode(path, feed.channels, feed.size, announce)
        if large:
            images.release_memory()
            if self._shrunk is None:
                self._shrunk = Spool()
            while len(self._shrunk) < index:
                self._shrunk.append(b"")
            self._shrunk.append(pixels.tobytes())
        return pixels

    @contextmanager
    def _naming(self, index: int) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            place = self.records.place(index)
            raise InputError(str(error) if place in str(error) else f"{place}: {error}") from None
