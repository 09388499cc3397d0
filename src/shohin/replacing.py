"""Writing files so that a crash or a power cut leaves the old ones or the new ones, whole."""

from __future__ import annotations

import contextlib
import errno
import os
from pathlib import Path
from typing import BinaryIO


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Replacement:
    """Files are written aside, and take their names only if the `with` block ends well.

    `last` takes its name after the others, as befits a model that names its files of weights.
    """

    def __init__(self, last: Path | None = None) -> None:
        self._last = last
        self.opened: dict[Path, tuple[Path, BinaryIO]] = {}

    def open(self, path: Path, aside: Path | None = None) -> BinaryIO:
        if path.exists() and not path.is_file():  # Such as /dev/null, which root could replace.
            raise OSError(errno.EINVAL, "it is not a regular file", str(path))
        aside = aside or path.with_name(f".{path.name}.{os.getpid()}.part")
        self.opened[path] = aside, aside.open("wb")
        return self.opened[path][1]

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
            _sync(aside)
        for path in sorted(self.opened, key=lambda each: each == self._last):
            self.opened[path][0].replace(path)
            _sync(path.parent)
