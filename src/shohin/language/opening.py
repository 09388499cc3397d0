"""A language model's file, for what it says about text."""

from __future__ import annotations

from pathlib import Path

from shohin.errors import ModelError
from shohin.formats import gguf
from shohin.formats.files import ModelFile, map_file
from shohin.formats.gguf.container import Container
from shohin.formats.strangers import failed_download


def open_container(path: Path) -> Container:
    return container_of(map_file(path))


def container_of(file: ModelFile) -> Container:
    if not gguf.recognises(file.contents):
        start = bytes(file.contents[:256])
        kind = failed_download(start) or ("no GGUF file" if start else "empty")
        raise ModelError(f"{file.name} is {kind}: a language model must be in the GGUF format")
    return Container(file)
