"""Writing a model: one INI file with its backbones' layers in it, and the files that it names."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from shohin.errors import InputError, ModelError
from shohin.formats.files import map_file
from shohin.formats.nntrainer.document import parse
from shohin.formats.nntrainer.network import Network
from shohin.formats.nntrainer.weights import FLOAT
from shohin.formats.source import Opener
from shohin.specs import Array

_METADATA = "#metadata "  # An INI file can hold metadata only in comments.
# Exports without this line have each shared weight with its first layer, as NNTrainer once did.
_LAYOUT = "#layout 2: a shared weight is stored with the last layer that uses it"
_PIECE = 72  # Characters a line. Even if all are escaped, they fit the 1,024 that NNTrainer reads.
_BLOCK = 2**18  # Elements written at once, so that a transposed weight is not copied whole.
_FILE_KEYS = ("save_path", "backbone")


def read_metadata(preamble: Sequence[str]) -> dict[str, str]:
    pieces: dict[str, list[str]] = {}
    for number, line in enumerate(preamble, 1):
        if line.strip().startswith(_METADATA + "["):
            try:
                key, piece = map(str, json.loads(line.strip().removeprefix(_METADATA)))
            except (ValueError, RecursionError):
                raise ModelError(f"line {number}: the metadata is damaged") from None
            pieces.setdefault(key, []).append(piece)
    return {key: "".join(each) for key, each in pieces.items()}


def is_first_layout(preamble: Sequence[str]) -> bool:
    """Whether Shohin exported this file before it stored shared weights as NNTrainer does."""
    return bool(read_metadata(preamble)) and _LAYOUT not in map(str.strip, preamble)


def _metadata_lines(metadata: Mapping[str, str]) -> list[str]:
    return [
        _METADATA + json.dumps([key, text[start : start + _PIECE]])
        for key, text in metadata.items()
        for start in range(0, len(text) or 1, _PIECE)
    ]


def write_weights(file: BinaryIO, arrays: Iterable[Array]) -> None:
    for array in arrays:
        rows = max(1, _BLOCK * len(array) // array.size)
        for start in range(0, len(array), rows):
            file.write(np.ascontiguousarray(array[start : start + rows], FLOAT).data)


def _files_named_by(path: Path) -> set[str]:
    try:
        sections = parse(map_file(path).contents)[1] if path.is_file() else []
        names = [each.path(key) for each in sections for key in _FILE_KEYS if key in each]
    except ModelError:
        return set()
    return {os.path.normpath(name) for name in names}


def _companion(path: Path, suffix: str, replaceable: set[str]) -> tuple[str, str]:
    """Choose a suffix and a file name that is free, or belongs to the model being replaced."""
    for number in itertools.count():
        numbered = f".{number}{suffix}" if number else suffix
        final = path.with_suffix(numbered)
        if final != path and (final.name in replaceable or not os.path.lexists(final)):
            break
    if any(mark in final.name for mark in "\"'\u201d\u2019\r\n\\"):
        raise InputError(f"cannot export to {path}: an INI file cannot name {final.name!r}")
    return numbered, final.name


def write_model(
    network: Network,
    arrays: Iterable[Array],
    preamble: Sequence[str],
    metadata: Mapping[str, str],
    path: Path,
    open_file: Opener,
) -> None:
    replaceable = _files_named_by(path)
    lines = [line for line in preamble if not line.strip().startswith(_METADATA + "[")]
    lines += _metadata_lines(metadata)
    if metadata and _LAYOUT not in map(str.strip, lines):
        lines.append(_LAYOUT)
    backbones = itertools.count(1)
    for section in network.sections:
        if section.name == "model":
            suffix, name = _companion(path, ".bin", replaceable)
            write_weights(open_file(suffix), arrays)
            section = section.with_value("save_path", name)
        elif backbone := network.opaque.get(section.name):
            extension = Path(section.path("backbone")).suffix
            suffix, name = _companion(path, f".backbone{next(backbones)}{extension}", replaceable)
            open_file(suffix).write(backbone.file.contents)
            section = section.with_value("backbone", name)
        lines += section.lines
    open_file("").write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
