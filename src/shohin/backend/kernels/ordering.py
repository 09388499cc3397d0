"""Kernels in which each element depends on those before it: totals, sorting and suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shohin.backend.codegen import scalar
from shohin.backend.codegen.function import Function
from shohin.backend.codegen.mathematics.floats import any_lane
from shohin.backend.codegen.vector import Index, Pointer, Vector
from shohin.backend.kernels.kernel import Kernel, divide_up, round_up, scaled, share
from shohin.backend.kernels.slices import nest_spans, nest_tasks, strips_in
from shohin.ir.dtypes import BOOL, FLOAT32, INT64
from shohin.ir.extents import surely
from shohin.specs import DType

_CHAINS = 4  # Running totals in flight at once, to cover the latency of an addition.
_DIGITS = 256
_SHORT_ROW = 32  # Up to here, comparing all pairs costs less than a radix sort's tables.


@dataclass(frozen=True)
class CumulativeKernel(Kernel):
    """result[o, n, i] = function(result[o, n - 1, i], x[o, n, i]), for pointers (x, result).

    Elements combine in order, so floats round as NumPy's do. The result may be x. No scratch.
    Tasks share o or i.
    """

    takes_extents = True

    dtype: DType
    function: str
    outer: int
    extent: int
    inner: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return self.dtype, self.dtype

    @property
    def _width(self) -> int:
        return _CHAINS * self.machine.target.lanes(self.dtype)

    @property
    def _loops(self) -> tuple[int, int]:
        return self.outer, divide_up(self.inner, self._width)

    @property
    def tasks(self) -> int:
        cycles = scaled(self.outer * self.extent * (24 + self.inner * self.dtype.itemsize), 1 / 8)
        return nest_tasks(self.machine, cycles, self._loops)

    @property
    def operations(self) -> int:
        return self.outer * (self.extent - 1) * self.inner

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        combine, size = scalar.FUNCTIONS[self.function], self.extent * self.inner
        rows, strips = nest_spans(task, self.tasks, self._loops)
        for row in code.loop(*rows):
            for start, lanes in strips_in(code, strips, self.inner, self._width):
                source, target = (pointer + (row * size + start) for pointer in pointers)
                total = code.mutable(source.load(lanes))
                target.store(total.value)
                for offset in code.loop(self.inner, size, self.inner):
                    total.value = combine(total.value, (source + offset).load(lanes))
                    (target + offset).store(total.value)


@dataclass(frozen=True)
class ArgsortKernel(Kernel):
    """The stable sorting order of each row of x[rows, size], for pointers (x, order).

    Elements become unsigned keys, which a radix sort orders a byte at a time, lowest first. Scratch
    holds one row's positions and two copies of its keys. Tasks share the rows.
    """

    takes_extents = True

    dtype: DType
    descending: bool
    rows: int
    size: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return self.dtype, INT64

    @property
    def tasks(self) -> int:
        return self.machine.task_count(self.rows * self.size * 8 * self.dtype.itemsize, self.rows)

    @property
    def scratch_bytes(self) -> int:
        return self.size * (INT64.itemsize + 2 * self.dtype.itemsize)

    @property
    def _key_type(self) -> DType:
        return np.dtype(f"u{self.dtype.itemsize}")

    def _key(self, x: Vector) -> Vector:
        top = 1 << (8 * self.dtype.itemsize - 1)
        if x.is_float:
            # The two zeros tie, and so do all NaNs.
            bits = x.bitcast(self._key_type)
            key = x.differs(x).select(-1, (x < 0).select(~bits, bits | top))
        else:
            key = x.convert(self._key_type) ^ (top if self.dtype.kind == "i" else 0)
        return ~key if self.descending else key

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        x, order, scratch = pointers
        positions = scratch.retyped(INT64)
        keys = (positions + self.size).retyped(self._key_type)
        for row in code.loop(*share(task, self.tasks, self.rows)):
            source, target = x + row * self.size, order + row * self.size
            for start, lanes in code.strips(self.size, code.target.lanes(self.dtype)):
                (keys + start).store(self._key((source + start).load(lanes)))
            if surely(self.size, _SHORT_ROW):
                self._rank(code, keys, target)
            else:
                self._radix_sort(code, keys, positions, target)

    def _rank(self, code: Function, keys: Pointer, order: Pointer) -> None:
        """An element's place is the number of others that go before it."""
        for position in code.loop(0, self.size):
            key, place = (keys + position).load(), code.mutable(0)
            for earlier in code.loop(0, position):
                place.value += ((keys + earlier).load() <= key).convert(INT64)
            for later in code.loop(position + 1, self.size):
                place.value += ((keys + later).load() < key).convert(INT64)
            (order + place.value).store(position)

    def _radix_sort(self, code: Function, keys: Pointer, spare: Pointer, order: Pointer) -> None:
        passes, spare_keys = self.dtype.itemsize, keys + self.size
        places = code.local(INT64, _DIGITS)
        # The two arrays of positions swap at each pass, and the last pass must write the result.
        source, target = (spare, order) if passes % 2 else (order, spare)
        for byte in range(passes):

            def place_of(key: Vector, byte: int = byte) -> Pointer:
                return places + (key >> 8 * byte).convert(np.uint8).convert(INT64)

            for start, lanes in code.strips(_DIGITS, code.target.lanes(INT64)):
                (places + start).store(code.literal(0, INT64, lanes))
            for position in code.loop(0, self.size):
                counter = place_of((keys + position).load())
                counter.store(counter.load() + 1)
            total = code.mutable(0)
            for digit in code.loop(0, _DIGITS):
                count = (places + digit).load()
                (places + digit).store(total.value)
                total.value += count
            for position in code.loop(0, self.size):
                key = (keys + position).load()
                counter = place_of(key)
                place = counter.load()
                counter.store(place + 1)
                (target + place).store((source + position).load() if byte else position)
                if byte < passes - 1:
                    (spare_keys + place).store(key)
            keys, spare_keys, source, target = spare_keys, keys, target, source


@dataclass(frozen=True)
class SuppressKernel(Kernel):
    """Greedy non-maximum suppression, for pointers (boxes, candidates, overlap, limit, kept).

    Scratch holds the boxes that a row has kept, as a column for each side and one for the area, so
    that a candidate meets a vector of them at a time. Tasks share the rows.
    """

    takes_extents = True

    rows: int
    size: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return FLOAT32, BOOL, FLOAT32, INT64, BOOL

    @property
    def tasks(self) -> int:
        return self.machine.task_count(self.rows * self.size * 20, self.rows)

    @property
    def _lanes(self) -> int:
        return self.machine.target.lanes(FLOAT32)

    @property
    def _column(self) -> int:
        return round_up(self.size, self._lanes)

    @property
    def scratch_bytes(self) -> int:
        return 5 * self._column * FLOAT32.itemsize

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        boxes, candidates, overlap, limit, kept, scratch = pointers
        columns = [scratch.retyped(FLOAT32) + number * self._column for number in range(5)]
        threshold, most = overlap.load(), limit.load()
        for row in code.loop(*share(task, self.tasks, self.rows)):
            count = code.mutable(0)
            for position in code.loop(0, self.size):
                index = row * self.size + position
                keep = code.mutable((candidates + index).load() & (count.value < most))
                with code.when(keep.value):
                    box = [(boxes + (index * 4 + side)).load() for side in range(4)]
                    box.append((box[2] - box[0]) * (box[3] - box[1]))
                    keep.value = ~self._overlaps(box, columns, count.value, threshold)
                    for column, number in zip(columns, box, strict=True):
                        (column + count.value).store(number)
                    count.value += keep.value.convert(INT64)
                (kept + index).store(keep.value)

    def _overlaps(
        self, box: list[Vector], columns: list[Pointer], count: Index, threshold: Vector
    ) -> Vector:
        code, lanes = threshold.code, self._lanes
        box = [number.broadcast(lanes) for number in box]
        start, found = code.mutable(0), code.mutable(code.literal(False, BOOL))
        with code.repeat() as again:
            others = [(column + start.value).load(lanes) for column in columns]
            height, width = (
                scalar.minimum(box[axis + 2], others[axis + 2])
                - scalar.maximum(box[axis], others[axis])
                for axis in range(2)
            )
            shared = height.at_least(0) * width.at_least(0)
            too_near = shared / (box[4] + others[4] - shared) > threshold
            remaining = (count - start.value).at_most(lanes).convert(np.int32)
            found.value = any_lane(too_near & (code.literals(range(lanes), np.int32) < remaining))
            start.value += lanes
            again.value = ~found.value & (start.value < count)
        return found.value
