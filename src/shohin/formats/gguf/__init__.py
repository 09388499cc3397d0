"""GGUF: llama.cpp's files. They hold weights and name an architecture, and have no graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shohin.formats.files import ModelFile
    from shohin.formats.source import Source

MAGIC = b"GGUF"


def recognises(contents: memoryview) -> bool:
    return contents[:4] == MAGIC


def read(file: ModelFile) -> Source:
    from shohin.formats.gguf.source import GgufSource

    return GgufSource(file)
