"""Finds the first node of a graph whose machine code does not compute its NumPy meaning."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence

import numpy as np

from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.assembly import assemble, raw_bytes
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Inference
from shohin.compiler.pipeline import plan_graph
from shohin.compiler.stages import made_by
from shohin.errors import ShohinError
from shohin.ir.core import Leaf, Node, Value, Variable, evaluate_node
from shohin.ir.graphs import Graph
from shohin.runtime import cache, memory
from shohin.runtime.memory import Pages
from shohin.runtime.workspace import Executable, Workspace
from shohin.specs import Array

_TOLERANCE = 1e-3  # Of a tensor's largest finite value: far above rounding, and below a fault.


def _held(array: Array) -> Pages:
    pages = memory.holding(raw_bytes(array))
    pages.name = cache.digest(raw_bytes(array))
    return pages


def _difference(found: Array, expected: Array) -> str | None:
    if "float" in expected.dtype.name:
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        allowed = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
        wrong = ~np.isclose(found, expected, 0, allowed, equal_nan=True)
    else:
        wrong = np.asarray(found != expected)
    if not wrong.any():
        return None
    where = np.unravel_index(wrong.argmax(), wrong.shape)
    return (
        f"{wrong.sum()} of {wrong.size} values differ, first at {list(map(int, where))}: "
        f"{found[where]} for {expected[where]}"
    )


def _named(node: Node) -> str:
    return f"{node.origin or 'a node'} ({type(node.operation).__name__} of {node.outputs[0].type})"


def first_difference(
    graph: Graph, arrays: Sequence[Array], variables: Mapping[str, Array], threads: int
) -> str | None:
    """Each node is judged on the operands that compiled code gave it, so errors do not pile up.

    Variables that are not given are zeros.
    """

    def compiled(values: Sequence[Value]) -> list[Array]:
        planned = plan_graph(Graph(graph.inputs, tuple(values)), Machine(host_target(), threads))
        workspace = Workspace(threads)
        workspace.variables.update({name: _held(array) for name, array in variables.items()})
        executable = Executable(assemble(planned, _held), workspace)
        for port, array in zip(executable.inputs, arrays, strict=True):
            port[...] = array
        executable.run()
        return [output.copy() for output in executable.outputs]

    nodes = [node for node in graph.nodes if not isinstance(node.operation, Leaf)]
    values = [value for node in nodes for value in node.outputs]
    known = dict(zip((*graph.inputs, *values), (*arrays, *compiled(values)), strict=True))

    def contents(value: Value) -> Array:
        if isinstance(value.operation, Variable):
            return variables.get(value.operation.name, np.zeros(value.shape, value.dtype))
        return known[value] if value.array is None else value.array

    for node in nodes:
        meant = evaluate_node(node, list(map(contents, node.inputs)))
        for value, expected in zip(node.outputs, meant, strict=True):
            if difference := _difference(known[value], expected):
                return f"{_named(node)} differs from its NumPy meaning: {difference}"

    # Keeping every value has kept rewrites and fusion from acting, so let them, up to some node.
    def fused_difference(count: int) -> str | None:
        later = {value for node in nodes[count:] for value in node.inputs}.union(graph.results)
        wanted = [value for node in nodes[:count] for value in node.outputs if value in later]
        differences = map(_difference, compiled(wanted), [known[value] for value in wanted])
        return next(filter(None, differences), None)

    if not nodes or fused_difference(len(nodes)) is None:
        return None
    count = bisect.bisect_left(range(len(nodes)), True, 1, key=lambda n: bool(fused_difference(n)))
    return (
        f"{_named(nodes[count - 1])} is right alone, but differs once it is rewritten or fused "
        f"with the nodes before it: {fused_difference(count)}"
    )


def verify_call(model: ModelHandle, arrays: Sequence[Array], threads: int) -> None:
    """For SHOHIN_CHECK_NODES, with the inputs of a call. State is taken to be zeros."""
    job = Inference(tuple(array.shape for array in arrays), threads=threads)
    graph = made_by(model, job, host_target(), "lowered")
    assert isinstance(graph, Graph)
    if found := first_difference(graph, arrays, {}, threads):
        raise ShohinError(found)
