"""Putting an exported model in place, so that a crash leaves the old file or the new one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from shohin.errors import InputError
from shohin.formats.source import Source


def _destination(path: Path, suffix: str) -> Path:
    if suffix.startswith("/"):
        return path / suffix[1:]
    return path.with_suffix(suffix) if suffix else path


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_model(source: Source, path: Path, metadata: Mapping[str, str]) -> None:
    opened: dict[Path, tuple[Path, BinaryIO]] = {}

    def open_file(suffix: str) -> BinaryIO:
        final = _destination(path, suffix)
        if final in opened:
            raise InputError(f"cannot export to {path}: the model's weights need that name")
        final.parent.mkdir(parents=True, exist_ok=True)
        aside = final.with_name(f".{final.name}.{os.getpid()}.part")
        opened[final] = aside, aside.open("wb")
        return opened[final][1]

    try:
        source.destined_for(path).write(open_file, metadata)
        for aside, file in opened.values():
            file.close()
            with aside.open("rb") as written:
                os.fsync(written.fileno())
        for final in sorted(opened, key=lambda each: each == path):  # The model itself comes last.
            opened[final][0].replace(final)
            _sync_folder(final.parent)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        for aside, file in opened.values():
            with contextlib.suppress(OSError):
                file.close()
            aside.unlink(missing_ok=True)
