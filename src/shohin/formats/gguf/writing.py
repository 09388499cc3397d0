"""Writing a container, and storing trained tensors finely enough to keep what they learnt."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from shohin.formats.gguf import MAGIC
from shohin.formats.gguf.container import FLOAT32, STRING, TENSOR_TYPES, Container, Tensor
from shohin.ir.block_formats import GGUF_TYPES, gguf_matrix
from shohin.specs import Array, Shape

_TYPE_NUMBERS = {name: number for number, name in TENSOR_TYPES.items()}
_PIECE_VALUES = 1 << 17  # Handled at once, so that an export fits in any budget that trained.
_LARGEST_ERROR = 0.5  # Of rounding a tensor, as a share of what training changed in it.


@dataclass(frozen=True)
class Pending:
    """A tensor to write. Its bytes come in pieces."""

    name: str
    shape: Shape
    type: str
    pieces: Iterable[Array]


def _string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def entry(key: str, value: str | float) -> bytes:
    if isinstance(value, str):
        return _string(key) + struct.pack("<I", STRING) + _string(value)
    return _string(key) + struct.pack("<If", FLOAT32, value)


def write_container(
    file: BinaryIO,
    entries: Mapping[str, bytes | memoryview],
    tensors: Sequence[Pending],
    alignment: int,
) -> None:
    header = [MAGIC, struct.pack("<IQQ", 3, len(tensors), len(entries)), *entries.values()]
    offset = 0
    for tensor in tensors:
        rank, kind, number = len(tensor.shape), GGUF_TYPES[tensor.type], _TYPE_NUMBERS[tensor.type]
        header.append(_string(tensor.name))
        header.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape[::-1], number, offset))
        offset += int(np.prod(tensor.shape)) // kind.encoding.span * kind.bytes
        offset += -offset % alignment
    for pieces in (header, *((piece.data for piece in tensor.pieces) for tensor in tensors)):
        file.write(bytes(-sum(map(file.write, pieces)) % alignment))


def _row_slices(tensor: Tensor) -> Iterator[slice]:
    count = max(_PIECE_VALUES // tensor.matrix.depth, 1)
    return (slice(start, start + count) for start in range(0, tensor.matrix.rows, count))


def _encoded(values: Array, type_name: str) -> Array:
    if type_name != "Q8_0":
        with np.errstate(over="ignore"):
            return values.astype(GGUF_TYPES[type_name].encoding.floats).reshape(-1).view(np.uint8)
    blocks = values.reshape(-1, 32)
    scales = (np.abs(blocks).max(1, keepdims=True) / 127).astype(np.float16)
    codes = np.rint(blocks / np.where(scales == 0, 1, scales)).clip(-127, 127).astype(np.int8)
    return np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], 1).reshape(-1)


def copied(file: Container, tensor: Tensor) -> Pending:
    def pieces() -> Iterator[Array]:
        for rows in _row_slices(tensor):
            yield tensor.matrix.stored[0][rows]
            file.release()

    return Pending(tensor.name, tensor.shape, tensor.type, pieces())


def retrained(file: Container, old: Tensor, new: Callable[[slice], Array]) -> Pending:
    """In the smallest type whose rounding is small beside the change, and no coarser than before.

    A change is mostly smaller than a step of 4 bits, so the old type could erase it.
    """

    def keeps_the_change(type_name: str) -> bool:
        change = error = 0.0
        for rows in _row_slices(old):
            values = new(rows)
            stored = gguf_matrix(old.name, type_name, _encoded(values, type_name), values.shape)
            change += float(np.square(values - old.matrix.values(rows)).sum())
            error += float(np.square(values - stored.values()).sum())
            file.release()
        return error <= _LARGEST_ERROR**2 * change

    def pieces(type_name: str) -> Iterator[Array]:
        for rows in _row_slices(old):
            yield _encoded(new(rows), type_name)
            file.release()

    bits = old.matrix.encoding.bits if len(old.shape) > 1 else 32
    choices = (name for name in ("Q8_0", "F16") if GGUF_TYPES[name].encoding.bits >= bits)
    chosen = next(filter(keeps_the_change, choices), "F32")
    return Pending(old.name, old.shape, chosen, pieces(chosen))
