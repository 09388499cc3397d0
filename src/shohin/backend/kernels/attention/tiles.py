"""Attention's products, on operands that are words: one float32 each, or two bfloat16.

The two of a word are neighbours along the sum. So an operand is stored `along` its rows where the
sum runs along them, and `across` them where it runs over them. For float32 the two are the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from shohin.backend.codegen.function import Function, Mutable
from shohin.backend.codegen.halves import add_bfloat16_products, from_float16, to_bfloat16
from shohin.backend.codegen.mathematics.floats import nearest_multiple, polynomial
from shohin.backend.codegen.narrow_products import bfloat16_pairs
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.kernel import divide_up
from shohin.ir.dtypes import FLOAT32

HEIGHT = 4  # Of a register tile. Run-time counts of keys are padded to it.
Tile: TypeAlias = list[list[Mutable]]

# A score this far below the top has no share, and so makes none of the slow subnormal numbers.
_NEGLIGIBLE = -60
# 2 ** x within +-0.5, to a relative error of 1.1e-7.
_POWER = (1.0, 0.69314700, 0.24022242, 0.05550734, 0.009671513, 0.0013264727)


@dataclass(frozen=True)
class Words:
    values: int  # In each.

    def store_along(self, row: Pointer, column: Index, vector: Vector) -> None:
        if self.values == 1:
            (row + column).store(vector)
        else:
            (row.retyped(np.uint16) + column).store(to_bfloat16(vector))

    def across(self, vectors: Sequence[Vector]) -> Vector:
        """One word's worth of rows."""
        return vectors[0] if self.values == 1 else bfloat16_pairs(*vectors).bitcast(FLOAT32)

    def multiply(
        self,
        rows: int,
        vectors: int,
        factors: Pointer,
        strides: tuple[int, int],
        panel: Pointer,
        pitch: int,
        depth: Index,
    ) -> Tile:
        """factors [rows, depth] times a panel [depth][pitch]. Only `depth` counts values."""
        code, lanes = factors.code, factors.code.target.lanes(FLOAT32)
        tile = zero_tile(code, rows, vectors)
        unroll = HEIGHT // self.values if code.target.has_fused_multiply_add else 1
        turns = (
            ((start, unroll) for start in code.loop(0, depth // self.values, unroll))
            if isinstance(depth, Vector)
            else code.strips(divide_up(depth, self.values), unroll)
        )
        for start, count in turns:
            lines, numbers = panel + start * pitch, factors + start * strides[1]
            for step in range(count):
                line = [(lines + (step * pitch + n * lanes)).load(lanes) for n in range(vectors)]
                for row, totals in enumerate(tile):
                    factor = (numbers + (row * strides[0] + step * strides[1])).load(lanes, 0)
                    for total, vector in zip(totals, line, strict=True):
                        total.value = self._add(total.value, vector, factor)
        return tile

    def _add(self, total: Vector, a: Vector, b: Vector) -> Vector:
        return a.multiply_add(b, total) if self.values == 1 else add_bfloat16_products(total, a, b)


def power(x: Vector) -> Vector:
    """exp(x) for x up to 0, in half the instructions."""
    count, biased = nearest_multiple(x, math.log2(math.e), 127)
    rest = x.multiply_add(math.log2(math.e), -count)
    result = polynomial(rest, _POWER) * (biased << 23).bitcast(FLOAT32)
    return (x < _NEGLIGIBLE).select(0.0, result)


def zero_tile(code: Function, rows: int, vectors: int) -> Tile:
    zero = code.literal(0, FLOAT32, code.target.lanes(FLOAT32))
    return [[code.mutable(zero) for _ in range(vectors)] for _ in range(rows)]


def store_tile(tile: Tile, target: Pointer, pitch: int) -> None:
    for row, totals in enumerate(tile):
        for number, total in enumerate(totals):
            (target + (row * pitch + number * total.value.lanes)).store(total.value)


def load_padded(pointer: Pointer, count: int) -> Vector:
    """A whole vector of floats, with zeros after the first `count`. uint16 stand for float16."""
    lanes = pointer.code.target.lanes(FLOAT32)
    loaded = pointer.load(min(count, lanes))
    loaded = loaded if loaded.is_float else from_float16(loaded)
    if count >= lanes:
        return loaded
    return loaded.shuffle([min(lane, count) for lane in range(lanes)], loaded.like(0))


def padded(count: Vector) -> Vector:
    return (count + (HEIGHT - 1)) & -HEIGHT


def fill(start: Pointer, count: int, number: float) -> None:
    for position, lanes in start.code.strips(count, start.code.target.lanes(FLOAT32)):
        (start + position).store(start.code.literal(number, FLOAT32, lanes))


def carve(scratch: Pointer, sizes: Sequence[int]) -> list[Pointer]:
    """Arrays of words, one after another."""
    return [scratch.retyped(FLOAT32) + sum(sizes[:number]) for number in range(len(sizes))]
