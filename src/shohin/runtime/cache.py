"""The folder of compiled programs and packed weights. Anything in it may vanish at any time.

It holds machine code, so it is private to its user, and each entry is checked before use. Files
appear by renaming, so several processes can share it. Weights are named by their content, so all
programs that pack a tensor alike map one file.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import os
import stat
import time
import weakref
from functools import cache, partial
from io import FileIO
from pathlib import Path

from shohin.runtime import memory
from shohin.runtime.memory import Pages

MOST_BYTES = 4 << 30
MOST_FILES = 8192
_CHECKSUM_BYTES = 32
_CHECKED_BYTES = 1 << 16  # Smaller weights are checksummed, which is quicker than syncing them.
_RECENT_SECONDS = 600  # What was used this lately may be about to be mapped, so it stays.
_PRUNING_SECONDS = 20  # Between looks at the folder, which may hold thousands of files.

_next_pruning = 0.0
_loaded: weakref.WeakValueDictionary[tuple[str, int], Pages] = weakref.WeakValueDictionary()


def cache_folder() -> Path:
    return _usable_folder(os.environ.get("SHOHIN_CACHE", ""))


@cache
def _usable_folder(chosen: str) -> Path:
    """The cache, or a folder for this process alone where that cannot be written or trusted."""
    if not chosen:
        import platformdirs

        chosen = platformdirs.user_cache_dir("shohin")
    folder = Path(chosen).absolute() / f"user-{os.geteuid()}"
    with contextlib.suppress(OSError):
        for each in (folder.parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        found = folder.lstat()
        if _is_private(found) and stat.S_ISDIR(found.st_mode) and os.access(folder, os.W_OK):
            return folder
    import shutil
    import tempfile

    parent, process = Path(tempfile.mkdtemp(prefix="shohin-")), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(parent, ignore_errors=True)

    return _usable_folder(str(parent))


def digest(*parts: bytes | memoryview) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:40]


def _write(name: str, *parts: bytes | memoryview, durable: bool = False) -> bool:
    path = cache_folder() / name
    aside = path.with_name(f"{name}.{os.urandom(6).hex()}.part")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(aside, "xb", opener=partial(os.open, mode=0o600)) as file:
            for part in parts:
                file.write(part)
            if durable:
                file.flush()
                os.fdatasync(file.fileno())
        aside.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            aside.unlink()
        return False
    return True


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def save_entry(key: str, contents: bytes) -> None:
    _write(f"{key}.entry", _checksum(key, contents), contents)


def _is_private(found: os.stat_result) -> bool:
    return found.st_uid == os.geteuid() and not found.st_mode & 0o022


def load_entry(key: str) -> bytes | None:
    try:
        with (cache_folder() / f"{key}.entry").open("rb", buffering=0) as file:
            # Whoever may write the folder above ours can have swapped ours since it was checked.
            if not _is_private(os.fstat(file.fileno())):
                return None
            stored = file.readall()
            os.utime(file.fileno())
    except OSError:
        return None
    contents = stored[_CHECKSUM_BYTES:]
    return contents if stored[:_CHECKSUM_BYTES] == _checksum(key, contents) else None


def _is_intact(file: FileIO, name: str, size: int) -> bool:
    """Large weights would take too long to checksum at each start. Their files get a time that is
    derived from their name once they are complete, so any later write shows."""
    found = os.fstat(file.fileno())
    if not _is_private(found) or (found.st_size, found.st_mtime_ns) != (size, _stamp(name)):
        return False
    return size > _CHECKED_BYTES or digest(file.readall()) == name


def _stamp(name: str) -> int:
    return (10**9 + int(name[:6], 16) * 2) * 10**9


def save_weights(contents: memoryview) -> tuple[str, Pages]:
    """Their name and their pages: of a file if the cache takes one, else of plain memory."""
    name, size = digest(contents), len(contents)
    pages = load_weights(name, size)
    if pages is None and _write(f"{name}.weights", contents, durable=size > _CHECKED_BYTES):
        with contextlib.suppress(OSError):
            os.utime(cache_folder() / f"{name}.weights", ns=(time.time_ns(), _stamp(name)))
        pages = load_weights(name, size)
    return name, pages or memory.holding(contents)


def load_weights(name: str, size: int) -> Pages | None:
    path = cache_folder() / f"{name}.weights"
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        if _is_intact(file, name, size):
            os.utime(file.fileno(), ns=(time.time_ns(), _stamp(name)))
            # By file, since what is mapped may be a damaged one that has been replaced since.
            key = name, os.fstat(file.fileno()).st_ino
            return _loaded.get(key) or _loaded.setdefault(key, memory.mapped(file.fileno(), size))
    return None


def prune() -> None:
    """Remove what was used longest ago, until the folder is within its limits."""
    global _next_pruning
    if time.monotonic() < _next_pruning:
        return
    _next_pruning, files = time.monotonic() + _PRUNING_SECONDS, []
    with contextlib.suppress(OSError), os.scandir(cache_folder()) as entries:
        for entry in entries:
            if entry.name.endswith((".entry", ".weights", ".part")):
                with contextlib.suppress(OSError):
                    found = entry.stat()
                    files.append((found.st_ctime, found.st_size, entry.path))
    total, count = sum(size for _, size, _ in files), len(files)
    for used, size, path in sorted(files):
        if (total <= MOST_BYTES and count <= MOST_FILES) or used > time.time() - _RECENT_SECONDS:
            return
        with contextlib.suppress(OSError):
            os.unlink(path)
        total, count = total - size, count - 1
