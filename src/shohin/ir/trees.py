"""Walking samples down a forest of decision trees, and combining the votes of their leaves."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shohin.ir.core import Node, Primitive, TensorType
from shohin.ir.elementwise import FUNCTIONS
from shohin.ir.reduction import identity
from shohin.specs import Array

RECORD = 5  # Integers for each node.
TREES_AT_ONCE = 8  # Their loads overlap, where a single walk would wait for each in turn.


@dataclass(frozen=True)
class Vote(Primitive):
    """[rows, targets], from integer samples [rows, features], nodes, roots and a vector of weights.

    A node is (feature, low, span, inside, outside), in the samples' type. It sends a sample to the
    node `inside` if sample[feature] - low, as an unsigned number, is at most `span`. A leaf is
    (0, target, offset, itself, itself), and votes with the `width` weights from that offset for as
    many targets from that one. `function` combines the votes, in the order of the roots.

    Nothing is checked as it runs: the nodes must have no cycle, and stay within the other operands.
    """

    targets: int
    width: int
    function: str

    def infer(self, x: TensorType, *tables: TensorType) -> TensorType:
        nodes, roots, weights = tables
        assert x.dtype == nodes.dtype == roots.dtype and nodes.shape[1] == RECORD
        assert roots.size % TREES_AT_ONCE == 0
        return TensorType((x.shape[0], self.targets), weights.dtype)

    def evaluate(self, *inputs: Array) -> Array:
        x, nodes, roots, weights = inputs
        rows, unsigned = np.arange(len(x))[:, None], f"u{x.itemsize}"
        before, reached = None, np.broadcast_to(roots, (len(x), len(roots)))
        while before is None or not np.array_equal(before, reached):
            feature, low, span, inside, outside = np.moveaxis(nodes[reached], 2, 0)
            within = (x[rows, feature] - low).view(unsigned) <= span.astype(unsigned)
            before, reached = reached, np.where(within, inside, outside)
        start, steps = identity(self.function, weights.dtype), np.arange(self.width)
        totals = np.full((len(x), self.targets), start, weights.dtype)
        for leaves in nodes[reached.T]:
            places, votes = (rows, leaves[:, 1:2] + steps), weights[leaves[:, 2:3] + steps]
            totals[places] = FUNCTIONS[self.function].meaning(totals[places], votes)
        return totals

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return 0 if position == axis == 0 else None
