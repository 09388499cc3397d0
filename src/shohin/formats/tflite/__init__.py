"""TFLite, Circle and nnpackage. Circle is TFLite with another identifier and more operators."""

from __future__ import annotations

from pathlib import Path

from shohin.formats.files import ModelFile
from shohin.formats.source import Source

FORMAT_NAMES = {b"TFL3": "TFLite", b"CIR0": "Circle"}
MANIFEST = "metadata/MANIFEST"
ZIP_START = b"PK\3\4"
ZIP_TAIL = 2**18  # A zip ends with its list of members, then a comment of up to 64 KiB.


def recognises(contents: memoryview) -> bool:
    if contents[:4] == ZIP_START:
        return MANIFEST.encode() in bytes(contents[-ZIP_TAIL:])
    return has_signatures(contents)


def has_signatures(contents: memoryview) -> bool:
    """Whether this is a single model, as against a package."""
    return bytes(contents[4:8]) in FORMAT_NAMES


def read(file: ModelFile) -> Source:
    if file.contents[:4] == ZIP_START:
        from shohin.formats.tflite.package import read_archive

        return read_archive(file)
    from shohin.formats.tflite.source import read_model

    return read_model(file.contents, file.name, file.loading.signature, file.loading.revealed)


def read_package(folder: Path) -> Source:
    """Read an nnpackage that is a folder."""
    from shohin.formats.tflite.package import read_folder

    return read_folder(folder)
