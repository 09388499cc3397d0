"""Putting an exported model, and the files that go with it, in place."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

from shohin.errors import InputError
from shohin.formats.source import Source
from shohin.replacing import Replacement


def _destination(path: Path, suffix: str) -> Path:
    if suffix.startswith("/"):
        return path / suffix[1:]
    return path.with_suffix(suffix) if suffix else path


def write_model(source: Source, path: Path, metadata: Mapping[str, str]) -> None:
    files = Replacement(last=path)

    def open_file(suffix: str) -> BinaryIO:
        final = _destination(path, suffix)
        if final in files.opened:
            raise InputError(f"cannot export to {path}: the model's weights need that name")
        final.parent.mkdir(parents=True, exist_ok=True)
        return files.open(final)

    try:
        with files:
            source.destined_for(path).write(open_file, metadata)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
