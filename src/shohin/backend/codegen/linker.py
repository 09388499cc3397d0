"""Joins ELF objects into one flat image that runs at any page-aligned address.

Each object holds one function and its constants, and may refer to nothing else.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

_RELA, _NO_BITS, _SYMBOL_TABLE = 4, 8, 2
_ALLOCATED, _WRITABLE, _EXECUTABLE = 2, 1, 4

_X86_RELATIVE = (2, 4)  # PC32 and PLT32.
_ARM_PAGE = 275  # ADR_PREL_PG_HI21.
_ARM_LOW_BITS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # ADD and LDST: log2 of the scale.
_ARM_RELATIVE = 261  # PREL32.


class LinkError(RuntimeError):
    """A bug in a generator: its code needs something that an image cannot hold."""


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def _relocate(image: bytearray, kind: int, place: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _X86_RELATIVE or kind == _ARM_RELATIVE:
        word = (address - place) & 0xFFFFFFFF
    elif kind == _ARM_PAGE and place & 0xFFF >= 0xFF8:
        # Cortex-A53 erratum 843419: ADRP may go wrong at a page's end, so make it an ADR.
        distance = (address & ~0xFFF) - place
        word = word & 0x7FFFFFFF | (distance & 3) << 29 | (distance >> 2 & 0x7FFFF) << 5
    elif kind == _ARM_PAGE:
        pages = (address >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _ARM_LOW_BITS:
        word |= (address & 0xFFF) >> _ARM_LOW_BITS[kind] << 10
    else:
        raise LinkError(f"relocation type {kind} is not supported")
    struct.pack_into("<I", image, place, word)


def _add(image: bytearray, elf: bytes) -> int:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    (count,) = struct.unpack_from("<H", elf, 0x3C)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * number))
        for number in range(count)
    ]

    def contents(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    places, entry = {}, None
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED and section.size:
            if section.flags & _WRITABLE or section.kind == _NO_BITS:
                raise LinkError("generated code must have no writable data")
            # Whole cache lines, so that a loop's speed does not depend on its neighbours.
            image.extend(bytes(-len(image) % max(section.alignment, 64)))
            places[number] = len(image)
            entry = len(image) if section.flags & _EXECUTABLE else entry
            image.extend(contents(section))
    (symbols,) = (section for section in sections if section.kind == _SYMBOL_TABLE)
    for section in sections:
        if section.kind == _RELA and section.target in places:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(section)):
                name, _, _, home, value, _ = struct.unpack_from(
                    "<IBBHQQ", elf, symbols.offset + 24 * symbol
                )
                if home not in places:
                    text = contents(sections[symbols.link])[name:].split(b"\0")[0].decode()
                    raise LinkError(f"generated code calls the undefined symbol {text!r}")
                _relocate(
                    image, kind, places[section.target] + offset, places[home] + value + addend
                )
    assert entry is not None
    return entry


def link(objects: Sequence[bytes]) -> tuple[bytes, list[int]]:
    """The image, and where each object's function starts in it."""
    image = bytearray()
    entries = [_add(image, elf) for elf in objects]
    return bytes(image), entries
