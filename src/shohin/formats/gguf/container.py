"""Reading the container: typed metadata, a directory of tensors, and their aligned contents.

Nothing is copied. A vocabulary stays in the mapped file, with four bytes of index for each string.
"""

from __future__ import annotations

import array
import math
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.files import ModelFile
from shohin.ir.block_formats import GGUF_TYPES, BlockMatrix, gguf_matrix
from shohin.specs import Array, Shape

_T = TypeVar("_T")

# The types of metadata, by number.
UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9
SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))

# The types of tensors, by number.
TENSOR_TYPES = {
    0: "F32",
    1: "F16",
    30: "BF16",
    2: "Q4_0",
    3: "Q4_1",
    6: "Q5_0",
    7: "Q5_1",
    8: "Q8_0",
    10: "Q2_K",
    11: "Q3_K",
    12: "Q4_K",
    13: "Q5_K",
    14: "Q6_K",
    20: "IQ4_NL",
}
_REFUSED_TYPES = {
    9: "Q8_1",
    15: "Q8_K",
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    23: "IQ4_XS",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    29: "IQ1_M",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    34: "TQ1_0",
    35: "TQ2_0",
    39: "MXFP4",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
DEFAULT_ALIGNMENT = 32
_MOST_ENTRIES = 1 << 16  # Of metadata or tensors. The largest models have about a thousand.
_MOST_STRINGS = 1 << 22  # In a list. The largest vocabularies have a tenth as many merges.
_LENGTH = struct.Struct("<Q")


class Strings:
    """A list of byte strings, each of which follows its length."""

    def __init__(self, contents: memoryview, starts: array.array[int]) -> None:
        self._contents, self._starts = contents, starts

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> bytes:
        return self._contents[self._starts[index] + 8 : self._starts[index + 1]].tobytes()

    def __iter__(self) -> Iterator[bytes]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: Shape  # Outermost first, as in NumPy. The file lists extents the other way.
    type: str
    contents: Array  # Bytes.

    @cached_property
    def matrix(self) -> BlockMatrix:
        """A vector is one row."""
        shape = math.prod(self.shape[:-1]), self.shape[-1]
        return gguf_matrix(self.name, self.type, self.contents, shape)

    def values(self) -> Array:
        return self.matrix.values().reshape(self.shape)


def float_tensor(name: str, values: Array) -> Tensor:
    contents = np.ascontiguousarray(values, np.float32).reshape(-1).view(np.uint8)
    return Tensor(name, values.shape, "F32", contents)


class _Cursor:
    def __init__(self, file: ModelFile) -> None:
        self.contents, self.name, self.at = file.contents, file.name, 0

    def cut_short(self) -> ModelError:
        return ModelError(
            f"{self.name} is cut short or damaged: its header goes on past its "
            f"{len(self.contents):,} bytes"
        )

    def take(self, size: int) -> memoryview:
        if size > len(self.contents) - self.at:
            raise self.cut_short()
        self.at += size
        return self.contents[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def text(self) -> str:
        return str(self.take(self.number("Q")), "utf-8", "replace")

    def strings(self, key: str, count: int) -> Strings:
        if count > _MOST_STRINGS:
            raise ModelError(f"{self.name} is damaged: {key} claims {count:,} strings")
        contents, at, starts = self.contents, self.at, array.array("I", [self.at])
        try:
            for _ in range(count):
                at += 8 + _LENGTH.unpack_from(contents, at)[0]
                starts.append(at)
        except (struct.error, OverflowError):
            raise self.cut_short() from None
        self.take(at - self.at)
        return Strings(contents, starts)

    def value(self, key: str) -> Any:
        kind = self.number("I")
        if kind == STRING:
            return self.text()
        if kind in SCALARS:
            return self.number(SCALARS[kind])
        if kind == ARRAY:
            kind, count = self.number("I"), self.number("Q")
            if kind == STRING:
                return self.strings(key, count)
            if kind in SCALARS:
                dtype = np.dtype(SCALARS[kind])
                return np.frombuffer(self.take(count * dtype.itemsize), dtype)
        raise ModelError(f"{self.name} is damaged: {key} has a value of type {kind}")


class Container:
    def __init__(self, file: ModelFile) -> None:
        self.name, self._contents = file.name, file.contents
        self.metadata: dict[str, Any] = {}
        self.entries: dict[str, memoryview] = {}  # Each one as it is stored, for writing it again.
        self.tensors: dict[str, Tensor] = {}
        cursor = _Cursor(file)
        cursor.take(4)
        version = cursor.number("I")
        if version not in (2, 3):
            found = "big-endian" if version >> 24 and not version % 256 else f"version {version}"
            raise UnsupportedError(
                f"{self.name} is a {found} GGUF file: expected version 2 or 3, little-endian"
            )
        tensors, entries = cursor.number("Q"), cursor.number("Q")
        if max(tensors, entries) > _MOST_ENTRIES:
            raise self.damaged(f"it claims {tensors:,} tensors and {entries:,} metadata entries")
        for _ in range(entries):
            start, key = cursor.at, cursor.text()
            if key in self.metadata:
                raise self.damaged(f"it gives {key} twice")
            self.metadata[key] = cursor.value(key)
            self.entries[key] = file.contents[start : cursor.at]
        self.alignment = self.get("general.alignment", int, DEFAULT_ALIGNMENT)
        if not 0 < self.alignment <= 1 << 20 or self.alignment.bit_count() != 1:
            raise self.damaged(f"its alignment is {self.alignment}, not a small power of two")
        self._read_tensors(cursor, tensors)

    def release(self) -> None:
        """Let go of the pages that have been read. They come back if they are read again."""
        if isinstance(self._contents.obj, mmap.mmap):
            self._contents.obj.madvise(mmap.MADV_DONTNEED)

    def damaged(self, how: str) -> ModelError:
        return ModelError(f"{self.name} is damaged: {how}")

    def get(self, key: str, kind: type[_T], default: _T | None = None) -> _T:
        """An entry of the metadata, which must be there unless it has a default."""
        found = self.metadata.get(key, default)
        if found is None:
            raise ModelError(f"{self.name} lacks {key}")
        if kind is float and type(found) is int:
            found = float(found)
        if not isinstance(found, kind):
            raise self.damaged(f"{key} should be of type {kind.__name__}, not {found!r:.40}")
        return found

    def _read_tensors(self, cursor: _Cursor, count: int) -> None:
        listed = []
        for _ in range(count):
            name, rank = cursor.text(), cursor.number("I")
            if not 1 <= rank <= 4:
                raise self.damaged(f"the tensor {name!r:.80} has {rank} dimensions")
            shape = tuple(reversed([cursor.number("Q") for _ in range(rank)]))
            listed.append((name, shape, cursor.number("I"), cursor.number("Q")))
        if refused := sorted({kind for _, _, kind, _ in listed} - TENSOR_TYPES.keys()):
            names = ", ".join(_REFUSED_TYPES.get(kind, f"number {kind}") for kind in refused)
            raise UnsupportedError(
                f"{self.name} has tensors of type {names}; Shohin reads "
                + ", ".join(TENSOR_TYPES.values())
            )
        data = np.frombuffer(cursor.contents, np.uint8)[cursor.at + -cursor.at % self.alignment :]
        end = 0
        for name, shape, kind, offset in sorted(listed, key=lambda each: each[3]):
            type_name = TENSOR_TYPES[kind]
            span, span_bytes = GGUF_TYPES[type_name].encoding.span, GGUF_TYPES[type_name].bytes
            if name in self.tensors:
                raise self.damaged(f"it has two tensors named {name!r}")
            if shape[-1] % span or 0 in shape:
                raise self.damaged(f"{name} cannot be {list(shape)} in {type_name} blocks")
            if offset < end or offset % self.alignment:
                raise self.damaged(f"{name} overlaps another tensor, or is not aligned")
            end = offset + math.prod(shape) // span * span_bytes
            if end > len(data):
                raise ModelError(
                    f"{self.name} is cut short, as by an unfinished download: it ends after "
                    f"{len(cursor.contents):,} bytes, before the end of the tensor {name}"
                )
            self.tensors[name] = Tensor(name, shape, type_name, data[offset:end])
