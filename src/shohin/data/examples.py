"""A data set fitted to a model: checked once from end to end, then read in batches."""

from __future__ import annotations

import copy
import logging
import math
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data import images
from shohin.data.augmenting import FOR_IMAGES, MOVING, Variation, is_row
from shohin.data.converted import Converted
from shohin.data.disk import Spool
from shohin.data.inputs import Feed
from shohin.data.labels import Encoder, Labels
from shohin.data.order import Shuffle
from shohin.data.records import Records
from shohin.data.transcripts import Transcriber
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime.memory import resident
from shohin.specs import Array, DType, Shape, format_shape

_log = logging.getLogger("shohin")

# An image that takes more than this to decode is decoded once, before training takes its memory,
# and kept on disk at the model's size. That copy is seldom larger than the photo's own file.
_DECODING_ROOM = 1 << 20
_VARYING_BYTES = 16  # For each number of a sample that is being augmented.
_PROBES = 32  # Samples checked beforehand where user code computes them.
_LABEL_WORKING_BYTES = 48  # For each number of a label: a mask has several copies as int64.


def loading_bytes(feeds: Sequence[Feed], shapes: Sequence[Shape], pictures: bool) -> int:
    """What reading batches of inputs of these shapes adds to the process's memory."""
    total = _DECODING_ROOM if pictures else 0
    for feed, shape in zip(feeds, shapes, strict=True):
        # The batch, and one sample on its way there: as float64 and float32 at worst.
        total += math.prod(shape) * feed.spec.dtype.itemsize + 12 * math.prod(shape[1:])
    return total


def check_room(budget: int | None, path: Path, size: int) -> None:
    """Refuse an image that would take more than the budget leaves, before it is decoded."""
    if size > _DECODING_ROOM and budget is not None:
        images.release_memory()
        if (needed := resident() + size) > budget:
            raise MemoryBudgetError(
                f"decoding {path} takes a budget of {-(-needed >> 20) + 1}MiB; "
                "scale it down, or save it as a baseline JPEG",
                needed + (1 << 20),
            )


@dataclass(frozen=True)
class Batch:
    """Views of buffers that the next batch overwrites."""

    inputs: list[Array]
    labels: Labels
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
        target: Encoder | None,
        budget: int | None = None,
        report: Callable[[int, int], None] | None = None,
    ) -> None:
        """Read every sample, so that a bad one is named now. `report` is told the progress."""
        self.records, self.feeds, self.target, self._budget = records, feeds, target, budget
        self.shapes: list[Shape] = []  # Of one sample's inputs, and then of its labels.
        self.types: list[DType] = []
        self.pictures = self.sounds = False
        self.bare_pixels = False  # Whether 8-bit arrays were taken for images without being sure.
        self._keys: list[str] | None = None  # Those of the labels, if they are a dict.
        self._shrunk: Spool | None = None  # Pixels of the large images, and b"" for the others.
        self._index: Callable[[int], int] = int  # From a position here to one in the records.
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

    def part(self, count: int, position_of: Callable[[int], int], how: str = "") -> Examples:
        """So many of these samples. `how` tells checkpoints how they were chosen."""
        part = copy.copy(self)
        part._index, part._count = lambda position: self._index(position_of(position)), count
        part.digest = f"{count}{how} of {self.digest}"
        return part

    def classes_at(self, position: int) -> Array | None:
        """The sample's class, or those of its pixels or tokens, if its labels are classes."""
        if self.target is None or len(self.shapes) == len(self.feeds):
            return None
        with self.records.naming(index := self._index(position)):
            labels = self._flattened(self.target.encode(self.records.label(index)))
        return self.target.classes_in(labels[0])

    def labels_like(self, count: int) -> Labels:
        """Zeros with the shapes and types of a batch's labels. They take no memory."""
        forms = list(zip(self.shapes, self.types, strict=True))[len(self.feeds) :]
        return self._gathered(
            [np.broadcast_to(np.zeros((), dtype), (count, *shape)) for shape, dtype in forms]
        )

    def check_augmentation(self, words: Sequence[str]) -> None:
        """Refuse changes that would do nothing, or that would make the labels wrong."""
        inputs = list(zip(self.feeds, self.shapes, strict=False))
        planes = [
            shape[1:] if feed.channel_axis == 0 else shape
            for feed, shape in inputs
            if feed.channel_axis is not None
        ]
        seen = self.pictures or (bool(planes) and not self.sounds)
        heard = self.sounds or any(
            is_row(shape) and feed.spec.dtype.kind == "f" for feed, shape in inputs
        )
        heard = heard and not (self.pictures or self.records.columns)
        for word in words:
            if not (seen if word in FOR_IMAGES else heard):
                kind = "images" if word in FOR_IMAGES else "sound"
                raise InputError(f"augment's {word} is for {kind}, unlike {self.records.name}")
            if word in ("flip", "crop") and isinstance(self.target, Transcriber):
                raise InputError(f"augment's {word} would change what the images say")
        variation = Variation(words, 0, 0, 0)
        self._sample(self._index(0), variation=variation)  # A plan must count what it imports.
        moving = [word for word in words if word in MOVING]
        for number, shape in enumerate(self.shapes[len(self.feeds) :] if moving else ()):
            classes = is_row(shape) and not number and self.target and self.target.classifies
            if math.prod(shape) > 1 and not classes and not variation.moves(shape):
                _log.warning(
                    "augment's %s moves the images, but not labels of shape %s; "
                    "if those are boxes or points, leave it out",
                    *(moving[0], format_shape(shape)),
                )

    def loading_bytes(self, batch_size: int, varied: bool = False) -> int:
        shapes = [(batch_size, *shape) for shape in self.shapes]
        total = loading_bytes(self.feeds, shapes[: len(self.feeds)], self.pictures)
        for shape, dtype in list(zip(shapes, self.types, strict=True))[len(self.feeds) :]:
            total += math.prod(shape) * dtype.itemsize + _LABEL_WORKING_BYTES * math.prod(shape[1:])
        total += _VARYING_BYTES * varied * max(map(math.prod, self.shapes))
        return total + (self.feeds[0].listener.working_bytes if self.sounds else 0)

    def batches(
        self,
        size: int,
        buffers: BatchBuffers,
        order: Shuffle | None = None,
        start: int = 0,
        vary: Callable[[int], Variation] | None = None,
    ) -> Iterator[Batch]:
        """`vary` gives the changes to make to the sample of each index."""
        for first in range(start, self._count, size):
            positions = range(first, min(first + size, self._count))
            indices = [self._index(each if order is None else order[each]) for each in positions]
            stacks: list[Array] = []
            for row, index in enumerate(indices):
                if vary is None:
                    arrays = self._converted.read(index) or self._sample(index)
                else:
                    arrays = self._sample(index, variation=vary(index))
                for slot, array in enumerate(arrays):
                    if not row:
                        stacks.append(buffers.array(slot, size, array)[: len(indices)])
                    stacks[slot][row] = array
            inputs = len(self.feeds)
            yield Batch(stacks[:inputs], self._gathered(stacks[inputs:]), indices)

    def _gathered(self, arrays: list[Array]) -> Labels:
        if self._keys is not None:
            return dict(zip(self._keys, arrays, strict=True))
        return arrays[0] if arrays else None

    def _flattened(self, labels: Labels) -> list[Array]:
        keys = list(labels) if isinstance(labels, dict) else None
        arrays = list(labels.values()) if isinstance(labels, dict) else [labels]
        found = [array for array in arrays if array is not None]
        if not self.shapes:
            self._keys = keys
        elif keys != self._keys or len(self.feeds) + len(found) != len(self.shapes):
            raise InputError("its labels do not have the same parts as the first sample's")
        return found

    def _sample(
        self, index: int, first_time: bool = False, variation: Variation | None = None
    ) -> list[Array]:
        with self.records.naming(index):
            inputs, label = self.records.read(index)
            arrays = [
                self._convert(index, feed, sample, first_time, variation)
                for feed, sample in zip(self.feeds, inputs, strict=True)
            ]
            labels = [] if self.target is None else self._flattened(self.target.encode(label))
            arrays += labels if variation is None else map(variation.label, labels)
            if not self.shapes:
                self.shapes = [array.shape for array in arrays]
                self.types = [array.dtype for array in arrays]
            return list(map(self._conformed, arrays, self.shapes, self.types))

    def _conformed(self, array: Array, shape: Shape, dtype: DType) -> Array:
        if array.shape != shape:
            advice = "give the input's shape" if self.pictures else "pad them"
            raise InputError(
                f"it has shape {format_shape(array.shape)}, but the first sample has "
                f"{format_shape(shape)}; samples must be of one size, so {advice}"
            )
        if array.dtype != dtype and dtype.kind != "f" and (array.astype(dtype) != array).any():
            raise InputError(f"its label is {array.dtype}, but the first sample's is {dtype}")
        return array.astype(dtype, copy=False)

    def _convert(
        self, index: int, feed: Feed, sample: Any, first_time: bool, variation: Variation | None
    ) -> Array:
        if feed.is_image(sample):
            return feed.from_pixels(self._pixels(index, feed, sample, first_time), variation)
        if feed.is_sound(sample):
            self.sounds = True
            whole = isinstance(self.target, Transcriber)
            return feed.from_waveform(feed.waveform(sample, whole), variation)
        return feed.convert(sample, variation)

    def _pixels(self, index: int, feed: Feed, sample: Any, first_time: bool) -> Array:
        self.pictures = True
        if not isinstance(sample, str | os.PathLike):
            self.bare_pixels = hasattr(sample, "shape") and not self.records.known_pixels
        elif feed.size is not None and len(self.feeds) == 1:
            if first_time:
                return self._decode_and_keep(index, feed, Path(sample))
            if self._shrunk is not None and index < len(self._shrunk):
                kept = np.frombuffer(self._shrunk[index], np.uint8)
                if kept.size:
                    return kept.reshape(*feed.size, feed.channels)
        return feed.pixels(sample)

    def _decode_and_keep(self, index: int, feed: Feed, path: Path) -> Array:
        large = False

        def announce(size: int) -> None:
            nonlocal large
            large = size > _DECODING_ROOM
            check_room(self._budget, path, size)

        pixels = images.decode(path, feed.channels, feed.size, announce)
        if large:
            images.release_memory()
            if self._shrunk is None:
                self._shrunk = Spool()
            while len(self._shrunk) < index:
                self._shrunk.append(b"")
            self._shrunk.append(pixels.tobytes())
        return pixels
