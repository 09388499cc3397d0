"""Where an export keeps everything, in the caller's arena and in the file of weights.

arena:    the pool | tables of steps and addresses | the state | each call's tensors, overlaid
weights:  a header | the state as it starts, less its trailing zeros | constants

An export with free extents keeps the cells of its sheet after the tables, twice: as they are, and
as they are being tried.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shohin.backend.codegen.target import Target
from shohin.backend.kernels.kernel import round_up
from shohin.compiler.assembly import raw_bytes
from shohin.deploy import stored
from shohin.deploy.ranges import Ranges
from shohin.runtime import abi
from shohin.runtime.program import Program
from shohin.specs import Array, TensorSpec

PAGE = 4096  # The unit of Arm's page-relative addresses, whatever the system's pages are.
NUMBER, IN_ARENA, IN_WEIGHTS, IN_CODE = range(4)  # What a word of the tables is an offset from.


@dataclass(frozen=True)
class Entry:
    """One call that C can make. The specs describe the program's first ports, which C sees."""

    program: Program
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]


@dataclass(frozen=True)
class TrainingEntry(Entry):
    """Of its ports, C sees the inputs and the labels."""

    rate: float
    batch_size: int
    fewest_samples: int  # The batch size too, if the model mixes the samples of a batch.
    sum_over_batch: bool


@dataclass(frozen=True)
class Deployment:
    target: Target
    run: Entry
    step: TrainingEntry | None = None
    initial: Mapping[str, Array] = field(default_factory=dict)  # Other variables start as zeros.
    manifest: Mapping[str, Any] = field(default_factory=dict)  # Stored with the state.
    ranges: Ranges | None = None  # Those of `run`, if it takes its extents at the call.

    @property
    def entries(self) -> dict[str, Entry]:
        return {"run": self.run, **({"step": self.step} if self.step else {})}


def _place(sizes: Mapping[Any, int], start: int) -> tuple[dict[Any, int], int]:
    offsets = {}
    for key, size in sizes.items():
        offsets[key] = start
        start += round_up(size, abi.ALIGNMENT)
    return offsets, start


class Layout:
    """Attributes that name a part of the arena hold its offset in bytes."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.programs = {name: entry.program for name, entry in deployment.entries.items()}
        programs = self.programs.values()
        (self.threads,) = {program.threads for program in programs}
        self._place_variables()
        self.tables = 8 * (abi.POOL_THREAD_LINES + self.threads * abi.LINE)
        steps = [step for program in programs for step in program.steps]
        words = sum(abi.STEP_WORDS + len(step.arguments) for step in steps)
        ranges = deployment.ranges
        self.cells = round_up(self.tables + 8 * words, abi.ALIGNMENT)
        self.cells_bytes = round_up(8 * len(ranges.sheet.cells), abi.ALIGNMENT) if ranges else 0
        self.state = self.cells + 2 * self.cells_bytes
        self.tensors = self.state + self.state_bytes
        self.arena_bytes = self.tensors + round_up(
            ranges.arena_bytes if ranges else max(program.arena_bytes for program in programs),
            abi.ALIGNMENT,
        )

        self._constants = {
            **{name: memoryview(program.constants) for name, program in self.programs.items()},
            **{n: np.asarray(p).data for each in programs for n, p in each.weights.items()},
        }
        sizes = {name: len(contents) for name, contents in self._constants.items()}
        start = stored.HEADER_BYTES + self.stored_state_bytes
        self._constant_offsets, self.weights_bytes = _place(sizes, start)

        self.code = bytearray()
        self.code_offsets: dict[str, int] = {}
        self.step_tables: dict[str, int] = {}
        self.words: list[tuple[int, int]] = []  # The tables: each word's base and offset.
        self.added_cells: dict[
            int, int
        ] = {}  # By word: the cell that holds the rest of its offset.
        for name, program in self.programs.items():
            self.code += bytes(-len(self.code) % PAGE)
            self.code_offsets[name] = len(self.code)
            self.code += program.code.image.contents
            self._add_tables(name, program)

        shape = repr((self.words, self.arena_bytes, [each[1:] for each in self._ports()])).encode()
        shape += repr((ranges, self.added_cells)).encode() if ranges else b""
        identity = hashlib.sha256(self.code + shape + self.manifest).digest()[:16]
        self.weights_header = stored.header(stored.WEIGHTS, identity, self.weights_bytes)
        self.state_header = stored.header(
            stored.STATE, identity, self.state_bytes, len(self.manifest)
        )

    @property
    def total_bytes(self) -> int:
        """All the memory that the export takes on a device, but for the threads' stacks."""
        return self.arena_bytes + self.weights_bytes + len(self.code) + 8 * len(self.words)

    def _ports(self) -> Iterator[tuple[Any, ...]]:
        for name, program in self.programs.items():
            yield from ((name, *port) for port in (*program.inputs, *program.outputs))

    def _place_variables(self) -> None:
        initial = self.deployment.initial
        given = {name: array.nbytes for name, array in initial.items()}
        used = {
            region.name: region.bytes
            for program in self.programs.values()
            for region in program.regions
            if region.is_variable and region.name not in initial
        }
        # This order is part of the stored format, since the manifest does not list these.
        moments = [
            prefix + name.removeprefix(abi.WEIGHTS)
            for name in initial
            for prefix in (abi.FIRST_MOMENTS, abi.SECOND_MOMENTS)
        ]
        last = dict.fromkeys([abi.STEPS, *moments])
        zeroed = {name: used[name] for name in (*sorted(used.keys() - last), *last) if name in used}
        offsets, size = _place({**given, **zeroed}, 0)
        tensors = {
            name: {"offset": offsets[name], "shape": array.shape, "dtype": array.dtype.name}
            for name, array in initial.items()
        }
        self.manifest = json.dumps({**self.deployment.manifest, "tensors": tensors}).encode()
        start = stored.variables_start(len(self.manifest))
        self.variables = {name: start + offset for name, offset in offsets.items()}
        self.stored_state_bytes = _place(given, start)[1]
        self.state_bytes = start + size

    def _add_tables(self, name: str, program: Program) -> None:
        regions = [(IN_ARENA, self.tensors), (IN_WEIGHTS, self._constant_offsets[name])] + [
            (IN_ARENA, self.state + self.variables[region.name])
            if region.is_variable
            else (IN_WEIGHTS, self._constant_offsets[region.name])
            for region in program.regions
        ]
        regions.append((NUMBER, 0))  # The last is that of the extents which kernels read.
        rows, entries = [], program.code.entries
        for step in program.steps:
            assert step.kind not in (abi.RELEASE, abi.FETCH)
            row = {
                abi.STEP_KIND: (NUMBER, step.kind),
                abi.STEP_FUNCTION: (IN_CODE, self.code_offsets[name] + entries[step.function]),
                abi.STEP_ARGUMENTS: (IN_ARENA, self.tables + 8 * len(self.words)),
                abi.STEP_COUNT: (NUMBER, step.amount),
            }
            rows += [row[word] for word in range(abi.STEP_WORDS)]
            for region, offset in step.arguments:
                self._add_word(program, *regions[region], offset)
        self.step_tables[name] = self.tables + 8 * len(self.words)
        for number, (base, offset) in enumerate(rows):
            if number % abi.STEP_WORDS == abi.STEP_COUNT:
                self._add_word(program, base, 0, offset)
            else:
                self.words.append((base, offset))

    def _add_word(self, program: Program, base: int, start: int, size: int) -> None:
        if program.sizing is not None:
            self.added_cells[len(self.words)], size = size, 0
        self.words.append((base, start + size))

    def weights(self) -> Iterator[bytes | memoryview]:
        """The file of weights, in pieces."""
        pieces: list[bytes | memoryview] = [self.weights_header, self.state_header, self.manifest]
        arrays = (raw_bytes(np.asarray(each)) for each in self.deployment.initial.values())
        for piece in (*pieces, *arrays, *self._constants.values()):
            yield piece
            yield bytes(-len(piece) % abi.ALIGNMENT)
