"""Products of bfloat16. Small whole numbers are exact in it, so the results must be exact too."""

import logging

import ml_dtypes
import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import interpret
from tests import networks
from tests.backend.kernels.test_tuned import random_window
from tests.engine import graph_of
from tests.transforms.test_integers import HOST, NAMED, planned_steps, run

needs_bfloat16 = pytest.mark.skipif(not HOST.has_bfloat16, reason="this processor lacks bfloat16")
CASES = [
    *(pytest.param(seed, "host", marks=needs_bfloat16) for seed in range(5)),
    *((seed, "neoverse-n2") for seed in (0, 1)),
]
NETWORK = """net (float[4, 3, 12, 12] x) => (float[4, 6] y) {
    features = Conv(x, filters)
    active = Relu(features)
    flat = Flatten(active)
    y = Gemm<transB = 1>(flat, dense)
}"""
MODEL = networks.model_bytes(NETWORK, filters=(8, 3, 3, 3), dense=(6, 800))
IMAGES = np.random.default_rng(0).standard_normal((4, 3, 12, 12), np.float32)


def check_exact(function, arrays, name, folder, seed):
    graph = graph_of(function, *arrays)
    found = run(graph, arrays, name, folder, seed, precision="bfloat16")
    for pair in zip(found, interpret(graph, arrays), strict=True):
        np.testing.assert_array_equal(*pair, strict=True)
    steps = planned_steps(function, arrays, NAMED["znver4"], precision="bfloat16")
    return [step.kernel for step in steps if step.kernel.factors == "bfloat16"]


def whole(random, *shapes):
    return [random.integers(-7, 8, shape).astype("f4") for shape in shapes]


@pytest.mark.parametrize(("seed", "name"), CASES)
def test_a_layer_and_its_gradients(seed, name, tmp_path):
    random = np.random.default_rng(seed)
    window, (groups, channels, columns) = (
        random_window(random),
        [(1, 3, 37), (1, 21, 70), (2, 5, 9)][seed % 3],
    )
    shapes = (2, *window.inputs, groups * channels), (*window.size, channels, groups * columns)

    def layer(x, filters, cotangent):
        y = ops.conv(x, filters, window, groups)
        return [y, *pull_back([y], [cotangent], [x, filters])]

    arrays = whole(random, *shapes, (2, *window.outputs, groups * columns))
    assert len(check_exact(layer, arrays, name, tmp_path, seed)) == 3


@pytest.mark.parametrize(("seed", "name"), CASES[3:6])
def test_matrix_products_and_winograd(seed, name, tmp_path):
    random, window = np.random.default_rng(seed), ops.window([13, 14], [3, 3], padding="same_upper")
    a, b, x, filters, matrix = whole(
        random, (2, 35, 41), (2, 41, 19), (1, 13, 14, 160), (3, 3, 160, 130), (41, 50)
    )

    def layers(a, b, x):
        row = ops.matmul(ops.slice(a, [slice(1), slice(1)]), ops.constant(matrix))
        return [ops.matmul(a, b), row, ops.conv(x, ops.constant(filters), window)]

    kernels = check_exact(layers, [a, b, x], name, tmp_path, seed)
    assert [type(each).__name__ for each in kernels] == ["MatmulKernel"] * 2 + ["WinogradKernel"]


@needs_bfloat16
def test_operands_round_to_the_nearest():
    x = np.random.default_rng(0).standard_normal((9, 40), np.float32)
    x[0, 0], x[1] = 1 + 2**-8, np.nan
    graph = graph_of(lambda x: [ops.matmul(x, ops.constant(np.eye(40, dtype="f4")))], x)
    (found,) = run(graph, [x], "host", None, precision="bfloat16")
    np.testing.assert_array_equal(found, x.astype(ml_dtypes.bfloat16).astype("f4"))


@needs_bfloat16
def test_a_model_runs_and_trains_close_to_float32():
    results = []
    for precision in ("float32", "bfloat16"):
        y = shohin.load(MODEL, 1, precision).run(IMAGES)["y"]
        with shohin.Trainer(MODEL, batch_size=4, threads=1, precision=precision) as trainer:
            results.append([y, *trainer.gradients(IMAGES, np.arange(4)).values()])
    for exact, rounded in zip(*results, strict=True):
        assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.1


def test_without_the_instructions_it_says_so_and_uses_float32(monkeypatch, caplog):
    monkeypatch.setenv("SHOHIN_TARGET", "portable" if HOST.is_x86 else "neon")
    with caplog.at_level(logging.WARNING, "shohin"):
        found = shohin.load(MODEL, 1, "bfloat16").run(IMAGES)["y"]
    assert "float32" in caplog.text
    np.testing.assert_array_equal(found, shohin.load(MODEL, 1).run(IMAGES)["y"])


def test_an_unknown_precision_is_refused():
    with pytest.raises(shohin.InputError, match="'float16'; expected"):
        shohin.load(MODEL, precision="float16")
