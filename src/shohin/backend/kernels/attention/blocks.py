"""A block of queries against a block of keys: what the forward and backward kernels share.

Queries lie across the lanes, so the softmax needs no sums across a vector, and keys and values are
read as rows, whatever their strides. The heads that share a key's head count as more queries:
number n is head n % group at position n // group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.backend.codegen.function import Function, Mutable, dot
from shohin.backend.codegen.halves import from_float16
from shohin.backend.codegen.instructions import transpose_square
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.backend.kernels.kernel import Kernel, divide_up, round_up
from shohin.ir.attention import Scoring
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.specs import DType

KEYS = 64  # In a block. With as many queries, the scores take half of a first-level cache.
HEIGHT = 4  # Of a register tile.
_FARTHEST = 2**30  # Positions are compared as int32.


@dataclass(frozen=True)
class Layout:
    """The operands' sizes, and their strides by sample, head and position."""

    batch: int
    key_heads: int
    group: int
    queries: int
    keys: int
    size: int
    value_size: int
    stored: DType  # Of the keys and values.
    query_strides: tuple[int, ...]
    key_strides: tuple[int, ...]
    value_strides: tuple[int, ...]
    mask_strides: tuple[int, ...] | None  # Then by key.

    def result_strides(self, size: int) -> tuple[int, int, int]:
        """Of a contiguous [batch, queries, heads, size], which is how the next layer wants it."""
        row = self.key_heads * self.group * size
        return self.queries * row, size, row


@dataclass(frozen=True)
class AttentionBase(Kernel):
    """Its first pointers: queries, keys, values, offsets, and the mask if there is one."""

    scoring: Scoring
    layout: Layout

    @property
    def _operand_types(self) -> list[DType]:
        mask = [] if self.layout.mask_strides is None else [FLOAT32]
        return [FLOAT32, self.layout.stored, self.layout.stored, INDEX, *mask]

    @property
    def operations(self) -> int:
        layout = self.layout
        seen = layout.queries // 2 + 1 if self.scoring.causal else layout.keys
        rows = layout.batch * layout.key_heads * layout.group * layout.queries
        return 2 * rows * seen * (layout.size + layout.value_size)

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(FLOAT32)

    @property
    def most_vectors(self) -> int:
        target = self.machine.target
        return 4 if target.registers >= 32 else 3 if target.has_fused_multiply_add else 2

    @property
    def width(self) -> int:
        """The queries in a block."""
        vectors = divide_up(self.layout.queries * self.layout.group, self.lanes)
        return self.lanes * divide_up(vectors, divide_up(vectors, self.most_vectors))

    @property
    def query_blocks(self) -> int:
        return divide_up(self.layout.queries * self.layout.group, self.width)

    @property
    def pitch(self) -> int:
        """Room for a query, key or value."""
        return round_up(max(self.layout.size, self.layout.value_size), self.lanes)

    def visible(self, offsets: Pointer, sample: Index, position: Index) -> tuple[Vector, Vector]:
        """The first key that a query sees, and the one after its last."""
        code, keys = offsets.code, self.layout.keys
        if not self.scoring.causal:
            return code.index(0), code.index(keys)
        offset = (offsets + sample).load().at_least(-_FARTHEST).at_most(_FARTHEST)
        stop = offset + position + 1
        first = (stop - self.scoring.window).at_least(0) if self.scoring.window else code.index(0)
        return first, stop.at_most(code.index(keys))


def load_floats(pointer: Pointer, lanes: int) -> Vector:
    loaded = pointer.load(lanes)
    return loaded if loaded.is_float else from_float16(loaded)


def widened(vector: Vector, lanes: int) -> Vector:
    """With zeros after it."""
    if vector.lanes == lanes:
        return vector
    return vector.shuffle([min(lane, vector.lanes) for lane in range(lanes)], vector.like(0))


class QueryBlock:
    """One block of queries while a task works on it."""

    def __init__(
        self,
        kernel: AttentionBase,
        pointers: Sequence[Pointer],
        sample: Index,
        head: Index,
        number: Index,
    ) -> None:
        code, layout = pointers[0].code, kernel.layout
        self.code, self.kernel, self.pointers = code, kernel, pointers
        self.sample, self.head = sample, head
        self.lanes, self.width = kernel.lanes, kernel.width
        self.first = code.index(number) * self.width
        self.count = (code.index(layout.queries * layout.group) - self.first).at_most(self.width)
        self._bounds = code.local(INT32, 2 * self.width)
        for query in code.loop(0, self.width):
            start, stop = kernel.visible(pointers[3], sample, (self.first + query) // layout.group)
            (self._bounds + query).store(start.convert(INT32))
            # Lanes past the end see nothing.
            (self._bounds + self.width + query).store(
                (self.count > query).select(stop, 0).convert(INT32)
            )
        self._start = self._bounds.load().convert(INDEX)
        self._stop = (self._bounds + self.width + (self.count - 1)).load().convert(INDEX)

    def offsets(self, strides: Sequence[int]) -> Pointer:
        """A table of where each query's row lies. Those past the end repeat the last."""
        table, group = self.code.local(INDEX, self.width), self.kernel.layout.group
        for query in self.code.loop(0, self.width):
            number = self.first + (self.count - 1).at_most(query)
            place = [self.sample, number % group + self.head * group, number // group]
            (table + query).store(self.code.index(dot(place, strides[:3])))
        return table

    def read(self, source: Pointer, offsets: Pointer, size: int, panel: Pointer) -> None:
        """The queries' rows, as [size][width]."""
        code, lanes = self.code, self.lanes
        for first in code.loop(0, self.width, lanes):
            for start, count in code.strips(size, lanes):
                rows = [source + start + (offsets + first + n).load() for n in range(lanes)]
                columns = transpose_square([widened(row.load(count), lanes) for row in rows])
                for number, column in enumerate(columns[:count]):
                    (panel + first + (start + number) * self.width).store(column)

    def write(
        self, panel: Pointer, factors: Callable[[Index], Vector], size: int, target: Pointer
    ) -> None:
        """The opposite of `read`, into a result, with each query's row times its factor."""
        code, lanes = self.code, self.lanes
        offsets = self.offsets(self.kernel.layout.result_strides(size))
        for first in code.loop(0, self.count, lanes):
            factor = factors(first)
            for start, count in code.strips(size, lanes):
                lines = [panel + first + (start + n % count) * self.width for n in range(lanes)]
                rows = transpose_square([line.load(lanes) * factor for line in lines])
                # Backward, so that the last query overwrites the lanes that repeat its address.
                for number in reversed(range(lanes)):
                    place = target + start + (offsets + first + number).load()
                    place.store(rows[number].first(count))

    def key_blocks(self, keys: Pointer, values: Pointer) -> Iterator[tuple[Index, Vector]]:
        """Copy each block that any query sees into scratch. Gives its first key and its count.

        A block is padded to whole tiles by repeating its last key, which no query sees again.
        """
        code, kernel, layout = self.code, self.kernel, self.kernel.layout
        operands = (
            (self.pointers[1], layout.key_strides, layout.size, keys),
            (self.pointers[2], layout.value_strides, layout.value_size, values),
        )
        for first in code.loop(self._start, self._stop, KEYS):
            count = (self._stop - first).at_most(KEYS)
            for row in code.loop(0, padded(count)):
                place = [self.sample, self.head, (count - 1).at_most(row) + first]
                for source, strides, size, target in operands:
                    start, line = source + dot(place, strides), target + row * kernel.pitch
                    for column in range(0, size, self.lanes):
                        loaded = load_floats(start + column, min(self.lanes, size - column))
                        (line + column).store(loaded)
            yield first, count

    def scores(
        self, queries: Pointer, keys: Pointer, first: Index, count: Vector, scratch: Pointer
    ) -> Iterator[tuple[Index, list[list[Vector]]]]:
        """For each tile of a block of keys: its first row, and its scores by key and vector.

        `scratch` is [KEYS][width]. A tile's part of it is free once the tile has been given.
        """
        code, kernel, lanes, width = self.code, self.kernel, self.lanes, self.width
        strides = kernel.layout.mask_strides
        varies = strides is not None and any(strides[1:3])
        if strides is not None:
            mask, offsets = self.pointers[4] + first * strides[3], self.offsets(strides)
        if strides is not None and varies:
            for query in code.loop(0, width):
                start = mask + (offsets + query).load()
                for key in code.loop(0, count):
                    (scratch + query + key * width).store((start + key * strides[3]).load())
        for row in code.loop(0, padded(count), HEIGHT):
            tile = zero_tile(code, HEIGHT, width // lanes)
            multiply(
                tile,
                keys + row * kernel.pitch,
                (kernel.pitch, 1),
                queries,
                width,
                kernel.layout.size,
            )
            found = []
            for step, totals in enumerate(tile):
                key, scores = code.index(first + row + step).convert(INT32), []
                for column, total in zip(range(0, width, lanes), totals, strict=True):
                    score = total.value * kernel.scoring.scale
                    if varies:
                        score += (scratch + (row + step) * width + column).load(lanes)
                    elif strides is not None:
                        score += (
                            mask + offsets.load() + (count - 1).at_most(row + step) * strides[3]
                        ).load()
                    seen = (self._bounds + width + column).load(lanes) > key
                    if kernel.scoring.window:
                        seen &= (self._bounds + column).load(lanes) <= key
                    scores.append(seen.select(score, -np.inf))
                found.append(scores)
            yield row, found

    def add_mixed(
        self,
        totals: Pointer,
        rows: Pointer,
        size: int,
        shares: Pointer,
        count: Vector,
        shrink: Pointer | None = None,
    ) -> None:
        """totals [size][width] = totals * shrink + the keys' rows times shares [keys][width]."""
        code, lanes, width = self.code, self.lanes, self.width
        for start, height in code.strips(size, HEIGHT):
            tile = zero_tile(code, height, width // lanes)
            multiply(tile, rows + start, (1, self.kernel.pitch), shares, width, padded(count))
            for step, line in enumerate(tile):
                for column, total in zip(range(0, width, lanes), line, strict=True):
                    place = totals + (start + step) * width + column
                    old = place.load(lanes)
                    factor = old.like(1) if shrink is None else (shrink + column).load(lanes)
                    place.store(old.multiply_add(factor, total.value))


def padded(count: Vector) -> Vector:
    return (count + (HEIGHT - 1)) & -HEIGHT


def fill(start: Pointer, count: Index, number: float) -> None:
    """`count` is a multiple of the lanes."""
    lanes = start.code.target.lanes(FLOAT32)
    for position in start.code.loop(0, count, lanes):
        (start + position).store(start.code.literal(number, FLOAT32, lanes))


def zero_tile(code: Function, rows: int, vectors: int) -> list[list[Mutable]]:
    zero = code.literal(0, FLOAT32, code.target.lanes(FLOAT32))
    return [[code.mutable(zero) for _ in range(vectors)] for _ in range(rows)]


def multiply(
    tile: list[list[Mutable]],
    factors: Pointer,
    strides: tuple[int, int],
    panel: Pointer,
    pitch: int,
    depth: Index,
) -> None:
    """tile += factors [rows, depth] times a panel [depth][pitch]. A run-time depth is `padded`."""
    code, lanes = factors.code, tile[0][0].value.lanes
    unroll = HEIGHT if code.target.has_fused_multiply_add else 1
    turns = (
        ((start, unroll) for start in code.loop(0, depth, unroll))
        if isinstance(depth, Vector)
        else code.strips(depth, unroll)
    )
    for start, count in turns:
        lines, numbers = panel + start * pitch, factors + start * strides[1]
        for step in range(count):
            vectors = [
                (lines + (step * pitch + n * lanes)).load(lanes) for n in range(len(tile[0]))
            ]
            for row, totals in enumerate(tile):
                factor = (numbers + (row * strides[0] + step * strides[1])).load(lanes, 0)
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = factor.multiply_add(vector, total.value)


def carve(scratch: Pointer, sizes: Sequence[int]) -> list[Pointer]:
    """Arrays of floats, one after another."""
    return [scratch.retyped(FLOAT32) + sum(sizes[:number]) for number in range(len(sizes))]
