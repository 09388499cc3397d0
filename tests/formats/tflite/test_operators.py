"""Each operator against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from shohin.formats.tflite import operators  # noqa: F401
from shohin.formats.tflite.registry import OPERATORS
from tests.formats.tflite.building import LiteRT, Tensor, build, options, run, run_in_onert, single
from tests.formats.tflite.cases import CASES, normal, weights
from tests.support import assert_close

# Only the XNNPACK delegate knows MediaPipe's operator.
KERNELS = {"Convolution2DTransposeBias": "AUTO"}
TESTED_ELSEWHERE = {
    *(
        "IF",
        "WHILE",
        "STABLEHLO_COMPOSITE",
        "CALL_ONCE",
        "VAR_HANDLE",
        "READ_VARIABLE",
        "ASSIGN_VARIABLE",
    ),
    *("QUANTIZE", "DENSIFY", "INSTANCE_NORM", "RMS_NORM", "BatchMatMulV2"),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_litert(name):
    graph = CASES[name]
    contents = build(graph)
    kernels = KERNELS.get(name.partition("-")[0], "BUILTIN_WITHOUT_DEFAULT_DELEGATES")
    expected = LiteRT(contents, kernels)(*graph.arrays)
    for found, wanted in zip(run(contents, *graph.arrays), expected, strict=True):
        assert_close(found, wanted, 2e-5)


def test_every_operator_has_a_case():
    covered = {step[0] for graph in CASES.values() for step in graph.steps} | TESTED_ELSEWHERE
    assert {name.removeprefix("custom ").split()[0] for name in OPERATORS} == covered


@pytest.mark.parametrize(
    ("shape", "axes", "channels"), [((2, 3, 4, 5), (1, 2), (5,)), ((2, 5, 7), (2,), (5, 1))]
)
def test_instance_norm(shape, axes, channels):
    x, scale, shift = normal(*shape), weights(5), weights(5)
    chosen = options("InstanceNorm", epsilon=0.01, fusedActivationFunction=1)
    contents = build(single("INSTANCE_NORM", [x, scale, shift], chosen), identifier=b"CIR0")
    standard = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.01)
    expected = standard * scale.contents.reshape(channels) + shift.contents.reshape(channels)
    assert_close(run(contents, x)[0], np.maximum(expected, 0))


def test_rms_norm():
    x, scale = normal(2, 3, 5), weights(5)
    graph = single("RMS_NORM", [x, scale], options("RmsNorm", epsilon=0.01))
    expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * scale.contents
    assert_close(run(build(graph, identifier=b"CIR0"), x)[0], expected)


def test_rms_norm_matches_onert(tmp_path):
    x = normal(2, 3, 5)
    graph = single(
        "RMS_NORM", [x, weights(5)], options("RmsNorm", epsilon=0.01), Tensor(shape=x.shape)
    )
    contents, path = build(graph, identifier=b"CIR0"), tmp_path / "norm.circle"
    path.write_bytes(contents)
    assert_close(run(contents, x)[0], run_in_onert(path, x)[0])


def test_tensorflow_batch_matmul():
    a, b = normal(2, 4, 3), normal(2, 4, 5)
    packed = bytes(flexbuffers.Dumps({"adj_x": True, "adj_y": False, "T": 0}))
    assert_close(run(build(single("BatchMatMulV2", [a, b], packed)), a, b)[0], a.mT @ b)


def test_concatenation_applies_its_activation():
    a, b = normal(4), normal(3)
    graph = single("CONCATENATION", [a, b], options("Concatenation", fusedActivationFunction=1))
    assert_close(run(build(graph), a, b)[0], np.maximum(np.concatenate([a, b]), 0))
