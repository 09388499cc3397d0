"""Changes a schedule so that some of its tensors stay in files between the steps that use them.

An elementwise step streams them through its scratch. Any other step gets a copy in the arena,
which is read just before it and written back just after. So the arena's size accounts for it all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from shohin.backend.kernels.map import MapKernel
from shohin.backend.kernels.paging import StreamKernel, TransferKernel, can_stream
from shohin.backend.plan.fusion import with_scratch
from shohin.backend.plan.reuse import Home
from shohin.backend.plan.steps import Access, Run, Schedule, Step
from shohin.backend.plan.views import Buffer, whole_view
from shohin.runtime import abi

SMALLEST_PAGED = 2048  # Bytes. A smaller tensor is not worth a system call.
_SMALLEST_INPUT = 1 << 18


def page(
    schedule: Schedule,
    homes: dict[Buffer, Home],
    is_paged: Callable[[str], bool],
    gradients: bool,
    inputs: bool = False,
) -> tuple[Schedule, frozenset[str]]:
    """The new schedule, and the names of its paged variables.

    `is_paged` picks among the variables. With `gradients`, whatever waits in the arena for the
    first update of a weight becomes a paged variable too. With `inputs`, so do the large inputs,
    which the caller then fills in place of their ports.
    """
    distinct = list(dict.fromkeys(homes.values()))
    waiting = _first_update(schedule, homes) if gradients else -2
    files: dict[Home, Buffer] = {}
    for home in (each for each in distinct if each.bytes >= SMALLEST_PAGED):
        holder = home.buffers[0]
        if holder.variable is not None and is_paged(holder.variable):
            files[home] = holder
        elif holder.in_arena and 0 <= home.first < waiting <= home.last < len(schedule.steps):
            name = f"{abi.GRADIENTS}{len(files)} of {home.bytes} bytes"
            files[home] = Buffer(home.bytes, holder.kind, variable=name)
    ports = list(schedule.inputs)
    for number, buffer in enumerate(schedule.inputs if inputs else ()):
        if buffer.bytes >= _SMALLEST_INPUT and homes[buffer].last < len(schedule.steps):
            files[homes[buffer]] = Buffer(buffer.bytes, variable=f"{abi.INPUTS}{number}")
            ports[number] = Buffer(0)
    stored = {buffer: files[home] for buffer, home in homes.items() if home in files}
    pager = Buffer(8 * abi.PAGER_WORDS, variable=abi.PAGER)
    table = Access(whole_view(pager, np.dtype(np.int64)))
    steps = [new for step in schedule.steps for new in _paged_steps(step, stored, table)]
    names = frozenset(each.variable for each in files.values() if each.variable)
    return replace(schedule, steps=steps, inputs=ports), names


def _first_update(schedule: Schedule, homes: dict[Buffer, Home]) -> int:
    for number, step in enumerate(schedule.steps):
        holders = (homes[access.buffer].buffers[0] for access in step.accesses if access.writes)
        if any((holder.variable or "").startswith(abi.WEIGHTS) for holder in holders):
            return number
    return -2


def _moved(access: Access, buffer: Buffer) -> Access:
    return replace(access, view=replace(access.view, buffer=buffer))


def _paged_steps(step: Step, stored: dict[Buffer, Buffer], table: Access) -> Iterator[Step]:
    files = [stored.get(access.buffer) for access in step.accesses]
    if not isinstance(step, Run) or not any(files):
        yield step
        return
    if step.is_copy and files[0] is files[1]:
        return
    pairs, kernel = list(zip(step.accesses, files, strict=True)), step.kernel
    dense = all(access.view.is_dense for access, file in pairs if file)
    if isinstance(kernel, MapKernel) and dense and can_stream(kernel):
        # A load and a store of the same elements share their place in scratch.
        places = [(file, a.view.offset, a.view.dtype) if file else None for a, file in pairs]
        numbers = {place: n for n, place in enumerate(dict.fromkeys(filter(None, places)))}
        slots = tuple(numbers[place] if place else None for place in places)
        streamed = StreamKernel(kernel.machine, kernel.size, kernel.formula, slots)
        accesses = [
            replace(_moved(access, file), by_position=False) if file else access
            for access, file in pairs
        ]
        yield Run(streamed, with_scratch(streamed, [table, *accesses]), step.origins)
        return
    copies = {file: Buffer(file.bytes, "scratch") for file in files if file}

    def transfer(file: Buffer, writes: bool) -> Run:
        place, copy = (whole_view(each, np.dtype(np.uint8)) for each in (file, copies[file]))
        accesses = [table, Access(place, not writes, writes), Access(copy, writes, not writes)]
        return Run(TransferKernel(kernel.machine, file.bytes, writes), accesses, step.origins)

    for file in copies:
        if any(each is file and (a.reads or not a.view.is_whole) for a, each in pairs):
            yield transfer(file, writes=False)
    accesses = [_moved(access, copies[file]) if file else access for access, file in pairs]
    yield replace(step, accesses=accesses, is_handover=False)
    for file in copies:
        if any(each is file and access.writes for access, each in pairs):
            yield transfer(file, writes=True)
