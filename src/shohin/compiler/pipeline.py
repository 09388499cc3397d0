"""From a graph to a program."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from shohin.backend.kernels.kernel import Machine
from shohin.backend.plan import arena, checker
from shohin.backend.plan.scheduling import schedule
from shohin.backend.plan.selection import Selection
from shohin.backend.plan.steps import Schedule
from shohin.ir.graphs import Graph
from shohin.transforms.bytes import contract_bytes
from shohin.transforms.lowering import decompose, expand_narrow_casts, expand_scans
from shohin.transforms.passes import rewrite
from shohin.transforms.simplify import simplify


@dataclass(frozen=True)
class Planned:
    """Everything about a program but its machine code, which takes most of the time to make."""

    graph: Graph
    machine: Machine
    schedule: Schedule
    arena: arena.Arena


def plan_graph(
    graph: Graph,
    machine: Machine,
    winograd: bool = True,
    adjust: Callable[[Graph], Graph] = lambda graph: graph,
) -> Planned:
    """`adjust` may change the graph once it consists of nothing but what kernels compute."""
    graph = simplify(rewrite(graph, [decompose]))
    if (dtype := machine.target.byte_products) is not None:
        graph = rewrite(graph, [partial(contract_bytes, dtype=dtype)])
    graph = rewrite(graph, [expand_narrow_casts, Selection(machine, winograd).rule])
    graph = rewrite(adjust(graph), [expand_scans])
    steps = schedule(graph, machine)
    placed = arena.place(steps)
    checker.check(steps, placed.address, placed.size)
    return Planned(graph, machine, steps, placed)
