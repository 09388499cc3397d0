"""A program: the one thing that the compiler makes, whether to run, to cache or to export."""

from __future__ import annotations

import json
import math
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shohin.specs import dtype_named

# Region 0 is the arena and region 1 the program's own small constants. Others are listed.
ARENA, OWN_CONSTANTS, FIRST_LISTED = range(3)


class Region(NamedTuple):
    """A constant, known by the digest of its bytes, or a variable of the store, by its name."""

    is_variable: bool
    name: str
    bytes: int


class Port(NamedTuple):
    """An input or an output, in the arena."""

    shape: tuple[int, ...]
    dtype: str
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize


class Step(NamedTuple):
    kind: int  # From `abi`.
    entry: int  # Where its kernel starts in the code.
    amount: int  # Its tasks, the step that it jumps to, or the bytes that it pages.
    arguments: list[tuple[int, int]]  # Each is a region and an offset in bytes.
    kernel: str = ""
    origins: tuple[str, ...] = ()  # The model's nodes that it computes.
    operations: int = 0
    complaint: str = ""  # What it means if the kernel fails.


@dataclass(frozen=True)
class Program:
    code: bytes  # Position-independent, to be loaded at the start of a page.
    constants: bytes
    driver: int
    worker: int
    threads: int  # The most that may run it: each has its own scratch.
    arena_bytes: int
    regions: list[Region]
    inputs: list[Port]
    outputs: list[Port]
    steps: list[Step]
    notes: dict[str, Any] = field(default_factory=dict)  # For whoever asked for it; as JSON.

    def to_bytes(self) -> bytes:
        header = {name: value for name, value in vars(self).items() if not isinstance(value, bytes)}
        text = json.dumps(header, separators=(",", ":")).encode()
        return struct.pack("<QQ", len(text), len(self.code)) + text + self.code + self.constants

    @staticmethod
    def from_bytes(data: bytes) -> Program:
        text, code = struct.unpack_from("<QQ", data)
        header = json.loads(data[16 : 16 + text])
        header["regions"] = [Region(*each) for each in header["regions"]]
        header["steps"] = [Step(*each) for each in header["steps"]]
        for ports in ("inputs", "outputs"):
            header[ports] = [Port(tuple(shape), *rest) for shape, *rest in header[ports]]
        return Program(data[16 + text : 16 + text + code], data[16 + text + code :], **header)
