"""From a planned graph to a program: machine code, constants and the table of steps."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shohin.backend.codegen import linker, llvm, scheduler
from shohin.backend.codegen.target import Target
from shohin.backend.kernels import layout
from shohin.backend.kernels.kernel import Kernel
from shohin.backend.kernels.map import MapKernel
from shohin.backend.plan.steps import Jump, Label, Run
from shohin.backend.plan.views import Buffer
from shohin.compiler.pipeline import Planned
from shohin.ir.core import Value
from shohin.runtime import abi, program
from shohin.runtime.program import Port, Program, Region, Step
from shohin.specs import Array

_SHARED_BYTES = 32768  # A larger constant is stored apart, for all programs to share.
PAGED_CHUNK = 1 << 17  # Elements of a paged variable that are updated before they are released.
_KEPT_OBJECTS = 1024

_recent_objects: dict[Kernel, bytes] = {}
SaveWeights = Callable[[Array], str]  # Stores a constant, and gives its name.


def raw_bytes(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _kernel_objects(kernels: Collection[Kernel], target: Target) -> list[bytes]:
    found = {kernel: _recent_objects.pop(kernel, b"") for kernel in kernels}
    missing = [kernel for kernel in kernels if not found[kernel]]
    compiled = llvm.compile_objects((kernel.source() for kernel in missing), target)
    found.update(zip(missing, compiled, strict=True))
    _recent_objects.update(found)
    for kernel in list(_recent_objects)[:-_KEPT_OBJECTS]:
        _recent_objects.pop(kernel, b"")
    return list(found.values())


@lru_cache(maxsize=8)
def _scheduler_objects(target: Target) -> list[bytes]:
    return [
        llvm.compile_object(each(target), target) for each in (scheduler.driver, scheduler.worker)
    ]


class _Assembler:
    def __init__(
        self, planned: Planned, save: Callable[[Array], Future[str]], paged: Collection[str]
    ) -> None:
        self.planned, self.save, self.paged = planned, save, paged
        self.constants = bytearray()
        self.listed: list[Buffer] = []  # The variables and the shared constants.
        self.names: dict[Buffer, Future[str]] = {}
        self.kernels: dict[Kernel, int] = {}
        self._places: dict[Buffer, tuple[int, int]] = {}
        self._small: dict[bytes, int] = {}

    def _store(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.contents is None or buffer.bytes >= _SHARED_BYTES:
            if buffer.contents is not None:
                self.names[buffer] = self.save(buffer.contents)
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

    def _kernel_step(self, run: Run, kernel: Kernel, arguments: list[tuple[int, int]]) -> Step:
        number = self.kernels.setdefault(kernel, len(self.kernels))
        name = type(kernel).__name__.removesuffix("Kernel")
        details = tuple(run.origins), kernel.operations, run.complaint
        return Step(abi.KERNEL, number, kernel.tasks, arguments, name, *details)

    def steps(self, step: Run | Jump) -> Iterator[Step]:
        """Jumps still lack their targets, and kernels have numbers in place of entries."""
        views = [access.view for access in step.accesses]
        arguments = [
            self.locate(a.buffer, a.view.offset * a.view.dtype.itemsize) for a in step.accesses
        ]
        if isinstance(step, Jump):
            yield Step(abi.JUMP_UNLESS if arguments else abi.JUMP, 0, 0, arguments)
            return
        if step.is_copy and arguments[0] == arguments[1]:
            return
        holders = [self.planned.arena.address(access.buffer)[0] for access in step.accesses]
        paged = [n for n, each in enumerate(holders) if each and each.variable in self.paged]
        if not paged:
            yield self._kernel_step(step, step.kernel, arguments)
            return
        assert isinstance(step.kernel, MapKernel)
        for start in range(0, step.kernel.size, PAGED_CHUNK):
            kernel = _shortened(step.kernel, min(PAGED_CHUNK, step.kernel.size - start))
            moved = [
                (region, offset + start * view.dtype.itemsize * view.is_dense)
                for (region, offset), view in zip(arguments, views, strict=True)
            ]
            # Mapping a chunk at once is several times quicker than a fault for each page.
            for place, dtype in {moved[number]: views[number].dtype for number in paged}.items():
                yield Step(abi.FETCH, 0, kernel.size * dtype.itemsize, [place])
            yield self._kernel_step(step, kernel, moved)
            # From the variable's start, because touching one page maps its neighbours too.
            for region in dict.fromkeys(moved[number][0] for number in paged):
                size = self.listed[region - program.FIRST_LISTED].bytes
                yield Step(abi.RELEASE, 0, size, [(region, 0)])


def _shortened(kernel: MapKernel, size: int) -> MapKernel:
    """The same map of contiguous and repeated operands, over fewer elements."""
    formula = kernel.formula
    assert all(each.runs[1:] == () and each.counts_from is None for each in formula.operands)
    loads, stores = (
        tuple(
            replace(each, runs=layout.coalesce((size, s) for _, s in each.runs)) for each in group
        )
        for group in (formula.loads, formula.stores)
    )
    return MapKernel(kernel.machine, size, replace(formula, loads=loads, stores=stores))


def assemble(planned: Planned, save: SaveWeights, paged: Collection[str] = ()) -> Program:
    """`paged` names the variables that live in files, and leave memory after each use."""
    steps: list[Step] = []
    labels: dict[Label, int] = {}
    jumps: dict[int, Label] = {}
    # Packing, hashing and writing weights all leave the interpreter free to generate code.
    with ThreadPoolExecutor(1) as storer:
        assembler = _Assembler(planned, lambda array: storer.submit(save, array), paged)
        for step in planned.schedule.steps:
            if isinstance(step, Label):
                labels[step] = len(steps)
                continue
            if isinstance(step, Jump):
                jumps[len(steps)] = step.target
            steps += assembler.steps(step)
        target = planned.machine.target
        objects = _kernel_objects(assembler.kernels, target) + _scheduler_objects(target)
    code, (*entries, driver, worker) = linker.link(objects)
    for number, each in enumerate(steps):
        if each.kind == abi.KERNEL:
            steps[number] = each._replace(entry=entries[each.entry])
        elif number in jumps:
            steps[number] = each._replace(amount=labels[jumps[number]])

    def ports(values: tuple[Value, ...], buffers: list[Buffer]) -> list[Port]:
        return [
            Port(value.shape, value.dtype.name, assembler.locate(buffer)[1])
            for value, buffer in zip(values, buffers, strict=True)
        ]

    return Program(
        code=code,
        constants=bytes(assembler.constants),
        driver=driver,
        worker=worker,
        threads=planned.machine.threads,
        arena_bytes=planned.arena.size,
        regions=[
            Region(
                each.variable is not None,
                each.variable or assembler.names[each].result(),
                each.bytes,
            )
            for each in assembler.listed
        ],
        inputs=ports(planned.graph.inputs, planned.schedule.inputs),
        outputs=ports(planned.graph.outputs, planned.schedule.outputs),
        steps=[*steps, Step(abi.END, 0, 0, [])],
    )
