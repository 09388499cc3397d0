"""The register tile that every contraction is built on.

A tile holds rows x width results. At each step of the reduction it broadcasts one element of each
row and multiplies it by one row of a panel, whose rows are `width` elements, one after another.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shohin.backend.codegen.function import Function, Mutable
from shohin.backend.codegen.instructions import add_products
from shohin.backend.codegen.target import Target
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.kernel import divide_up
from shohin.ir.contraction import product_type
from shohin.ir.dtypes import INT32
from shohin.specs import DType

UNROLL = 4
CACHE_LINE = 64


def result_lanes(target: Target, dtype: DType) -> int:
    return target.lanes(product_type(dtype, dtype))


def odd_lines(size: int) -> int:
    """Room for `size` floats such that a stride of it spreads over all cache sets."""
    return (divide_up(size, 16) | 1) * 16


def _cycles(rows: int, vectors: int) -> float:
    """For one step, on two multiply-add and two load ports with a latency of four."""
    busiest = max(rows * vectors / 2, (rows + vectors) / 2, 4)
    return busiest + 0.4 * (rows + vectors) / 2 + 0.5  # Loads and the loop are not quite free.


def _total_cycles(rows: int, vectors: int, tile_rows: int, tile_vectors: int) -> float:
    panels, tail = divmod(vectors, tile_vectors)
    one_row = panels * _cycles(tile_rows, tile_vectors) + (_cycles(tile_rows, tail) if tail else 0)
    return divide_up(rows, tile_rows) * one_row


@lru_cache(maxsize=1024)
def tile_rows(target: Target, dtype: DType, rows: int, width: int) -> int:
    """The height that wastes least on this many rows."""
    vectors = width // result_lanes(target, dtype)
    most = next((height for height, each in target.tiles if each == vectors), 1)
    heights = range(min(most, rows), 0, -1)
    return min(heights, key=lambda height: _total_cycles(rows, vectors, height, vectors))


def panel_width(target: Target, dtype: DType, columns: int, rows: int | None = None) -> int:
    """The width to pack for. Without `rows` it suits any, so that all shapes share one packing."""
    lanes = result_lanes(target, dtype)
    vectors = divide_up(columns, lanes)
    if rows == 1:
        return lanes * divide_up(vectors, divide_up(vectors, 8))
    count = rows or 5040  # Which every height divides.

    def cycles(tile: tuple[int, int]) -> float:
        height = tile_rows(target, dtype, count, tile[1] * lanes)
        # A separate multiplication needs one more register, which only the first tile leaves.
        bias = 1 if tile == target.tiles[0] else 1.02 if target.multiplies_and_adds(dtype) else 1.1
        return _total_cycles(count, vectors, height, tile[1]) * bias

    return lanes * min((tile for tile in target.tiles if tile[1] <= vectors), key=cycles)[1]


@dataclass(frozen=True)
class Ahead:
    """Memory to prefetch, at `pace` bytes for each step of the reduction."""

    start: Pointer
    pace: int


class Tile:
    """`totals[row][vector]` cover `columns` of a panel that is `width` wide."""

    def __init__(self, code: Function, dtype: DType, rows: int, width: int, columns: int) -> None:
        self.code = code
        self.width = width
        self.columns = columns
        self.lanes = result_lanes(code.target, dtype)
        self.group = code.target.products_per_lane(dtype)  # Steps that a column interleaves.
        zero = code.literal(0, product_type(dtype, dtype), self.lanes)
        self.totals: list[list[Mutable]] = [
            [code.mutable(zero) for _ in range(0, columns, self.lanes)] for _ in range(rows)
        ]

    def accumulate(
        self,
        rows: Sequence[Pointer],
        stride: int,
        panel: Pointer,
        depth: int,
        ahead: Ahead | None = None,
    ) -> None:
        """Add `depth` products to each result. A row's elements are `stride` apart."""
        assert depth % self.group == 0 and (self.group == 1 or stride == 1)
        # LLVM reorders separate multiplications across unrolled steps, until the tile spills.
        unroll = UNROLL if self.code.target.multiplies_and_adds(rows[0].dtype) else 1
        for start, count in self.code.strips(depth // self.group, unroll):
            if ahead:
                lines = ahead.start + start * ahead.pace
                for line in range(0, count * ahead.pace, CACHE_LINE):
                    (lines + line).prefetch()
            offset = start * (stride * self.group)
            self._steps(
                [row + offset for row in rows],
                stride,
                panel + start * (self.width * self.group),
                count,
            )

    def _steps(self, rows: list[Pointer], stride: int, panel: Pointer, count: int) -> None:
        by_lane = self.code.target.multiplies_by_lane and stride == 1 and count == self.lanes
        dtype = rows[0].dtype
        rows = [row.retyped(INT32) for row in rows] if self.group > 1 else rows
        bundles = [row.load(count) for row in rows] if by_lane else []
        for step in range(count):
            line = panel + step * self.width * self.group
            vectors = self._line(line, dtype)
            for number, totals in enumerate(self.totals):
                if by_lane:
                    factor = bundles[number].shuffle([step] * self.lanes)
                else:
                    factor = (rows[number] + step * stride).load(self.lanes, 0)
                factor = factor.bitcast(dtype) if self.group > 1 else factor
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = add_products(total.value, factor, vector)

    def _line(self, line: Pointer, dtype: DType) -> list[Vector]:
        span, count = self.lanes * self.group, len(self.totals[0])
        if line.dtype.itemsize == dtype.itemsize:
            return [(line + number * span).load(span) for number in range(count)]
        # Bytes for int16 rows: a line's two halves share its words, as shifts beat widening.
        half = min(self.width // self.lanes // 2, count)
        words = [(line.retyped(dtype) + number * span).load(span) for number in range(half)]
        return [*(word << 8 >> 8 for word in words), *(word >> 8 for word in words)][:count]

    def results(self, row: int) -> Iterator[tuple[int, Vector]]:
        """One row's vectors, by column, without the panel's padding."""
        for number, total in enumerate(self.totals[row]):
            column = number * self.lanes
            yield column, total.value.first(min(self.lanes, self.columns - column))

    def store(self, destination: Pointer, stride: Index) -> None:
        for row, totals in enumerate(self.totals):
            for number, total in enumerate(totals):
                (destination + row * stride + number * self.lanes).store(total.value)

    def load(self, source: Pointer, stride: Index) -> None:
        for row, totals in enumerate(self.totals):
            for number, total in enumerate(totals):
                total.value = (source + row * stride + number * self.lanes).load(self.lanes)
