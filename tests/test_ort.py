"""`shohin.ort`, with ONNX Runtime as the judge of both its interface and its results."""

import inspect
import json
import queue
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as native

import shohin
from shohin import ort
from tests.formats.onnx.building import floats, parse
from tests.support import assert_close
from tests.test_docs import examples

X, GAIN = floats(3, 2), floats(2)
FEED = {"x": X, "s": np.array(2, np.float32)}
NOISE = """noise (float[4] x) => (float[4] free, float[4] seeded) {
    free = RandomNormalLike(x)
    seeded = RandomNormalLike <seed = 3.0> (x)
}"""


@pytest.fixture
def model():
    text = """net (float[N,2] x, float s, float[2] shift) => (float[N,2] y, float[] z) {
        scaled = Mul(x, s)
        gained = Mul(scaled, gain)
        y = Add(gained, shift)
        z = Neg(s)
    }"""
    return parse(text, gain=GAIN, shift=floats(2))


def agree(use):
    """`use` takes a runtime's module and returns a list of arrays."""
    for found, expected in zip(use(ort), use(onnxruntime), strict=True):
        assert_close(found, expected)


def described(arguments):
    return [(each.name, each.shape, each.type) for each in arguments]


def test_every_public_name_is_there():
    def public(holder):
        return {name for name in dir(holder) if not name.startswith("_")}

    theirs = {n for n in public(onnxruntime) if callable(getattr(onnxruntime, n))}
    assert theirs - set(ort.__all__) == set()
    for name in [
        "InferenceSession",
        "SessionOptions",
        "RunOptions",
        "OrtValue",
        "IOBinding",
        "OrtDevice",
    ]:
        assert public(getattr(onnxruntime, name)) - public(getattr(ort, name)) == set(), name
    for name in theirs:
        members = getattr(getattr(onnxruntime, name), "__members__", {})
        if members and name not in ort._REFUSED:
            ours = getattr(ort, name).__members__
            assert {k: v.value for k, v in ours.items()} == {k: v.value for k, v in members.items()}


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_options_start_as_theirs_do(kind):
    ours, theirs = getattr(ort, kind)(), getattr(onnxruntime, kind)()
    for name, value in inspect.getmembers(theirs, lambda each: not callable(each)):
        if not name.startswith("_"):
            assert getattr(ours, name) == getattr(value, "value", value), name


@pytest.mark.parametrize(
    "change",
    [{}, {"s": np.array([2], np.float32)}, {"shift": GAIN}, {"shift": None}, {"x": X.tolist()}],
    ids=["plain", "scalar of shape [1]", "initializer", "none", "list"],
)
def test_feeds(model, change):
    def use(runtime):
        options, run_options = runtime.SessionOptions(), runtime.RunOptions()
        options.intra_op_num_threads = -1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        session = runtime.InferenceSession(model.SerializeToString(), options)
        return session.run([], FEED | change, run_options)

    agree(use)


def test_sequences_and_maps():
    model = parse(
        """net (seq(float[N,2]) rows) => (seq(map(string, float)) scores) {
            joined = ConcatFromSequence <axis = 0> (rows)
            scores = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (joined)
        }"""
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    ours, theirs = (each.InferenceSession(model.SerializeToString()) for each in (ort, onnxruntime))
    assert described(ours.get_inputs()) == described(theirs.get_inputs())
    assert described(ours.get_outputs()) == described(theirs.get_outputs())
    assert ours.run(None, {"rows": [X, X[:1]]}) == theirs.run(None, {"rows": [X, X[:1]]})


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_overrides_of_extents_and_initializers(model, by):
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    found = []
    for runtime in (ort, onnxruntime):
        options, gain = runtime.SessionOptions(), runtime.OrtValue.ortvalue_from_numpy(GAIN * 3)
        override = getattr(options, f"add_free_dimension_override_by_{by}")
        override("N" if by == "name" else "DATA_BATCH", 3)
        options.add_initializer("gain", gain)
        session = runtime.InferenceSession(model.SerializeToString(), options)
        sides = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        found.append((list(map(described, sides)), session.run(["y"], FEED)[0]))
    assert found[0][0] == found[1][0]
    assert_close(found[0][1], found[1][1])


@pytest.mark.parametrize("way", ["values", "files", "folder"])
def test_external_data_for_a_model_in_memory(way, tmp_path):
    table = floats(2, 200)
    model = parse("net (float[3,2] x) => (float[3,200] y) { y = MatMul(x, table) }", table=table)
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.data")
    options, data = ort.SessionOptions(), (tmp_path / "net.data").read_bytes()
    if way == "values":
        options.add_external_initializers(["table"], [ort.OrtValue.ortvalue_from_numpy(table)])
    elif way == "files":
        options.add_external_initializers_from_files_in_memory(["net.data"], [data], [len(data)])
    else:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(tmp_path))
    session = ort.InferenceSession((tmp_path / "net.onnx").read_bytes(), options)
    assert_close(session.run(None, {"x": X})[0], X @ table)


def test_bindings_read_and_fill_the_caller_s_memory(model):
    def use(runtime):
        session, x, y = runtime.InferenceSession(model.SerializeToString()), X.copy(), X * 0
        scale, binding = (
            runtime.OrtValue.ortvalue_from_numpy(FEED["s"].copy()),
            session.io_binding(),
        )
        binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
        binding.bind_ortvalue_input("s", scale)
        binding.bind_output("z")
        binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
        session.run_with_iobinding(binding)
        first = [each.copy() for each in binding.copy_outputs_to_cpu()]
        x += 1
        scale.numpy()[...] = 5
        session.run_with_iobinding(binding)
        values = session.run_with_ort_values(None, {"x": binding.get_outputs()[1], "s": scale})
        return [*first, y, *(each.numpy().copy() for each in (*binding.get_outputs(), *values))]

    agree(use)


def test_values_describe_themselves_alike():
    def facts(runtime):
        value = runtime.OrtValue.ortvalue_from_shape_and_type([2, 3], np.int16)
        value.update_inplace(np.arange(6, dtype=np.int16).reshape(2, 3))
        asked = "shape data_type element_type tensor_size_in_bytes device_name is_tensor has_value"
        return [getattr(value, name)() for name in asked.split()], np.asarray(value).tolist()

    assert facts(ort) == facts(onnxruntime)


def test_errors_are_of_the_classes_that_onnx_runtime_raises(model, tmp_path):
    contents = model.SerializeToString()

    def terminated(runtime):
        options = runtime.RunOptions()
        options.terminate = True
        runtime.InferenceSession(contents).run(None, FEED, options)

    for mistake in (
        lambda runtime: runtime.InferenceSession(tmp_path / "absent.onnx"),
        lambda runtime: runtime.InferenceSession(b"not a model"),
        lambda runtime: runtime.InferenceSession(contents).run(["other"], FEED),
        lambda runtime: runtime.InferenceSession(contents).run(None, FEED | {"other": X}),
        lambda runtime: runtime.InferenceSession(contents).run(None, FEED | {"x": X.T}),
        lambda runtime: runtime.InferenceSession(contents).run(None, {"x": X.T, "s": GAIN[:1]}),
        lambda runtime: runtime.InferenceSession(contents).run(None, {"x": X}),
        terminated,
    ):
        kinds = (ValueError, native.Fail, native.InvalidArgument, native.NoSuchFile)
        with pytest.raises((*kinds, native.InvalidProtobuf)) as theirs:
            mistake(onnxruntime)
        with pytest.raises(shohin.ShohinError) as ours:
            mistake(ort)
        assert theirs.type.__name__ in [each.__name__ for each in ours.type.__mro__]


def test_what_would_change_a_result_is_refused():
    options = ort.SessionOptions()
    for attempt in (
        lambda: options.register_custom_ops_library("operators.so"),
        lambda: options.add_session_config_entry("session.save_model_format", "ORT"),
        lambda: ort.RunOptions().add_active_adapter(None),
        lambda: ort.OrtValue.ortvalue_from_numpy(X, "cuda"),
        lambda: ort.SparseTensor.sparse_coo_from_numpy,
        ort.LoraAdapter,
    ):
        with pytest.raises(shohin.UnsupportedError):
            attempt()
    with pytest.raises(AttributeError):
        options.intra_op_threads = 1


def test_the_files_that_options_ask_for_are_written(model, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    options.optimized_model_filepath = str(tmp_path / "again.onnx")
    session = ort.InferenceSession(model.SerializeToString(), options)
    results = [session.run(["y"], FEED)[0] for _ in range(2)]
    with open(session.end_profiling()) as file:
        events = json.load(file)
    assert [each["name"] for each in events].count("model_run") == 2
    assert any(each["cat"] == "Node" for each in events)
    assert session.end_profiling() == ""
    saved = onnxruntime.InferenceSession(tmp_path / "again.onnx")
    assert_close(results[1], saved.run(["y"], FEED)[0])


def test_an_asynchronous_run_calls_back_with_its_results_or_its_error(model):
    session, calls = ort.InferenceSession(model.SerializeToString()), queue.Queue()
    session.run_async(["z"], FEED, lambda *given: calls.put(given), "first")
    assert calls.get(timeout=60) == ([-2], "first", "")
    session.run_async(["other"], FEED, lambda *given: calls.put(given), "second")
    assert "no output 'other'" in calls.get(timeout=60)[2]


def test_libraries_get_shohin_after_install(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "other.onnx")
    onnx.save(parse("net (float[1,3,224,224] x) => (float[] y) { y = Neg(x) }"), "net.onnx")
    (_, example), _ = examples("docs/switching.md")
    program = f"""{example}
assert outputs[0].mean() == -1
import importlib.metadata, importlib.util, numpy, onnxruntime, onnxruntime.backend
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, RuntimeException

class Subclass(onnxruntime.InferenceSession):
    def __init__(self, path):
        super().__init__(path, providers=onnxruntime.get_available_providers())
        self._model = path

assert onnxruntime is shohin.ort and importlib.util.find_spec("onnxruntime")
assert importlib.metadata.version("onnxruntime")
session = Subclass("other.onnx")
try:
    session.run(None, dict(x=numpy.ones((1, 3), "f"), s=numpy.ones((), "f")))
except InvalidArgument:
    print(session._providers, session.run(["z"], dict(x=[[1, 2]], s=numpy.ones((), "f")))[0])
assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "['CPUExecutionProvider'] -1.0\n"


def test_only_random_operators_with_a_seed_repeat(monkeypatch):
    contents, feed = parse(NOISE).SerializeToString(), {"x": floats(4)}
    first, second = (ort.InferenceSession(contents).run(None, feed) for _ in range(2))
    assert not np.any(first[0] == second[0])
    np.testing.assert_array_equal(first[1], second[1])
    monkeypatch.setattr(ort._ENVIRONMENT, "seed", None)
    ort.set_seed(7)
    first, second = (ort.InferenceSession(contents).run(None, feed) for _ in range(2))
    np.testing.assert_array_equal(first, second)
