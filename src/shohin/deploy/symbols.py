"""The object file: the programs' code, and the functions that the header declares.

It calls nothing and has no writable data, so all that changes lives in the caller's arena.
"""

from __future__ import annotations

import math
import re
import struct

import numpy as np

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.deploy import stored
from shohin.deploy.layout import IN_ARENA, IN_CODE, IN_WEIGHTS, NUMBER, PAGE, Layout
from shohin.runtime import abi
from shohin.runtime.program import Port
from shohin.specs import DType

# Statuses. A positive one is a failed step's number, counted from `failure_base`.
BAD_ARENA, BAD_WEIGHTS, BAD_STATE, BAD_THREADS, BAD_SAMPLES, NOT_FINITE = range(-1, -7, -1)
BAD_SHAPE = -7

_BYTE, _FLOAT = np.dtype(np.uint8), np.dtype(np.float32)
# The caller's struct, which is copied to the pool's semaphore line.
_SEMAPHORE, _WAIT, _POST, _YIELD = range(4)


def failure_base(layout: Layout, name: str) -> int:
    return 1 + (len(layout.programs["run"].steps) if name == "step" else 0)


class _Symbol(Function):
    """A function with a name and parameters of its own. C reads the result's low half as an int."""

    def __init__(self, layout: Layout, name: str, *parameters: str, internal: bool = False) -> None:
        super().__init__(layout.deployment.target)
        listed = ", ".join(["ptr %table", *parameters])
        self._head = f"define {'internal ' * internal}i64 @{name}({listed})"

    def text(self) -> str:
        return re.sub(r"define i64 @entry\(.*?\)", self._head, super().text(), count=1)

    def at(self, offset: int, base: str = "%table") -> Pointer:
        """The words at a byte offset from the arena, or from another named address."""
        return (Pointer(self, base, _BYTE) + offset).retyped(INDEX)

    def address(self, pointer: str) -> Vector:
        return self.value(f"ptrtoint ptr {pointer} to i64", INDEX)

    def invoke(self, function: Pointer, *arguments: Pointer | Index) -> Vector:
        listed = (
            str(each if isinstance(each, Pointer) else self.index(each)) for each in arguments
        )
        return self.value(f"call i64 {function.text}({', '.join(listed)})", INDEX)

    def require_header(self, place: Pointer, expected: bytes, status: int) -> None:
        for number, (word,) in enumerate(struct.iter_unpack("<q", expected)):
            self.finish_if((place + number).load().differs(word), status)

    def require_state(self, layout: Layout) -> None:
        """A trained state is also taken from another object with the same size and manifest."""
        state, header = self.at(layout.state), layout.state_header
        words = [word for (word,) in struct.iter_unpack("<q", header)]
        foreign = self.literal(False, np.bool_)
        for number, word in enumerate(words):
            if layout.deployment.step and number in stored.IDENTITY_WORDS:
                foreign |= (state + number).load().differs(word)
            else:
                self.finish_if((state + number).load().differs(word), BAD_STATE)
        if layout.deployment.step:
            with self.when(foreign):
                given = self.at(layout.state + stored.HEADER_BYTES).retyped(_BYTE)
                for place in self.loop(0, len(layout.manifest)):
                    own = (Pointer(self, "@.manifest", _BYTE) + place).load()
                    self.finish_if((given + place).load().differs(own), BAD_STATE)
                for number in stored.IDENTITY_WORDS:
                    (state + number).store(words[number])

    def fill(self, target: Pointer, size: int, source: Pointer | None = None) -> None:
        """Copy or clear whole lines."""
        for word in self.loop(0, size // 8, 8):
            (target + word).store((source + word).load(8) if source else self.literal(0, INDEX, 8))


def _init(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_init", "ptr %weights", "i64 %size")
    arena, weights = code.address("%table"), code.address("%weights")
    code.finish_if(arena.equals(0) | (arena % abi.ALIGNMENT).differs(0), BAD_ARENA)
    size = Vector(code, "%size", INDEX, 1)
    code.finish_if(weights.equals(0) | size.differs(layout.weights_bytes), BAD_WEIGHTS)
    code.require_header(code.at(0, "%weights"), layout.weights_header, BAD_WEIGHTS)

    code.fill(code.table, layout.tables)
    (code.table + abi.POOL_THREADS).store(1)
    bases = code.local(INDEX, 4)
    addresses = {NUMBER: code.index(0), IN_ARENA: arena, IN_WEIGHTS: weights}
    for base, address in (addresses | {IN_CODE: code.address("@.code")}).items():
        (bases + base).store(address)
    for number in code.loop(0, len(layout.words)):
        word = (code.at(0, "@.tables") + number).load()
        (code.at(layout.tables) + number).store((bases + (word & 3)).load() + (word >> 2))
    given = layout.stored_state_bytes
    code.fill(code.at(layout.state), given, code.at(stored.HEADER_BYTES, "%weights"))
    code.fill(code.at(layout.state + given), layout.state_bytes - given)
    if ranges := layout.deployment.ranges:
        code.fill(code.at(layout.cells), layout.cells_bytes)
        largest = code.local(INDEX, len(ranges.extents))
        for number, extent in enumerate(ranges.extents):
            (largest + number).store(extent.values[-1])
        code.invoke(code.at(0, "@.resize"), code.table, largest)
    return code


def _resize(layout: Layout, prefix: str) -> _Symbol:
    """Nothing changes unless the extents are taken. Each word then moves as its cell does."""
    code, ranges = _Symbol(layout, f"{prefix}_resize", "ptr %extents"), layout.deployment.ranges
    program = layout.programs["run"]
    assert ranges is not None and program.sizing is not None
    code.require_state(layout)
    code.finish_if(code.address("%extents").equals(0), BAD_SHAPE)
    cells, trial = code.at(layout.cells), code.at(layout.cells + layout.cells_bytes)
    code.fill(trial, layout.cells_bytes, code.at(0, "@.cells"))
    for number, extent in enumerate(ranges.extents):
        value = (code.at(0, "%extents") + number).load()
        code.finish_if(~(value - extent.values[0]).within(len(extent.values)), BAD_SHAPE)
        for symbol in extent.symbols:
            (trial + symbol).store(value)
    filler = code.at(program.code.entries[program.sizing.filler], "@.code")
    code.invoke(filler, code.at(0, "@.rows"), code.address(trial.text), len(ranges.sheet.rows), 0)
    for cell in ranges.checks:
        code.finish_if((trial + cell).load() < 0, BAD_SHAPE)
    code.finish_if((trial + ranges.arena_cell).load() > ranges.arena_bytes, BAD_SHAPE)
    for pair in code.loop(0, 2 * len(layout.added_cells), 2):
        word, added = ((code.at(0, "@.added") + (pair + part)).load() for part in range(2))
        place = code.at(layout.tables) + word
        place.store(place.load() + (trial + added).load() - (cells + added).load())
    code.fill(cells, layout.cells_bytes, trial)
    return code


def _sheet_data(layout: Layout, prefix: str) -> list[str]:
    if (ranges := layout.deployment.ranges) is None:
        return []
    cells = np.zeros(layout.cells_bytes // 8, "<i8")
    cells[: len(ranges.sheet.cells)] = ranges.sheet.cells
    tables: dict[str, object] = {
        "cells": cells,
        "rows": ranges.sheet.rows or [0],
        "added": list(layout.added_cells.items()),
    }
    # Called by this name, it needs no table of procedures.
    return [f"@.resize = internal alias i64 (ptr, ptr), ptr @{prefix}_resize"] + [
        f"@.{name} = internal constant {_bytes(np.array(table, '<i8').tobytes())}, align 8"
        for name, table in tables.items()
    ]


def _drive(code: _Symbol, layout: Layout, name: str) -> None:
    driver = code.at(layout.code_offsets[name] + layout.programs[name].code.driver, "@.code")
    reached = code.invoke(driver, code.at(layout.step_tables[name]), code.address("%table"), 0, -1)
    code.finish_if(reached < 0, ~reached + failure_base(layout, name))


def _run(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_run")
    code.require_state(layout)
    if abi.CALL_COUNTER in layout.variables:  # So that each call draws new random numbers.
        calls = code.at(layout.state + layout.variables[abi.CALL_COUNTER]).retyped(np.uint32)
        calls.store(calls.load() + 1)
    _drive(code, layout, "run")
    return code


def _step(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_step", "i64 %samples", "float %rate", "ptr %loss")
    code.require_state(layout)
    step, samples = layout.deployment.step, Vector(code, "%samples", INDEX, 1)
    assert step is not None
    code.finish_if((samples < step.fewest_samples) | (samples > step.batch_size), BAD_SAMPLES)
    batch = step.program.ports("input") + step.program.ports("label")
    (shares,), (rate,) = step.program.ports("share"), step.program.ports("rate")
    (loss,), (norm,) = step.program.ports("loss"), step.program.ports("norm")

    def data(port: Port, dtype: DType = _FLOAT) -> Pointer:
        return code.at(layout.tensors + port.offset).retyped(dtype)

    rows = math.prod(shares.shape)
    count = samples if step.fewest_samples < step.batch_size else code.index(rows)
    # Padding repeats a real sample, which cannot overflow where the arena's leftovers might.
    for row in code.loop(count, rows):
        for port in batch:
            size = port.bytes // rows
            for start, lanes in code.strips(size, abi.ALIGNMENT):
                first = data(port, _BYTE) + start
                (first + row * size).store(first.load(lanes))
    share = code.literal(1, _FLOAT) if step.sum_over_batch else 1 / count.convert(_FLOAT)
    for row in code.loop(0, rows):
        (data(shares) + row).store((count > row).select(share, 0))
    data(rate).store(Vector(code, "%rate", _FLOAT, 1))
    _drive(code, layout, "step")
    with code.when(code.address("%loss").differs(0)):
        Pointer(code, "%loss", _FLOAT).store(data(loss).load())
    total = data(loss).load().at_least(-data(loss).load()) + data(norm).load()
    code.finish_if(~(total < math.inf), NOT_FINITE)
    return code


def _forwarder(layout: Layout, name: str, slot: int) -> _Symbol:
    """The pool passes its semaphore line, and the caller's function wants its own semaphore."""
    code = _Symbol(layout, name, internal=True)
    function, semaphore = ((code.table + each).load_pointer(INDEX) for each in (slot, _SEMAPHORE))
    code.invoke(function, semaphore)
    return code


def _share(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_share", "i64 %threads", "ptr %waiting")
    threads, pool = Vector(code, "%threads", INDEX, 1), code.table
    waiting = Pointer(code, "%waiting", INDEX)
    valid = (threads - 1).within(layout.threads) & code.address("%waiting").differs(0)
    code.finish_if(~valid | (pool + abi.POOL_THREADS).load().differs(1), BAD_THREADS)
    for slot in (_WAIT, _POST, _YIELD):
        code.finish_if((waiting + slot).load().equals(0), BAD_THREADS)
    code.fill(pool, layout.tables)
    (pool + abi.POOL_SEMAPHORE).store(waiting.load(4))
    (pool + abi.POOL_SLEEP).store(code.address("@.wait"))
    (pool + abi.POOL_WAKE).store(code.address("@.post"))
    (pool + abi.POOL_YIELD).store((waiting + _YIELD).load())
    (pool + abi.POOL_THREADS).store(threads)
    for thread in code.loop(0, threads):
        (pool + abi.POOL_THREAD_LINES + thread * abi.LINE + abi.THREAD_NUMBER).store(thread)
    return code


def _work(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_work", "i64 %thread")
    thread = Vector(code, "%thread", INDEX, 1)
    code.finish_if(~(thread - 1).within(layout.threads - 1), BAD_THREADS)
    line = code.table + abi.POOL_THREAD_LINES + thread * abi.LINE
    code.finish_if((line + abi.THREAD_NUMBER).load().differs(thread), BAD_THREADS)
    code.invoke(code.at(layout.programs["run"].code.worker, "@.code"), line)
    return code


def _stop(layout: Layout, prefix: str) -> _Symbol:
    code = _Symbol(layout, f"{prefix}_stop")
    pool = code.table
    threads = (pool + abi.POOL_THREADS).load()
    for word in (abi.POOL_STOP, abi.POOL_THREADS):
        code.write(f"store atomic i64 1, {pool + word} seq_cst, align 8")
    for _ in code.loop(1, threads):
        code.invoke(code.at(0, "@.post"), pool + abi.POOL_SEMAPHORE)
    return code


def _bytes(contents: bytes | bytearray) -> str:
    escaped = contents.hex("\\")
    return f'[{len(contents)} x i8] c"\\{escaped}"'


def object_file(layout: Layout, prefix: str) -> bytes:
    makers = [_init, _run, _share, _work, _stop, *([_step] if layout.deployment.step else [])]
    makers += [_resize] if layout.deployment.ranges else []
    functions = [make(layout, prefix) for make in makers]
    functions += [_forwarder(layout, ".wait", _WAIT), _forwarder(layout, ".post", _POST)]
    tables = np.array([offset << 2 | base for base, offset in layout.words], "<i8").tobytes()
    parts = [
        # A function's prologue is the one kind of data that LLVM places among instructions.
        f"define internal void @.code() nounwind align {PAGE} prologue {_bytes(layout.code)}",
        "{ unreachable }",
        f"@.tables = internal constant {_bytes(tables)}, align 8",
        f"@.manifest = internal constant {_bytes(layout.manifest)}",
        *_sheet_data(layout, prefix),
        *(function.text() for function in functions),
    ]
    return compile_object("\n".join(parts), layout.deployment.target)
