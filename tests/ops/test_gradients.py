"""Every primitive's gradient against finite differences."""

import numpy as np
import pytest

from shohin import ops
from shohin.ir import unwinding
from shohin.ir.elementwise import FUNCTIONS
from shohin.ir.gradient import pull_back
from tests.engine import check_compiled
from tests.support import check_gradients, meaning

WINDOW = ops.window((7, 6), (3, 2), (2, 1), (1, 2), [(1, 2), (0, 1)])
INDICES = np.array([2, -1, 2, 0])


def scan_body(weights):
    def body(state, count, item):
        state = ops.tanh(ops.matmul(state, weights) + item)
        return [state, count + 1, state * item]

    return body


def branches(x, y):
    return ops.branch(ops.reduce_sum(x) > 0, lambda: [x * y], lambda: [ops.sin(x)])[0]


CASES = {
    "broadcasting": (lambda a, b: a * b, (3, 1, 4), (5, 1)),
    "where": (lambda a, b: ops.where(a > 0, a * 2, b), (3, 4), (4,)),
    "clip": (lambda x, low, high: ops.clip(x, low - 1, high + 1), (30,), (), ()),
    "views": (lambda x: ops.reshape(ops.transpose(x, (2, 0, 1)), (8, 3)), (2, 3, 4)),
    "slice": (lambda x: ops.slice(x, [slice(None, None, -2), slice(1, 3)]), (5, 4)),
    "pad": (lambda x: ops.pad_constant(x, [(1, 2), (-1, 1)], 3.0), (3, 4)),
    "concat": (lambda a, b: ops.concat([a, b, a], 1), (2, 3), (2, 1)),
    "tile": (lambda x: ops.tile(x, (2, 3)), (2, 3)),
    "gather": (lambda x: ops.gather(x, ops.constant(INDICES), 1), (2, 4, 3)),
    "matmul": (ops.matmul, (2, 1, 3, 4), (5, 4, 2)),
    "conv": (lambda x, w: ops.conv(x, w, WINDOW, 2), (2, 7, 6, 4), (3, 2, 2, 6)),
    "transposed": (lambda y, w: ops.conv_transpose(y, w, WINDOW, 2), (2, 4, 5, 6), (3, 2, 2, 6)),
    "max_pool": (lambda x: ops.max_pool(x, WINDOW), (2, 7, 6, 3)),
    "average_pool": (lambda x: ops.average_pool(x, WINDOW), (2, 7, 6, 3)),
    "softmax": (lambda x: ops.softmax(x, 0), (3, 4)),
    "log_softmax": (ops.log_softmax, (3, 4)),
    "batch_norm": (
        lambda x, a, b, mean, root: ops.batch_norm(x, a, b, mean, root * root + 1, 1, 1e-3),
        *[(2, 3, 4), (3,), (3,), (3,), (3,)],
    ),
    "branch": (lambda x, y: branches(x, y) + branches(-x, y), (3,), (3,)),
    "scan": (
        lambda state, items, w: ops.scan(scan_body(w), [state, ops.constant(0)], [items], 4)[2],
        *[(2, 3), (4, 2, 3), (3, 3)],
    ),
}


def normal(*shapes):
    random = np.random.default_rng(1)
    return [np.asarray(random.normal(size=shape)) for shape in shapes]


@pytest.mark.parametrize("name", CASES)
def test_structured(name):
    function, *shapes = CASES[name]
    check_gradients(lambda *inputs: [function(*inputs)], *normal(*shapes))


@pytest.mark.parametrize("name", [name for name, each in FUNCTIONS.items() if each.derivatives])
def test_scalar_function(name):
    arrays = normal(*[(20,)] * len(FUNCTIONS[name].derivatives))
    if name in ("sqrt", "log", "log1p", "power"):
        arrays[0] = np.abs(arrays[0]) + 0.1
    check_gradients(lambda *inputs: [ops.elementwise(name, *inputs)], *arrays)


@pytest.mark.parametrize("function", ["add", "multiply", "maximum", "minimum"])
def test_reduce(function):
    (x,) = normal((3, 4, 2))
    x[0, 0, 0] = x[0, 1, 0] = x[1, 1, 1] = 0
    x[:, :2] += np.arange(6).reshape(3, 1, 2) * (function != "multiply")
    check_gradients(lambda x: [ops.reduce(function, x, (0, 2))], x)


@pytest.mark.parametrize("function", ["add", "multiply"])
def test_cumulative(function):
    (x,) = normal((3, 5))
    x[0, 1] = x[0, 3] = x[1, 4] = 0
    check_gradients(lambda x: [ops.cumulative(function, x, 1)], x)


@pytest.mark.parametrize(
    "function", ["replace", "add", "subtract", "multiply", "maximum", "minimum"]
)
def test_scatter_with_repeated_indices(function):
    x, updates = normal((2, 5), (2, 4))
    updates[0, 0] = 0
    check_gradients(
        lambda x, updates: [ops.scatter(x, ops.constant(INDICES), updates, 1, function)], x, updates
    )


def gradients_of(function):
    def gradients(*inputs):
        output = function(*inputs)
        floats = [each for each in inputs if each.dtype.kind == "f"]
        return pull_back([output], [ops.full(output.shape, 1, output.dtype)], floats)

    return gradients


def open_loop(state, items, carried_along, captured, turns):
    def turn(number, state, weights):
        item = ops.gather(items, number)
        state = ops.tanh(ops.matmul(state, weights) * captured + item)
        return [number + 1 < turns, number + 1, state, weights]

    return ops.while_loop(turn, turns > 0, [ops.constant(0), state, carried_along])[1]


@pytest.mark.parametrize("turns", [0, 1, 3, 7])
def test_a_loop_that_the_data_ends(turns, monkeypatch):
    monkeypatch.setattr(unwinding, "_MOST_SLOTS", 3)
    arrays = [*normal((2, 3), (8, 2, 3), (3, 3), (3,)), np.array(turns)]
    check_gradients(lambda *inputs: [open_loop(*inputs)], *arrays)
    if turns == 7:
        check_compiled(gradients_of(open_loop), *(a.astype("f4") for a in arrays[:4]), arrays[4])


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.sqrt(x * x), [-1, 0, 1]),
        (lambda x: ops.power(x * x, 0.5), [-1, 0, 1]),
        (lambda x: ops.where(x > 0, ops.log(x), 0), [0, 0, 0.005]),
        (lambda x: ops.where(x > 0, ops.power(x, 1.5), 0), [0, 0, 1.5 * 200**0.5]),
        (lambda x: ops.where(ops.equal(x, 0), 0, 1 / x), [-1, 0, -(200**-2)]),
        (lambda x: ops.where(x > 0, x, ops.exp(x)), [np.exp(-1), 1, 1]),
    ],
)
def test_an_infinite_slope_that_does_not_count_gives_no_nan(function, expected):
    (found,) = meaning(gradients_of(function), np.float32([-1, 0, 200]))
    np.testing.assert_allclose(found, expected, 1e-5)


def test_the_gradients_of_float16_do_not_underflow():
    def mean(table, rows):
        def turn(state, item):
            return [ops.scatter(state + item, ops.constant(0), ops.constant(1, np.float16))]

        (total,) = ops.scan(turn, [ops.full([3], 0, np.float16)], [ops.gather(table, rows)], 2)
        return ops.widen(total) * 1e-9

    (found,) = meaning(gradients_of(mean), np.ones((2, 3), np.float16), np.array([1, 1]))
    np.testing.assert_allclose(found, [[0, 0, 0], [0, 2e-9, 2e-9]], 1e-5)
