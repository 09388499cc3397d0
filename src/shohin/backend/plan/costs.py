"""What a schedule will take, in memory exactly and in time roughly: enough to rank plans."""

from __future__ import annotations

from typing import Any

from shohin.backend.kernels.winograd import WinogradKernel
from shohin.backend.plan.arena import Arena
from shohin.backend.plan.steps import Run, Schedule

_OPERATIONS_PER_LANE = 3.5  # In a cycle, of the four that two multiply-add units allow.
_CACHED_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 16, 5
_CACHED_BYTES = 4 << 20  # A larger buffer is taken to come from memory.
_CYCLES_PER_STEP = 1500


def _cycles(step: Run) -> float:
    kernel = step.kernel
    operations: float = kernel.operations
    if isinstance(kernel, WinogradKernel):
        operations *= 1.25 * (kernel.order + 2) ** 2 / (3 * kernel.order) ** 2
    total = _CYCLES_PER_STEP + operations / (
        kernel.machine.target.vector_bytes / 4 * _OPERATIONS_PER_LANE
    )
    for access in step.accesses:
        size = min(access.view.size * access.view.dtype.itemsize, access.buffer.bytes)
        cached = size <= _CACHED_BYTES and access.buffer.in_arena
        total += size / (_CACHED_BYTES_PER_CYCLE if cached else _MEMORY_BYTES_PER_CYCLE)
    return total


def estimate(schedule: Schedule, arena: Arena, turns: int) -> dict[str, Any]:
    """`turns` is how often the longest loop runs, which is that over the micro-batches."""
    first, last = max(schedule.loops, key=lambda loop: loop[1] - loop[0], default=(0, 0))
    runs = {
        number: step
        for number, step in enumerate(schedule.steps)
        if isinstance(step, Run)
        and not (step.is_copy and len({arena.homes[each.buffer] for each in step.accesses}) == 1)
    }
    constants = [buffer.bytes for buffer in arena.homes if buffer.contents is not None]
    return {
        "arena": arena.size,
        "constants": sum(constants),
        "kernels": len({step.kernel for step in runs.values()}),
        "steps": len(runs),
        "cycles": sum(
            _cycles(step) * (turns if first <= n <= last else 1) for n, step in runs.items()
        ),
    }
