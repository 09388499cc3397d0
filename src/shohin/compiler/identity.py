"""What a cached program depends on: the model's files, the processor and the compiler itself."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from shohin.errors import InputError, ModelError
from shohin.runtime import memory
from shohin.runtime.cache import digest

ModelLike = str | os.PathLike[str] | bytes | bytearray | memoryview
Identity = list[int]
_PIECE = 1 << 19


def _identity(found: os.stat_result) -> Identity:
    return [found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


def file_identity(path: str | Path) -> Identity:
    try:
        return _identity(os.stat(path))
    except OSError:
        return []


def _sources(folder: str) -> list[tuple[str, int, int]]:
    found = []
    for entry in os.scandir(folder):
        if entry.name.endswith(".py"):
            found.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
        elif entry.is_dir() and entry.name != "__pycache__":
            found += _sources(entry.path)
    return found


@cache
def _installation() -> str:
    processor = []
    with open("/proc/cpuinfo") as file:
        for line in file:
            if not line.strip():
                break
            if line.startswith(("model", "cpu family", "flags", "Features", "CPU ")):
                processor.append(line)
    libraries = [
        spec and file_identity(spec.origin or "") for spec in map(find_spec, ("llvmlite", "onnx"))
    ]
    sources = sorted(_sources(str(Path(__file__).parents[1])))
    return digest(repr((processor, libraries, sources, np.__version__, sys.version)).encode())


def compiler_identity() -> list[str]:
    settings = (os.environ.get(name, "") for name in ("SHOHIN_TARGET", "SHOHIN_SKIP_REWRITES"))
    return [_installation(), *settings]


class ModelHandle:
    """A model as it was when it was opened, even if its path later names another file.

    The file is mapped but not read, which costs no memory until the compiler needs it.
    """

    def __init__(self, model: ModelLike) -> None:
        self.path: Path | None = None
        self.pages: memory.Pages | None = None
        self.contents = memoryview(b"")
        self.identity: list[object]
        if isinstance(model, bytes | bytearray | memoryview):
            self.contents = memoryview(bytes(model))
            self.identity = [digest(self.contents)]
            return
        if not isinstance(model, str | os.PathLike):
            hint = "; pass its SerializeToString()" * hasattr(model, "SerializeToString")
            raise InputError(
                f"expected a model's path or its bytes, found {type(model).__name__}{hint}"
            )
        self.path = Path(model).absolute()
        if os.path.isdir(self.path):
            self.identity = [str(self.path), *file_identity(self.path / "metadata" / "MANIFEST")]
            return
        try:
            with open(self.path, "rb", buffering=0, opener=_without_waiting) as file:
                found = os.fstat(file.fileno())
                if found.st_size:
                    self.pages = memory.mapped(file.fileno(), found.st_size)
                    self.contents = np.asarray(self.pages).data
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise ModelError(f"cannot read {os.fspath(model)}: {reason}") from None
        self.identity = [str(self.path), *_identity(found)]

    def pieces(self) -> Iterator[memoryview]:
        """The contents, without ever holding much of a file's pages."""
        for start in range(0, len(self.contents), _PIECE):
            yield self.contents[start : start + _PIECE]
            self.release()

    def release(self) -> None:
        if self.pages:
            self.pages.release()

    def is_at_path(self) -> bool:
        """Whether the path still leads to these contents. Raises if they were written over."""
        if self.path is None or self.path.is_dir():
            return self.path is not None
        now = file_identity(self.path)
        if now[:2] != self.identity[1:3]:
            return False
        if now[2:4] != self.identity[3:5]:
            raise ModelError(f"{self.path} has changed since it was loaded; load it again")
        return True


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # Opening a pipe would otherwise hang.
