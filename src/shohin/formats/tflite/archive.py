"""Zip archives held in memory or mapped."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shohin.errors import ModelError

LARGEST_MEMBER = 2**31
LARGEST_EXPANSION = 200  # Real models compress far less than this, and zip bombs far more.
LOCAL_HEADER = struct.Struct("<26xHH")  # Ends with the lengths of the name and the extra field.


class _Reader(io.RawIOBase):
    """A file object that reads a memoryview in place. io.BytesIO would copy it."""

    def __init__(self, contents: memoryview) -> None:
        self.contents, self.position = contents, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = max((0, self.position, len(self.contents))[whence] + offset, 0)
        return self.position

    def read(self, size: int = -1) -> bytes:
        chunk = self.contents[self.position :][: size if size >= 0 else None]
        self.position += len(chunk)
        return bytes(chunk)


@contextmanager
def unzipping(what: str) -> Iterator[None]:
    try:
        yield
    except (
        *(zipfile.BadZipFile, zlib.error, struct.error),
        # zipfile raises RuntimeError for an encrypted member.
        *(EOFError, ValueError, OverflowError, RuntimeError),
    ) as error:
        raise ModelError(f"{what} is a damaged zip archive: {error}") from None


def open_archive(contents: memoryview) -> zipfile.ZipFile:
    reader: Any = _Reader(contents)
    return zipfile.ZipFile(reader)


def member_bytes(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, whole: memoryview
) -> memoryview:
    """A member's contents: a view of the archive where it is not compressed."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ModelError(f"{member.filename!r} is neither stored nor deflated")
    if member.file_size > min(LARGEST_MEMBER, LARGEST_EXPANSION * len(whole) + 2**20):
        raise ModelError(f"{member.filename!r} would unpack to {member.file_size} bytes")
    with archive.open(member) as stream:
        if member.compress_type == zipfile.ZIP_DEFLATED:
            return memoryview(stream.read(member.file_size))
    lengths = LOCAL_HEADER.unpack_from(whole, member.header_offset)
    return whole[member.header_offset + LOCAL_HEADER.size + sum(lengths) :][: member.file_size]
