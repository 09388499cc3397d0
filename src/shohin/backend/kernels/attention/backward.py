"""The gradients of attention, with the scores computed again a block at a time.

After the operands come the cotangent and, for each query, its top score, the inverse of its sum of
powers, and its sum of cotangent times result; both are [batch, queries, heads, ...] and contiguous.
The results are the queries' gradient in that layout, and those of the keys and of the values as
[batch, heads, parts, keys, size]. A task is one part: every `parts`-th block of a head's queries.
"""

from __future__ import annotations

from dataclasses import dataclass

from shohin.backend.codegen.function import Function, unravel
from shohin.backend.codegen.mathematics.exponential import exp
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.attention.blocks import (
    HEIGHT,
    KEYS,
    AttentionBase,
    QueryBlock,
    carve,
    fill,
    multiply,
    padded,
    widened,
    zero_tile,
)
from shohin.backend.kernels.kernel import divide_up, share
from shohin.ir.dtypes import FLOAT32
from shohin.specs import DType


@dataclass(frozen=True)
class AttentionGradientKernel(AttentionBase):
    parts: int

    @property
    def dtypes(self) -> list[DType]:
        return [*self._operand_types, *[FLOAT32] * 5]

    @property
    def operations(self) -> int:
        return super().operations * 5 // 2

    @property
    def _items(self) -> int:
        return self.layout.batch * self.layout.key_heads * self.parts

    @property
    def tasks(self) -> int:
        return min(self._items, self.machine.threads * 8)

    @property
    def _arrays(self) -> list[int]:
        blocks = [KEYS * self.width] * 2 + [KEYS * self.pitch] * 2
        return [*[self.pitch * self.width] * 5, *blocks, 3 * self.width]

    @property
    def scratch_bytes(self) -> int:
        return 4 * sum(self._arrays)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        layout = self.layout
        for item in code.loop(*share(task, self.tasks, self._items)):
            sample, head, part = unravel(item, (layout.batch, layout.key_heads, self.parts))
            results = []
            for result, size in zip(pointers[-3:-1], (layout.size, layout.value_size), strict=True):
                results.append(result + item * (layout.keys * size))
                for start, lanes in code.strips(layout.keys * size, self.lanes):
                    (results[-1] + start).store(code.literal(0, FLOAT32, lanes))
            for number in code.loop(part, self.query_blocks, self.parts):
                self._emit_block(QueryBlock(self, pointers, sample, head, number), *results)

    def _emit_block(self, block: QueryBlock, of_keys: Pointer, of_values: Pointer) -> None:
        code, layout, lanes, width = block.code, self.layout, self.lanes, self.width
        cotangent, per_query, result, _, _, scratch = block.pointers[-6:]
        arrays = carve(scratch, self._arrays)
        queries, query_rows, cotangents, cotangent_rows, of_queries = arrays[:5]
        shares, of_scores, keys, values, statistics = arrays[5:]
        self._read(block, block.pointers[0], layout.query_strides, layout.size, queries, query_rows)
        strides = layout.result_strides(layout.value_size)
        self._read(block, cotangent, strides, layout.value_size, cotangents, cotangent_rows)
        block.read(per_query, block.offsets(layout.result_strides(3)), 3, statistics)
        fill(of_queries, layout.size * width, 0)
        for first, count in block.key_blocks(keys, values):
            for row, scores in block.scores(queries, keys, first, count, shares):
                for step, line in enumerate(scores):
                    for number, score in enumerate(line):
                        (shares + (row + step) * width + number * lanes).store(score)
            for row in code.loop(0, padded(count), HEIGHT):
                tile = zero_tile(code, HEIGHT, width // lanes)
                multiply(
                    tile,
                    values + row * self.pitch,
                    (self.pitch, 1),
                    cotangents,
                    width,
                    layout.value_size,
                )
                for step, totals in enumerate(tile):
                    for number, total in enumerate(totals):
                        (of_scores + (row + step) * width + number * lanes).store(total.value)
            for row in code.loop(0, padded(count)):
                for column in range(0, width, lanes):
                    top, inverse, expected = (
                        (statistics + (n * width + column)).load(lanes) for n in range(3)
                    )
                    place = row * width + column
                    part = exp((shares + place).load(lanes) - top) * inverse
                    (shares + place).store(part)
                    change = ((of_scores + place).load(lanes) - expected) * self.scoring.scale
                    (of_scores + place).store(part * change)
            block.add_mixed(of_queries, keys, layout.size, of_scores, count)
            self._add(of_keys + first * layout.size, layout.size, of_scores, query_rows, count)
            start = of_values + first * layout.value_size
            self._add(start, layout.value_size, shares, cotangent_rows, count)
        block.write(of_queries, lambda _: code.literal(1, FLOAT32), layout.size, result)

    def _read(
        self,
        block: QueryBlock,
        source: Pointer,
        strides: tuple[int, ...],
        size: int,
        panel: Pointer,
        rows: Pointer,
    ) -> None:
        """The block's rows both ways: as [size][width] and as [width][pitch]."""
        offsets = block.offsets(strides)
        block.read(source, offsets, size, panel)
        for query in block.code.loop(0, self.width):
            row = source + (offsets + query).load()
            for column, lanes in block.code.strips(size, self.lanes):
                loaded = widened((row + column).load(lanes), self.lanes)
                (rows + query * self.pitch + column).store(loaded)

    def _add(
        self, target: Pointer, size: int, factors: Pointer, rows: Pointer, keys: Vector
    ) -> None:
        """target [keys][size] += factors [keys][width] times rows [width][pitch]."""
        code, lanes = target.code, self.lanes
        for start, span in code.strips(size, lanes * self.most_vectors):
            for key in code.loop(0, keys, HEIGHT):
                tile = zero_tile(code, HEIGHT, divide_up(span, lanes))
                multiply(
                    tile,
                    factors + key * self.width,
                    (self.width, 1),
                    rows + start,
                    self.pitch,
                    self.width,
                )
                for step, totals in enumerate(tile):
                    number: Index = key + step
                    with code.when(keys > number):
                        for column, total in zip(range(0, span, lanes), totals, strict=True):
                            place, n = (
                                target + number * size + start + column,
                                min(lanes, span - column),
                            )
                            place.store(place.load(n) + total.value.first(n))
