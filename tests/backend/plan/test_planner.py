"""Fusion, work in place, and the checker that guards both."""

from dataclasses import replace

import numpy as np
import pytest

from shohin import ops
from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.backend.plan import checker
from shohin.compiler.pipeline import plan_graph
from shohin.ir.graphs import Graph
from tests.engine import build, execute

WINDOW = ops.window((12, 12), (3, 3), padding="same_upper")
FILTERS = np.random.default_rng(0).standard_normal((3, 3, 8, 8), np.float32)


def kernels(graph):
    return [step.kernel for step in build(graph, winograd=False)[0].program.steps if step.kernel]


def channels_first_conv(x):
    y = ops.conv(ops.move_axis(x, 1, -1), ops.constant(FILTERS), WINDOW)
    return ops.move_axis(y, -1, 1) + ops.constant(FILTERS[0, 0, 0].reshape(8, 1, 1))


def residual_graph():
    x = ops.argument((2, 8, 12, 12), np.float32)
    first = ops.relu(channels_first_conv(x))
    second = ops.swish(channels_first_conv(ops.relu(channels_first_conv(first))) + first)
    return Graph((x,), (ops.reshape(ops.reduce_mean(second, (2, 3), keep=True), (2, 8)),))


def loop_graph():
    x, scale = (ops.argument((6, 40), np.float32) for _ in range(2))
    outside = ops.softmax(scale)

    def body(state):
        return [ops.softmax(ops.softmax(state * outside, 0))]

    return Graph((x, scale), tuple(ops.scan(body, [x], [], 3)))


def test_layout_changes_biases_residuals_and_activations_are_fused_away():
    assert kernels(residual_graph()) == ["Map", "Conv", "Conv", "Conv", "Reduce"]


def test_reshape_moves_no_data():
    x = ops.argument((4, 6), np.float32)
    graph = Graph((x,), (ops.reshape(x, (3, 8)),))
    assert kernels(graph) == []
    numbers = np.arange(24, dtype=np.float32)
    np.testing.assert_array_equal(execute(graph, [numbers.reshape(4, 6)])[0], numbers.reshape(3, 8))


def test_variables_are_updated_in_place_by_one_kernel():
    step, moment, weight = (
        ops.argument((999,), np.float32),
        *(ops.variable(name, (999,), np.float32) for name in ("moment", "weight")),
    )
    following = moment * 0.9 + step
    graph = Graph((step,), (), {"moment": following, "weight": weight - following})
    assert kernels(graph) == ["Map"]
    assert build(graph)[0].program.arena_bytes < 2 * 999 * 4


def test_variables_that_swap_are_not():
    a, b = (ops.variable(name, (50,), np.int32) for name in "ab")
    first, second = np.arange(100, dtype=np.int32).reshape(2, 50)
    found = execute(Graph((), (a,), {"a": ops.flip(b, 0), "b": a}), [], {"a": first, "b": second})
    np.testing.assert_array_equal(found, [first, second[::-1], first])


@pytest.mark.parametrize("make", [residual_graph, loop_graph])
def test_the_checker_finds_every_overlap_of_live_buffers(make):
    planned = plan_graph(make(), Machine(host_target(), 2))
    arena, size, tried = planned.arena, 1 << 30, 0
    apart = {home: number << 20 for number, home in enumerate(arena.offsets)}
    checker.check(planned.schedule, replace(arena, offsets=apart).address, size)
    # A loop's carried value is dead between its last use and its next contents.
    handovers = [step for step in planned.schedule.steps if getattr(step, "is_handover", False)]
    for home in apart.keys() - {arena.homes[step.accesses[1].buffer] for step in handovers}:
        for other in apart:
            if other is not home and home.first < other.first < home.last:
                together = replace(arena, offsets=apart | {other: apart[home]})
                with pytest.raises(checker.PlanError):
                    checker.check(planned.schedule, together.address, size)
                tried += 1
    assert tried >= 3


def test_the_arena_is_near_its_lower_bound():
    arena = plan_graph(residual_graph(), Machine(host_target(), 2)).arena
    sizes = arena.alternatives()
    assert sizes["lower_bound"] <= arena.size <= sizes["lower_bound"] * 1.1 < sizes["bump"]


def test_the_checker_finds_a_product_that_is_written_over_its_operand():
    x = ops.argument((8, 8), np.float32)
    graph = Graph((x,), (ops.matmul(x, ops.constant(FILTERS[0, 0])),))
    planned = plan_graph(graph, Machine(host_target(), 1))
    arena = planned.arena
    ends = [arena.homes[each] for each in (*planned.schedule.inputs, *planned.schedule.outputs)]
    together = replace(arena, offsets=arena.offsets | dict.fromkeys(ends, arena.size))
    with pytest.raises(checker.PlanError, match="one of its own operands"):
        checker.check(planned.schedule, together.address, 2 * arena.size)
