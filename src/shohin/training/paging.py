"""Variables that live in files, and are in memory only while they are being updated."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from shohin.errors import CheckpointError
from shohin.runtime import memory
from shohin.runtime.cache import cache_folder

_IN_MEMORY = ("tmpfs", "ramfs")


def _file_system(folder: Path) -> str:
    device = folder.stat().st_dev
    wanted = f"{os.major(device)}:{os.minor(device)}"
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        if line.split()[2] == wanted:
            return line.partition(" - ")[2].split()[0]
    return ""


def paging_folder(preferred: Path | None) -> Path | None:
    """A folder on a disk. Paging to a tmpfs would only hide the memory from the count."""
    folders = [preferred] if preferred else []
    return next((f for f in (*folders, cache_folder()) if _file_system(f) not in _IN_MEMORY), None)


def paged_zeros(folder: Path, size: int) -> memory.Pages:
    """The file has no name, so nothing is left behind. Its blocks are claimed now, because a
    full disk would otherwise kill the process in the middle of a step."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, max(size, 1))
            return memory.mapped(file.fileno(), size, writable=True)
    except OSError as error:
        raise CheckpointError(f"cannot page the optimiser to {folder}: {error.strerror}") from None
