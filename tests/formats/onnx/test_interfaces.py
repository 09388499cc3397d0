"""The two borrowed interfaces: ONNX's backend, and ONNX Runtime's session."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from shohin import onnx_backend, ort
from shohin.errors import InputError, UnsupportedError
from tests.formats.onnx.building import floats, parse
from tests.support import assert_close

X = floats(2, 3)


@pytest.fixture
def model():
    model = parse(
        """scorer (float[N,3] x, int64[?] picks) => (float[N,3] scaled, double[N,?] picked) {
            scaled = Mul(x, gain)
            some = Gather <axis = 1> (scaled, picks)
            picked = Cast <to = 11> (some)
        }""",
        gain=floats(3),
    )
    model.producer_name, model.domain, model.model_version = "tests", "org.example", 3
    model.doc_string, model.graph.doc_string = "A model.", "Its graph."
    helper.set_model_props(model, {"labels": "a,b,c"})
    return model


@pytest.fixture
def sessions(model, tmp_path):
    onnx.save(model, tmp_path / "model.onnx")
    found = []
    for runtime in (ort, onnxruntime):
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        providers = ["CPUExecutionProvider"]
        found.append(runtime.InferenceSession(str(tmp_path / "model.onnx"), options, providers))
    return found


@pytest.mark.parametrize("names", [None, ["picked"], ["picked", "scaled"]])
def test_a_session_runs_as_onnx_runtime_s_does(sessions, names):
    ours, theirs = (
        each.run(names, {"x": X.tolist(), "picks": np.array([2, 0])}) for each in sessions
    )
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected)


def test_a_session_describes_the_model_as_onnx_runtime_s_does(sessions):
    fields = "producer_name graph_name domain description graph_description version"

    def described(session):
        meta = session.get_modelmeta()
        return (
            [(each.name, each.shape, each.type) for each in session.get_inputs()],
            [(each.name, each.shape, each.type) for each in session.get_outputs()],
            [getattr(meta, name) for name in [*fields.split(), "custom_metadata_map"]],
        )

    assert described(sessions[0]) == described(sessions[1])


def test_a_session_says_what_it_cannot_do(model):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = ort.InferenceSession(model.SerializeToString(), None, ["CUDAExecutionProvider"])
    with pytest.raises(InputError, match="no output 'other', only scaled, picked"):
        session.run(["other"], {"x": X, "picks": [0]})


def test_the_backend_gives_outputs_by_position_and_name(model):
    outputs = onnx_backend.run_model(model, [X, np.array([1])])
    gain = onnx.numpy_helper.to_array(model.graph.initializer[0])
    assert_close(outputs[0], X * gain)
    assert_close(outputs["picked"], (X * gain)[:, [1]].astype(np.float64))


def test_the_backend_runs_one_node():
    node = helper.make_node("TopK", ["x", "k"], ["values", "indices"])
    values, indices = onnx_backend.run_node(node, [X, np.array([1])])
    np.testing.assert_array_equal(values, X.max(1, keepdims=True))
    np.testing.assert_array_equal(indices, X.argmax(1, keepdims=True))


def test_the_backend_says_what_it_cannot_do(model):
    assert onnx_backend.is_compatible(model)
    assert not onnx_backend.supports_device("CUDA")
    with pytest.raises(UnsupportedError, match="not on CUDA"):
        onnx_backend.prepare(model, "CUDA")
    model.graph.node[0].op_type = "StringConcat"
    assert not onnx_backend.is_compatible(model)
