"""Arrays in .npy, .npz and IDX files, read a sample at a time."""

from __future__ import annotations

import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from shohin.data.disk import CHUNK, DiskBytes
from shohin.data.foreign import wrong_contents
from shohin.errors import InputError
from shohin.specs import Array, DType, Shape

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_NPY_HEADER_LIMIT = 1 << 16
_TRANSPOSE_BLOCK = 1 << 20


class DiskArray:
    """A row-major array in a file."""

    def __init__(self, name: str, file: DiskBytes, offset: int, shape: Shape, dtype: DType) -> None:
        self.name, self.shape, self.dtype = name, shape, dtype
        self._file, self._offset = file, offset
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        needed = offset + math.prod(shape) * dtype.itemsize
        if min(shape, default=0) < 0 or not dtype.itemsize:
            raise InputError(f"{name} has a damaged header")
        if file.size < needed:
            raise InputError(f"{name} is cut short: it has {file.size} of its {needed} bytes")

    def __len__(self) -> int:
        if not self.shape:
            raise InputError(f"{self.name} is a single number, not a list of samples")
        return self.shape[0]

    def __getitem__(self, index: int) -> Array:
        row = self._file.read(self._offset + index * self._row_bytes, self._row_bytes)
        return np.frombuffer(row, self.dtype).reshape(self.shape[1:])

    def whole(self) -> Array:
        contents = self._file.read(self._offset, math.prod(self.shape) * self.dtype.itemsize)
        return np.frombuffer(contents, self.dtype).reshape(self.shape)

    def from_column_major(self) -> DiskArray:
        """A row-major copy, given that the file is in fact column-major, as pandas saves it."""
        count, width, size = self.shape[0], math.prod(self.shape[1:]), self.dtype.itemsize
        copy, step = DiskBytes(), max(1, _TRANSPOSE_BLOCK // max(1, self._row_bytes))
        for start in range(0, count, step):
            block = np.empty((width, min(step, count - start)), self.dtype)
            for column, cells in enumerate(block):
                offset = self._offset + (column * count + start) * size
                cells[:] = np.frombuffer(self._file.read(offset, cells.nbytes), self.dtype)
            copy.append(block.reshape(*self.shape[:0:-1], block.shape[1]).T.tobytes())
        return DiskArray(self.name, copy, 0, self.shape, self.dtype)


def array_file_kind(path: Path) -> str | None:
    """Which of "npy", "npz" and "idx" the file's first bytes announce."""
    file = DiskBytes(path)
    start = file.read(0, min(file.size, 6))
    if start == b"\x93NUMPY":
        return "npy"
    if start.startswith(b"PK") and path.suffix.lower() == ".npz":
        return "npz"
    if _is_idx(start) or (start.startswith(b"\x1f\x8b") and "idx" in path.name.lower()):
        return "idx"
    return None


def open_array(path: Path) -> DiskArray:
    """The one array in a .npy or IDX file."""
    kind = array_file_kind(path)
    if kind == "npy":
        return _open_npy(str(path), DiskBytes(path), 0)
    if kind == "idx":
        return _open_idx(path)
    cause = wrong_contents(path)
    raise InputError(f"{path} is neither a .npy nor an IDX file" + (f": {cause}" if cause else ""))


def open_archive(path: Path) -> dict[str, DiskArray]:
    """The arrays of a .npz file. Compressed ones are unpacked into scratch files."""
    import zipfile

    file, arrays = DiskBytes(path), {}
    try:
        with zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                key = member.filename.removesuffix(".npy")
                name = f"{key!r} in {path}"
                with archive.open(member) as stream:
                    if member.compress_type != zipfile.ZIP_STORED:
                        arrays[key] = _open_npy(name, DiskBytes.copied(stream), 0)
                        continue
                    while stream.read(CHUNK):  # Reading to the end tests the checksum.
                        pass
                # A member follows its 30-byte header, which ends with two more lengths to skip.
                lengths = struct.unpack("<2H", file.read(member.header_offset + 26, 4))
                arrays[key] = _open_npy(name, file, member.header_offset + 30 + sum(lengths))
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{path} is damaged or cut short: {error}") from None
    return arrays


def _open_npy(name: str, file: DiskBytes, offset: int) -> DiskArray:
    header = io.BytesIO(file.read(offset, min(file.size - offset, _NPY_HEADER_LIMIT)))
    try:
        if np.lib.format.read_magic(header) == (1, 0):
            shape, column_major, dtype = np.lib.format.read_array_header_1_0(header)
        else:
            shape, column_major, dtype = np.lib.format.read_array_header_2_0(header)
    except Exception as error:  # NumPy parses the header as Python, and lets any error through.
        raise InputError(f"{name} has a damaged header: {error}") from None
    if dtype.hasobject:
        raise InputError(
            f"{name} holds pickled Python objects, which are unsafe to load; "
            "save it with .astype(str) or .astype('float32')"
        )
    array = DiskArray(name, file, offset + header.tell(), shape, dtype)
    return array.from_column_major() if column_major and len(shape) > 1 else array


def _is_idx(start: bytes) -> bool:
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _IDX_TYPES and 0 < start[3] < 6


def _open_idx(path: Path) -> DiskArray:
    file = DiskBytes(path)
    if file.read(0, 2) == b"\x1f\x8b":
        import gzip

        try:
            with gzip.open(path) as stream:
                file = DiskBytes.copied(stream)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path} is damaged or cut short: {error}") from None
    start = file.read(0, min(file.size, 4))
    if not _is_idx(start) or file.size < 4 + 4 * start[3]:
        raise InputError(f"{path} is not an IDX file")
    rank = start[3]
    shape = struct.unpack(f">{rank}I", file.read(4, 4 * rank))
    return DiskArray(str(path), file, 4 + 4 * rank, shape, np.dtype(_IDX_TYPES[start[2]]))
