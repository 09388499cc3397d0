"""Opening model files without reading them into memory."""

from __future__ import annotations

import mmap
from pathlib import Path

from shohin.errors import ModelError
from shohin.formats.source import ModelFile


def map_file(path: Path) -> ModelFile:
    try:
        with path.open("rb") as file:
            if file.seek(0, 2) == 0:
                return ModelFile(memoryview(b""), path)
            return ModelFile(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
