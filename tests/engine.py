"""Compiling and running a bare graph, for the tests of kernels, rewrites and the planner."""

import numpy as np

from shohin.codegen.target import host_target
from shohin.compiler.assembly import assemble
from shohin.compiler.pipeline import plan_graph
from shohin.graph import ops
from shohin.graph.core import Graph, interpret
from shohin.kernels.contract import Machine
from shohin.runtime import cache, memory
from shohin.runtime.session import Executable, Session
from tests.support import assert_close


def graph_of(function, *arrays):
    inputs = tuple(ops.argument(array.shape, array.dtype) for array in arrays)
    return Graph(inputs, tuple(function(*inputs)))


def build(graph, threads=1, target=None, **options):
    """The graph's executable and its session."""
    weights = {}

    def save(contents):
        name = cache.digest(contents)
        weights[name] = memory.holding(contents)
        return name

    planned = plan_graph(graph, Machine(target or host_target(), threads), **options)
    session = Session(threads)
    return Executable(assemble(planned, save), weights, session), session


def execute(graph, arrays, variables=None, **options):
    """The graph's results as generated code computes them: its outputs, then its updates."""
    executable, session = build(graph, **options)
    for name, array in (variables or {}).items():
        session.variable(name, array.nbytes).array(array.shape, array.dtype)[...] = array
    np.asarray(session.arena)[:] = 0xFF  # NaN, so that reading what was never written shows.
    for port, array in zip(executable.inputs, arrays, strict=True):
        port[...] = array
    executable.run()
    stored = [
        session.variable(name, value.type.bytes).array(value.shape, value.dtype)
        for name, value in graph.updates.items()
    ]
    return [array.copy() for array in (*executable.outputs, *stored)]


def check_compiled(function, *arrays, tolerance=1e-4, **options):
    """Compare generated code with the NumPy meaning. `function` gives a list of values."""
    graph = graph_of(function, *arrays)
    pairs = zip(execute(graph, arrays, **options), interpret(graph, arrays), strict=True)
    for found, expected in pairs:
        assert_close(found, expected, tolerance)
