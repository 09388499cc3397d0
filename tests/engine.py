"""Compiling and running a bare graph, for the tests of kernels, rewrites and the planner."""

from dataclasses import replace

import numpy as np

from shohin import ops
from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.assembly import assemble, raw_bytes
from shohin.compiler.pipeline import plan_graph
from shohin.ir.graphs import Graph, interpret
from shohin.runtime import cache, memory
from shohin.runtime.workspace import Executable, Workspace
from tests.support import assert_close


def graph_of(function, *arrays):
    inputs = tuple(ops.argument(array.shape, array.dtype) for array in arrays)
    return Graph(inputs, tuple(function(*inputs)))


def spread_out(arena, flush_end):
    """Each buffer on pages of its own, touching an unused page at its start or at its end."""
    offsets, gaps, size = {}, [0], memory.PAGE
    for home in arena.offsets:
        pages = -(-home.bytes // memory.PAGE) * memory.PAGE
        offsets[home] = size + (pages - home.bytes) * flush_end
        gaps.append(size + pages)
        size += pages + memory.PAGE
    return replace(arena, offsets=offsets, size=size), gaps


def in_memory(array):
    pages = memory.holding(raw_bytes(array))
    pages.name = cache.digest(raw_bytes(array))
    return pages


def build(graph, threads=1, target=None, guard=None, **options):
    """The graph's executable and its workspace, with the arena full of NaN.

    With `guard` as "before" or "after", a stray byte on that side of any buffer ends the process.
    """
    planned = plan_graph(graph, Machine(target or host_target(), threads), **options)
    arena, gaps = spread_out(planned.arena, guard == "after") if guard else (planned.arena, [])
    workspace = Workspace(threads)
    executable = Executable(assemble(replace(planned, arena=arena), in_memory), workspace)
    np.asarray(workspace.arena)[:] = 0xFF
    for gap in gaps:
        assert memory.libc.mprotect(workspace.arena.address + gap, memory.PAGE, 0) == 0
    return executable, workspace


def execute(graph, arrays, variables=None, **options):
    """The graph's results as generated code computes them: its outputs, then its updates."""
    executable, workspace = build(graph, **options)
    for name, array in (variables or {}).items():
        workspace.variable(name, array.nbytes).array(array.shape, array.dtype)[...] = array
    for port, array in zip(executable.inputs, arrays, strict=True):
        port[...] = array
    executable.run()
    stored = [
        workspace.variable(name, value.type.bytes).array(value.shape, value.dtype)
        for name, value in graph.updates.items()
    ]
    return [array.copy() for array in (*executable.outputs, *stored)]


def check_compiled(function, *arrays, tolerance=1e-4, **options):
    """Compare generated code with the NumPy meaning. `function` gives a list of values."""
    graph = graph_of(function, *arrays)
    pairs = zip(execute(graph, arrays, **options), interpret(graph, arrays), strict=True)
    for found, expected in pairs:
        assert_close(found, expected, tolerance)
