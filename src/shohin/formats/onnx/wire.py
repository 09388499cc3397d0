"""Protobuf's wire format, as far as is needed to swap tensors in and out of a serialised model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from shohin.errors import ModelError
from shohin.specs import Array

MAXIMUM_NODES = 500_000  # With every call of a function counted.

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
_LISTS = (7, 8, 9)  # An attribute's floats, integers and strings.

Piece: TypeAlias = "bytes | memoryview | Array"


class TooManyNodes(ModelError):
    """The model is too large. This module's other errors mean that the file is damaged."""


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


def _spans(message: memoryview) -> Iterator[tuple[int, int, int, int, int]]:
    """Each field's number and kind, where it starts, where its payload starts, and its end."""
    position, end = 0, len(message)
    while position < end:
        # Most fields are short, with a byte of tag and a byte of length. A graph may have millions.
        tag = message[position]
        if tag & 0x87 == DELIMITED and position + 0x81 < end and message[position + 1] < 0x80:
            first, position = position, position + 2 + message[position + 1]
            yield tag >> 3, DELIMITED, first, first + 2, position
            continue
        tag, start = _varint(message, position)
        kind = tag & 7
        if tag == 0:  # An interrupted download may leave the rest of its file as zeros.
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
        yield tag >> 3, kind, position, start, stop
        position = stop


def fields(message: memoryview) -> Iterator[Field]:
    for number, kind, first, start, stop in _spans(message):
        yield Field(number, kind, message[start:stop], message[first:stop])


def check_node_count(count: int) -> None:
    if count > MAXIMUM_NODES:
        raise TooManyNodes(f"the model has more than {MAXIMUM_NODES:,} nodes")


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
    nodes = itertools.count(1)

    def visit(message: memoryview, kind: str, depth: int) -> list[Piece]:
        if kind == "tensor":
            return rewrite(message)
        if depth > _DEEPEST:
            raise ModelError(f"its messages are nested more than {_DEEPEST} deep")
        pieces: list[Piece] = []
        taken = 0  # The bytes before this position are already in `pieces`.
        for number, wire_type, first, start, stop in _spans(message):
            if kind == "attribute" and number in _LISTS:
                # An attribute that is a list holds no tensor, and a forest's lists have millions of
                # fields.
                break
            inner = _ROUTES[kind].get(number)
            if inner == "node" and (count := next(nodes)) > MAXIMUM_NODES:
                check_node_count(count)
            if inner and wire_type == DELIMITED and worth_entering(message[start:stop]):
                pieces.append(message[taken:first])
                pieces += delimited(number, visit(message[start:stop], inner, depth + 1))
                taken = stop
        return [*pieces, message[taken:]]

    return visit(model, "model", 0)
