"""What every job's graphs go through: planning for one machine, and assembly into programs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from shohin.backend.kernels.kernel import Machine
from shohin.backend.plan.costs import Cost
from shohin.compiler.assembly import Generate, SaveWeights, assemble
from shohin.compiler.pipeline import Planned, Watch, plan_graph
from shohin.ir.graphs import Graph
from shohin.runtime.program import Program

_KERNEL_BYTES, _STEP_BYTES = 2000, 500  # Code and tables, for a step and for its evaluation.


def code_bytes(cost: Cost) -> int:
    return cost.kernels * _KERNEL_BYTES + cost.steps * _STEP_BYTES


@dataclass(frozen=True)
class Toolchain:
    machine: Machine
    precision: str
    save: SaveWeights
    generate: Generate
    watch: Watch

    def plan(
        self,
        graph: Graph,
        winograd: bool = True,
        adjust: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> Planned:
        self.watch("lowered", graph)
        graphs = [graph]
        del graph  # So that it is freed once the first rewrite has replaced it.
        return plan_graph(graphs.pop(), self.machine, winograd, adjust, self.precision, self.watch)

    def program(self, planned: Planned) -> Program:
        return assemble(planned, self.save, self.generate)
