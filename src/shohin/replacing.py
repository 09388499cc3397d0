"""Writing files so that a crash or a power cut leaves the old ones or the new ones, whole."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from shohin.errors import InputError


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder, and order its changes themselves.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


class Replacement:
    """Files are written aside, and take their names only if the `with` block ends well.

    `last` takes its name after the others, as befits a model that names its files of weights.
    Files that need not be `durable` are whole for other processes, but not through a power cut.
    """

    def __init__(self, last: Path | None = None, durable: bool = True) -> None:
        self._last, self._durable = last, durable
        self.opened: dict[Path, tuple[Path, BinaryIO]] = {}

    def open(self, path: Path, aside: Path | None = None, mode: int = 0o666) -> BinaryIO:
        if path.exists() and not path.is_file():  # Such as /dev/null, which root could replace.
            raise OSError(errno.EINVAL, "it is not a regular file", str(path))
        aside = aside or path.with_name(f".{path.name}.{os.getpid()}.part")
        self.opened[path] = aside, open(aside, "wb", opener=partial(os.open, mode=mode))  # noqa: SIM115
        return self.opened[path][1]

    def rename(self, path: Path, final: Path) -> None:
        """For a file whose name follows from its contents."""
        self.opened[final] = self.opened.pop(path)

    def __enter__(self) -> Replacement:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._put_in_place()
        finally:
            for aside, file in self.opened.values():
                with contextlib.suppress(OSError):
                    file.close()
                with contextlib.suppress(OSError):
                    aside.unlink()

    def _put_in_place(self) -> None:
        for aside, file in self.opened.values():
            file.close()
            if self._durable:
                _sync(aside)
        for path in sorted(self.opened, key=lambda each: each == self._last):
            self.opened[path][0].replace(path)
            if self._durable:
                _sync(path.parent)


def destination(path: Path, suffix: str) -> Path:
    """The suffix "" is the model itself, ".bin" a file beside it, and "/name" one inside it."""
    if suffix.startswith("/"):
        return path / suffix[1:]
    return path.with_suffix(suffix) if suffix else path


@contextlib.contextmanager
def exporting_to(path: Path) -> Iterator[Callable[[str], BinaryIO]]:
    """Gives a way to open a model's files by their suffixes. They are put in place together."""
    files = Replacement(last=path)

    def open_file(suffix: str) -> BinaryIO:
        final = destination(path, suffix)
        if final in files.opened:
            raise InputError(f"cannot export to {path}: the model's weights need that name")
        final.parent.mkdir(parents=True, exist_ok=True)
        return files.open(final)

    try:
        with files:
            yield open_file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
