"""Forests of decision trees, from the comparisons that files hold to the `Vote` primitive.

Numbers are compared as unsigned integers in the same order, with NaN between the two infinities
where that order wraps around. Any comparison, wherever it sends NaN, is then one test of a range.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.ir.core import Value, apply
from shohin.ir.reduction import identity
from shohin.ir.shapes import require
from shohin.ir.trees import TREES_AT_ONCE, Vote
from shohin.specs import Array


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


@dataclass(frozen=True)
class Votes:
    """Each vote gives a weight to one target, for the samples that reach one leaf."""

    leaves: Array
    targets: Array
    weights: Array


def _require_no_cycle(forest: Forest) -> None:
    """Take away the nodes that none leads to, again and again. Only a cycle's would remain."""
    count = len(forest.feature)
    branches = forest.inside != np.arange(count)
    children = np.stack([forest.inside, forest.outside], 1)
    parents = np.bincount(children[branches].ravel(), minlength=count)
    free = np.flatnonzero(parents == 0)
    while free.size:
        following, uses = np.unique(children[free[branches[free]]], return_counts=True)
        parents[following] -= uses
        free = following[parents[following] == 0]
    require(not parents.any(), "one of its trees has a cycle")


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


def _with_votes(
    records: Array, forest: Forest, votes: Votes, targets: int, function: str
) -> tuple[Array, Array]:
    """The records with their leaves filled in, and a matrix with a row of weights for each leaf."""
    leaves = np.flatnonzero(forest.inside == np.arange(len(records)))
    require(np.isin(votes.leaves, leaves).all(), "a node that is not a leaf has a vote")
    # In boosting a leaf votes for one target. Otherwise each has a weight for all of them.
    first = np.zeros(len(records), np.int64)
    first[votes.leaves] = votes.targets
    width = 1 if np.array_equal(first[votes.leaves], votes.targets) else targets
    first *= width == 1
    dtype, rows = votes.weights.dtype, np.searchsorted(leaves, votes.leaves)
    weights = np.full((len(leaves), width), identity(function, dtype), dtype)
    getattr(np, function).at(weights, (rows, votes.targets - first[votes.leaves]), votes.weights)
    records[leaves, :3] = np.stack([leaves * 0, first[leaves], np.arange(len(leaves)) * width], 1)
    return records, weights


def vote(x: Value, forest: Forest, votes: Votes, targets: int, function: str = "add") -> Value:
    """The votes for rows of floats, as [rows, targets], by "add", "minimum" or "maximum"."""
    last = int(forest.feature.max())
    require(last < x.shape[1], f"a tree reads feature {last}, but there are only {x.shape[1]}")
    require(
        len(votes.leaves) == len(votes.targets) == len(votes.weights),
        "its lists of leaves, targets and weights differ in length",
    )
    known = (votes.targets >= 0) & (votes.targets < targets)
    require(known.all(), "a leaf votes for a target that does not exist")
    require(len(forest.feature) * targets < 2**31, "its leaves have too many weights")
    _require_no_cycle(forest)
    # The kernel takes trees in whole groups, so one more leaf, with no vote, fills the last group.
    spare = len(forest.feature)
    filled = Forest(
        np.pad(forest.roots, (0, -len(forest.roots) % TREES_AT_ONCE), constant_values=spare),
        *(
            np.pad(each, (0, 1))
            for each in (forest.feature, forest.low, forest.high, forest.takes_nan)
        ),
        *(np.append(each, spare) for each in (forest.inside, forest.outside)),
    )
    records, weights = _with_votes(_records(filled, x), filled, votes, targets, function)
    tables = records, filled.roots.astype(records.dtype), weights.ravel()
    operation = Vote(targets, weights.shape[1], function)
    return apply(operation, _ordered(x), *map(ops.constant, tables))
