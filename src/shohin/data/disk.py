"""Files that are read in pieces, and nameless scratch files for what would grow with the data.

Nothing here maps a file, because mapped pages count as resident memory.
"""

from __future__ import annotations

import os
import struct
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from io import BufferedIOBase
from itertools import chain, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING

from shohin.errors import InputError
from shohin.runtime.cache import cache_folder

if TYPE_CHECKING:
    from sqlite3 import Cursor

CHUNK = 1 << 18
_SORTED_IN_MEMORY = 4096  # So many names take half a megabyte, which is less than SQLite does.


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
            raise _scratch_error(error.strerror) from None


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


class DiskTable:
    """Byte strings by key, in a nameless database. Importing SQLite takes 1 MiB."""

    def __init__(self, folder: Path | None = None) -> None:
        import sqlite3

        with tempfile.NamedTemporaryFile(dir=folder or cache_folder(), suffix=".part") as file:
            self._database = sqlite3.connect(
                file.name, isolation_level=None, check_same_thread=False
            )
            self._execute("PRAGMA journal_mode = OFF")  # Nothing here need outlive a crash.
            self._execute("PRAGMA synchronous = OFF")
            self._execute("PRAGMA locking_mode = EXCLUSIVE")
            self._execute(f"PRAGMA cache_size = -{CHUNK >> 10}")
            self._execute("CREATE TABLE items (key BLOB PRIMARY KEY, contents BLOB)")
        self.close = weakref.finalize(self, self._database.close)

    def put(self, key: bytes, contents: bytes = b"") -> None:
        """A key keeps its first contents. A full disk raises InputError."""
        self._execute("INSERT OR IGNORE INTO items VALUES (?, ?)", key, contents)

    def get(self, key: bytes) -> bytes | None:
        row = self._execute("SELECT contents FROM items WHERE key = ?", key).fetchone()
        return None if row is None else bytes(row[0])

    def __iter__(self) -> Iterator[bytes]:
        """The keys, in order."""
        for (key,) in self._execute("SELECT key FROM items ORDER BY key"):
            yield key

    def _execute(self, statement: str, *values: bytes) -> Cursor:
        try:
            return self._database.execute(statement, values)
        except self._database.DatabaseError as error:
            raise _scratch_error(str(error)) from None


def sorted_on_disk(items: Iterable[bytes]) -> Iterator[bytes]:
    """Different byte strings, in order."""
    remaining = iter(items)
    first = list(islice(remaining, _SORTED_IN_MEMORY))
    if len(first) < _SORTED_IN_MEMORY:
        return iter(sorted(first))
    table = DiskTable()
    for item in chain(first, remaining):
        table.put(item)
    return iter(table)


def _scratch_error(cause: str | None) -> InputError:
    return InputError(
        f"cannot write a scratch file for the data: {cause}; SHOHIN_CACHE chooses the folder"
    )
