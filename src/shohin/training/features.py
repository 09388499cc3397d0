"""Keeps what a frozen prefix made of each sample, so that later epochs need not compute it.

Samples are known by a hash of their contents, so a data set that augments its samples at random
just never finds them here. The table is on disk, and takes next to no memory.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shohin.compiler.bundles import TrainingBundle
from shohin.data.disk import DiskTable
from shohin.errors import InputError, MemoryBudgetError
from shohin.runtime.workspace import Executable
from shohin.specs import Array
from shohin.training.ports import fill_inputs, joined

if TYPE_CHECKING:
    from shohin.training.session import Session, Shaped


def _sample_keys(arrays: Sequence[Array]) -> list[bytes]:
    hashers = [hashlib.sha256() for _ in range(len(arrays[0]))]
    for array in arrays:
        for hasher, sample in zip(hashers, array, strict=True):
            hasher.update(np.ascontiguousarray(sample).reshape(-1).view(np.uint8).data)
    return [hasher.digest() for hasher in hashers]


def has_room(folder: Path, size: int) -> bool:
    """Most of the disk is left for checkpoints and the export."""
    disk = os.statvfs(folder)
    return size <= disk.f_bavail * disk.f_frsize // 4


class Features:
    def __init__(
        self, session: Session, shaped: Shaped, bundle: TrainingBundle, folder: Path, samples: int
    ) -> None:
        self._session, self.shaped, self._bundle = session, shaped, bundle
        self.table, self._free = DiskTable(folder), samples

    def filled(self, program: str, arrays: Sequence[Array]) -> Executable | None:
        """The program that starts after the prefix, holding this batch's features.

        None if the table takes no more, so that the batch must go through the whole model.
        """
        if program not in self._bundle.programs:
            return None
        prefix, rest = (self._session.executable(self._bundle, n) for n in ("prefix", program))
        keys, ports = _sample_keys(arrays), list(map(joined, rest.ports("input").values()))
        if not self._read(keys, ports):
            if self._free <= 0:
                return None
            fill_inputs([port[None] for port in prefix.inputs], arrays)
            self._session.run(prefix)
            try:
                for row, key in enumerate(keys):
                    self._free -= self.table.get(key + b"\0") is None
                    for number, output in enumerate(prefix.outputs):
                        self.table.put(key + bytes(number + 1), output[row].tobytes())
            except InputError:  # A full disk only means that samples are computed again.
                self._free = 0
                return None
            # By way of the table, as the prefix's outputs may overlap the ports in the arena.
            self._read(keys, ports)
        for port in ports:
            port[len(keys) :] = port[0]
        return rest

    def _read(self, keys: Sequence[bytes], ports: Sequence[Array]) -> bool:
        for row, key in enumerate(keys):
            for number, port in enumerate(ports):
                if (stored := self.table.get(key + bytes(number + 1))) is None:
                    return False
                port[row] = np.frombuffer(stored, port.dtype)
        return True


def prefix_bundle(session: Session, shaped: Shaped) -> TrainingBundle | None:
    """None unless starting after the frozen layers saves time, and fits the budget."""
    if not shaped.behaviour.has_prefix:
        return None
    job = shaped.job.like(shaped.bundle, "prefix", "step", "evaluate", after_prefix=True)
    try:
        bundle = session.compile(job)
    except MemoryBudgetError:
        return None
    return bundle if bundle.programs else None


@contextmanager
def repeating(session: Session, shaped: Shaped, samples: int) -> Iterator[None]:
    """Meanwhile, this many samples will come again and again, so keep what the frozen layers make
    of them, if that saves time and there is room. The results stay the same."""
    with session.lock:
        folder = session.disk() if shaped.behaviour.has_prefix else None
        if folder and (bundle := prefix_bundle(session, shaped)):
            batch = sum(port.bytes for port in bundle.programs["prefix"].outputs)
            if has_room(folder, batch // shaped.shapes[0][0] * samples):
                session.features = Features(session, shaped, bundle, folder, samples)
    try:
        yield
    finally:
        with session.lock:
            if session.features:
                session.features.table.close()
            session.features = None
