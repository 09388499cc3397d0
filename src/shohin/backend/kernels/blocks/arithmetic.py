"""The three ways to multiply activations by compressed weights: float32, bfloat16 and bytes.

Each decodes a chunk of weights into lines, which are vectors of words, and says how a row of
activations is laid out as words and how the two are multiplied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from shohin.backend.codegen import narrow_products as narrow
from shohin.backend.codegen.function import Mutable
from shohin.backend.codegen.halves import add_bfloat16_products, to_bfloat16
from shohin.backend.codegen.instructions import fold_lanes
from shohin.backend.codegen.target import Target
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.blocks.packing import CHUNK, VECTORS, Chunk, Packing, byte_form
from shohin.ir.dtypes import FLOAT32, INT32

Lines: TypeAlias = Callable[[Any], Sequence[Vector]]  # From a line's number to its vectors.
Totals: TypeAlias = Sequence[Sequence[Mutable]]  # By row and vector.

_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float's low bits.


@dataclass(frozen=True)
class Floats:
    """Activations are read as they are."""

    target: Target

    @property
    def words(self) -> int:
        """Of a chunk of one row of activations."""
        return self.lines

    @property
    def lines(self) -> int:
        """Of a decoded chunk."""
        return CHUNK

    @property
    def turns(self) -> int:
        """The equal parts that a chunk may be multiplied in, which keeps the code short."""
        return self.lines // (4 if self.target.has_fused_multiply_add else 1)

    @property
    def height(self) -> int:
        """The most rows whose totals fit the registers."""
        return 8 if self.target.registers >= 32 else 6 if self.target.has_fused_multiply_add else 5

    def decode(self, chunk: Chunk) -> Iterator[Vector]:
        return self.combine(chunk.floats())

    def combine(self, values: Iterator[Vector]) -> Iterator[Vector]:
        """Lines from vectors of floats that follow one another along the sum."""
        return (each.bitcast(INT32) for each in values)

    def encode(self, source: Pointer, destination: Pointer) -> None:
        """Turn one chunk of float32 activations into words."""
        raise NotImplementedError

    def _add(self, total: Vector, activations: Vector, weights: Vector) -> Vector:
        return activations.bitcast(FLOAT32).multiply_add(weights.bitcast(FLOAT32), total)

    def _factors(self, rows: Sequence[Pointer], word: Index, count: int) -> Iterator[Vector]:
        """One word of each row, in all lanes. `count` words are at hand."""
        lanes = self.target.lanes(INT32)
        for row in rows:
            if self.target.multiplies_by_lane and isinstance(word, int) and count % lanes == 0:
                yield (row + word // lanes * lanes).load(lanes).shuffle([word % lanes] * lanes)
            else:
                yield (row + word).load(lanes, 0)

    def multiply(self, totals: Totals, rows: Sequence[Pointer], lines: Lines, count: int) -> None:
        """Add the products of `count` lines."""
        for line in range(count):
            weights = lines(line)
            for row, factor in zip(totals, self._factors(rows, line, count), strict=True):
                for total, vector in zip(row, weights, strict=True):
                    total.value = self._add(total.value, factor, vector)


@dataclass(frozen=True)
class Bfloats(Floats):
    """A word is two bfloat16."""

    @property
    def lines(self) -> int:
        return CHUNK // 2

    def decode(self, chunk: Chunk) -> Iterator[Vector]:
        encoding = chunk.packing.encoding
        if encoding.floats == "bfloat16" and not encoding.is_quantized:
            return map(chunk.word, range(self.lines))
        return super().decode(chunk)

    def combine(self, values: Iterator[Vector]) -> Iterator[Vector]:
        return (narrow.bfloat16_pairs(first, next(values)) for first in values)

    def encode(self, source: Pointer, destination: Pointer) -> None:
        destination.store(to_bfloat16(source.load(CHUNK)).bitcast(INT32))

    def _add(self, total: Vector, activations: Vector, weights: Vector) -> Vector:
        return add_bfloat16_products(total, weights, activations)


@dataclass(frozen=True)
class Bytes(Floats):
    """A chunk of activations is rounded to +-127 times a scale of its own, and summed exactly.

    Its words are eight of codes, the scale, and two for each of the weights' groups: what takes
    the weights' zero away, and the sum that their base multiplies. The lines of a chunk of weights
    are eight of codes, and each group's scale and base.
    """

    bits: int
    zero: int
    groups: int
    has_base: bool

    @classmethod
    def choose(cls, target: Target, packing: Packing) -> Bytes:
        has_base = packing.encoding.base != "none"
        return cls(target, *byte_form(packing.encoding), CHUNK // packing.group, has_base)

    @property
    def _signed(self) -> bool:
        return self.bits == 8 and not narrow.takes_unsigned_bytes(self.target)

    @property
    def _offset(self) -> int:
        return self.zero - 128 * self._signed

    @property
    def words(self) -> int:
        return 9 + 2 * self.groups

    @property
    def lines(self) -> int:
        return 8 + self.groups * (1 + self.has_base)

    @property
    def turns(self) -> int:
        return 1

    @property
    def height(self) -> int:
        # Each result takes two registers: the chunk's integer sum, and the total.
        if self.target.is_x86:
            return 6 if self.target.registers >= 32 and self.target.has_vnni else 4
        return 4 if self.target.byte_products is not None else 2

    def decode(self, chunk: Chunk) -> Iterator[Vector]:
        for quad in map(chunk.quad, range(8)):
            yield quad ^ 0x80808080 if self._signed else quad
        for group in range(self.groups):
            yield chunk.scale(group).bitcast(INT32)
            if self.has_base:
                yield chunk.base(group).bitcast(INT32)

    def encode(self, source: Pointer, destination: Pointer) -> None:
        values = source.load(CHUNK)
        # Compared as integers, NaN is the largest, and so reaches the result through the scale.
        largest = fold_lanes(values.bitcast(INT32) & 0x7FFFFFFF, Vector.at_least).bitcast(FLOAT32)
        largest = largest.at_least(1e-30)
        rounded = values.multiply_add(127 / largest, _ROUNDER).bitcast(INT32)
        codes = rounded - int(np.float32(_ROUNDER).view(np.int32))
        destination.store(codes.convert(np.int8).bitcast(INT32))
        scale = largest * (1 / 127)
        (destination + 8).store(scale.bitcast(INT32))
        size = CHUNK // self.groups
        for group in range(self.groups):
            total = fold_lanes(
                codes.shuffle(range(group * size, (group + 1) * size)), Vector.__add__
            )
            (destination + 9 + 2 * group).store(total * -self._offset)
            (destination + 10 + 2 * group).store((total.convert(FLOAT32) * scale).bitcast(INT32))

    def _add_quads(
        self, sums: list[list[narrow.ByteSum]], rows: Sequence[Pointer], lines: Lines, quads: range
    ) -> None:
        code, room = rows[0].code, min(sums[0][0].room, len(quads))
        # With few registers LLVM would reorder unrolled lines until they spill, so these are loops.
        rolled = self.target.registers < 32 and len(rows) > 1
        turns = code.loop if rolled else range
        for first in turns(quads.start, quads.stop, room):
            for step in turns(0, room):
                weights = lines(first + step)
                for parts, factor in zip(sums, self._factors(rows, first + step, 8), strict=True):
                    for part, vector in zip(parts, weights, strict=True):
                        part.add(vector, factor)
            for parts in sums:
                for part in parts:
                    part.carry()

    def multiply(self, totals: Totals, rows: Sequence[Pointer], lines: Lines, count: int) -> None:
        lanes, quads = self.target.lanes(INT32), 8 // self.groups
        for group in range(self.groups):
            starts = [(row + 9 + 2 * group).load(lanes, 0) for row in rows]
            starts = starts if self._offset else [each.like(0) for each in starts]
            sums = [[narrow.ByteSum(each, self.bits) for _ in range(VECTORS)] for each in starts]
            self._add_quads(sums, rows, lines, range(group * quads, (group + 1) * quads))
            first = 8 + group * (1 + self.has_base)
            scales = [each.bitcast(FLOAT32) for each in lines(first)]
            for row, parts, results in zip(rows, sums, totals, strict=True):
                own = (row.retyped(FLOAT32) + 8).load(lanes, 0)
                for part, total, scale in zip(parts, results, scales, strict=True):
                    product = part.carry().convert(FLOAT32) * scale
                    total.value = product.multiply_add(own, total.value)
            if self.has_base:
                based = [row + 10 + 2 * group for row in rows]
                super().multiply(totals, based, lambda _, line=first + 1: lines(line), 1)  # type: ignore[misc]
