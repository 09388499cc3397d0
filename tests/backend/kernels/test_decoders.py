"""The kernels for compressed weights and for attention, against their NumPy meaning."""

import numpy as np
import pytest

from shohin import ops
from shohin.backend.codegen.cpus import named_target
from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.pipeline import plan_graph
from shohin.ir.attention import attention, cached_attention
from shohin.ir.block_formats import GGUF_TYPES
from shohin.ir.blocks import SLICE_ROWS, block_cross_entropy, block_matmul, block_rows
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, interpret
from tests.blocks import random_matrix, run_by_step
from tests.engine import check_compiled, execute, graph_of
from tests.native import NATIVE_TARGETS, TESTED_TARGETS
from tests.support import assert_close

_TARGETS = {"host": host_target(), **NATIVE_TARGETS}


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


def exact_in_bytes(rows, depth):
    """Activations that rounding to bytes by block leaves as they are."""
    random = np.random.default_rng(1)
    codes = random.integers(-127, 128, (rows, depth // 32, 32))
    codes[0] = 127  # The largest sums, which would overflow 16 bits first.
    codes[:, :, 5] = 127
    scales = 2.0 ** random.integers(-9, -5, (rows, depth // 32, 1))
    return (codes * scales).reshape(rows, depth).astype(np.float32)


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_every_type_in_every_kernel(kind):
    matrix = random_matrix(kind, 70, 512)

    def everything(x, one, y, indices):
        exact = block_matmul(x, matrix)
        products = [block_matmul(each, matrix, "int8") for each in (x, one)]
        return [exact, *products, *pull_back([exact], [y], [x]), block_rows(matrix, indices)]

    x = exact_in_bytes(13, 512)
    arrays = x, x[1:2], *normal((13, 70)), np.array([69, 0, 33])
    check_compiled(everything, *arrays, threads=2, guard="after")


_OTHERS = TESTED_TARGETS | {"dot": named_target("aarch64-linux", "neoverse-v2")}


def check_by_step(function, arrays, target, tolerance=1e-4):
    graph = graph_of(function, *arrays)
    pairs = zip(run_by_step(graph, arrays, target), interpret(graph, arrays), strict=True)
    for found, expected in pairs:
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("target", _OTHERS)
@pytest.mark.parametrize("kind", ["Q4_1", "Q8_0", "Q6_K", "IQ4_NL"])
def test_bytes_on_every_processor(kind, target):
    matrix, x = random_matrix(kind, 21, 256), exact_in_bytes(3, 256)
    check_by_step(lambda x: [block_matmul(x, matrix, "int8")], [x], _OTHERS[target])


@pytest.mark.parametrize(("target", "tolerance"), [("neon", 1e-4), ("dot", 2e-2), ("avx2", 1e-4)])
def test_floats_on_other_processors(target, tolerance):
    matrix = random_matrix("Q5_0", 9, 32)

    def everything(x, key):
        result = attention(x, key, key, causal=True)
        product = block_matmul(result, matrix, "bfloat16")
        lone = attention(ops.slice_axis(x, 2, 0, 1), *[ops.cast(key, np.float16)] * 2)
        return [product, lone, *pull_back([product], [product], [x, key])]

    arrays = normal((1, 2, 9, 32), (1, 1, 9, 32))
    check_by_step(everything, arrays, _OTHERS.get(target, host_target()), tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 1e-2)])
@pytest.mark.parametrize("target", ["host", "portable"])
def test_floats_of_any_depth(precision, tolerance, target):
    matrix = random_matrix("BF16", 37, 45)

    def both(x, y, indices):
        product = block_matmul(x, matrix, precision)
        return [product, *pull_back([product], [y], [x]), block_rows(matrix, indices)]

    arrays = *normal((2, 45), (2, 37)), np.array([[36], [-1]])
    check_compiled(both, *arrays, tolerance=tolerance, target=_TARGETS.get(target), guard="after")


def test_what_is_not_finite_reaches_its_own_row_only():
    matrix, (x,) = random_matrix("Q4_0", 32, 64), normal((4, 64))
    x[1, 3], x[2, 40], x[3] = np.nan, np.inf, 0
    (found,) = execute(graph_of(lambda x: [block_matmul(x, matrix, "int8")], x), [x])
    assert np.isfinite(found).all(1).tolist() == [True, False, False, True]
    assert not found[3].any()


def test_cross_entropy_holds_one_slice_of_logits_and_one_copy_of_weights():
    matrix = random_matrix("Q8_0", 8 * SLICE_ROWS + 5, 32)

    def both(x, labels):
        losses = block_cross_entropy(x, matrix, labels)
        return [losses, *pull_back([losses], [losses], [x])]

    def whole(x, labels):
        logits = block_matmul(x, matrix)
        return [logits, *pull_back([logits], [logits], [x])]

    arrays = *normal((40, 32)), np.linspace(0, matrix.rows - 1, 40).astype(np.int64)
    check_compiled(both, *arrays)
    check_compiled(whole, *arrays)
    arena = plan_graph(graph_of(both, *arrays), Machine(host_target(), 1)).arena
    assert arena.size < 40 * matrix.rows * 4 / 3
    stored = sum(each.bytes for each in arena.homes if each.contents is not None)
    assert stored < 1.01 * matrix.stored[0].nbytes
    assert max(each.bytes for each in arena.homes if each.contents is not None) < stored / 2


# Queries, keys, heads, key heads, size, value size, the mask's shape, and options.
_ATTENTIONS = {
    "causal": (37, 150, 6, 2, 20, 7, None, {"causal": True}),
    "window": (70, 200, 1, 1, 16, 16, (2, 1, 1, 200), {"causal": True, "window": 9}),
    "mask": (5, 67, 4, 4, 1, 33, (4, 5, 67), {}),
    "lone": (1, 300, 6, 2, 20, 70, (2, 1, 1, 300), {"causal": True}),
}


@pytest.mark.parametrize(
    ("case", "target"), [*((case, "host") for case in _ATTENTIONS), ("causal", "portable")]
)
def test_attention_and_its_gradients(case, target):
    queries, keys, heads, key_heads, size, value_size, mask_shape, options = _ATTENTIONS[case]
    shapes = (2, queries, heads, size), (2, key_heads, keys, size), (2, key_heads, keys, value_size)
    arrays = normal(*shapes, (2, heads, queries, value_size), mask_shape or 1)
    arrays[4][arrays[4] > 1] = -np.inf
    if case == "mask":
        arrays[4][0, 1], arrays[4][0, 2] = -np.inf, np.finfo(np.float32).min

    def both(query, key, value, cotangent, mask, offset):
        by_head, mask = ops.transpose(query, (0, 2, 1, 3)), mask if mask_shape else None
        result = attention(by_head, key, value, mask=mask, offset=offset, **options)
        return [result, *pull_back([result], [cotangent], [query, key, value])]

    offsets = np.array([keys - queries, -2])
    check_compiled(both, *arrays, offsets, threads=3, target=_TARGETS.get(target), guard="after")


def test_attention_in_bfloat16_on_heads_of_odd_sizes():
    def both(query, key, value):
        result = attention(query, key, value, causal=True)
        return [result, *pull_back([result], [result], [query, key, value])]

    arrays = normal((1, 1, 13, 1), (1, 1, 13, 1), (1, 1, 13, 3))
    check_compiled(both, *arrays, tolerance=3e-2, precision="bfloat16", guard="after")


@pytest.mark.parametrize("count", [1, 9])
def test_a_cache_is_updated_in_place_and_not_read_past_its_length(count):
    arrays = [*normal((1, 4, count, 16), (1, 2, count, 16), (1, 2, count, 16)), np.array(21)]
    inputs = tuple(ops.argument(each.shape, each.dtype) for each in arrays)
    result, updates = cached_attention("cache", *inputs, capacity=4096)
    graph = Graph(inputs, (result,), updates)
    known = dict(zip(updates, np.float16(normal(*[(1, 2, 4096, 16)] * 2)), strict=True))
    expected = interpret(graph, arrays, known)
    for cache in known.values():
        cache[:, :, 21:] = np.nan
    found = execute(graph, arrays, known)
    assert_close(found[0], expected[0], 1e-4)
    for a, b in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(a[:, :, : 21 + count], b[:, :, : 21 + count])
    assert plan_graph(graph, Machine(host_target(), 1)).arena.size < 4096 * 16


def test_rounded_products_give_a_sure_label_no_loss_and_no_gradient():
    matrix, labels = random_matrix("Q8_0", SLICE_ROWS + 5, 64), np.arange(0, SLICE_ROWS + 5, 76)

    def both(x, labels):
        losses = block_cross_entropy(x, matrix, labels, "bfloat16")
        return [losses, *pull_back([losses], [losses * 0 + 1], [x])]

    rows = matrix.values(labels)
    arrays = [rows * 3000 / np.square(rows).sum(1, keepdims=True), labels]
    sure = (arrays[0] @ matrix.values().T).argmax(1) == labels
    losses, gradients = execute(graph_of(both, *arrays), arrays)
    assert sure.sum() > 10
    assert losses.min() >= 0
    assert max(losses[sure].max(), np.abs(gradients[sure]).max()) < 1e-6
