"""Spelled-out attention is found, and keeps its results and gradients."""

import numpy as np
import pytest

from shohin import ops
from shohin.ir.attention import Attention
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, interpret
from shohin.transforms.attention import fuse_attention
from tests.engine import graph_of
from tests.support import assert_close

LOWEST = float(np.finfo(np.float32).min)


def products(query, key):
    return ops.matmul(query, ops.move_axis(key, -1, -2))


def bert(query, key, value, mask):
    return [ops.matmul(ops.softmax(products(query, key) / 3.0 + mask), value)]


def guarded(query, key, value, mask):
    scores = ops.matmul(query * 0.5, ops.move_axis(key, -1, -2) * 0.5)
    shares = ops.softmax(mask + scores)
    return [ops.matmul(ops.where(ops.is_nan(shares), 0, shares), value)]


def cleared(query, key, value, mask):
    blind = ops.reduce_max(mask, -1, keep=True) < 2
    return [ops.matmul(ops.where(blind, 0, ops.softmax(products(query, key) + mask)), value)]


def filled(query, key, value, mask):
    scores = ops.where(mask < -1, LOWEST, 0.25 * (products(query, key) + mask * 0.5))
    return [ops.matmul(ops.dropout(ops.softmax(scores), 0.1), value)]


def grouped(query, key, value, mask):
    def repeated(x):
        first = ops.expand_axis(ops.slice_axis(x, 1, 0, 2), 2)
        return ops.reshape(ops.broadcast(first, (2, 2, 2, *x.shape[2:])), x.shape)

    return bert(query, repeated(key), repeated(value), mask)


def reshaped(*leading):
    def function(*inputs):
        whole = (ops.broadcast(x, (2, 4, *x.shape[2:])) for x in inputs)
        return bert(*(ops.reshape(x, (*leading, *x.shape[2:])) for x in whole))

    return function


def shown(query, key, value, mask):
    shares = ops.softmax(products(query, key))
    return [ops.matmul(shares, value), shares]


def weakly_filled(query, key, value, mask):
    return [ops.matmul(ops.softmax(ops.where(mask < 0, -3, products(query, key))), value)]


def arrays(blind=True):
    random = np.random.default_rng(0)
    shapes = (2, 4, 33, 6), (2, 4, 40, 6), (2, 4, 40, 5), (2, 1, 33, 40)
    found = [random.standard_normal(shape).astype(np.float32) for shape in shapes]
    found[3][0, 0, 1] = -np.inf if blind else LOWEST
    return found


def fused_nodes(graph):
    return [node for node in graph.nodes if isinstance(node.operation, Attention)]


@pytest.mark.parametrize(
    "function", [bert, guarded, cleared, filled, grouped, reshaped(8), reshaped(2, 2, 2)]
)
def test_each_spelling_is_fused_and_keeps_its_results(function):
    graph = graph_of(function, *arrays())
    fused = fuse_attention(graph)
    (node,) = fused_nodes(fused)
    assert function is not grouped or node.inputs[1].shape[1] == 2
    (found,), (expected,) = (interpret(each, arrays()) for each in (fused, graph))
    np.testing.assert_allclose(found, expected, atol=1e-5)  # NaN where the softmax gives it.


@pytest.mark.parametrize("function", [shown, weakly_filled])
def test_what_only_looks_like_it_is_left(function):
    assert not fused_nodes(fuse_attention(graph_of(function, *arrays())))


def test_training_keeps_its_dropout_and_its_gradients():
    inputs = arrays(blind=False)
    assert not fused_nodes(fuse_attention(graph_of(filled, *inputs), differentiable=True))

    def gradients(graph):
        parts = pull_back(graph.outputs, graph.outputs, graph.inputs[:3])
        return interpret(Graph(graph.inputs, tuple(parts)), inputs)

    graph = graph_of(bert, *inputs)
    fused = fuse_attention(graph, differentiable=True)
    assert fused_nodes(fused)
    for found, expected in zip(gradients(fused), gradients(graph), strict=True):
        assert_close(found, expected, 1e-4)
