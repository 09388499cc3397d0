"""Running a one-sample graph on a batch, and telling whether a graph mixes samples."""

import numpy as np
import pytest

from shohin import ops
from shohin.ir.graphs import interpret
from shohin.transforms.batching import batched, keeps_samples_apart
from tests.engine import graph_of
from tests.support import assert_close, meaning

TABLE = ops.constant(np.random.default_rng(0).standard_normal((6, 6), np.float32))


def recurrent(x):
    def cell(state, item):
        return [ops.tanh(ops.matmul(state, TABLE) + item)]

    start = ops.full((x.shape[0], 6), 0, np.float32)
    return ops.scan(cell, [start], [ops.move_axis(x, 1, 0)], 4)[0]


APART = {
    "attention": lambda x: ops.matmul(ops.softmax(ops.matmul(x, ops.move_axis(x, 1, 2))), x),
    "dense": lambda x: ops.matmul(x, TABLE) + ops.reduce_sum(TABLE, 0),
    "time first": lambda x: ops.move_axis(ops.cumulative("add", ops.move_axis(x, 0, 1), 0), 0, 1),
    "embedding": lambda x: ops.gather(TABLE, ops.arg_extreme("maximum", x, 2)),
    "pool": lambda x: ops.max_pool(x, ops.window((4,), (2,))),
    "joined": lambda x: ops.concat(
        [ops.pad_constant(x, [(0, 0), (1, 0), (0, 0)]), ops.flip(x, 2)], 1
    ),
    "recurrent": recurrent,
}
MIXING = {
    "centred": lambda x: x - ops.reduce_mean(x, 0, keep=True),
    "softmax": lambda x: ops.softmax(x, 0),
    "reversed": lambda x: ops.flip(x, 0),
    "scrambled": lambda x: ops.reshape(ops.move_axis(x, 0, 1), x.shape),
    "pairs": lambda x: ops.matmul(
        ops.reshape(x, (-1, 24)), ops.transpose(ops.reshape(x, (-1, 24)), (1, 0))
    ),
    "by position": lambda x: x + ops.cast(ops.iota((x.shape[0], 1, 1)), np.float32),
    "sorted": lambda x: ops.gather_elements(x, ops.argsort(x, 0), 0),
    "branch": lambda x: ops.branch(ops.reduce_sum(x) > 0, lambda: [x], lambda: [-x])[0],
}
X = np.random.default_rng(1).standard_normal((3, 4, 6), np.float32)


@pytest.mark.parametrize("name", [*APART, *MIXING])
def test_batched_equals_one_sample_at_a_time(name):
    single = graph_of(lambda x: [(APART | MIXING)[name](x)], X[:1])
    (found,) = meaning(lambda x: batched(single, [x], 3), X[:, None])
    assert_close(found, np.stack([interpret(single, [each[None]])[0] for each in X]))


@pytest.mark.parametrize("name", [*APART, *MIXING])
def test_mixing_is_recognised(name):
    graph = graph_of(lambda x: [(APART | MIXING)[name](x)], X)
    assert keeps_samples_apart(graph, 3) == (name in APART)
