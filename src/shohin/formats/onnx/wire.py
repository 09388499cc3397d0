"""Protobuf's wire format, as far as is needed to swap tensors in and out of a serialised model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shohin.errors import ModelError
from shohin.specs import Array

VARINT, DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_DEEPEST = 100  # Protobuf's own limit on nested messages.

# For each message on the way to a tensor, the fields that lead further.
_ROUTES = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}

Piece: TypeAlias = "bytes | memoryview | Array"


class Field(NamedTuple):
    number: int
    kind: int
    payload: memoryview
    whole: memoryview


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(message[position : position + 10]):
        number |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return number, position + count + 1
    raise ModelError("it is cut short or damaged: a number has no end")


def fields(message: memoryview) -> Iterator[Field]:
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        kind = tag & 7
        if tag == 0:  # A download that reserves its space first, and is then stopped, ends so.
            raise ModelError("it is cut short or damaged: there are zeros where a field should be")
        if kind == VARINT:
            _, stop = _varint(message, start)
        elif kind == DELIMITED:
            length, start = _varint(message, start)
            stop = start + length
        elif kind in _FIXED_SIZES:
            stop = start + _FIXED_SIZES[kind]
        else:
            raise ModelError(f"it is damaged: a field has the unknown wire type {kind}")
        if stop > len(message):
            raise ModelError(f"it is cut short or damaged: {stop - len(message)} bytes are missing")
        yield Field(tag >> 3, kind, message[start:stop], message[position:stop])
        position = stop


def length(pieces: Sequence[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in pieces)


def delimited(number: int, pieces: Sequence[Piece]) -> list[Piece]:
    """The field whose payload is these pieces."""
    header = bytearray()
    for rest in (number << 3 | DELIMITED, length(pieces)):
        while rest >= 0x80:
            header.append(rest & 0x7F | 0x80)
            rest >>= 7
        header.append(rest)
    return [bytes(header), *pieces]


def map_tensors(
    model: memoryview,
    worth_entering: Callable[[memoryview], bool],
    rewrite: Callable[[memoryview], list[Piece]],
) -> list[Piece]:
    """The model with its TensorProtos rewritten, as pieces to be joined. Nothing is copied."""

    def visit(message: memoryview, kind: str, depth: int) -> list[Piece]:
        if kind == "tensor":
            return rewrite(message)
        if depth > _DEEPEST:
            raise ModelError(f"its messages are nested more than {_DEEPEST} deep")
        pieces: list[Piece] = []
        for field in fields(message):
            inner = _ROUTES[kind].get(field.number)
            if inner and field.kind == DELIMITED and worth_entering(field.payload):
                pieces += delimited(field.number, visit(field.payload, inner, depth + 1))
            else:
                pieces.append(field.whole)
        return pieces

    return visit(model, "model", 0)
