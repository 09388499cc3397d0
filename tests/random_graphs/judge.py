"""Decides whether a compiled result is a graph's meaning, and shrinks the graphs where it is not.

A random graph may magnify a rounding error without limit, as at a comparison or a floor. So the
meaning is also taken with every rounding exaggerated, and the spread sets the tolerance.
"""

from unittest import mock

import numpy as np

from shohin import ops
from shohin.ir import graphs
from shohin.ir.composites import Composite
from shohin.ir.contraction import Conv, ConvFilterGradient, ConvTranspose, Matmul
from shohin.ir.core import Leaf
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import Map
from shohin.ir.graphs import Graph, interpret, replay
from shohin.ir.pooling import Pool, PoolGradient
from shohin.ir.reduction import Reduce
from tests.random_graphs.builder import Case

ROUNDED = {"add", "subtract", "multiply", "divide", "power", "sqrt", "exp", "expm1", "log", "log1p"}
ROUNDED |= {"tanh", "sigmoid", "erf", "sin", "cos", "atan"}
SUMS = (Conv, ConvFilterGradient, ConvTranspose, Matmul, Pool, PoolGradient, Reduce, Composite)
NOISE = 50  # In units in the last place.


def _disturbed_meaning(case, trial):
    evaluate = graphs.evaluate_node

    def disturb(node, array):
        operation = node.operation
        rounds = getattr(operation, "function", "add") in ROUNDED
        if array.dtype not in ("f4", "f8") or not rounds or not isinstance(operation, (Map, *SUMS)):
            return array
        # Equal numbers move together, so ties stay ties. Pairs of trials move in opposite ways.
        bits = array.astype(np.float32).view(np.uint32).astype(np.float64)
        noise = np.sign(np.sin(bits * (1 + trial // 2) + trial // 2 + 0.5)) * (-1) ** trial
        size = np.abs(array)
        if not isinstance(operation, Map):
            size = size + size[np.isfinite(size)].max(initial=0) * (array != 0) * 0.2
        moved = array + noise * size * (NOISE * np.finfo(array.dtype).eps)
        return np.asarray(np.where(np.isfinite(array), moved, array), array.dtype)

    def disturbed(node, inputs):
        return [disturb(node, array) for array in evaluate(node, inputs)]

    with mock.patch.object(graphs, "evaluate_node", disturbed):
        return interpret(case.graph, case.arguments, case.variables)


def _distances(found, wanted):
    """Element by element. NaN and each infinity are at 0 from themselves, and far from the rest."""
    found, wanted = found.astype(np.float64), wanted.astype(np.float64)
    same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
    with np.errstate(all="ignore"):
        apart = np.abs(found - wanted)
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def expectations(case):
    """Each result's meaning and tolerance. The tolerance is None if rounding decides the result."""
    found = []
    with np.errstate(all="ignore"):
        exact = interpret(case.graph, case.arguments, case.variables)
        trials = [_disturbed_meaning(case, trial) for trial in range(4)]
        for expected, *others in zip(exact, *trials, strict=True):
            if not is_float(expected.dtype):
                steady = all(np.array_equal(expected, other) for other in others)
                found.append((expected, 0 if steady else None))
                continue
            wide = expected.astype(np.float64)
            spread = max(_distances(each, wide).max(initial=0) for each in others)
            largest = np.abs(wide[np.isfinite(wide)]).max(initial=0)
            steady = largest < 1e30 and spread <= 0.02 * largest
            floor = 1e-14 if expected.dtype == np.float64 else 1e-6
            found.append((expected, 2 * spread + floor * (largest + 0.1) if steady else None))
    return found


def complaint(results, expected):
    """What is wrong with the results, or None."""
    for number, (found, (wanted, tolerance)) in enumerate(zip(results, expected, strict=True)):
        if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
            return f"result {number} is {found.dtype}{found.shape}"
        if tolerance:
            wrong = _distances(found, wanted) > tolerance
        else:
            wrong = (found != wanted) & (tolerance is not None)
        if wrong.any():
            return (
                f"result {number} has {wrong.sum()} of {wrong.size} wrong, first at "
                f"{np.argwhere(wrong)[0]}: {found[wrong][:4]} for {wanted[wrong][:4]}"
            )
    return None


def _smaller_cases(case):
    graph = case.graph
    computed = [
        value
        for node in graph.nodes
        if not isinstance(node.operation, Leaf)
        for value in node.outputs
    ]
    for value in computed:
        if graph.updates or graph.outputs != (value,):
            yield Case(Graph(graph.inputs, (value,)), case.arguments, case.variables)
    for dropped in range(len(graph.outputs)):
        outputs = graph.outputs[:dropped] + graph.outputs[dropped + 1 :]
        yield Case(Graph(graph.inputs, outputs, graph.updates), case.arguments, case.variables)
    for dropped in graph.updates:
        updates = {name: value for name, value in graph.updates.items() if name != dropped}
        yield Case(Graph(graph.inputs, graph.outputs, updates), case.arguments, case.variables)
    arrays = interpret(Graph(graph.inputs, tuple(computed)), case.arguments, case.variables)
    for value, array in reversed(list(zip(computed, arrays, strict=True))):
        if len(value.node.outputs) == 1:
            cut = ops.argument(value.shape, value.dtype)
            mapping = replay(graph.nodes, {value: cut})
            smaller = graph.with_results([*graph.inputs, cut], [mapping[v] for v in graph.results])
            yield Case(smaller, [*case.arguments, np.array(array)], case.variables)


def shrink(case, fails):
    """Drop results, and turn computed values into inputs, for as long as the case still fails."""
    while smaller := next(filter(fails, _smaller_cases(case)), None):
        case = smaller
    return case
