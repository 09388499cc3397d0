"""Files that are read in pieces, and nameless scratch files for what would grow with the data.

Nothing here maps a file, because mapped pages count as resident memory.
"""

from __future__ import annotations

import heapq
import os
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from itertools import islice
from pathlib import Path
from typing import IO

from shohin.errors import InputError
from shohin.runtime.cache import cache_folder

CHUNK = 1 << 18
_SORT_RUN = 4096  # Names sorted in memory at once: about half a megabyte.


def scratch_file() -> IO[bytes]:
    """A file that vanishes when closed. It is in the cache folder, since /tmp is often memory."""
    return tempfile.TemporaryFile(dir=cache_folder())


class DiskBytes:
    """An open file, closed when the last reader lets go of it."""

    def __init__(self, path: Path | None = None) -> None:
        """Open `path` for reading, or else a scratch file to append to."""
        self.name = "a scratch file" if path is None else str(path)
        try:
            with scratch_file() if path is None else path.open("rb") as file:
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise InputError(f"cannot open {self.name}: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)
        self.size = os.fstat(self._descriptor).st_size

    @classmethod
    def copied(cls, stream: IO[bytes] | BufferedIOBase) -> DiskBytes:
        copy = cls()
        while chunk := stream.read(CHUNK):
            copy.append(chunk)
        return copy

    def read(self, offset: int, size: int) -> bytes:
        try:
            contents = os.pread(self._descriptor, size, offset)
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        if len(contents) < size:
            raise InputError(f"{self.name} is cut short")
        return contents

    def append(self, contents: bytes) -> None:
        rest = memoryview(contents)
        try:
            while rest:
                written = os.pwrite(self._descriptor, rest, self.size)
                self.size += written
                rest = rest[written:]
        except OSError as error:
            raise InputError(
                f"cannot write a scratch file for the data: {error.strerror}; "
                "SHOHIN_CACHE chooses the folder"
            ) from None


class Spool:
    """A list of byte strings that lives on disk."""

    def __init__(self) -> None:
        self._contents, self._bounds = DiskBytes(), DiskBytes()
        self._bounds.append(struct.pack("q", 0))

    def __len__(self) -> int:
        return self._bounds.size // 8 - 1

    def __getitem__(self, index: int) -> bytes:
        start, end = struct.unpack("2q", self._bounds.read(8 * index, 16))
        return self._contents.read(start, end - start)

    def append(self, item: bytes) -> None:
        self._contents.append(item)
        self._bounds.append(struct.pack("q", self._contents.size))


def sorted_on_disk(items: Iterable[bytes]) -> Iterator[bytes]:
    remaining = iter(items)
    run = sorted(islice(remaining, _SORT_RUN))
    if len(run) < _SORT_RUN:
        return iter(run)
    spool, runs = Spool(), []
    while run:
        runs.append(range(len(spool), len(spool) + len(run)))
        for item in run:
            spool.append(item)
        run = sorted(islice(remaining, _SORT_RUN))
    return heapq.merge(*(map(spool.__getitem__, indices) for indices in runs))
