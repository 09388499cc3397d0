"""A block of queries against a block of keys: what the forward and backward kernels share.

Queries lie across the lanes, so the softmax needs no sums across a vector, and keys and values are
read as rows, whatever their strides. The heads that share a key's head count as more queries:
number n is head n % group at position n // group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.backend.codegen.function import dot
from shohin.backend.codegen.instructions import transpose_square
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.backend.kernels.attention.tiles import HEIGHT, Tile, Words, load_padded, padded
from shohin.backend.kernels.kernel import Kernel, divide_up, round_up
from shohin.ir.attention import Scoring
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.ir.extents import is_free
from shohin.specs import DType

KEYS = 64  # In a block. With as many queries, the scores take half of a first-level cache.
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
    """Its first pointers: queries, keys, values, bounds, and the mask if there is one."""

    takes_extents = True

    scoring: Scoring
    layout: Layout
    words: Words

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
    def _vectors(self) -> int:
        return divide_up(self.layout.queries * self.layout.group, self.lanes)

    @property
    def width(self) -> int:
        """The queries in a block. Those that are left over go a vector at a time."""
        if is_free(self._vectors):
            return self.lanes * self.most_vectors
        choices = self.most_vectors, max(self.most_vectors - 1, 2)
        return self.lanes * min(choices, key=lambda count: self._vectors % count)

    @property
    def query_blocks(self) -> int:
        return sum(divmod(self._vectors, self.width // self.lanes))

    def block(
        self, pointers: Sequence[Pointer], sample: Index, head: Index, number: Index
    ) -> Iterator[QueryBlock]:
        """Yields once for each width that the block may have, inside a branch for that."""
        code = pointers[0].code
        wide, narrow = divmod(self._vectors, self.width // self.lanes)
        if wide != 0:
            with code.when(narrow == 0 or code.index(number) < wide):
                yield QueryBlock(self, pointers, sample, head, number * self.width, self.width)
        if narrow != 0:
            with code.when(wide == 0 or code.index(number) >= wide):
                first = (number - wide) * self.lanes + wide * self.width
                yield QueryBlock(self, pointers, sample, head, first, self.lanes)

    @property
    def pitch(self) -> int:
        """Room for a query, key or value."""
        return round_up(max(self.layout.size, self.layout.value_size), self.lanes)

    def visible(self, bounds: Pointer, sample: Index, position: Index) -> tuple[Vector, Vector]:
        """The first key that a query sees, and the one after its last."""
        code, keys = bounds.code, self.layout.keys
        if not self.scoring.causal:
            return code.index(0), code.index(keys)
        offset, count = ((bounds + 2 * sample + n).load().at_least(-_FARTHEST) for n in (0, 1))
        offset = offset.at_most(_FARTHEST)
        stop = offset + position + 1
        first = (stop - self.scoring.window).at_least(0) if self.scoring.window else code.index(0)
        return first, stop.at_most(count.at_most(keys))


class QueryBlock:
    """One block of queries while a task works on it."""

    def __init__(
        self,
        kernel: AttentionBase,
        pointers: Sequence[Pointer],
        sample: Index,
        head: Index,
        first: Index,
        width: int,
    ) -> None:
        code, layout = pointers[0].code, kernel.layout
        self.code, self.kernel, self.pointers = code, kernel, pointers
        self.sample, self.head = sample, head
        self.lanes, self.width, self.first = kernel.lanes, width, code.index(first)
        self.columns = range(0, width, self.lanes)
        self.count = (code.index(layout.queries * layout.group) - self.first).at_most(self.width)
        self._bounds = code.local(INT32, 2 * self.width)
        for query in code.loop(0, self.width):
            start, stop = kernel.visible(pointers[3], sample, (self.first + query) // layout.group)
            (self._bounds + query).store(start.convert(INT32))
            # Lanes past the end see nothing.
            (self._bounds + self.width + query).store(
                (self.count > query).select(stop, 0).convert(INT32)
            )
        if layout.mask_strides is not None:
            self._mask_rows = self.offsets(layout.mask_strides)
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

    def read(
        self,
        source: Pointer,
        offsets: Pointer,
        size: int,
        panel: Pointer,
        words: Words,
        factor: float = 1,
    ) -> None:
        """The queries' rows, times a factor, as [size][width]."""
        code, lanes, step = self.code, self.lanes, words.values
        for first in code.loop(0, self.width, lanes):
            for start, count in code.strips(size, lanes):
                rows = [source + start + (offsets + first + n).load() for n in range(lanes)]
                columns = transpose_square([load_padded(row, count) for row in rows])
                columns = columns if factor == 1 else [each * factor for each in columns]
                target = panel + first + start // step * self.width
                for line, number in enumerate(range(0, count, step)):
                    (target + line * self.width).store(
                        words.across(columns[number : number + step])
                    )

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

    def key_blocks(self) -> Iterator[tuple[Index, Vector]]:
        """The first key and the count of each block that any query sees."""
        for first in self.code.loop(self._start, self._stop, KEYS):
            yield first, (self._stop - first).at_most(KEYS)

    def copy_keys(
        self,
        of_values: bool,
        first: Index,
        count: Vector,
        along: Pointer | None = None,
        across: Pointer | None = None,
    ) -> None:
        """It is padded to whole tiles by repeating the last key, which no query sees again."""
        layout = self.kernel.layout
        strides = layout.value_strides if of_values else layout.key_strides
        start = self.pointers[1 + of_values] + dot([self.sample, self.head, first], strides)

        def row(number: Index) -> Pointer:
            return start + (count - 1).at_most(number) * strides[2]

        self.copy(
            row, padded(count), layout.value_size if of_values else layout.size, along, across
        )

    def copy(
        self,
        row: Callable[[Index], Pointer],
        count: Index,
        size: int,
        along: Pointer | None = None,
        across: Pointer | None = None,
        factor: float = 1,
    ) -> None:
        """Rows into scratch, a pitch apart, as words in either direction or in both."""
        words, pitch = self.kernel.words, self.kernel.pitch
        for line in self.code.loop(0, count // words.values):
            numbers = [line * words.values + step for step in range(words.values)]
            rows = list(map(row, numbers))
            for column in range(0, size, self.lanes):
                vectors = [load_padded(each + column, size - column) for each in rows]
                vectors = vectors if factor == 1 else [each * factor for each in vectors]
                if across is not None:
                    (across + line * pitch + column).store(words.across(vectors))
                if along is not None and along is not across:
                    for number, vector in zip(numbers, vectors, strict=True):
                        words.store_along(along + number * pitch, column, vector)

    def products(self, rows: Pointer, first: Index, panel: Pointer, size: int) -> Tile:
        """A tile of keys or values, stored along, times the queries' panel."""
        pitch, vectors = self.kernel.pitch, len(self.columns)
        factors = rows + first * pitch
        return self.kernel.words.multiply(
            HEIGHT, vectors, factors, (pitch, 1), panel, self.width, size
        )

    def _read_mask(self, mask: Pointer, stride: int, count: Vector, target: Pointer) -> None:
        """A mask that differs from query to query, as [keys][width]."""
        code, lanes = self.code, self.lanes
        whole = count & -lanes if stride == 1 else 0
        if stride == 1:
            for key in code.loop(0, whole, lanes):
                self.read(mask + key, self._mask_rows, lanes, target + key * self.width, Words(1))
        for query in code.loop(0, self.width):
            start = mask + (self._mask_rows + query).load()
            for key in code.loop(whole, count):
                (target + query + key * self.width).store((start + key * stride).load())

    def score(
        self, queries: Pointer, keys: Pointer, first: Index, count: Vector, scores: Pointer
    ) -> list[Vector]:
        """Fill `scores` [keys][width] for a block of keys. Gives the queries' highest."""
        code, kernel, lanes, width = self.code, self.kernel, self.lanes, self.width
        strides = kernel.layout.mask_strides
        varies = strides is not None and strides[1:3] != (0, 0)
        if strides is not None and varies:
            self._read_mask(self.pointers[4] + first * strides[3], strides[3], count, scores)
        tops = [code.mutable(code.literal(-np.inf, FLOAT32, lanes)) for _ in self.columns]
        for row in code.loop(0, padded(count), HEIGHT):
            for step, totals in enumerate(self.products(keys, row, queries, kernel.layout.size)):
                key, line = (
                    code.index(first + row + step).convert(INT32),
                    scores + (row + step) * width,
                )
                if strides is not None and not varies:
                    place = ((count - 1).at_most(row + step) + first) * strides[3]
                    added = (self.pointers[4] + self._mask_rows.load() + place).load()
                for column, total, top in zip(self.columns, totals, tops, strict=True):
                    score = total.value
                    if strides is not None:
                        score += (line + column).load(lanes) if varies else added
                    seen = (self._bounds + width + column).load(lanes) > key
                    if kernel.scoring.window:
                        seen &= (self._bounds + column).load(lanes) <= key
                    score = seen.select(score, -np.inf)
                    (line + column).store(score)
                    top.value = top.value.at_least(score)
        return [top.value for top in tops]

    def add_mixed(
        self,
        totals: Pointer,
        rows: Pointer,
        size: int,
        shares: Pointer,
        count: Vector,
        shrink: Pointer | None = None,
    ) -> None:
        """totals [size][width] = totals * shrink + the keys' rows times shares, both across."""
        lanes, width, strides = self.lanes, self.width, (1, self.kernel.pitch)
        for start, height in self.code.strips(size, HEIGHT):
            operands = rows + start, strides, shares, width, padded(count)
            tile = self.kernel.words.multiply(height, len(self.columns), *operands)
            for step, line in enumerate(tile):
                for column, total in zip(self.columns, line, strict=True):
                    place = totals + (start + step) * width + column
                    old = place.load(lanes)
                    if shrink is None:
                        place.store(old + total.value)
                    else:
                        place.store(old.multiply_add((shrink + column).load(lanes), total.value))
