"""Kernels that read and write paged variables, which live in files.

The first pointer is to the pager's table. A paged operand's pointer is no address, but its file
and its offset there. A call that moves fewer bytes than it should sets the pager's flag.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.backend.kernels import layout
from shohin.backend.kernels.formula import Formula, Operand
from shohin.backend.kernels.kernel import Kernel, divide_up, share
from shohin.backend.kernels.map import MapKernel
from shohin.runtime import abi
from shohin.specs import DType

_BYTE = np.dtype(np.uint8)
_TRANSFER_BYTES = 1 << 18  # Of one system call, whose own cost is then a tenth of the copy's.
_CHUNK = 1 << 15  # Elements. Four operands of so many stay in the second-level cache.
_CYCLES_PER_BYTE = 0.5


def _move(pager: Pointer, slot: int, place: Pointer, memory: Pointer, size: int) -> None:
    code = pager.code
    where = code.value(f"ptrtoint {place} to i64", INDEX)
    file, offset = where >> abi.OFFSET_BITS, where & (1 << abi.OFFSET_BITS) - 1
    function = (pager + slot).load_pointer(INDEX).text
    moved = code.value(f"call i64 {function}({file}, {memory}, i64 {size}, {offset})", INDEX)
    with code.when(moved.differs(size)):
        (pager + abi.PAGER_FAILED).store(1)


def _chunks(
    code: Function, task: Vector, tasks: int, extent: int, size: int
) -> Iterator[tuple[Index, int]]:
    for number in code.loop(*share(task, tasks, divide_up(extent, size))):
        yield from code.chunk(number, extent, size)


@dataclass(frozen=True)
class TransferKernel(Kernel):
    """Copies `size` bytes from a file into memory, or back. Its pointers are the pager, the place
    in the file and the memory. No scratch. Tasks are ranges of bytes."""

    size: int
    writes: bool

    @property
    def dtypes(self) -> list[DType]:
        return [INDEX, _BYTE, _BYTE]

    @property
    def tasks(self) -> int:
        # Writes to one file take turns in the system, so threads would only wait.
        most = 1 if self.writes else divide_up(self.size, _TRANSFER_BYTES)
        return self.machine.task_count(self.size * _CYCLES_PER_BYTE, most)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        pager, place, memory = pointers
        slot = abi.PAGER_WRITE if self.writes else abi.PAGER_READ
        for start, size in _chunks(code, task, self.tasks, self.size, _TRANSFER_BYTES):
            _move(pager, slot, place + start, memory + start, size)


def can_stream(kernel: MapKernel) -> bool:
    """Whether each operand is contiguous or one repeated element."""
    plain = ((), ((kernel.size, 0),), ((kernel.size, 1),))
    return all(each.runs in plain and each.counts_from is None for each in kernel.formula.operands)


@dataclass(frozen=True)
class StreamKernel(Kernel):
    """A map whose paged operands pass through scratch, a chunk at a time, and so take no room.

    Its pointers are the pager and then the formula's. `slots` gives each operand's place in
    scratch, or None if it is in memory. Tasks are ranges of chunks.
    """

    size: int
    formula: Formula
    slots: tuple[int | None, ...]

    @property
    def dtypes(self) -> list[DType]:
        return [INDEX, *self.formula.dtypes]

    @property
    def tasks(self) -> int:
        cycles = self.size * 4 * len(self.slots) * _CYCLES_PER_BYTE
        return self.machine.task_count(cycles, divide_up(self.size, _CHUNK))

    @property
    def _slot_bytes(self) -> int:
        return min(self.size, _CHUNK) * max(dtype.itemsize for dtype in self.formula.dtypes)

    @property
    def scratch_bytes(self) -> int:
        return len(set(self.slots) - {None}) * self._slot_bytes

    def _shortened(self, size: int) -> MapKernel:
        def cut(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
            return tuple(
                replace(each, runs=layout.coalesce((size, stride) for _, stride in each.runs))
                for each in operands
            )

        formula = replace(
            self.formula, loads=cut(self.formula.loads), stores=cut(self.formula.stores)
        )
        return MapKernel(replace(self.machine, threads=1), size, formula)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        pager, *given, scratch = pointers
        operands = self.formula.operands
        for start, size in _chunks(code, task, self.tasks, self.size, _CHUNK):
            inner: list[Pointer] = []
            writes = []
            for operand, pointer, slot in zip(operands, given, self.slots, strict=True):
                place = pointer + start if operand.runs == ((self.size, 1),) else pointer
                if slot is None:
                    inner.append(place)
                    continue
                inner.append((scratch + slot * self._slot_bytes).retyped(pointer.dtype))
                move = place, inner[-1], size * operand.dtype.itemsize
                if len(inner) <= len(self.formula.loads):
                    _move(pager, abi.PAGER_READ, *move)
                else:
                    writes.append(move)
            self._shortened(size).emit(code, inner, task)
            for move in writes:
                _move(pager, abi.PAGER_WRITE, *move)
