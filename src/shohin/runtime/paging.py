"""Files for variables that stay out of memory, and the choice of a disk to keep them on."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
import weakref
from pathlib import Path

import numpy as np

from shohin.errors import CheckpointError
from shohin.runtime import abi, memory
from shohin.runtime.memory import libc
from shohin.runtime.workspace import OnDisk, Workspace

_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs", "rootfs")
_MOUNTS, _MACHINE = Path("/proc/self/mountinfo"), Path("/proc/meminfo")
_PROBE_BYTES = 4 << 20


def _mount(folder: Path) -> tuple[str, str]:
    """The type and the source of the file system that holds the folder."""
    found, longest, resolved = ("", ""), -1, folder.resolve()
    for line in _MOUNTS.read_text(errors="replace").splitlines():
        point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), line.split(" ")[4])
        if resolved.is_relative_to(point) and len(point) >= longest:
            kind, source, *_ = line.partition(" - ")[2].split(" ")
            found, longest = (kind, source), len(point)
    return found


def _shared_memory() -> int:
    return next(int(n) for n in re.findall(r"Shmem: +(\d+)", _MACHINE.read_text())) * 1024


def _lands_in_memory(folder: Path) -> bool:
    """In a container, an overlay's upper folder cannot be seen, but what a file does to the
    machine's count of shared memory can. Another process may hide that once, but not thrice."""
    grown = 0
    for _ in range(3):
        with tempfile.TemporaryFile(dir=folder) as file:
            before = _shared_memory()
            os.posix_fallocate(file.fileno(), 0, _PROBE_BYTES)
            grown += _shared_memory() - before > _PROBE_BYTES // 2
    return grown > 1


def is_on_disk(folder: Path) -> bool:
    """Paging to memory would only hide it from the count."""
    kind, source = _mount(folder)
    if kind in _IN_MEMORY or source.startswith(("/dev/zram", "/dev/ram")):
        return False
    try:
        return "overlay" not in kind or not _lands_in_memory(folder)
    except OSError:
        return True  # It cannot be written, so its files are those of a lower layer.


class PagingFile:
    """It has no name, so nothing is left behind."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._size = folder, 0
        self._places: dict[tuple[str, int], OnDisk] = {}
        self._descriptor = -1

    def place(self, name: str, size: int) -> OnDisk:
        """It starts as zeros. Its blocks are claimed now, so that a step never finds none."""
        if (name, size) not in self._places:
            length = -(-size // memory.PAGE) * memory.PAGE
            try:
                if self._descriptor < 0:
                    with tempfile.TemporaryFile(dir=self._folder) as file:
                        self._descriptor = os.dup(file.fileno())
                    weakref.finalize(self, os.close, self._descriptor)
                os.posix_fallocate(self._descriptor, self._size, length)
                pages = memory.mapped(self._descriptor, size, writable=True, at=self._size)
            except OSError as error:
                raise CheckpointError(f"cannot page to {self._folder}: {error.strerror}") from None
            address = self._descriptor << abi.OFFSET_BITS | self._size
            self._places[name, size] = OnDisk(address, pages)
            self._size += length
        return self._places[name, size]


def start_paging(workspace: Workspace) -> None:
    """Give the kernels their way to read and write files."""
    words = np.asarray(workspace.variable(abi.PAGER, 8 * abi.PAGER_WORDS)).view(np.int64)
    for slot, function in ((abi.PAGER_READ, libc.pread), (abi.PAGER_WRITE, libc.pwrite)):
        words[slot] = ctypes.cast(function, ctypes.c_void_p).value or 0


def paging_failed(workspace: Workspace) -> bool:
    pager = workspace.variables.get(abi.PAGER)
    return pager is not None and bool(np.asarray(pager).view(np.int64)[abi.PAGER_FAILED])
