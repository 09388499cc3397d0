"""Safetensors files with a checksum, streamed one tensor at a time.

The safetensors library wants all tensors at once to write, which a paged state has no room for,
and cannot put the checksum first. So the format is written here, and tested against the library.

The metadata has "checksum" first, then "format", "version" and "record" (JSON). The checksum is
the CRC-32 of the tensors' bytes followed by the header, with the checksum's own digits as zeros.
Every version must keep that rule, so that a newer file can be told from a damaged one.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

import numpy as np

from shohin.errors import CheckpointError
from shohin.specs import Array

VERSION = 1
CHECKPOINT, ADAPTER = "shohin-checkpoint", "shohin-adapter"
_OPENING = b'{"__metadata__":{"checksum":"'
_BLANK = b"00000000"
_ENTRY_ROOM = 200  # Beside its name: a type, two offsets and a shape of up to eight axes.
_HEADER_LIMIT = 100_000_000  # The format's own.
_CHUNK = 1 << 18


class Tensors(Protocol):
    def tensor(self, name: str) -> AbstractContextManager[Array]: ...


class DamagedError(Exception):
    """The file is not as it was written."""


@dataclass(frozen=True)
class Header:
    record: dict[str, Any]
    entries: dict[str, Any]
    checksum: str
    start: int  # Of the tensors' bytes.


def write(
    file: IO[bytes],
    tensors: Tensors,
    names: Sequence[str],
    record: dict[str, Any],
    kind: str = CHECKPOINT,
) -> str:
    """Fill an empty file, and return its checksum."""
    metadata = {
        "checksum": _BLANK.decode(),
        "format": kind,
        "version": str(VERSION),
        "record": json.dumps(record),
    }
    # The header goes in last, into room left for it, so that each tensor is paged in only once.
    room = len(json.dumps(metadata)) + sum(len(json.dumps(name)) + _ENTRY_ROOM for name in names)
    room += 32 + -room % 8
    file.seek(8 + room)
    entries: dict[str, Any] = {"__metadata__": metadata}
    checksum = offset = 0
    for name in names:
        with tensors.tensor(name) as array:
            entries[name] = {**_describe(array), "data_offsets": [offset, offset + array.nbytes]}
            checksum = zlib.crc32(_bytes_of(array), checksum)
            file.write(_bytes_of(array))
            offset += array.nbytes
    text = json.dumps(entries, separators=(",", ":")).encode().ljust(room)
    assert len(text) == room and text.startswith(_OPENING)
    digits = f"{zlib.crc32(text, checksum):08x}"
    file.seek(0)
    file.write(struct.pack("<Q", room) + text.replace(_BLANK, digits.encode(), 1))
    file.flush()
    return digits


def verify(file: IO[bytes], kind: str = CHECKPOINT) -> Header:
    """Read the whole file, and return its header if nothing in it has changed."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    length = int.from_bytes(file.read(8), "little")
    if size < 8 + length or length > _HEADER_LIMIT:
        raise DamagedError("it is cut short")
    if file.read(len(_OPENING)) != _OPENING or length < len(_OPENING) + len(_BLANK):
        raise DamagedError(f"its header is not that of a {kind}")
    digits = file.read(len(_BLANK))
    text = _OPENING + _BLANK + file.read(length - len(_OPENING) - len(_BLANK))
    checksum = 0
    while chunk := file.read(_CHUNK):
        checksum = zlib.crc32(chunk, checksum)
    if f"{zlib.crc32(text, checksum):08x}".encode() != digits:
        raise DamagedError("its checksum does not match")
    entries = json.loads(text)
    metadata = entries.pop("__metadata__")
    if metadata["format"] != kind:
        raise DamagedError(f"it is a {metadata['format']}, not a {kind}")
    if int(metadata["version"]) > VERSION:
        raise CheckpointError(
            f"{file.name} was written by a newer Shohin ({kind} version {metadata['version']}); "
            "upgrade to use it"
        )
    return Header(json.loads(metadata["record"]), entries, digits.decode(), 8 + length)


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8 + len(_OPENING))[8:] == _OPENING


def read(file: IO[bytes], header: Header, tensors: Tensors, names: Sequence[str]) -> None:
    """Put a verified file's tensors in place. It must hold exactly these."""
    if different := set(names) ^ set(header.entries):
        raise CheckpointError(f"{file.name} does not fit this run: see {min(different)!r}")
    for name in names:
        entry = header.entries[name]
        with tensors.tensor(name) as array:
            if _describe(array) != {"dtype": entry["dtype"], "shape": entry["shape"]}:
                raise CheckpointError(
                    f"{file.name} does not fit this run: {name!r} is {entry['dtype']} "
                    f"{entry['shape']}, not {array.dtype.name} {list(array.shape)}"
                )
            file.seek(header.start + entry["data_offsets"][0])
            target = _bytes_of(array)
            for start in range(0, len(target), _CHUNK):
                target[start : start + _CHUNK] = file.read(min(_CHUNK, len(target) - start))


def _describe(array: Array) -> dict[str, Any]:
    dtype = array.dtype
    special = {"bool": "BOOL", "bfloat16": "BF16"}
    name = special.get(dtype.name, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
    return {"dtype": name, "shape": list(array.shape)}


def _bytes_of(array: Array) -> memoryview:
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8).data
