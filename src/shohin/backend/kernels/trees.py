"""The kernel of forests of decision trees."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from shohin.backend.codegen import scalar
from shohin.backend.codegen.function import Function, smaller
from shohin.backend.codegen.vector import Pointer, Vector
from shohin.backend.kernels.kernel import Kernel, share
from shohin.ir.dtypes import INT64
from shohin.ir.reduction import identity
from shohin.ir.trees import RECORD, TREES_AT_ONCE, Vote
from shohin.specs import DType

_BLOCK_ROWS = 256  # They all pass through a few trees while those trees are in the cache.
_WALK_CYCLES = 40  # For one row and one tree, which is typically ten levels deep.


@dataclass(frozen=True)
class VoteKernel(Kernel):
    """`ir.trees.Vote`, for contiguous pointers (samples, nodes, roots, weights, result).

    A row walks down several trees side by side, until none of its walks moves. The result
    overlaps no input. No scratch. Tasks share the rows.
    """

    takes_extents = True

    vote: Vote
    integers: DType
    floats: DType
    rows: int
    features: int
    trees: int

    @property
    def dtypes(self) -> Sequence[DType]:
        return self.integers, self.integers, self.integers, self.floats, self.floats

    @property
    def tasks(self) -> int:
        return self.machine.task_count(self.rows * self.trees * _WALK_CYCLES, self.rows)

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        samples, nodes, roots, weights, result = pointers
        first, stop = share(task, self.tasks, self.rows)
        targets, start = self.vote.targets, identity(self.vote.function, self.floats)
        for place in code.loop(first * targets, stop * targets):
            (result + place).store(start)
        for block in code.loop(first, stop, _BLOCK_ROWS):
            for tree in code.loop(0, self.trees, TREES_AT_ONCE):
                for row in code.loop(block, smaller(block + _BLOCK_ROWS, stop)):
                    for leaf in self._leaves(samples + row * self.features, nodes, roots + tree):
                        self._count(leaf, weights, result + row * targets)

    def _leaves(self, sample: Pointer, nodes: Pointer, roots: Pointer) -> list[Pointer]:
        code, unsigned = sample.code, f"u{self.integers.itemsize}"
        walks = [code.mutable((roots + n).load().convert(INT64)) for n in range(TREES_AT_ONCE)]
        with code.repeat() as again:
            changes = []
            for walk in walks:
                node = nodes + walk.value * RECORD
                feature, low, span = ((node + field).load() for field in range(3))
                key = (sample + feature.convert(INT64)).load()
                beyond = (key - low).bitcast(unsigned) > span.bitcast(unsigned)
                # The child is loaded by its position, since a branch would be mispredicted.
                child = (node + 3 + beyond.convert(INT64)).load().convert(INT64)
                changes.append(child ^ walk.value)
                walk.value = child
            again.value = reduce(Vector.__or__, changes).differs(0)
        return [nodes + walk.value * RECORD for walk in walks]

    def _count(self, leaf: Pointer, weights: Pointer, totals: Pointer) -> None:
        code, combine = leaf.code, scalar.FUNCTIONS[self.vote.function]
        totals, votes = (
            totals + (leaf + 1).load().convert(INT64),
            weights + (leaf + 2).load().convert(INT64),
        )
        for start, lanes in code.strips(self.vote.width, code.target.lanes(self.floats)):
            total = totals + start
            total.store(combine(total.load(lanes), (votes + start).load(lanes)))
