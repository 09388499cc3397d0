"""What one caller runs programs in: an arena, variables and threads."""

from __future__ import annotations

import ctypes
import os
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shohin.errors import InputError
from shohin.runtime import abi, memory
from shohin.runtime.memory import Pages
from shohin.runtime.pool import Pool
from shohin.runtime.program import ARENA, Port, Program, Role, Step
from shohin.specs import Array, dtype_named

# Its four arguments are made beforehand: converting them would double the cost of a call.
_Driver = ctypes.CFUNCTYPE(ctypes.c_int64)
# A long loop returns to Python after this many steps, or operations, so that Ctrl-C can end it.
_STEPS_PER_CALL, _OPERATIONS_PER_CALL = 1 << 16, 1 << 31
_KEPT_BYTES = 64 << 20  # Fewer are not worth the time that it takes to map them again.
_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()


@dataclass(frozen=True)
class StepTime:
    """One kernel's share of a call."""

    kernel: str
    origins: tuple[str, ...]  # The model's nodes that it computes.
    seconds: float
    operations: int  # Multiplications and additions, as the plainest algorithm would count them.
    factors: str = "float32"  # The type that it multiplies, such as "uint8" or "bfloat16".


class OnDisk(NamedTuple):
    """A paged variable. Kernels read and write its file; `pages` maps it for Python."""

    address: int  # See abi.OFFSET_BITS.
    pages: Pages


class Workspace:
    """It serves one call at a time, from filling the inputs to copying the outputs."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.variables: dict[str, Pages] = {}
        self.on_disk: dict[str, OnDisk] = {}
        self.arena = memory.zeroed(0)
        self._used = 0
        self.pool: Pool | None = None
        self.executables: weakref.WeakSet[Executable] = weakref.WeakSet()
        _workspaces.add(self)

    def variable(self, name: str, size: int) -> Pages:
        """It starts as zeros."""
        if name not in self.variables:
            self.variables[name] = memory.zeroed(size)
        assert self.variables[name].size == size, name
        return self.variables[name]

    def start_variables(self, firsts: Mapping[str, Pages | int]) -> None:
        """Each gets these contents, or is so many zero bytes, which take no room until used."""
        for name, first in firsts.items():
            if not isinstance(first, int):
                np.asarray(self.variable(name, first.size))[:] = np.asarray(first)
            elif name in self.variables:
                self.variables[name].release()
            else:
                self.variables[name] = memory.zeroed(first, sparse=True)

    def reserve(self, size: int, kept: int = 0) -> None:
        """Make the arena this large at least, keeping so many bytes of its contents."""
        if size > self.arena.size:
            if not kept:
                self.arena.release()
            old, self.arena, self._used = self.arena, memory.zeroed(size), 0
            np.asarray(self.arena)[:kept] = np.asarray(old)[:kept]
            old.release()
            for executable in self.executables:
                executable.bind()

    def use(self, size: int) -> None:
        """A call needs this much of the arena. The pages of a far larger one are given back."""
        if self._used > 8 * size + _KEPT_BYTES:
            start = -(-size // memory.PAGE) * memory.PAGE
            memory.libc.madvise(self.arena.address + start, self._used - start, abi.DROP_PAGES)
            self._used = 0
        self._used = max(self._used, size)


def _after_fork() -> None:
    for workspace in _workspaces:
        workspace.pool = None  # The child has none of the workers.


os.register_at_fork(after_in_child=_after_fork)


class Executable:
    """A program in a workspace. Fill `inputs`, call `run`, and read `outputs`."""

    symbols: tuple[int, ...] | None = None  # It has none. See `FreeExecutable` for these two.
    pauses: Mapping[int, tuple[int, int]] = {}

    def __init__(self, program: Program, workspace: Workspace) -> None:
        if program.threads < workspace.threads:  # It was prepared for a machine with fewer cores.
            workspace.threads, workspace.pool = program.threads, None
        self.program = program
        self._workspace = workspace
        self._code = program.code.image.pages
        self._driver = _Driver(self._code.address + program.code.driver)
        self._regions: list[Pages | OnDisk] = [memory.holding(program.constants)]
        for is_variable, name, size in program.regions:
            self._regions.append(
                workspace.on_disk.get(name) or workspace.variable(name, size)
                if is_variable
                else program.weights[name]
            )
        self._bases = np.array([0, *(each.address for each in self._regions), 0], np.int64)
        steps = program.steps
        pairs = [pair for step in steps for pair in step.arguments]
        self._arguments = np.array(pairs, np.int64).reshape(-1, 2)
        self._addresses = np.zeros(len(pairs), np.int64)
        self._steps = np.zeros((len(steps), abi.STEP_WORDS), np.int64)
        address = self._addresses.ctypes.data
        for row, step in zip(self._steps, steps, strict=True):
            entry = self._code.address + program.code.entries[step.function]
            row[:] = step.kind, entry, address, step.amount
            address += 8 * len(step.arguments)
        self._table, self._end = self._steps.ctypes.data, len(steps) - 1
        self._limit_stride(max(program.arena_bytes, *(step.operations for step in steps)))
        self._pool: Pool | None = None  # That of `_start`. A fork brings another.
        workspace.reserve(program.arena_bytes)
        workspace.executables.add(self)
        self.bind()

    def lay_out(self, symbols: tuple[int, ...]) -> None:
        """Its shapes are fixed, so it is laid out already."""

    def _limit_stride(self, heaviest: int) -> None:
        """`heaviest` is the most operations, or bytes, that any one step may take."""
        most = min(_OPERATIONS_PER_CALL // max(heaviest, 1), _STEPS_PER_CALL)
        if self.program.ports("rate"):  # A training step must not be left with half its update.
            most = _STEPS_PER_CALL
        self._stride = max(most, len(self._steps))
        self._start: tuple[ctypes.c_int64, ...] = ()

    def bind(self) -> None:
        arena = self._workspace.arena
        self._bases[ARENA] = arena.address
        self._addresses[:] = self._bases[self._arguments[:, 0]] + self._arguments[:, 1]

        def arrays(ports: Sequence[Port]) -> list[Array]:
            return [arena.array(port.shape, dtype_named(port.dtype), port.offset) for port in ports]

        self.inputs: list[Array] = []
        self.outputs = arrays(self.program.outputs)
        paged = {each.name for each in self.program.regions if each.name.startswith(abi.INPUTS)}
        for number, port in enumerate(self.program.inputs):
            if (name := f"{abi.INPUTS}{number}") in paged:
                pages = self._workspace.on_disk[name].pages
                self.inputs.append(pages.array(port.shape, dtype_named(port.dtype)))
            else:
                self.inputs += arrays([port])

    def release(self) -> None:
        """Give back the pages of the arena, which holds nothing between calls, and of weights."""
        for pages in (self._workspace.arena, *self.program.weights.values()):
            if pages.is_file or pages is self._workspace.arena:
                pages.release()

    def ports(self, role: Role) -> dict[str, Array]:
        """The arrays of the ports that have this role, by name."""
        program = self.program
        pairs = zip((*program.inputs, *program.outputs), (*self.inputs, *self.outputs), strict=True)
        return {port.name: array for port, array in pairs if port.role == role}

    def port(self, role: Role) -> Array:
        (only,) = self.ports(role).values()
        return only

    def _arguments_for(self, first: int, count: int) -> tuple[ctypes.c_int64, ...]:
        """Those of one native call, of at most `count` steps, which gives the next step."""
        workspace = self._workspace
        if workspace.pool is None:
            workspace.pool = Pool(workspace.threads, self._code, self.program.code.worker)
        return tuple(map(ctypes.c_int64, (self._table, workspace.pool.address, first, count)))

    def _checked(self, reached: int) -> int:
        if reached < 0:
            step = self.program.steps[~reached]
            raise InputError(": ".join([*filter(None, step.origins), step.complaint]))
        return reached

    def run(self) -> None:
        if not self._start or self._pool is not self._workspace.pool:
            self._start = self._arguments_for(0, self._stride)
            self._pool = self._workspace.pool
        reached = self._driver(*self._start)
        while reached != self._end:
            reached = self._driver(*self._arguments_for(self._checked(reached), self._stride))

    def run_timed(self) -> list[float]:
        """Run a step at a time. Gives the seconds that each took, over all turns of its loops."""
        seconds, number = [0.0] * (self._end + 1), 0
        while number != self._end:
            arguments = self._arguments_for(number, 1)
            start = time.perf_counter()
            following = self._driver(*arguments)
            seconds[number] += time.perf_counter() - start
            number = self._checked(following)
        return seconds

    def _operations_of(self, step: Step) -> int:
        return step.operations

    def step_times(self, runs: Sequence[Sequence[float]]) -> list[StepTime]:
        """Each kernel's median over several results of `run_timed`."""
        medians = np.median(np.array(runs), axis=0).tolist()
        return [
            StepTime(
                step.kernel, tuple(step.origins), seconds, self._operations_of(step), step.factors
            )
            for step, seconds in zip(self.program.steps, medians, strict=True)
            if step.kind == abi.KERNEL
        ]
