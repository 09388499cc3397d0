"""Keeps what a frozen prefix made of each sample, so that later epochs need not compute it.

Samples are known by a hash of their contents, so a data set that augments its samples at random
just never finds them here. The table is a sparse, nameless file, and takes no memory.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from shohin.specs import Array

_SLOTS_PER_SAMPLE = 4
_PROBES = 16
_KEY_BYTES, _ENTRY_BYTES = 24, 32  # An entry is a key and the number of its record.


def sample_keys(arrays: Sequence[Array]) -> list[bytes]:
    hashers = [hashlib.sha256() for _ in range(len(arrays[0]))]
    for array in arrays:
        for hasher, sample in zip(hashers, array, strict=True):
            hasher.update(np.ascontiguousarray(sample).reshape(-1).view(np.uint8).data)
    return [hasher.digest()[:_KEY_BYTES] for hasher in hashers]


def has_room(folder: Path, size: int) -> bool:
    """Most of the disk is left for checkpoints and the export."""
    disk = os.statvfs(folder)
    return size <= disk.f_bavail * disk.f_frsize // 4


class FeatureFile:
    def __init__(self, folder: Path, samples: int, record_bytes: int) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        self._samples, self._record_bytes, self._records = samples, record_bytes, 0
        self._slots = samples * _SLOTS_PER_SAMPLE

    def close(self) -> None:
        self._file.close()

    def _entries(self, key: bytes) -> Iterator[tuple[int, bytes]]:
        for probe in range(_PROBES):
            offset = (int.from_bytes(key[:8]) + probe) % self._slots * _ENTRY_BYTES
            yield offset, os.pread(self._file.fileno(), _ENTRY_BYTES, offset)

    def _record(self, number: int) -> int:
        return self._slots * _ENTRY_BYTES + number * self._record_bytes

    def read(self, key: bytes, rows: Sequence[Array]) -> bool:
        """Fill the rows with the sample's features, if they are here."""
        for _, entry in self._entries(key):
            if entry[:_KEY_BYTES] == key:
                buffers = [row.view(np.uint8).data for row in rows]
                start = self._record(int.from_bytes(entry[_KEY_BYTES:]))
                return os.preadv(self._file.fileno(), buffers, start) == self._record_bytes
        return False

    def write(self, key: bytes, rows: Sequence[Array]) -> None:
        """A full table or a full disk only means that the sample is computed again."""
        for offset, entry in self._entries(key):
            if entry[:_KEY_BYTES] == key or self._records == self._samples:
                return
            if not any(entry):
                descriptor, buffers = self._file.fileno(), [row.view(np.uint8).data for row in rows]
                try:
                    if (
                        os.pwritev(descriptor, buffers, self._record(self._records))
                        == self._record_bytes
                    ):
                        os.pwrite(descriptor, key + self._records.to_bytes(8), offset)
                        self._records += 1
                except OSError:
                    self._samples = self._records
                return
