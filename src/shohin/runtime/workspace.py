"""What all of one model's programs share: variables, the arena and the threads."""

from __future__ import annotations

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shohin.errors import InputError
from shohin.runtime import abi, memory
from shohin.runtime.memory import Pages
from shohin.runtime.pool import Pool
from shohin.runtime.program import Port, Program
from shohin.specs import Array, dtype_named

# Its four arguments are made beforehand: converting them would double the cost of a call.
_Driver = ctypes.CFUNCTYPE(ctypes.c_int64)
_STEPS_PER_CALL = 1 << 16  # Only long loops reach it. Python can then act on Ctrl-C.
_workspaces: weakref.WeakSet[Workspace] = weakref.WeakSet()


@dataclass(frozen=True)
class StepTime:
    """One kernel's share of a call."""

    kernel: str
    origins: tuple[str, ...]  # The model's nodes that it computes.
    seconds: float
    operations: int  # Multiplications and additions, as the plainest algorithm would count them.


class Workspace:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.lock = threading.RLock()  # Held from filling the inputs to copying the outputs.
        self.variables: dict[str, Pages] = {}
        self.arena = memory.zeroed(0)
        self.pool: Pool | None = None
        self.executables: weakref.WeakSet[Executable] = weakref.WeakSet()
        _workspaces.add(self)

    def variable(self, name: str, size: int) -> Pages:
        """It starts as zeros."""
        if name not in self.variables:
            self.variables[name] = memory.zeroed(size)
        assert self.variables[name].size == size, name
        return self.variables[name]

    def reserve(self, size: int) -> None:
        if size > self.arena.size:
            self.arena.release()
            self.arena = memory.zeroed(size)
            for executable in self.executables:
                executable.bind()


def _after_fork() -> None:
    # The child has neither the workers nor any thread that held a lock.
    for workspace in _workspaces:
        workspace.pool, workspace.lock = None, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class Executable:
    """A program in a workspace. Fill `inputs`, call `run`, and read `outputs`, under its lock."""

    def __init__(
        self, program: Program, weights: Mapping[str, Pages], workspace: Workspace
    ) -> None:
        assert program.threads == workspace.threads
        self.program = program
        self._workspace = workspace
        self._code = memory.executable(program.code)
        self._driver = _Driver(self._code.address + program.driver)
        self._regions = [memory.holding(program.constants)] + [
            workspace.variable(name, size) if is_variable else weights[name]
            for is_variable, name, size in program.regions
        ]
        pairs = [pair for step in program.steps for pair in step.arguments]
        self._arguments = np.array(pairs, np.int64).reshape(-1, 2)
        self._addresses = np.zeros(len(pairs), np.int64)
        self._steps = np.zeros((len(program.steps), abi.STEP_WORDS), np.int64)
        address = self._addresses.ctypes.data
        for row, step in zip(self._steps, program.steps, strict=True):
            row[:] = step.kind, self._code.address + step.entry, address, step.amount
            address += 8 * len(step.arguments)
        self._table, self._end = self._steps.ctypes.data, len(program.steps) - 1
        self._start: tuple[ctypes.c_int64, ...] = ()
        self._pool: Pool | None = None  # That of `_start`. A fork brings another.
        workspace.reserve(program.arena_bytes)
        workspace.executables.add(self)
        self.bind()

    def bind(self) -> None:
        arena = self._workspace.arena
        bases = np.array([each.address for each in (arena, *self._regions)], np.int64)
        self._addresses[:] = bases[self._arguments[:, 0]] + self._arguments[:, 1]

        def arrays(ports: Sequence[Port]) -> list[Array]:
            return [arena.array(shape, dtype_named(dtype), at) for shape, dtype, at in ports]

        self.inputs, self.outputs = arrays(self.program.inputs), arrays(self.program.outputs)

    def _arguments_for(self, first: int, count: int) -> tuple[ctypes.c_int64, ...]:
        """Those of one native call, of at most `count` steps, which gives the next step."""
        workspace = self._workspace
        if workspace.pool is None:
            workspace.pool = Pool(workspace.threads, self._code, self.program.worker)
        return tuple(map(ctypes.c_int64, (self._table, workspace.pool.address, first, count)))

    def _checked(self, reached: int) -> int:
        if reached < 0:
            step = self.program.steps[~reached]
            raise InputError(": ".join([*filter(None, step.origins), step.complaint]))
        return reached

    def run(self) -> None:
        if not self._start or self._pool is not self._workspace.pool:
            self._start = self._arguments_for(0, _STEPS_PER_CALL)
            self._pool = self._workspace.pool
        reached = self._driver(*self._start)
        while reached != self._end:
            reached = self._driver(*self._arguments_for(self._checked(reached), _STEPS_PER_CALL))

    def run_timed(self) -> list[float]:
        """Run a step at a time. Gives the seconds that each took, over all turns of its loops."""
        seconds, number = [0.0] * len(self.program.steps), 0
        while number != self._end:
            arguments = self._arguments_for(number, 1)
            start = time.perf_counter()
            following = self._driver(*arguments)
            seconds[number] += time.perf_counter() - start
            number = self._checked(following)
        return seconds

    def step_times(self, runs: Sequence[Sequence[float]]) -> list[StepTime]:
        """Each kernel's median over several results of `run_timed`."""
        medians = np.median(np.array(runs), axis=0).tolist()
        return [
            StepTime(step.kernel, tuple(step.origins), seconds, step.operations)
            for step, seconds in zip(self.program.steps, medians, strict=True)
            if step.kind == abi.KERNEL
        ]
