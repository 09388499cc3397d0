"""A schedule: the steps of one call, over buffers that have no addresses yet."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from shohin.backend.kernels.kernel import Kernel
from shohin.backend.plan.views import Buffer, View


@dataclass(frozen=True, slots=True)
class Access:
    view: View
    reads: bool = True
    writes: bool = False
    by_position: bool = False  # Element i is touched only while element i of the result is made.

    @property
    def buffer(self) -> Buffer:
        assert self.view.buffer is not None
        return self.view.buffer


@dataclass(eq=False, slots=True)
class Run:
    """One kernel, with an access for each of its pointers."""

    kernel: Kernel
    accesses: list[Access]
    origins: list[str] = field(default_factory=list)
    complaint: str = ""  # What it means if the kernel fails.
    is_copy: bool = False  # Of one whole buffer to another: dropped if they get one address.
    is_handover: bool = False  # A copy that gives a variable or a loop its next value.


@dataclass(eq=False)
class Label:
    accesses: Sequence[Access] = ()


@dataclass(eq=False)
class Jump:
    """To a label: always or, given a flag to read, unless it is set. Backward, it closes a loop."""

    target: Label
    accesses: Sequence[Access] = ()


@dataclass(eq=False)
class Pause(Label):
    """Reads the value of a symbol, after which the sizes that depend on it are worked out."""

    symbol: int = 0


Step: TypeAlias = Run | Label | Jump


@dataclass
class Schedule:
    steps: list[Step]
    inputs: list[Buffer]
    outputs: list[Buffer]

    @property
    def loops(self) -> list[tuple[int, int]]:
        """The first and last step of each loop, inner ones first."""
        seen: dict[Step, int] = {}
        loops = []
        for number, step in enumerate(self.steps):
            seen[step] = number
            if isinstance(step, Jump) and step.target in seen:
                loops.append((seen[step.target], number))
        return loops
