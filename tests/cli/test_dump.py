"""`shohin dump`, and the switch that compares every node with its NumPy meaning."""

import numpy as np
import pytest

import shohin
from shohin.backend.codegen import scalar
from shohin.compiler import pipeline
from shohin.ir.elementwise import Map
from shohin.transforms.passes import rewrite
from tests import networks
from tests.deploy.exports import shohin as command
from tests.training.support import write_model


@pytest.mark.parametrize(
    ("flags", "present", "absent"),
    [
        ("lowered", "Matmul(%0, %1)  # Gemm 'sum'", "Packed"),
        ("differentiated", "weights/hidden.bias becomes", "Packed"),
        ("simplified --train head", "variable weights/head.bias", "weights/hidden"),
        ("selected", "PackedMatmul", "tasks"),
        ("scheduled", "# Gemm 'sum'; Relu 'hidden'", "@"),
        ("placed", "arena: ", "b0"),
        ("generated", "define i64 @entry", "arena"),
    ],
)
def test_each_stage_shows_its_own_work(tmp_path, flags, present, absent):
    text = command("dump", write_model(tmp_path / "net.onnx"), "--stage", *flags.split())
    assert present in text and absent not in text


TEXT = """net (float[3, 17] x) => (float[3, 17] y) {
    a = Tanh(x)
    b = Sin(a)
    c = Cos(b)
    y = Add(c, x)
}"""
X = np.linspace(-2, 2, 51, dtype=np.float32).reshape(3, 17)


@pytest.fixture
def checked(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOHIN_CHECK_NODES", "1")
    monkeypatch.setenv("SHOHIN_CACHE", str(tmp_path))
    monkeypatch.setattr("shohin.compiler.assembly._recent_objects", {})
    return lambda: shohin.load(networks.model_bytes(TEXT)).run(X)["y"]


def test_right_code_passes_the_check(checked):
    np.testing.assert_allclose(checked(), np.cos(np.sin(np.tanh(X))) + X, atol=1e-6)


def test_the_check_names_the_first_wrong_node(checked, monkeypatch):
    monkeypatch.setitem(scalar.FUNCTIONS, "sin", lambda x: x)
    with pytest.raises(shohin.ShohinError, match=r"Sin 'b' .* differs from its NumPy meaning"):
        checked()


def test_the_check_names_a_node_that_is_wrong_only_when_fused(checked, monkeypatch):
    def faulty(graph):
        def skip_sine(operation, inputs):
            hidden = not any(each.operation == Map("sin") for each in graph.outputs)
            if operation == Map("cos") and hidden:
                return inputs[0]
            return None

        return rewrite(graph, [skip_sine])

    monkeypatch.setattr(pipeline, "simplify", faulty)
    with pytest.raises(shohin.ShohinError, match=r"Cos 'c' .* is right alone"):
        checked()
