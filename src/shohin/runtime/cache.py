"""The folder of compiled bundles and packed weights. Anything in it may vanish at any time.

It has a shelf, which is a folder, for each user who compiles into it, and one for each processor
that `shohin prepare` has filled it for. Shelves hold machine code, so a file is trusted only if
nobody but this user or root can have written it, and each is checked before use. Files appear by
renaming, so several processes can share a shelf. Weights are named by their contents, so all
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
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import cache
from io import FileIO
from pathlib import Path

from shohin.errors import InputError
from shohin.forking import no_fork
from shohin.replacing import Replacement
from shohin.runtime import memory
from shohin.runtime.memory import Pages

MOST_BYTES = 4 << 30
MOST_FILES = 8192
PREPARED = "prepared-"  # Starts the name of a shelf that `shohin prepare` fills.
_CHECKSUM_BYTES, _NAME_LENGTH = 32, 40
_CHECKED_BYTES = 1 << 16  # Smaller weights are checksummed, which is quicker than syncing them.
_RECENT_SECONDS = 600  # What was used this lately may be about to be mapped, so it stays.
_PRUNING_SECONDS = 20  # Between looks at the folder, which may hold thousands of files.

_next_pruning = 0.0
_loaded: weakref.WeakValueDictionary[tuple[str, int], Pages] = weakref.WeakValueDictionary()
_only_shelf: ContextVar[Path | None] = ContextVar("only_shelf", default=None)
_temporary_shelves: dict[Path, Path] = {}  # By the cache that could not be written.


def location() -> Path:
    return _location(os.environ.get("SHOHIN_CACHE", ""))


@cache
def _location(chosen: str) -> Path:
    if not chosen:
        with no_fork():
            import platformdirs

        chosen = platformdirs.user_cache_dir("shohin")
    return Path(chosen).absolute()


@contextlib.contextmanager
def using_only(shelf: Path) -> Iterator[None]:
    token = _only_shelf.set(shelf)
    try:
        yield
    finally:
        _only_shelf.reset(token)


def _is_trusted(found: os.stat_result) -> bool:
    return found.st_uid in (os.geteuid(), 0) and not found.st_mode & 0o022


def _is_shelf(folder: Path) -> bool:
    try:
        found = folder.lstat()
    except OSError:
        return False
    return _is_trusted(found) and stat.S_ISDIR(found.st_mode)


def _listed() -> list[Path]:
    folder, names = location(), []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(folder), reverse=True)
    return [folder / name for name in names if name.startswith(("user-", PREPARED))]


def shelves() -> list[Path]:
    """Those that may be read. A copied cache has its maker's, under another user's number."""
    if only := _only_shelf.get():
        return [only]
    found = (*_listed(), _temporary_shelves.get(location()))
    return [each for each in found if each and _is_shelf(each)]


def distrusted() -> list[Path]:
    """The shelves that are passed over, because another user may have written to them."""
    return [each for each in _listed() if not _is_shelf(each)]


def cache_folder() -> Path:
    """The shelf to write to: this user's or, if that cannot be written, a temporary one."""
    if only := _only_shelf.get():
        return only
    folder = location()
    if folder not in _temporary_shelves:
        own = folder / f"user-{os.geteuid()}"
        with contextlib.suppress(OSError):
            for each in (folder, own):
                each.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_shelf(own) and os.access(own, os.W_OK):
            return own
        _temporary_shelves[folder] = _temporary_shelf(folder)
    return _temporary_shelves[folder]


def _temporary_shelf(passed_over: Path) -> Path:
    import shutil
    import tempfile

    try:
        shelf, process = Path(tempfile.mkdtemp(prefix="shohin-")), os.getpid()
    except OSError:
        raise InputError(
            f"this needs a writable folder, and neither the cache, {passed_over}, nor a temporary "
            "folder is one: set SHOHIN_CACHE or TMPDIR to a folder that can be written"
        ) from None

    @atexit.register
    def remove() -> None:
        if os.getpid() == process:
            shutil.rmtree(shelf, ignore_errors=True)

    return shelf


def digest(*parts: bytes | memoryview) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()[:_NAME_LENGTH]


def _write(
    name: Callable[[], str], parts: Iterable[bytes | memoryview], durable: bool = False
) -> bool:
    """The name is asked for last. A prepared shelf is readable by all, since an image is often
    built by root for another user."""
    aside = cache_folder() / f"{os.urandom(9).hex()}.part"
    mode = 0o644 if aside.parent.name.startswith(PREPARED) else 0o600
    try:
        aside.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with Replacement(durable=False) as files:
            (file := files.open(aside, aside, mode)).writelines(parts)
            if durable:  # The contents must be whole before their stamp says so. The name may go.
                file.flush()
                os.fdatasync(file.fileno())
            files.rename(aside, aside.with_name(name()))
    except OSError:
        return False
    return True


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def save_entry(key: str, contents: bytes) -> bool:
    return _write(lambda: f"{key}.entry", [_checksum(key, contents), contents])


def load_entry(key: str, shelf: Path) -> bytes | None:
    try:
        with (shelf / f"{key}.entry").open("rb", buffering=0) as file:
            # Whoever may write the folder above a shelf can have swapped it since it was checked.
            if not _is_trusted(os.fstat(file.fileno())):
                return None
            stored = file.readall()
            with contextlib.suppress(OSError):
                os.utime(file.fileno())
    except OSError:
        return None
    contents = stored[_CHECKSUM_BYTES:]
    return contents if stored[:_CHECKSUM_BYTES] == _checksum(key, contents) else None


def _is_intact(file: FileIO, name: str, size: int) -> bool:
    """Large weights would take too long to checksum at each start. Once complete, their files get
    a time that is derived from their name, and they are read through only if that has changed."""
    found = os.fstat(file.fileno())
    if not _is_trusted(found) or found.st_size != size:
        return False
    if size > _CHECKED_BYTES and found.st_mtime_ns == _stamp(name):
        return True
    return hashlib.file_digest(file, "sha256").hexdigest().startswith(name)


def _stamp(name: str) -> int:
    return (10**9 + int(name[:6], 16) * 2) * 10**9


def _stamped(name: str, size: int) -> Pages | None:
    with contextlib.suppress(OSError):
        os.utime(cache_folder() / f"{name}.weights", ns=(time.time_ns(), _stamp(name)))
    return load_weights(name, size, cache_folder())


def save_weights(contents: memoryview) -> Pages:
    """Their pages: of a file if the cache takes one, else of plain memory."""
    name, size = digest(contents), len(contents)
    pages = load_weights(name, size, cache_folder())
    if pages is None and _write(lambda: f"{name}.weights", [contents], size > _CHECKED_BYTES):
        pages = _stamped(name, size)
    pages = pages or memory.holding(contents)
    pages.name = name
    return pages


def save_pieces(pieces: Iterable[memoryview], size: int) -> Pages:
    """As `save_weights`, for weights that are never whole in memory."""
    hasher = hashlib.sha256()

    def hashed() -> Iterator[memoryview]:
        for piece in pieces:
            hasher.update(piece)
            yield piece

    def name() -> str:
        return hasher.hexdigest()[:_NAME_LENGTH]

    written = _write(lambda: f"{name()}.weights", hashed(), size > _CHECKED_BYTES)
    if not (pages := written and _stamped(name(), size)):
        raise InputError(f"cannot keep the packed weights in {cache_folder()}: is it full?")
    return pages


def load_weights(name: str, size: int, shelf: Path) -> Pages | None:
    with contextlib.suppress(OSError), (shelf / f"{name}.weights").open("rb", buffering=0) as file:
        if _is_intact(file, name, size):
            with contextlib.suppress(OSError):
                os.utime(file.fileno(), ns=(time.time_ns(), _stamp(name)))
            # By file, since what is mapped may be a damaged one that has been replaced since.
            key = name, os.fstat(file.fileno()).st_ino
            pages = _loaded.get(key) or _loaded.setdefault(key, memory.mapped(file.fileno(), size))
            pages.name = name
            return pages
    return None


def prune() -> None:
    """Remove what was used longest ago, until this user's shelf is within its limits."""
    global _next_pruning
    if time.monotonic() < _next_pruning or _only_shelf.get():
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
