"""A program: what one native call runs. It never changes, so any number of callers share it."""

from __future__ import annotations

import math
import pickle
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from shohin.runtime import memory
from shohin.runtime.memory import Pages
from shohin.runtime.sheet import Conditions, Sheet
from shohin.specs import dtype_named

# Region 0 is the arena and region 1 the program's own small constants. Others are listed.
ARENA, OWN_CONSTANTS, FIRST_LISTED = range(3)
NUMBERS = -1  # The region that starts at zero: its "addresses" are the extents that kernels read.

# A sample's "share" is its weight in the loss, which is zero for the padding of a short batch.
Role: TypeAlias = Literal[
    "input", "label", "share", "rate", "output", "loss", "scores", "norm", "gradient", "state"
]


class Region(NamedTuple):
    """A constant, known by the digest of its bytes, or a variable of the workspace, by its name."""

    is_variable: bool
    name: str
    bytes: int


class Port(NamedTuple):
    """An input or an output, in the arena."""

    shape: tuple[int, ...]
    dtype: str
    offset: int
    role: Role
    name: str = ""

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize


class Step(NamedTuple):
    kind: int  # From `abi`.
    function: int  # Its kernel's number among the code's entries.
    amount: int  # Its tasks, the step that it jumps to, or the bytes that it releases.
    arguments: list[tuple[int, int]]  # Each is a region and an offset in bytes.
    kernel: str = ""
    origins: tuple[str, ...] = ()  # The model's nodes that it computes.
    operations: int = 0
    complaint: str = ""  # What it means if the kernel fails.
    factors: str = "float32"  # The type that it multiplies.


@dataclass(frozen=True, eq=False)
class Image:
    """Machine code. It is position-independent, to be loaded at the start of a page."""

    contents: bytes

    @cached_property
    def pages(self) -> Pages:
        return memory.executable(self.contents)

    def __reduce__(self) -> tuple[Any, ...]:
        return Image, (self.contents,)


class Code(NamedTuple):
    image: Image
    entries: Sequence[int]  # Where each kernel starts, then the driver, then the worker.

    @property
    def driver(self) -> int:
        return self.entries[-2]

    @property
    def worker(self) -> int:
        return self.entries[-1]


class Sizing(NamedTuple):
    """A program that has this is for many shapes, and its sizes name cells of the sheet: those of
    its ports' extents, of all offsets, and of its steps' amounts and operations.

    A step that ends the program but has an argument is a pause: the next symbol lies there.
    """

    sheet: Sheet
    symbols: int  # How many: the inputs' free dimensions, then one for each pause.
    conditions: Conditions
    arenas: Sequence[int]  # The cell of the arena's bytes, at the start and after each pause.
    filler: int  # The number, among the code's entries, of the function that fills the sheet.


def packed(steps: Sequence[Step]) -> bytes:
    """As objects, the steps of a training program would take megabytes of the budget."""
    return zlib.compress(pickle.dumps(list(steps)), 1)


@dataclass(frozen=True, eq=False)
class Program:
    code: Code
    constants: bytes
    threads: int  # The most that may run it: each has its own scratch.
    arena_bytes: int
    regions: list[Region]
    weights: Mapping[str, Pages]  # The regions that are constants.
    inputs: list[Port]
    outputs: list[Port]
    packed_steps: bytes
    sizing: Sizing | None = None

    @property
    def steps(self) -> list[Step]:
        """Unpacked afresh each time."""
        steps: list[Step] = pickle.loads(zlib.decompress(self.packed_steps))
        return steps

    def ports(self, role: Role) -> list[Port]:
        return [port for port in (*self.inputs, *self.outputs) if port.role == role]

    def with_ports(self, names: Sequence[tuple[Role, str]]) -> Program:
        """The program with these roles and names for its inputs and then its outputs."""
        pairs = zip((*self.inputs, *self.outputs), names, strict=True)
        ports = [port._replace(role=role, name=name) for port, (role, name) in pairs]
        return replace(self, inputs=ports[: len(self.inputs)], outputs=ports[len(self.inputs) :])
