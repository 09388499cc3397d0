"""What a cached bundle depends on: the contents of the model's files, and of the compiler's."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from shohin.errors import InputError, ModelError
from shohin.runtime import memory
from shohin.runtime.cache import digest, load_entry, save_entry, shelves
from shohin.specs import Loading

if TYPE_CHECKING:
    from shohin.compiler.building import Builder

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview
_NOTED_BYTES = 1 << 20  # A smaller file is hashed as quickly as its note is found.
_SETTLING_NANOSECONDS = 2 * 10**9  # A file may change again within one tick of its times.


def _status(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _is_settled(found: os.stat_result) -> bool:
    return found.st_ctime_ns < time.time_ns() - _SETTLING_NANOSECONDS


def _noted(files: Sequence[os.stat_result], digest_of: Callable[[], str]) -> str:
    """A note in the cache, by the files' inodes and times, spares reading them again."""
    if sum(found.st_size for found in files) < _NOTED_BYTES:
        return digest_of()
    key = digest(repr(list(map(_status, files))).encode())
    for shelf in shelves():
        if note := load_entry(key, shelf):
            return note.decode()
    settled, hashed = all(map(_is_settled, files)), digest_of()
    if settled:
        with contextlib.suppress(InputError):  # A warm cache needs no folder that can be written.
            save_entry(key, hashed.encode())
    return hashed


def _contents_digest(file: FileIO) -> str:
    return _noted(
        [os.fstat(file.fileno())], lambda: hashlib.file_digest(file, "sha256").hexdigest()
    )


def _open(path: Path) -> FileIO:
    # Opening a pipe would hang, were it to wait.
    return FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def file_digest(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        with _open(path) as file:
            return _contents_digest(file) if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else None
    except (OSError, ValueError):
        return None


@cache
def _installation() -> str:
    """The libraries' versions are left out: code that any of them made stays right."""
    paths = []
    for folder, folders, names in os.walk(Path(__file__).parents[1]):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        paths += [os.path.join(folder, name) for name in sorted(names) if name.endswith(".py")]

    def sources() -> str:
        return stored_digest((memoryview(Path(path).read_bytes()) for path in paths), ())

    return _noted(list(map(os.stat, paths)), sources)


def compiler_identity() -> tuple[str, str]:
    return _installation(), os.environ.get("SHOHIN_SKIP_REWRITES", "")


def _adapter_identity(path: Path | None) -> list[str | None]:
    if path is None:
        return []
    if not path.exists():
        raise ModelError(f"cannot read the adapter {path}: No such file or directory")
    return [file_digest(each) for each in (sorted(path.iterdir()) if path.is_dir() else [path])]


def stored_digest(pieces: Iterable[memoryview], companions: Iterable[str | None]) -> str:
    """Of all a model's files. Checkpoints, adapters and C states store it, so it never changes."""
    hasher = hashlib.sha256()
    for piece in pieces:
        hasher.update(piece)
    for found in filter(None, companions):
        hasher.update(bytes.fromhex(found))
    return hasher.hexdigest()


class ModelHandle:
    """A model as it was when it was opened, even if its path later names another file.

    The file is mapped but not read, which costs no memory until the compiler needs it.
    With `isolated`, this process never pays the compiler's memory. With None, it does so only
    where that is next to nothing: the compiler is already imported, and the model is small.
    """

    def __init__(
        self, model: ModelLike, loading: Loading | None = None, isolated: bool | None = False
    ) -> None:
        self.loading, self.isolated = loading or Loading(), isolated
        self.path: Path | None = None
        self.pages: memory.Pages | None = None
        self.contents = memoryview(b"")
        self.companions: Mapping[str, str | None] = {}  # Known once it has been described.
        self.builder: Builder | None = None  # Kept if it was needed in this process.
        self.compile_peak: int | None = None  # Of all processes, while a child compiled.
        self.warned = False  # That compiling went over a budget.
        self._status: tuple[int, ...] = ()
        self._settled = True
        self._adapter = _adapter_identity(self.loading.adapter)
        if isinstance(model, bytes | bytearray | memoryview):
            self.contents = memoryview(bytes(model))
            self._digest = hashlib.sha256(self.contents).hexdigest()
            return
        if not isinstance(model, str | os.PathLike):
            hint = "; pass its SerializeToString()" * hasattr(model, "SerializeToString")
            raise InputError(
                f"expected a model's path or its bytes, found {type(model).__name__}{hint}"
            )
        self.path = Path(model).absolute()
        if os.path.isdir(self.path):
            self._digest = f"folder {file_digest(self.path / 'metadata' / 'MANIFEST')}"
            return
        try:
            with _open(self.path) as file:
                found = os.fstat(file.fileno())
                self._status, self._settled = _status(found), _is_settled(found)
                self._digest = _contents_digest(file) if found.st_size else "empty"
                if found.st_size:
                    self.pages = memory.mapped(file.fileno(), found.st_size)
                    self.contents = np.asarray(self.pages).data
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise ModelError(f"cannot read {os.fspath(model)}: {reason}") from None

    @property
    def identity(self) -> tuple[object, ...]:
        return self._digest, self.loading, self._adapter

    @property
    def folder(self) -> Path | None:
        """What its companions' paths start from."""
        return self.path and (self.path if os.path.isdir(self.path) else self.path.parent)

    def has(self, companions: Mapping[str, str | None]) -> bool:
        folder = self.folder
        return all(
            folder is not None and file_digest(folder / name) == wanted
            for name, wanted in companions.items()
        )

    def pieces(self) -> Iterator[memoryview]:
        return self.pages.pieces() if self.pages else iter([self.contents])

    def release(self) -> None:
        if self.pages:
            self.pages.release()

    def is_at_path(self) -> bool:
        """Whether the path still leads to these contents. Raises if any were written over."""
        if not self.has(self.companions) or self._adapter != _adapter_identity(
            self.loading.adapter
        ):
            listed = ", ".join(self.companions) or "the adapter"
            raise ModelError(f"{listed} changed since the model was loaded; load it again")
        if self.path is None or self.path.is_dir():
            return self.path is not None
        try:
            now = _status(os.stat(self.path))
        except OSError:
            return False
        if now[:2] != self._status[:2]:
            return False
        unchanged = (self._settled and now == self._status) or not (now[2] or self.pages)
        if not unchanged and file_digest(self.path) != self._digest:
            raise ModelError(f"{self.path} has changed since it was loaded; load it again")
        return True

    def digest(self) -> str:
        return stored_digest(self.pieces(), self.companions.values())
