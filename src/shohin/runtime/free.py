"""Running a program whose extents are free: its tables are laid out again for each new shape."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence

import numpy as np

from shohin.errors import MemoryBudgetError
from shohin.runtime import abi, limits, sheet
from shohin.runtime.program import ARENA, Program, Step
from shohin.runtime.workspace import Executable, Workspace
from shohin.specs import DType, Shape, dtype_named

_Filler = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 4)


class Unsuited(Exception):
    """The data gave a size that this program is not for. `symbols` are those found so far."""

    def __init__(self, symbols: Sequence[int]) -> None:
        self.symbols = tuple(symbols)


class FreeExecutable(Executable):
    """Call `lay_out`, and then use it as any other. `outputs` are right only after the run."""

    def __init__(self, program: Program, workspace: Workspace) -> None:
        assert program.sizing is not None
        self._sizing = sizing = program.sizing
        super().__init__(program, workspace)
        self._cells = np.array(sizing.sheet.cells, np.int64)
        self._rows = np.array(sizing.sheet.rows, np.int64).reshape(-1, sheet.ROW_WORDS)
        self._fill = _Filler(self._code.address + program.code.entries[sizing.filler])
        self._filling = self._rows.ctypes.data, self._cells.ctypes.data, len(self._rows), 0
        steps = program.steps
        self._amounts = np.array([step.amount for step in steps])
        self._operations = np.array([step.operations for step in steps])
        self.pauses = {
            number: step.arguments[0]
            for number, step in enumerate(steps)
            if step.kind == abi.END and step.arguments
        }
        self._needed = 0
        self._ports = [
            (port.shape, dtype_named(port.dtype), port.offset)
            for port in (*program.inputs, *program.outputs)
        ]
        self._regions_of, self._cells_of = map(np.ascontiguousarray, self._arguments.T)

    def lay_out(self, symbols: tuple[int, ...]) -> None:
        """For these values of the inputs' free dimensions, which must meet the conditions."""
        if symbols != self.symbols:
            self._lay_out(symbols, 0)

    def _lay_out(self, symbols: tuple[int, ...], kept: int) -> None:
        sizing, cells, workspace = self._sizing, self._cells, self._workspace
        self.symbols = None
        cells[: sizing.symbols] = (*symbols, *[1] * (sizing.symbols - len(symbols)))
        self._fill(*self._filling)
        stage = min(len(symbols) - sizing.symbols + len(self.pauses), len(sizing.arenas) - 1)
        self._needed = needed = int(cells[sizing.arenas[stage]])
        if needed > workspace.arena.size:
            limits.require(needed + self._port_bytes(len(symbols)), "the model")
            try:
                # Pages cost nothing until they are used, and a growing input finds them there.
                workspace.reserve(needed + needed // 4, kept)
            except MemoryBudgetError:
                workspace.reserve(needed, kept)
        if len(symbols) == sizing.symbols:
            workspace.use(needed)
        self._steps[:, abi.STEP_COUNT] = cells[self._amounts]
        self._limit_stride(max(needed, int(cells[self._operations].max())))
        self.symbols = symbols
        self.bind()

    def _port_bytes(self, known: int) -> int:
        """The caller holds a copy of each."""
        sizes = (
            math.prod(map(self._cells.item, shape)) * dtype.itemsize
            for shape, dtype, _ in self._known_ports(known)
        )
        return sum(sizes)

    def _known_ports(self, symbols: int) -> list[tuple[Shape, DType, int]]:
        return self._ports[: None if symbols == self._sizing.symbols else len(self.program.inputs)]

    def bind(self) -> None:
        if self.symbols is None:
            return
        arena, cells = self._workspace.arena, self._cells
        self._bases[ARENA] = arena.address
        np.add(self._bases.take(self._regions_of), cells.take(self._cells_of), self._addresses)
        whole, cell, count = np.asarray(arena), cells.item, len(self.program.inputs)
        arrays = [
            np.ndarray(tuple(map(cell, shape)), dtype, whole, cell(offset))
            for shape, dtype, offset in self._known_ports(len(self.symbols))
        ]
        self.inputs, self.outputs = arrays[:count], arrays[count:]

    def _checked(self, reached: int) -> int:
        """At a pause, take the size that the program has just computed, and lay out the rest."""
        while reached in self.pauses:
            assert self.symbols is not None
            region, cell = self.pauses[reached]
            address = int(self._bases[region] + self._cells[cell])
            symbols = (*self.symbols, ctypes.c_int64.from_address(address).value)
            if abs(symbols[-1]) >= sheet.LARGEST or not self._sizing.conditions.hold(symbols):
                raise Unsuited(symbols)
            self._lay_out(symbols, self._needed)
            reached += 1
        return super()._checked(reached)

    def _operations_of(self, step: Step) -> int:
        return int(self._cells[step.operations])
