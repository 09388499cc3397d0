"""Forests of decision trees. Every sample walks down every tree, one level at a time.

Numbers are compared as unsigned integers in the same order, with NaN between the two infinities
where that order wraps around. Any comparison, wherever it sends NaN, is then one test of a range.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require
from shohin.specs import Array

_MOST_UNROLLED_LEVELS = 32


@dataclass(frozen=True)
class Forest:
    """Nodes are numbered across all trees, and each array but `roots` has an entry for each.

    A node sends a sample to `inside` if low <= sample[feature] <= high, and otherwise to `outside`.
    NaN goes inside where `takes_nan`. Such a range must be empty, or reach one of the infinities.
    At a leaf, `inside` and `outside` are the leaf's own number.
    """

    roots: Array
    feature: Array
    low: Array
    high: Array
    takes_nan: Array
    inside: Array
    outside: Array

    def levels(self) -> list[Array]:
        """The nodes that lie at each depth."""
        found = [np.unique(self.roots)]
        while (branches := found[-1][self.inside[found[-1]] != found[-1]]).size:
            require(len(found) <= len(self.feature), "one of its trees has a cycle")
            found.append(np.union1d(self.inside[branches], self.outside[branches]))
        return found


def _ordered(x: Value) -> Value:
    """Signed integers in the order of these floats. NaN is the one above infinity."""
    signed = np.dtype(f"i{x.dtype.itemsize}")
    bits = ops.bitcast(x, signed)
    size = bits & int(np.iinfo(signed).max)
    beyond = int(np.array(np.inf, x.dtype).view(signed)) + 1
    return ops.where(size >= beyond, beyond, ops.where(bits < 0, -size, size))


def _records(forest: Forest, like: Value) -> Array:
    """For each node: its feature, its range's start and span, and where it sends a sample."""

    def ordered(numbers: Array | float) -> Array:
        return ops.known(_ordered(ops.constant(numbers, like.dtype)))

    low, high, nan = ordered(forest.low), ordered(forest.high), ordered(np.nan)
    empty = ~(forest.low <= forest.high)
    reaches_top = forest.high == np.inf
    low = np.where(forest.takes_nan & (empty | ~reaches_top), nan, low)
    high = np.where(forest.takes_nan & (empty | reaches_top), nan, high)
    # No range is empty, so a node that takes nothing goes outside either way.
    inside = np.where(empty & ~forest.takes_nan, forest.outside, forest.inside)
    columns = forest.feature, low, high - low, inside, forest.outside
    return np.stack([each.astype(nan.dtype) for each in columns], 1)


def leaves_reached(x: Value, forest: Forest) -> Value:
    """The leaf of each tree that each row of floats reaches, as [rows, trees]."""
    rows, width = x.shape
    last = int(forest.feature.max())
    require(last < width, f"a tree reads feature {last}, but there are only {width}")
    keys = ops.reshape(_ordered(x), [x.size])
    starts = ops.iota([rows, 1]) * width
    table, unsigned = ops.constant(_records(forest, x)), f"u{x.dtype.itemsize}"

    def descend(nodes: Value) -> list[Value]:
        record = ops.gather(table, nodes, check=False)
        feature, low, span, inside, outside = (
            ops.reshape(each, nodes.shape) for each in ops.split(record, 2, [1] * 5)
        )
        key = ops.gather(keys, starts + ops.cast(feature, INT64), check=False)
        within = ops.bitcast(key - low, unsigned) <= ops.bitcast(span, unsigned)
        return [ops.cast(ops.where(within, inside, outside), INT64)]

    nodes = ops.constant(forest.roots[None], INT64) + starts * 0
    depth = len(forest.levels()) - 1
    if depth > _MOST_UNROLLED_LEVELS:
        return ops.scan(descend, [nodes], [], depth)[0]
    for _ in range(depth):
        (nodes,) = descend(nodes)
    return nodes
