"""Compiled random graphs, gradients included, against their NumPy meaning.

`python -m tests.random_graphs SEED 1` shrinks a failure.
"""

import numpy as np
import pytest

from shohin.ir.core import Measured, Primitive, Settle
from shohin.ir.graphs import Graph
from tests.random_graphs.builder import random_case
from tests.random_graphs.judge import complaint, expectations
from tests.random_graphs.running import problem, settings

SEEDS = range(200)
TESTED_APART = {"shohin.ir.attention", "shohin.ir.blocks", "shohin.ir.quantized", "shohin.ir.trees"}


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_graph_gives_its_meaning(seed):
    case = random_case(seed)
    for setting in settings(seed):
        assert problem(case, setting) is None, setting


def operations(graph):
    for node in graph.nodes:
        yield type(node.operation)
        for region in vars(node.operation).values():
            if isinstance(region, Graph):
                yield from operations(region)


def primitives(kind):
    subclasses = kind.__subclasses__()
    if not subclasses and kind.__module__.startswith("shohin.ir."):
        yield kind
    for each in subclasses:
        yield from primitives(each)


def test_the_seeds_reach_every_primitive():
    reached = {kind for seed in SEEDS for kind in operations(random_case(seed).graph)}
    missed = set(primitives(Primitive)) - reached - {Measured, Settle}
    assert {each for each in missed if each.__module__ not in TESTED_APART} == set()


def test_the_tolerances_catch_a_small_error_in_most_results():
    caught = [
        complaint([expected * expected.dtype.type(1.003)], [(expected, tolerance)]) is not None
        for seed in SEEDS
        for expected, tolerance in expectations(random_case(seed))
        if expected.dtype == "f4" and expected[np.isfinite(expected)].any()
    ]
    assert sum(caught) > 0.9 * len(caught)


def test_nan_and_infinity_are_judged():
    judged = [
        (expected, tolerance)
        for seed in SEEDS[:100]
        for expected, tolerance in expectations(random_case(seed))
        if expected.dtype == "f4" and tolerance and not np.isfinite(expected).all()
    ]
    assert len(judged) >= 10
    for expected, tolerance in judged:
        finite = np.isfinite(expected)
        lost, spread = np.where(finite, expected, 0), np.where(finite, np.nan, expected)
        swapped = np.where(finite, expected, np.where(np.isnan(expected), np.inf, -expected))
        assert complaint([expected], [(expected, tolerance)]) is None
        for wrong in (lost, swapped, spread) if finite.any() else (lost, swapped):
            assert complaint([wrong], [(expected, tolerance)])
