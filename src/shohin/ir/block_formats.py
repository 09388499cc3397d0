"""Matrices that stay compressed: the ways that files store them, read into one common form.

A row is cut into spans, each with a scale, and a span into groups, which may each have a small
integer multiplier. A value is `scale * multiplier * level + base * base multiplier`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from shohin.ir.core import without_repeats
from shohin.ir.shapes import require
from shohin.specs import Array


@dataclass(frozen=True)
class Encoding:
    bits: int  # Of a code. Above 8 the codes are floats themselves, and have no scale.
    span: int = 1
    group: int = 1
    zero: int = 0  # A level is its code minus this...
    levels: tuple[int, ...] = ()  # ...or the code's entry here.
    # The base is absent, stored for each span, or the scale again, as zero points need.
    base: Literal["none", "stored", "scale"] = "none"
    floats: str = "float16"  # The type of the scales and bases, or of codes that are floats.

    @property
    def is_quantized(self) -> bool:
        return self.bits <= 8

    @property
    def has_multipliers(self) -> bool:
        return self.group < self.span

    @property
    def has_base_multipliers(self) -> bool:
        return self.base == "scale" or (self.base == "stored" and self.has_multipliers)


@dataclass(frozen=True)
class Blocks:
    """Some rows, unpacked. Each array is [rows, values, spans or groups]."""

    codes: Array  # Unsigned integers, also where they are the bits of floats.
    scales: Array | None = None
    multipliers: Array | None = None
    bases: Array | None = None
    base_multipliers: Array | None = None


@dataclass(frozen=True, eq=False)
class BlockMatrix:
    """[rows, depth], laid out as a dense layer's weight in PyTorch: a row for each result."""

    name: str
    rows: int
    depth: int
    encoding: Encoding
    read: Callable[[slice | Array], Blocks] = field(repr=False)  # Whole spans, past `depth` too.
    stored: tuple[Array, ...] = field(repr=False)  # All that `read` reads, by row.

    def part(self, start: int, stop: int) -> BlockMatrix:
        numbers = np.arange(start, min(stop, self.rows))
        stored = tuple(each[start:stop] for each in self.stored)
        return replace(self, rows=len(numbers), read=lambda n: self.read(numbers[n]), stored=stored)

    def values(self, rows: slice | Array = slice(None)) -> Array:
        """The meaning of some rows, in float32."""
        encoding, blocks = self.encoding, self.read(rows)
        if encoding.floats == "bfloat16" and not encoding.is_quantized:
            return (blocks.codes.astype(np.uint32) << 16).view(np.float32)
        if blocks.scales is None:
            return blocks.codes.view(encoding.floats).astype(np.float32)

        def for_each_value(of_spans: Array, of_groups: Array | None) -> Array:
            wide = np.repeat(of_spans.astype(np.float32), encoding.span // encoding.group, 1)
            return np.repeat(wide if of_groups is None else wide * of_groups, encoding.group, 1)

        table = np.array(encoding.levels or np.arange(256) - encoding.zero, np.float32)
        values: Array = for_each_value(blocks.scales, blocks.multipliers) * table[blocks.codes]
        if encoding.base != "none":
            bases = blocks.scales if blocks.bases is None else blocks.bases
            values += for_each_value(bases, blocks.base_multipliers)
        return values[:, : self.depth]


def _fields(packed: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold `run` values in their lowest bits, the next `run` above those..."""
    # NumPy is several times quicker on words, and on runs that it moves as one element.
    word = np.dtype(f"u{min(run, 8)}")
    words = np.ascontiguousarray(packed).view(word).reshape(-1)
    mask = int.from_bytes(bytes([(1 << bits) - 1]) * word.itemsize)
    fields = np.empty((packed.size // run, 8 // bits), f"V{run}")
    for number in range(8 // bits):
        fields[:, number] = (words >> number * bits & mask).view(fields.dtype)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _half(blocks: Array, start: int) -> Array:
    return np.ascontiguousarray(blocks[:, start : start + 2]).view(np.float16)


def _five_bits(rest: Array) -> Array:
    return np.asarray(_fields(rest[:, 4:], 4, 16) | unpacked(rest[:, :4], 1) << 4)


def _q2_k(blocks: Array) -> Blocks:
    small = _fields(blocks[:, :16], 4, 16).view(np.int8)
    codes = _fields(blocks[:, 16:80], 2, 32)
    return Blocks(codes, _half(blocks, 80), small[:, :16], _half(blocks, 82), -small[:, 16:])


def _q3_k(blocks: Array) -> Blocks:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    small = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return Blocks(codes, _half(blocks, 108), small.view(np.int8) - 32)


def _with_six_bit_multipliers(blocks: Array, codes: Array) -> Blocks:
    """Four of each kind have a byte, whose top bits complete the nibbles of the other four."""
    whole, nibbles = blocks[:, 4:12], _fields(blocks[:, 12:16], 4, 4)
    halves = [(whole & 63).reshape(-1, 2, 4), (nibbles | whole >> 6 << 4).reshape(-1, 2, 4)]
    small = np.concatenate(halves, 2).view(np.int8)
    return Blocks(codes, _half(blocks, 0), small[:, 0], _half(blocks, 2), -small[:, 1])


def _q4_k(blocks: Array) -> Blocks:
    return _with_six_bit_multipliers(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Array) -> Blocks:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _with_six_bit_multipliers(blocks, codes)


def _q6_k(blocks: Array) -> Blocks:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Blocks(codes, _half(blocks, 208), blocks[:, 192:208].view(np.int8))


def _q4_0(blocks: Array) -> Blocks:
    return Blocks(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q4_1(blocks: Array) -> Blocks:
    return Blocks(_fields(blocks[:, 4:], 4, 16), _half(blocks, 0), bases=_half(blocks, 2))


def _q5_0(blocks: Array) -> Blocks:
    return Blocks(_five_bits(blocks[:, 2:]), _half(blocks, 0))


def _q5_1(blocks: Array) -> Blocks:
    return Blocks(_five_bits(blocks[:, 4:]), _half(blocks, 0), bases=_half(blocks, 2))


def _q8_0(blocks: Array) -> Blocks:
    return Blocks(blocks[:, 2:] ^ np.uint8(128), _half(blocks, 0))


def _floats(blocks: Array) -> Blocks:
    return Blocks(np.ascontiguousarray(blocks).view(f"u{blocks.shape[1]}"))


@dataclass(frozen=True)
class BlockType:
    encoding: Encoding
    bytes: int  # Of one span.
    unpack: Callable[[Array], Blocks]  # From [spans, bytes].


_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

GGUF_TYPES = {
    "F32": BlockType(Encoding(32, floats="float32"), 4, _floats),
    "F16": BlockType(Encoding(16), 2, _floats),
    "BF16": BlockType(Encoding(16, floats="bfloat16"), 2, _floats),
    "Q4_0": BlockType(Encoding(4, 32, 32, zero=8), 18, _q4_0),
    "Q4_1": BlockType(Encoding(4, 32, 32, base="stored"), 20, _q4_1),
    "Q5_0": BlockType(Encoding(5, 32, 32, zero=16), 22, _q5_0),
    "Q5_1": BlockType(Encoding(5, 32, 32, base="stored"), 24, _q5_1),
    "Q8_0": BlockType(Encoding(8, 32, 32, zero=128), 34, _q8_0),
    "Q2_K": BlockType(Encoding(2, 256, 16, base="stored"), 84, _q2_k),
    "Q3_K": BlockType(Encoding(3, 256, 16, zero=4), 110, _q3_k),
    "Q4_K": BlockType(Encoding(4, 256, 32, base="stored"), 144, _q4_k),
    "Q5_K": BlockType(Encoding(5, 256, 32, base="stored"), 176, _q5_k),
    "Q6_K": BlockType(Encoding(6, 256, 16, zero=32), 210, _q6_k),
    "IQ4_NL": BlockType(Encoding(4, 32, 32, levels=_IQ4_LEVELS), 18, _q4_0),
}


def gguf_matrix(name: str, type_name: str, contents: Array, shape: Sequence[int]) -> BlockMatrix:
    """`contents` are the tensor's bytes, which are not copied. `shape` is (rows, depth)."""
    kind, (rows, depth) = GGUF_TYPES[type_name], shape
    spans, rest = divmod(depth, kind.encoding.span)
    require(
        rows > 0 and spans > 0 and not rest and contents.nbytes == rows * spans * kind.bytes,
        f"{name}: {contents.nbytes} bytes are no {type_name} matrix of {rows} x {depth}",
    )
    by_row = contents.reshape(-1).view(np.uint8).reshape(rows, -1)

    def read(chosen: slice | Array) -> Blocks:
        part = by_row[chosen]
        arrays = vars(kind.unpack(part.reshape(-1, kind.bytes))).items()
        return Blocks(**{key: a.reshape(len(part), -1) for key, a in arrays if a is not None})

    return BlockMatrix(name, rows, depth, kind.encoding, read, (by_row,))


CODE_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}


def unpacked(packed: Array, bits: int) -> Array:
    """Rows of bytes as rows of their fields, the lowest first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    table = np.arange(256, dtype=np.uint8)[:, None] >> shifts & (1 << bits) - 1
    return table.view(f"u{len(shifts)}").reshape(-1).take(packed).view(np.uint8)


def linear_matrix(
    name: str,
    packed: Array,
    depth: int,
    bits: int,
    block: int,
    scales: Array,
    zeros: Array | None = None,
) -> BlockMatrix:
    """A matrix of `(code - zero) * scale`, with a scale and a zero for each block of a row.

    `packed` is rows of uint8 that hold codes of 2, 4 or 8 bits, or rows of one of `CODE_BITS`'
    other types. Without `zeros`, zero is the middle code. `block` is a power of two from 16.
    """
    span, middle, highest = min(block, 256), 1 << bits - 1, (1 << bits) - 1
    lift = middle * packed.dtype.name.startswith("int")  # It makes signed codes unsigned.
    points = (
        np.float32(middle) if zeros is None else without_repeats(zeros).astype(np.float32) + lift
    )
    encoding = Encoding(bits, span, span, base="stored", floats="float32")
    if np.array_equal(points, np.clip(np.rint(points), 0, highest)):
        encoding = Encoding(bits, span, span, int(points.min()), floats=scales.dtype.name)
        if points.min() != points.max():  # From this zero, the rest of each fits int8.
            encoding = replace(encoding, zero=middle - 1, base="scale")
    spans = -(-depth // span)

    def by_span(of_blocks: Array) -> Array:
        return np.repeat(of_blocks, block // span, 1)[:, :spans]

    def read(rows: slice | Array) -> Blocks:
        part = packed[rows]
        codes = (
            unpacked(part, bits) if part.dtype == np.uint8 else part.view(np.uint8) & highest ^ lift
        )
        codes = codes[:, : spans * span]
        codes = np.pad(codes, [(0, 0), (0, spans * span - codes.shape[1])])
        own = by_span(scales[rows])
        if zeros is None or encoding.base == "none":
            return Blocks(codes, own)
        rest = encoding.zero - lift - by_span(zeros[rows]).astype(np.float32)
        if encoding.base == "scale":
            return Blocks(codes, own, base_multipliers=rest.astype(np.int8))
        return Blocks(codes, own.astype(np.float32), bases=own.astype(np.float32) * rest)

    stored = (packed, scales) if zeros is None else (packed, scales, zeros)
    return BlockMatrix(name, len(packed), depth, encoding, read, stored)
