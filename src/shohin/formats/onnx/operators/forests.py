"""The tree ensembles of `ai.onnx.ml`: random forests and boosted trees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators.classical import (
    Floats,
    Integers,
    Transform,
    as_rows,
    chosen,
    one_of,
    transformed,
)
from shohin.formats.onnx.registry import Strings, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, FLOAT64
from shohin.ir.shapes import require
from shohin.ops.trees import Forest, Votes, vote
from shohin.specs import Array, DType

Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]  # In the order of TreeEnsemble's numbers.

_LEQ, _LT, _GTE, _GT, _EQ, _NEQ, _MEMBER, _LEAF = range(8)
_MODES = {
    f"BRANCH_{name}": code for code, name in enumerate(("LEQ", "LT", "GTE", "GT", "EQ", "NEQ"))
} | {"LEAF": _LEAF}


@dataclass(frozen=True)
class _Trees:
    """Nodes as a file has them, numbered from zero across all trees."""

    roots: Array
    modes: Array
    features: Array
    thresholds: Array
    missing_is_true: Array
    if_true: Array
    if_false: Array

    def preceded(self, nodes: Array, mode: int, thresholds: Array) -> _Trees:
        """Each of these nodes first makes one more test, and takes its true branch if that holds.

        The new test stands in the node's place, and the node moves to the end. No test passes NaN.
        """
        count = len(self.modes)
        columns = {
            name: np.concatenate([column, column[nodes]])
            for name, column in vars(self).items()
            if name != "roots"
        }
        columns["modes"][nodes], columns["thresholds"][nodes] = mode, thresholds
        columns["missing_is_true"][nodes] = False
        columns["if_false"][nodes] = np.arange(count, count + len(nodes))
        return replace(self, **columns)

    def forest(self, dtype: DType) -> Forest:
        """With each test as a range of numbers of this type."""
        for column in (self.roots, self.if_true, self.if_false):
            require(np.all((column >= 0) & (column < len(self.modes))), "a node does not exist")
        require(self.features.min() >= 0, "a tree reads a negative feature")
        # One number and NaN make no range, so those are tested one after the other.
        both = np.flatnonzero((self.modes == _EQ) & self.missing_is_true)
        trees = self.preceded(both, _EQ, self.thresholds[both])
        trees.thresholds[len(self.modes) :] = np.nan
        modes, exact = trees.modes, trees.thresholds
        with np.errstate(over="ignore"):
            near = exact.astype(dtype)
            before, after = np.nextafter(near, -np.inf), np.nextafter(near, np.inf)
        at_most, at_least = (
            np.where(near > exact, before, near),
            np.where(near < exact, after, near),
        )
        below = np.where(exact == -np.inf, np.nan, np.where(near >= exact, before, near))
        above = np.where(exact == np.inf, np.nan, np.where(near <= exact, after, near))
        low = np.select([modes <= _LT, modes == _GT], [-np.inf, above], at_least)
        high = np.select([modes == _LT, np.isin(modes, (_GTE, _GT))], [below, np.inf], at_most)
        unequal, leaf, own = modes == _NEQ, modes == _LEAF, np.arange(len(modes))
        inside = np.where(unequal, trees.if_false, trees.if_true)
        outside = np.where(unequal, trees.if_true, trees.if_false)
        require(np.all(leaf | ((inside != own) & (outside != own))), "one of its trees has a cycle")
        inside, outside = np.where(leaf, own, inside), np.where(leaf, own, outside)
        takes_nan = trees.missing_is_true & ~unequal
        return Forest(trees.roots, trees.features, low, high, takes_nan, inside, outside)


def _scores(x: Value, trees: _Trees, votes: Votes, count: int, aggregate: str) -> Value:
    """The trees' votes for each of `count` targets, in the type of the weights."""
    rows = as_rows(x if x.dtype == FLOAT64 else ops.cast(x, FLOAT32))
    function = {"MIN": "minimum", "MAX": "maximum"}.get(aggregate, "add")
    totals = vote(rows, trees.forest(rows.dtype), votes, count, function)
    if function != "add":  # A target that no leaf voted for scores zero.
        return ops.where(ops.equal(ops.absolute(totals), np.inf), 0, totals)
    return totals / len(trees.roots) if aggregate == "AVERAGE" else totals


class _Numbering:
    """The older operators name a node by its tree's number and its own number in that tree."""

    def __init__(self, trees: list[int], nodes: list[int]) -> None:
        self._names = self._joined(trees, nodes)
        self._order = np.argsort(self._names)

    @staticmethod
    def _joined(trees: list[int] | Array, nodes: list[int] | Array) -> Array:
        require(len(trees) == len(nodes), "its lists of nodes differ in length")
        return np.asarray((np.array(trees, np.int64) << 32) + np.array(nodes, np.int64))

    def find(self, trees: list[int] | Array, nodes: list[int] | Array) -> Array:
        names = self._joined(trees, nodes)
        places = self._order.take(
            np.searchsorted(self._names, names, sorter=self._order), mode="clip"
        )
        require(np.array_equal(self._names[places], names), "it names a node that does not exist")
        return places


def _numbered(
    tree_ids: list[int],
    node_ids: list[int],
    modes: list[str],
    features: list[int],
    thresholds: Array,
    missing_is_true: Integers,
    true_ids: list[int],
    false_ids: list[int],
) -> tuple[_Trees, _Numbering]:
    require(set(modes) <= _MODES.keys(), f"a node's mode is none of {', '.join(_MODES)}")
    codes = np.array([_MODES[mode] for mode in modes])
    numbering, leaf = _Numbering(tree_ids, node_ids), codes == _LEAF
    if_true, if_false = (
        numbering.find(tree_ids, np.where(leaf, node_ids, ids)) for ids in (true_ids, false_ids)
    )
    roots = np.sort(np.unique(tree_ids, return_index=True)[1])  # Each tree's first node.
    missing = np.array(missing_is_true or [0] * len(codes), bool)
    columns = codes, np.where(leaf, 0, features), thresholds, missing, if_true, if_false
    return _Trees(roots, *columns), numbering


def _precise(x: Value, numbers: Array | Floats) -> Array:
    """ONNX Runtime sums in float64 only for samples of that type."""
    return np.array([] if numbers is None else numbers, x.dtype if x.dtype == FLOAT64 else FLOAT32)


@operator("ai.onnx.ml.TreeEnsembleRegressor")
def regressor(
    x: Value,
    *,
    n_targets: int,
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: list[str],
    nodes_nodeids: list[int],
    nodes_treeids: list[int],
    nodes_truenodeids: list[int],
    target_ids: list[int],
    target_nodeids: list[int],
    target_treeids: list[int],
    aggregate_function: Aggregate = "SUM",
    base_values: Floats = None,
    base_values_as_tensor: Array | None = None,
    nodes_hitrates: Floats = None,
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Integers = None,
    nodes_values: Floats = None,
    nodes_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
    target_weights: Floats = None,
    target_weights_as_tensor: Array | None = None,
) -> Value:
    """Hit rates only say how often a node was visited in training."""
    trees, numbering = _numbered(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        one_of(nodes_values=nodes_values, nodes_values_as_tensor=nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        nodes_truenodeids,
        nodes_falsenodeids,
    )
    weights = one_of(
        target_weights=target_weights, target_weights_as_tensor=target_weights_as_tensor
    )
    leaves = numbering.find(target_treeids, target_nodeids)
    votes = Votes(leaves, np.array(target_ids), _precise(x, weights))
    scores = _scores(x, trees, votes, n_targets, aggregate_function)
    base = _precise(x, base_values or base_values_as_tensor)
    scores = scores + ops.constant(base) if base.size else scores
    if n_targets > 1 or post_transform == "PROBIT":  # ONNX Runtime leaves a lone score as it is.
        scores = transformed(scores, post_transform)
    return ops.cast(scores, FLOAT32)


@operator("ai.onnx.ml.TreeEnsembleClassifier")
def classifier(
    x: Value,
    *,
    class_ids: list[int],
    class_nodeids: list[int],
    class_treeids: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: list[str],
    nodes_nodeids: list[int],
    nodes_treeids: list[int],
    nodes_truenodeids: list[int],
    base_values: Floats = None,
    base_values_as_tensor: Array | None = None,
    class_weights: Floats = None,
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Integers = None,
    classlabels_strings: Strings = None,
    nodes_hitrates: Floats = None,
    nodes_hitrates_as_tensor: Array | None = None,
    nodes_missing_value_tracks_true: Integers = None,
    nodes_values: Floats = None,
    nodes_values_as_tensor: Array | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    trees, numbering = _numbered(
        nodes_treeids,
        nodes_nodeids,
        nodes_modes,
        nodes_featureids,
        one_of(nodes_values=nodes_values, nodes_values_as_tensor=nodes_values_as_tensor),
        nodes_missing_value_tracks_true,
        nodes_truenodeids,
        nodes_falsenodeids,
    )
    weights = one_of(class_weights=class_weights, class_weights_as_tensor=class_weights_as_tensor)
    leaves = numbering.find(class_treeids, class_nodeids)
    votes = Votes(leaves, np.array(class_ids), _precise(x, weights))
    base = _precise(x, base_values or base_values_as_tensor)
    if len(labels) == 2 and len(set(class_ids)) == 1:
        # One score speaks for the second class. It is a probability if no weight is negative.
        score = _scores(x, trees, replace(votes, targets=votes.targets * 0), 1, "SUM")
        score = score + ops.constant(base[:1]) if base.size else score
        probable = weights.min() >= 0 and post_transform != "LOGISTIC"
        best = score > (0.5 if probable else 0)
        scores = ops.concat([1 - score if probable else -score, score], 1)
    else:
        scores = _scores(x, trees, votes, len(labels), "SUM")
        scores = scores + ops.constant(base) if base.size else scores
        best = ops.arg_extreme("maximum", scores, 1)
    return chosen(labels, best), ops.cast(transformed(scores, post_transform), FLOAT32)


def _with_members(trees: _Trees, members: Array) -> _Trees:
    """Each test for a member of a set, as a chain of tests for equality. NaN ends each set."""
    nodes = np.flatnonzero(trees.modes == _MEMBER)
    ends = np.flatnonzero(np.isnan(members))
    require(len(ends) == len(nodes), f"it has {len(ends)} sets for {len(nodes)} tests of members")
    places = np.concatenate([[0], ends + 1])[:-1]
    trees.modes[nodes], trees.thresholds[nodes] = _EQ, np.nan
    while (left := places < ends).any():
        nodes, places, ends = nodes[left], places[left], ends[left]
        trees, places = trees.preceded(nodes, _EQ, members[places]), places + 1
    return trees


@operator("ai.onnx.ml.TreeEnsemble")
def ensemble(
    x: Value,
    *,
    leaf_targetids: list[int],
    leaf_weights: Array,
    n_targets: int,
    nodes_falseleafs: list[int],
    nodes_falsenodeids: list[int],
    nodes_featureids: list[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: list[int],
    nodes_truenodeids: list[int],
    tree_roots: list[int],
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    membership_values: Array | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Integers = None,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
) -> Value:
    """This version numbers its leaves apart from its nodes. Here they follow the nodes."""
    count, leaves = len(nodes_modes), len(leaf_targetids)
    require(nodes_modes.max() <= _MEMBER, "a node has an unknown mode")
    columns = (
        np.array(nodes_featureids),
        nodes_splits.astype(np.float64),
        np.array(nodes_missing_value_tracks_true or [0] * count, bool),
        np.array(nodes_truenodeids) + np.array(nodes_trueleafs, bool) * count,
        np.array(nodes_falsenodeids) + np.array(nodes_falseleafs, bool) * count,
    )
    modes = np.pad(nodes_modes.astype(np.int64), (0, leaves), constant_values=_LEAF)
    trees = _Trees(np.array(tree_roots), modes, *(np.pad(each, (0, leaves)) for each in columns))
    if membership_values is not None or _MEMBER in modes:
        trees = _with_members(trees, one_of(membership_values=membership_values))
    votes = Votes(count + np.arange(leaves), np.array(leaf_targetids), _precise(x, leaf_weights))
    scores = _scores(x, trees, votes, n_targets, get_args(Aggregate)[aggregate_function])
    return ops.cast(transformed(scores, get_args(Transform)[post_transform]), x.dtype)
