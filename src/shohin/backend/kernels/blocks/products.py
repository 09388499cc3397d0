"""Products with a packed matrix, forward and backward, and reading its rows.

forward:  result[row, n] = epilogue(sum over k of a[row, k] * matrix[n, k])
backward: result[row, k] = epilogue(sum over n of a[row, n] * matrix[n, k])

`a` is contiguous words, as the arithmetic lays them out, in whole chunks. An item of work is a
strip of columns and a range of rows: it decodes the strip's weights into scratch once, and runs
register tiles over them. Forward, a few rows decode in registers instead, at the speed of memory.
Rows past the end repeat the last one and are not stored. The epilogue may work in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from shohin.backend.codegen.function import Function, Mutable, smaller, unravel
from shohin.backend.codegen.instructions import transpose_square
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.backend.kernels.blocks.arithmetic import Floats, Lines
from shohin.backend.kernels.blocks.packing import CHUNK, VECTORS, Chunk, Packing
from shohin.backend.kernels.branches import either
from shohin.backend.kernels.formula import Epilogue, Formula
from shohin.backend.kernels.kernel import Kernel, divide_up, even_size, share
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.ir.extents import is_free, least, surely
from shohin.specs import DType

_BYTE = np.dtype(np.uint8)
_CACHE_LINE = 64
# One line of each chunk is asked for so many bytes early, which opens the next page. Asking for
# every line made Zen 4 a tenth slower than its own prefetcher.
_AHEAD = 4096
_FEW_ROWS = 2  # For so few, decoding into scratch does not pay.


def _on_demand(lines: Iterator[Sequence[Vector]]) -> Lines:
    """Decoding each line just before its first use keeps few of them in registers."""
    decoded: list[Sequence[Vector]] = []

    def line(number: int) -> Sequence[Vector]:
        decoded.extend(islice(lines, max(number + 1 - len(decoded), 0)))
        return decoded[number]

    return line


@dataclass(frozen=True)
class EncodeKernel(Kernel):
    """Whole chunks of float32, as an arithmetic's words. Pointers: source, destination."""

    takes_extents = True

    arithmetic: Floats
    chunks: int

    @property
    def dtypes(self) -> list[DType]:
        return [FLOAT32, INT32]

    @property
    def tasks(self) -> int:
        return self.machine.task_count(20 * self.chunks, self.chunks)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        source, destination = pointers
        for n in code.loop(*share(task, self.tasks, self.chunks)):
            self.arithmetic.encode(source + n * CHUNK, destination + n * self.arithmetic.words)


@dataclass(frozen=True)
class BlockRowsKernel(Kernel):
    """Reads the rows that one part of a matrix holds, padded to whole units.

    Pointers: indices, counted from its first row; the part; unless it is the first, the rows that
    earlier parts held, which it copies; and the result. Rows of later parts are left undefined.
    """

    takes_extents = True

    packing: Packing
    rows: int
    count: int
    is_first: bool

    @property
    def dtypes(self) -> list[DType]:
        return [INDEX, _BYTE, *[FLOAT32] * (2 - self.is_first)]

    @property
    def tasks(self) -> int:
        return self.machine.task_count(2 * self.count * self.packing.depth, self.count)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        (indices, matrix, *earlier, result), packing = pointers, self.packing
        for number in code.loop(*share(task, self.tasks, self.count)):
            row, first = (indices + number).load(), number * packing.depth
            with code.when(row.within(self.rows)):
                panel = matrix + row // packing.width * packing.panel_bytes
                for chunk in code.loop(0, packing.depth // CHUNK):
                    values = Chunk(packing, panel, chunk, row % packing.width, 1).floats()
                    start = result + first + chunk * CHUNK
                    for position, value in enumerate(values):
                        (start + position).store(value)
            for source in earlier:
                with code.when(row < 0):
                    for column in code.loop(first, first + packing.depth, packing.lanes):
                        (result + column).store((source + column).load(packing.lanes))


@dataclass(frozen=True)
class _Product(Kernel):
    """Pointers: a, the matrix, then the epilogue's."""

    takes_extents = True

    packing: Packing
    arithmetic: Floats
    rows: int
    chunks: int  # Along the sum.
    columns: int
    epilogue: Formula

    @property
    def _strip(self) -> int:
        """The columns of an item."""
        raise NotImplementedError

    def _decode(self, code: Function, matrix: Pointer, strip: Index, scratch: Pointer) -> None:
        """Fill scratch as [panels of the strip][chunks][lines][width]."""
        raise NotImplementedError

    @property
    def dtypes(self) -> list[DType]:
        return [INT32, _BYTE, *self.epilogue.dtypes]

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.chunks * CHUNK * self.columns

    @property
    def scratch_bytes(self) -> int:
        return 4 * self.chunks * self.arithmetic.lines * self._strip

    @property
    def _strips(self) -> int:
        return divide_up(self.columns, self._strip)

    @property
    def _bands(self) -> int:
        """Rows are shared out only where strips are too few, as each band decodes again."""
        wanted = divide_up(4 * self.machine.threads - 3, self._strips)
        return least(wanted, divide_up(self.rows, 32))

    @property
    def tasks(self) -> int:
        vectors = self.chunks * self.arithmetic.lines * self.columns // self.packing.lanes
        return self.machine.task_count(vectors * (self.rows + 4), self._strips * self._bands)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        a, matrix, *rest, scratch = pointers
        epilogue = Epilogue(code, self.epilogue, rest, self.rows, self.columns)
        scratch, width = scratch.retyped(INT32), self.packing.width
        height = self.arithmetic.height
        height = height if is_free(self.rows) else even_size(self.rows, height)
        band = divide_up(self.rows, height * self._bands) * height
        for item in code.loop(*share(task, self.tasks, self._strips * self._bands)):
            strip, number = unravel(item, (self._strips, self._bands))
            first = number * band
            self._decode(code, matrix, strip, scratch)
            for row in code.loop(first, smaller(first + band, self.rows), height):
                rows = [self._row(a, smaller(row + n, self.rows - 1)) for n in range(height)]
                for panel in code.loop(0, self._strip // width):
                    lines = scratch + panel * (self.chunks * self.arithmetic.lines * width)
                    totals = self._totals(code, height)
                    self._multiply(code, totals, rows, lines)
                    self._finish(epilogue, totals, row, strip * self._strip + panel * width)

    def _row(self, a: Pointer, row: Index) -> Pointer:
        return a + row * (self.chunks * self.arithmetic.words)

    def _totals(self, code: Function, height: int) -> list[list[Mutable]]:
        zero = code.literal(0, FLOAT32, self.packing.lanes)
        return [[code.mutable(zero) for _ in range(VECTORS)] for _ in range(height)]

    def _multiply(
        self, code: Function, totals: list[list[Mutable]], rows: Sequence[Pointer], lines: Pointer
    ) -> None:
        arithmetic, lanes, width = self.arithmetic, self.packing.lanes, self.packing.width
        count, words = arithmetic.lines // arithmetic.turns, arithmetic.words // arithmetic.turns
        for turn in code.loop(0, self.chunks * arithmetic.turns):
            start, offset = lines + turn * (count * width), turn * words

            def load(line: int, start: Pointer = start) -> list[Vector]:
                return [(start + (line * width + n * lanes)).load(lanes) for n in range(VECTORS)]

            arithmetic.multiply(totals, [row + offset for row in rows], load, count)

    def _finish(
        self, epilogue: Epilogue, totals: list[list[Mutable]], row: Index, column: Index
    ) -> None:
        code, lanes, width = epilogue.code, self.packing.lanes, self.packing.width
        spilled = code.local(FLOAT32, len(totals) * width)
        for number, total in enumerate(each for vectors in totals for each in vectors):
            (spilled + number * lanes).store(total.value)
        whole, tail = self.columns // width * width, self.columns % width
        for turn in code.loop(0, smaller(self.rows - row, len(totals))):
            places = epilogue.at(row + turn, column)
            for count, present in (
                (width, code.index(column) < whole),
                (tail, code.index(column).equals(whole)),
            ):
                if 0 < count <= self.columns:
                    with code.when(self.columns % self._strip == 0 or present):
                        for start in range(0, count, lanes):
                            value = (spilled + turn * width + start).load(min(lanes, count - start))
                            epilogue.finish(places, value, start)


@dataclass(frozen=True)
class BlockMatmulKernel(_Product):
    @property
    def _strip(self) -> int:
        return self.packing.width

    @property
    def scratch_bytes(self) -> int:
        return 0 if surely(self.rows, _FEW_ROWS) else super().scratch_bytes

    def _each_chunk(
        self, code: Function, matrix: Pointer, strip: Index
    ) -> Iterator[tuple[Index, Iterator[tuple[Vector, ...]]]]:
        """Each chunk's number and its decoded lines."""
        packing = self.packing
        panel, size = matrix + strip * packing.panel_bytes, packing.panel_bytes // self.chunks
        for number in code.loop(0, self.chunks):
            (panel + _AHEAD + number * size).prefetch()
            starts = range(0, packing.width, packing.lanes)
            chunks = [Chunk(packing, panel, number, start, packing.lanes) for start in starts]
            yield number, zip(*map(self.arithmetic.decode, chunks), strict=True)

    def _decode(self, code: Function, matrix: Pointer, strip: Index, scratch: Pointer) -> None:
        for number, lines in self._each_chunk(code, matrix, strip):
            start = scratch + number * (self.arithmetic.lines * self.packing.width)
            for place, vector in enumerate(each for line in lines for each in line):
                (start + place * self.packing.lanes).store(vector)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        for is_few in either(code, self.rows, _FEW_ROWS):
            if is_few:
                self._emit_few(code, pointers, task)
            else:
                super().emit(code, pointers, task)

    def _emit_few(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        (a, matrix, *rest), arithmetic = pointers[: len(self.dtypes)], self.arithmetic
        epilogue = Epilogue(code, self.epilogue, rest, self.rows, self.columns)
        for strip in code.loop(*share(task, self.tasks, self._strips)):
            for row in code.loop(0, self.rows):
                totals = self._totals(code, 1)
                for number, lines in self._each_chunk(code, matrix, strip):
                    words = self._row(a, row) + number * arithmetic.words
                    arithmetic.multiply(totals, [words], _on_demand(lines), arithmetic.lines)
                self._finish(epilogue, totals, row, strip * self._strip)


@dataclass(frozen=True)
class BlockMatmulBackwardKernel(_Product):
    """A strip is one chunk of the matrix's depth, transposed in registers as it is decoded."""

    panels: int  # That the matrix has here. The sum may be longer, by less than a chunk.

    @property
    def _strip(self) -> int:
        return CHUNK

    def _decode(self, code: Function, matrix: Pointer, strip: Index, scratch: Pointer) -> None:
        packing, arithmetic = self.packing, self.arithmetic
        lanes, width, size = (
            packing.lanes,
            packing.width,
            packing.unit_bytes * CHUNK // packing.unit,
        )
        values = code.local(FLOAT32, CHUNK * lanes)
        for number in code.loop(0, self.chunks * CHUNK // lanes):
            # Past the end any finite weights will do, as they meet zeros.
            panel = matrix + smaller(number // VECTORS, self.panels - 1) * packing.panel_bytes
            later = panel + 2 * packing.panel_bytes + strip * size
            for line in range(0, size, _CACHE_LINE):
                (later + line).prefetch()
            chunk = Chunk(packing, panel, strip, number % VECTORS * lanes, lanes)
            for position, vector in enumerate(chunk.floats()):
                (values + position * lanes).store(vector)
            first = scratch + number * (lanes * arithmetic.lines // CHUNK * width)
            for square in code.loop(0, CHUNK // lanes):
                start = values + square * (lanes * lanes)
                rows = transpose_square([(start + n * lanes).load(lanes) for n in range(lanes)])
                place = square // VECTORS * (self.chunks * arithmetic.lines * width)
                target = first + place + square % VECTORS * lanes
                for line, vector in enumerate(arithmetic.combine(iter(rows))):
                    (target + line * width).store(vector)
