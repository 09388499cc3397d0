"""Graphs with free extents, compiled once and run at several shapes between guard pages."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from shohin import ops
from shohin.backend.plan import checker
from shohin.backend.plan.sheets import SheetWriter
from shohin.compiler.assembly import assemble
from shohin.compiler.pipeline import plan_graph
from shohin.ir import extents
from shohin.ir.assumptions import Assumptions
from shohin.ir.graphs import Graph, interpret
from shohin.ir.shapes import ShapeError
from shohin.runtime import memory
from shohin.runtime.free import FreeExecutable
from shohin.runtime.workspace import Workspace
from tests.engine import in_memory, spread_out
from tests.native import NATIVE_TARGETS
from tests.random_graphs.free import STEPS, channels_of, random_function
from tests.random_graphs.running import EagerMachine

# With 0, with 1, and on both sides of the widths of vectors and strips.
SIZES = [(2, 13, 21), (1, 1, 1), (1, 2, 3), (3, 16, 8), (1, 5, 35), (1, 33, 4), (0, 3, 4)]


class Compiled:
    """A seed's function, for the sizes that give the same answers as `sizes` do."""

    def __init__(self, seed, sizes):
        assumptions = Assumptions(sizes)

        def build():
            shape = [extents.symbol(axis, 40) if size else 0 for axis, size in enumerate(sizes)]
            x = ops.argument([*shape, channels_of(seed)], np.float32)
            return Graph((x,), tuple(random_function(seed, x)))

        graph, targets = assumptions.settled(build), list(NATIVE_TARGETS.values())
        with extents.judged_by(assumptions):
            self.planned = plan_graph(graph, EagerMachine(targets[seed % len(targets)], 2))
        arena, self.gaps = spread_out(self.planned.arena, flush_end=seed // 2 % 2)
        arena = replace(arena, supports={home: [] for home in arena.offsets})
        spread = replace(self.planned, arena=arena)
        self.program = assemble(spread, in_memory, symbols=3, conditions=assumptions.conditions)
        self.empty = [size == 0 for size in sizes]

    def suits(self, sizes):
        return self.empty == [n == 0 for n in sizes] and self.program.sizing.conditions.hold(sizes)

    def run(self, x):
        sizes, workspace = x.shape[:3], Workspace(2)
        checker.check_call(self.planned.schedule, self.planned.arena, sizes)
        executable = FreeExecutable(self.program, workspace)
        executable.lay_out(sizes)
        np.asarray(workspace.arena)[:] = 0xFF
        for gap in (extents.value_at(each, sizes) for each in self.gaps):
            assert memory.libc.mprotect(workspace.arena.address + gap, memory.PAGE, 0) == 0
        executable.inputs[0][...] = x
        executable.run()
        return [each.copy() for each in executable.outputs]


@pytest.mark.parametrize("seed", range(len(STEPS) + 3))
def test_one_program_gives_the_meaning_at_every_shape(seed):
    programs = []
    for sizes in SIZES:
        x = np.random.default_rng(seed).normal(size=(*sizes, channels_of(seed))).astype(np.float32)
        argument = ops.argument(x.shape, x.dtype)
        try:
            expected = interpret(Graph((argument,), tuple(random_function(seed, argument))), [x])
        except ShapeError:  # A window does not fit.
            continue
        suited = [each for each in programs if each.suits(sizes)]
        assert len(suited) <= 1
        if not suited:
            programs.append(Compiled(seed, sizes))
        for found, wanted in zip((suited or programs)[-1].run(x), expected, strict=True):
            tolerance = 1e-3 * (np.abs(wanted).max(initial=0) + 0.1)
            np.testing.assert_allclose(found, wanted, 0, tolerance, strict=True)
    assert len(programs) <= 4


def random_expression(random, depth, symbols):
    """One as an extent, and as a function of the symbols' values."""
    if depth == 0:
        choice = int(random.integers(-3, len(symbols) + 3))
        if 0 <= choice < len(symbols):
            return symbols[choice], lambda values: values[choice]
        return choice, lambda values: choice
    (a, f), (b, g) = (random_expression(random, depth - 1, symbols) for _ in range(2))
    divisor = int(random.choice([2, 3, 4, 32, -2]))
    return [
        (a + b, lambda v: f(v) + g(v)),
        (a - b, lambda v: f(v) - g(v)),
        (a * b, lambda v: f(v) * g(v)),
        (a // divisor, lambda v: f(v) // divisor),
        ((a + 1) // divisor - b, lambda v: (f(v) + 1) // divisor - g(v)),
        (a % divisor, lambda v: f(v) % divisor),
        (extents.most(a, b), lambda v: max(f(v), g(v))),
        (a // extents.most(b, 1), lambda v: f(v) // max(g(v), 1)),
    ][random.integers(8)]


def test_extents_do_the_arithmetic_of_integers():
    random, symbols = np.random.default_rng(0), [extents.symbol(n, 40) for n in range(2)]
    for _ in range(150):
        extent, meaning = random_expression(random, 3, symbols)
        writer = SheetWriter(2)
        cell, (low, high) = writer.cell(extent), extents.bounds(extent)
        for values in itertools.product([1, 2, 7, 64], [1, 5, 33]):
            assert extents.value_at(extent, values) == meaning(values), extent
            assert low <= writer.sheet.filled(values)[cell] == meaning(values) <= high, extent
