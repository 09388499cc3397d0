"""The stored format of an export's weights, and of the state that a device trains.

Both start with 64 bytes, little-endian: 8 of magic, a uint64 version, 16 that identify the object
they belong to, the uint64 size of the whole, the uint64 size of the JSON manifest that follows,
and zeros. The object compares these bytes with its own copy. Tensors follow on 64-byte boundaries.
"""

from __future__ import annotations

import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from shohin.errors import InputError, UnsupportedError
from shohin.specs import Array

WEIGHTS, STATE = b"SHOHIN-W", b"SHOHIN-S"
VERSION = 1
_HEADER = struct.Struct("<8sQ16sQQ16x")
HEADER_BYTES = _HEADER.size
IDENTITY_WORDS = (2, 3)  # Of the header's eight.


def header(magic: bytes, identity: bytes, size: int, manifest_size: int = 0) -> bytes:
    return _HEADER.pack(magic, VERSION, identity, size, manifest_size)


def read_state(path: Path) -> tuple[dict[str, Any], Array]:
    """The manifest of a saved state, and the bytes that its offsets count from."""
    with path.open("rb") as file:
        start = file.read(HEADER_BYTES)
        if len(start) < HEADER_BYTES or not start.startswith(STATE):
            raise InputError(f"{path} is not the saved state of a compiled training step")
        _, version, _, size, manifest_size = _HEADER.unpack(start)
        if version > VERSION:
            raise UnsupportedError(f"{path} comes from a newer Shohin; upgrade to read it")
        if size != (found := path.stat().st_size) or HEADER_BYTES + manifest_size > size:
            raise InputError(f"{path} is damaged: it has {found} bytes, and should have {size}")
        try:
            manifest = json.loads(file.read(manifest_size))
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None
    return manifest, np.memmap(path, np.uint8, "r")[variables_start(manifest_size) :]


def variables_start(manifest_size: int) -> int:
    return HEADER_BYTES + manifest_size + -manifest_size % 64
