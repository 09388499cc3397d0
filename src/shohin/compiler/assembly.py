"""From a planned graph to a program: machine code, constants and the table of steps."""

from __future__ import annotations

import contextvars
import pickle
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import IO

import numpy as np

from shohin.backend.codegen import linker, scheduler
from shohin.backend.codegen.target import Target
from shohin.backend.kernels.kernel import Kernel
from shohin.backend.plan.steps import Jump, Label, Run
from shohin.backend.plan.views import Buffer
from shohin.compiler.pipeline import SHARED_BYTES, Planned
from shohin.ir.core import Value
from shohin.runtime import abi, program
from shohin.runtime.memory import Pages
from shohin.runtime.program import Code, Image, Port, Program, Region, Role, Step
from shohin.specs import Array

_KEPT_OBJECTS = 1024

_recent_objects: dict[Kernel, bytes] = {}
SaveWeights = Callable[[Array], Pages]  # Stores a constant, under the name of its contents.
Generate = Callable[[Collection[Kernel], Target], Code]


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _scheduler_texts(target: Target) -> list[str]:
    return [scheduler.driver(target), scheduler.worker(target)]


@lru_cache(maxsize=8)
def _scheduler_objects(target: Target) -> list[bytes]:
    from shohin.backend.codegen import llvm

    return llvm.compile_objects(_scheduler_texts(target), target)


def generate(kernels: Collection[Kernel], target: Target) -> Code:
    from shohin.backend.codegen import llvm

    found = {kernel: _recent_objects.pop(kernel, b"") for kernel in kernels}
    missing = [kernel for kernel in kernels if not found[kernel]]
    compiled = llvm.compile_objects((kernel.source() for kernel in missing), target)
    found.update(zip(missing, compiled, strict=True))
    _recent_objects.update(found)
    for kernel in list(_recent_objects)[:-_KEPT_OBJECTS]:
        _recent_objects.pop(kernel, b"")
    image, entries = linker.link([*found.values(), *_scheduler_objects(target)])
    return Code(Image(image), entries)


class Spooler:
    """In place of `generate`, writes the functions' texts to a file for LLVM's own process.

    The code that it gives has no image, and its entries are the texts' numbers in the file.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._numbers: dict[Kernel | str, int] = {}

    def __call__(self, kernels: Collection[Kernel], target: Target) -> Code:
        functions: list[Kernel | str] = [*kernels, *_scheduler_texts(target)]
        for each in functions:
            if each not in self._numbers:
                self._numbers[each] = len(self._numbers)
                pickle.dump(each if isinstance(each, str) else each.source(), self._file)
        return Code(Image(b""), [self._numbers[each] for each in functions])


class _Assembler:
    def __init__(self, planned: Planned, save: Callable[[Array], Future[Pages]]) -> None:
        self.planned, self.save = planned, save
        self.constants = bytearray()
        self.listed: list[Buffer] = []  # The variables and the shared constants.
        self.stored: dict[Buffer, Future[Pages]] = {}
        self.kernels: dict[Kernel, int] = {}
        self._places: dict[Buffer, tuple[int, int]] = {}
        self._small: dict[bytes, int] = {}

    def _store(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.contents is None or buffer.bytes >= SHARED_BYTES:
            if buffer.contents is not None:
                self.stored[buffer] = self.save(buffer.contents)
            self.listed.append(buffer)
            return program.FIRST_LISTED + len(self.listed) - 1, 0
        if (small := buffer.contents.tobytes()) not in self._small:
            self._small[small] = len(self.constants)
            self.constants += small + bytes(-len(small) % abi.ALIGNMENT)
        return program.OWN_CONSTANTS, self._small[small]

    def locate(self, buffer: Buffer, offset: int = 0) -> tuple[int, int]:
        holder, start = self.planned.arena.address(buffer)
        if holder is None:
            return program.ARENA, start + offset
        if holder not in self._places:
            self._places[holder] = self._store(holder)
        return self._places[holder][0], self._places[holder][1] + offset

    def steps(self, step: Run | Jump) -> Iterator[Step]:
        """Jumps still lack their targets."""
        arguments = [
            self.locate(a.buffer, a.view.offset * a.view.dtype.itemsize) for a in step.accesses
        ]
        if isinstance(step, Jump):
            yield Step(abi.JUMP_UNLESS if arguments else abi.JUMP, 0, 0, arguments)
            return
        if step.is_copy and arguments[0] == arguments[1]:
            return
        kernel = step.kernel
        number = self.kernels.setdefault(kernel, len(self.kernels))
        name = type(kernel).__name__.removesuffix("Kernel")
        details = tuple(step.origins), kernel.operations, step.complaint, kernel.factors
        yield Step(abi.KERNEL, number, kernel.tasks, arguments, name, *details)
        for buffer in dict.fromkeys(access.buffer for access in step.accesses):
            if buffer in self.planned.released:
                yield Step(abi.RELEASE, 0, buffer.bytes, [self.locate(buffer)])


def assemble(planned: Planned, save: SaveWeights, generate: Generate = generate) -> Program:
    steps: list[Step] = []
    labels: dict[Label, int] = {}
    jumps: dict[int, Label] = {}
    # Packing, hashing and writing weights all leave the interpreter free to generate code.
    with ThreadPoolExecutor(1) as storer:
        context = contextvars.copy_context()
        assembler = _Assembler(planned, lambda array: storer.submit(context.run, save, array))
        for step in planned.schedule.steps:
            if isinstance(step, Label):
                labels[step] = len(steps)
                continue
            if isinstance(step, Jump):
                jumps[len(steps)] = step.target
            steps += assembler.steps(step)
        code = generate(assembler.kernels, planned.machine.target)
    for number, label in jumps.items():
        steps[number] = steps[number]._replace(amount=labels[label])
    stored = {buffer: future.result() for buffer, future in assembler.stored.items()}

    def ports(role: Role, values: tuple[Value, ...], buffers: list[Buffer]) -> list[Port]:
        return [
            Port(value.shape, value.dtype.name, assembler.locate(buffer)[1], role, str(number))
            for number, (value, buffer) in enumerate(zip(values, buffers, strict=True))
        ]

    return Program(
        code=code,
        constants=bytes(assembler.constants),
        threads=planned.machine.threads,
        arena_bytes=planned.arena.size,
        regions=[
            Region(each.variable is not None, each.variable or stored[each].name, each.bytes)
            for each in assembler.listed
        ],
        weights={pages.name: pages for pages in stored.values()},
        inputs=ports("input", planned.graph.inputs, planned.schedule.inputs),
        outputs=ports("output", planned.graph.outputs, planned.schedule.outputs),
        packed_steps=program.packed([*steps, Step(abi.END, 0, 0, [])]),
    )
