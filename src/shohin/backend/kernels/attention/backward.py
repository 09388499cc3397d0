"""The gradients of attention, with the scores computed again a block at a time.

After the operands come the cotangent and, for each query, its top score, the inverse of its sum of
powers, and its sum of cotangent times result; both are [batch, queries, heads, ...] and contiguous.
The results are the queries' gradient in that layout, and those of the keys and of the values as
[batch, heads, parts, keys, size]. A task is one part: every `parts`-th block of a head's queries.
"""

from __future__ import annotations

from dataclasses import dataclass

from shohin.backend.codegen.function import Function, unravel
from shohin.backend.codegen.vector import Pointer, Vector
from shohin.backend.kernels.attention.blocks import KEYS, AttentionBase, QueryBlock
from shohin.backend.kernels.attention.tiles import (
    HEIGHT,
    Words,
    carve,
    fill,
    padded,
    power,
    store_tile,
)
from shohin.backend.kernels.kernel import share
from shohin.ir.dtypes import FLOAT32
from shohin.ir.extents import least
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
        return least(self._items, self.machine.threads * 8)

    @property
    def _arrays(self) -> list[int]:
        blocks = [KEYS * self.width] * 3 + [KEYS * self.pitch] * 3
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
                fill(results[-1], layout.keys * size, 0)
            for number in code.loop(part, self.query_blocks, self.parts):
                for block in self.block(pointers, sample, head, number):
                    self._emit_block(block, *results)

    def _emit_block(self, block: QueryBlock, of_keys: Pointer, of_values: Pointer) -> None:
        code, layout, width, scale = block.code, self.layout, block.width, self.scoring.scale
        cotangent, per_query, result, _, _, scratch = block.pointers[-6:]
        arrays = carve(scratch, self._arrays)
        queries, query_rows, cotangents, cotangent_rows, of_queries = arrays[:5]
        shares, of_scores, of_scores_across, keys, keys_across, values, statistics = arrays[5:]
        if self.words.values == 1:
            of_scores_across, keys_across = of_scores, keys
        offsets = block.offsets(layout.query_strides)
        self._read(block, block.pointers[0], offsets, layout.size, (queries, query_rows), scale)
        offsets = block.offsets(layout.result_strides(layout.value_size))
        self._read(block, cotangent, offsets, layout.value_size, (cotangents, cotangent_rows), 1)
        block.read(per_query, block.offsets(layout.result_strides(3)), 3, statistics, Words(1))
        fill(of_queries, layout.size * width, 0)
        for first, count in block.key_blocks():
            block.copy_keys(False, first, count, keys, keys_across)
            block.score(queries, keys, first, count, shares)
            block.copy_keys(True, first, count, along=values)
            for row in code.loop(0, padded(count), HEIGHT):
                tile = block.products(values, row, cotangents, layout.value_size)
                store_tile(tile, of_scores + row * width, width)
            self._through_softmax(block, count, statistics, shares, of_scores, of_scores_across)
            block.add_mixed(of_queries, keys_across, layout.size, of_scores_across, count)
            for target, size, factors, rows in (
                (of_keys, layout.size, of_scores, query_rows),
                (of_values, layout.value_size, shares, cotangent_rows),
            ):
                self._add(target + first * size, size, factors, width, rows, count)
        block.write(of_queries, lambda _: code.literal(scale, FLOAT32), layout.size, result)

    def _read(
        self,
        block: QueryBlock,
        source: Pointer,
        offsets: Pointer,
        size: int,
        targets: tuple[Pointer, Pointer],
        factor: float,
    ) -> None:
        """The block's rows both ways: as [size][width] and as [width][pitch]."""
        block.read(source, offsets, size, targets[0], self.words, factor)
        block.copy(
            lambda n: source + (offsets + n).load(), block.width, size, None, targets[1], factor
        )

    def _through_softmax(
        self,
        block: QueryBlock,
        count: Vector,
        statistics: Pointer,
        scores: Pointer,
        changes: Pointer,
        across: Pointer,
    ) -> None:
        """In place: scores become shares, and the shares' gradients those of the scores."""
        words, lanes, width = self.words, self.lanes, block.width
        for line in block.code.loop(0, padded(count) // words.values):
            for column in block.columns:
                top, inverse, expected = (
                    (statistics + (n * width + column)).load(lanes) for n in range(3)
                )
                found = []
                for row in ((line * words.values + n) * width for n in range(words.values)):
                    part = power((scores + row + column).load(lanes) - top) * inverse
                    found.append(part * ((changes + row + column).load(lanes) - expected))
                    words.store_along(scores + row, column, part)
                    words.store_along(changes + row, column, found[-1])
                if across is not changes:
                    (across + line * width + column).store(words.across(found))

    def _add(
        self, target: Pointer, size: int, factors: Pointer, width: int, rows: Pointer, keys: Vector
    ) -> None:
        """target [keys][size] += factors [keys][width] times rows [width][pitch]."""
        code, lanes = target.code, self.lanes
        for start, span in code.strips(size, lanes * self.most_vectors):
            columns = range(0, span, lanes)
            for key in code.loop(0, keys, HEIGHT):
                operands = factors + key * width, (width, 1), rows + start, self.pitch, width
                for step, totals in enumerate(self.words.multiply(HEIGHT, len(columns), *operands)):
                    with code.when(keys > key + step):
                        line = target + (key + step) * size + start
                        for column, total in zip(columns, totals, strict=True):
                            part = total.value.first(min(lanes, span - column))
                            (line + column).store((line + column).load(part.lanes) + part)
