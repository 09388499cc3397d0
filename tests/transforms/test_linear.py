"""Random quantised graphs mean exactly the same once they are rewritten to integers."""

import os
from functools import partial

import numpy as np
import pytest

from shohin import ops
from shohin.ir.graphs import interpret
from shohin.transforms.bytes import contract_bytes, merge_offsets
from shohin.transforms.integers import use_integers
from shohin.transforms.passes import rewrite
from shohin.transforms.simplify import simplify
from shohin.transforms.stored import fold_stored
from shohin.transforms.tables import use_tables
from tests.engine import graph_of
from tests.transforms.test_integers import faked, quantized, random_bytes, real


class Builder:
    """Every number is a small multiple of a power of two, so that float32 is exact."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def factor_shape(self, shape):
        axis = self.pick([None, None, None, len(shape) - 1, self.random.integers(len(shape))])
        return [extent if number == axis else 1 for number, extent in enumerate(shape)]

    def scale(self, shape):
        return 2.0 ** self.random.integers(-2, 2, shape) * self.pick([1] * 7 + [-1])

    def numbers(self, x, low=-40, high=40):
        return ops.constant(self.random.integers(low, high, self.factor_shape(x.shape)) / 4, "f4")

    def settle(self, x):
        shape, dtype = self.factor_shape(x.shape), self.pick(["u1", "i1"])
        scale, zero = self.scale(shape), random_bytes(self.random, shape, dtype)
        if self.random.random() < 0.3:
            return faked(x, abs(scale.item(0)), self.pick([0, 77, 128, 30.5]))
        return real(quantized(x, ops.constant(scale, "f4"), zero, dtype), scale, zero)

    def weights(self, *shape):
        factors, dtype = self.factor_shape(shape), self.pick(["u1", "i1"])
        middle = 128 * (dtype == "u1")
        raw = (self.random.integers(-3, 4, shape) + middle).astype(dtype)
        return real(raw, self.scale(factors) / 4, middle + self.random.integers(-1, 2, factors))

    def step(self, x, earlier):
        random, channels = self.random, x.shape[-1]
        window = ops.window(x.shape[1:3], [2, 3], padding=[(1, self.pick([0, 0, 2])), (1, 1)])
        backward = ops.window([n + 1 for n in x.shape[1:3]], [2, 2])
        alike = self.pick([each for each in earlier if each.shape == x.shape] + [x])
        picks = ops.constant(random.integers(0, x.shape[1], 3))
        steps = [
            lambda: ops.conv(x, self.weights(2, 3, channels, 4), window),
            lambda: ops.conv(x, self.weights(2, 3, 1, channels), window, channels),
            lambda: ops.conv_transpose(x, self.weights(2, 2, 3, channels), backward),
            lambda: ops.matmul(x, self.weights(channels, 5)),
            lambda: ops.maximum(ops.max_pool(x, window), -64),
            lambda: x + alike,
            lambda: alike - x * 2,
            lambda: x + self.numbers(x),
            lambda: self.numbers(x) - x,
            lambda: x / ops.constant(self.scale(self.factor_shape(x.shape)), "f4"),
            lambda: ops.relu(x),
            lambda: ops.clip(x, self.numbers(x, -200, 10), self.numbers(x, -10, 200)),
            lambda: ops.minimum(self.numbers(x), x),
            lambda: ops.transpose(x, random.permutation(4).tolist()),
            lambda: ops.reshape(x, [x.shape[axis] for axis in random.permutation(4)]),
            lambda: ops.concat([x, alike], int(random.integers(4))),
            lambda: ops.pad_constant(
                x, [(0, 0), (1, 0), (0, 1), (0, 0)], self.pick([0, 0.3125, 2])
            ),
            lambda: ops.slice_axis(x, int(random.integers(4)), None, None, -2),
            lambda: ops.gather(x, picks, 1),
            lambda: ops.leaky_relu(x, 0.25),
        ]
        return self.pick(steps)()

    def graph(self, x):
        values = [self.settle(x)]
        for _ in range(4):
            y = self.step(values[-1], values)
            for _ in range(self.pick([0, 0, 1, 2])):
                y = self.step(y, values) if y.size < 2000 else y
            values.append(self.settle(y))
        return [*values[1:], y]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHOHIN_TEST_SEEDS", "40"))))
def test_random_graphs(seed):
    builder, dtype = Builder(seed), [None, np.dtype("u1"), np.dtype("i1")][seed % 3]
    x = (builder.random.integers(-200, 200, (2, 3, 4, 6)) / 8).astype("f4")
    graph = graph_of(builder.graph, x)
    changed = simplify(rewrite(use_integers(simplify(graph), dtype), [fold_stored]))
    changed = rewrite(changed, [partial(contract_bytes, dtype=dtype, in_pairs=True), merge_offsets])
    changed = use_tables(changed, lambda operation: 1, 1)
    for pair in zip(interpret(changed, [x]), interpret(graph, [x]), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
