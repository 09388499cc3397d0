"""Keeps what a frozen prefix made of each sample, so that later epochs need not compute it.

Samples are known by a hash of their contents, so a data set that augments its samples at random
just never finds them here. The table is a sparse, nameless file, and takes no memory.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from shohin.errors import MemoryBudgetError
from shohin.runtime.workspace import Executable
from shohin.specs import Array
from shohin.training.paging import paging_folder
from shohin.training.ports import fill_inputs, joined
from shohin.training.programs import Programs, Shaped

_SLOTS_PER_SAMPLE = 4
_PROBES = 16
_CYCLES_PER_BYTE = 6  # To hash a sample or read its features back, with a margin.
_KEY_BYTES, _ENTRY_BYTES = 24, 32  # An entry is a key and the number of its record.


def _sample_keys(arrays: Sequence[Array]) -> list[bytes]:
    hashers = [hashlib.sha256() for _ in range(len(arrays[0]))]
    for array in arrays:
        for hasher, sample in zip(hashers, array, strict=True):
            hasher.update(np.ascontiguousarray(sample).reshape(-1).view(np.uint8).data)
    return [hasher.digest()[:_KEY_BYTES] for hasher in hashers]


def has_room(folder: Path, size: int) -> bool:
    """Most of the disk is left for checkpoints and the export."""
    disk = os.statvfs(folder)
    return size <= disk.f_bavail * disk.f_frsize // 4


class _Table:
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
                start = self._record(self._records)
                try:
                    if os.pwritev(descriptor, buffers, start) == self._record_bytes:
                        os.pwrite(descriptor, key + self._records.to_bytes(8), offset)
                        self._records += 1
                except OSError:
                    self._samples = self._records
                return


@dataclass(frozen=True)
class Features:
    programs: Programs
    shaped: Shaped
    table: _Table

    def filled(self, purpose: str, arrays: Sequence[Array]) -> Executable | None:
        """The program that starts after the prefix, holding this batch's features.

        None if the table takes no more, so that the batch must go through the whole model.
        """
        rest = self.programs.get(self.shaped, purpose, after_prefix=True)[0]
        prefix, keys = self.programs.get(self.shaped, "prefix")[0], _sample_keys(arrays)
        ports = [joined(port) for port in rest.inputs[: len(prefix.outputs)]]

        def read_all() -> bool:
            return all(self.table.read(key, [p[n] for p in ports]) for n, key in enumerate(keys))

        if not read_all():
            fill_inputs([port[None] for port in prefix.inputs], arrays)
            prefix.run()
            for number, key in enumerate(keys):
                self.table.write(key, [each[number] for each in prefix.outputs])
            # By way of the file, as the prefix's outputs may overlap the ports in the arena.
            if not read_all():
                return None
        for port in ports:
            port[len(keys) :] = port[0]
        return rest

    def close(self) -> None:
        self.table.close()


def kept_features(programs: Programs, shaped: Shaped, samples: int) -> Features | None:
    """None unless keeping this many samples' features saves time, and there is room."""
    folder = paging_folder(programs.room.folder)
    if not shaped.behaviour["has_prefix"] or folder is None:
        return None
    with programs.compiler.working():
        request = replace(programs.request(shaped, "prefix"), plan_only=True)
        facts = programs.compiler.ask(request).facts
        if not facts or facts["cycles"] < facts["boundary"] * _CYCLES_PER_BYTE:
            return None
        record = facts["features"] // shaped.shapes[0][0]
        if not has_room(folder, record * samples):
            return None
        shaped.loaded.clear()
        try:
            programs.get(shaped, "prefix")
            for purpose in ("step", "evaluate"):
                programs.get(shaped, purpose, after_prefix=True)
        except MemoryBudgetError:
            return None
    return Features(programs, shaped, _Table(folder, samples, record))
