"""`shohin.load` as its callers see it."""

import gc
import gzip
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import shohin
from shohin.runtime.memory import resident
from tests import networks
from tests.support import assert_close

X = np.random.default_rng(0).standard_normal((5, 200), np.float32)


def expected(x=X, seed=0):
    return onnxruntime.InferenceSession(networks.dense(seed)).run(None, {"x": x})[0]


@pytest.fixture(scope="module")
def model():
    return shohin.load(networks.dense(), threads=2)


def test_inputs_by_name_in_order_or_alone(model):
    assert [(spec.name, spec.shape) for spec in model.inputs] == [("x", ("batch", 200))]
    for given in ({"x": X}, [X], X, X.tolist()):
        assert_close(model.run(given)["y"], expected())


def test_any_memory_order(model):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    reversed_twice = X[::-1, ::-1].copy()[::-1, ::-1]
    spaced = np.repeat(X, 2, 1)[:, ::2]
    for x in (
        np.asfortranarray(X),
        reversed_twice,
        spaced,
        unaligned,
        X.astype(">f4"),
        X.astype(float),
    ):
        assert_close(model.run(x)["y"], expected())


def test_outputs_are_the_callers(model):
    first = model.run(X)["y"]
    larger = np.tile(-X, (40, 1))
    assert_close(model.run(larger)["y"], expected(larger))
    assert_close(first, expected())
    assert_close(model.run(X)["y"], expected())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"image": X}, "no input 'image': expected 'x'"),
        ({}, "no value for input 'x'"),
        ([X, X], "expected 1 inputs"),
        (X[:, :7], r"'x' has shape \[5, 7\]: expected \[batch, 200\]"),
        (X[0], "add a batch axis"),
        (X.astype(np.uint8), "'x' has type uint8: expected float32"),
        (X.astype(float) * 1e300, "cannot hold its values"),
        ("text", "'x' has type"),
        (None, "'x' has type object"),
    ],
)
def test_wrong_inputs_are_named(model, given, message):
    with pytest.raises(shohin.InputError, match=message):
        model.run(given)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"just some words\n", "is not a model: expected an ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "HTML page"),
        (b"PK\x03\x04" + bytes(26) + b"archive/data.pkl", "torch.onnx.export"),
        (b"\x89HDF\r\n\x1a\n", "Keras"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "failed download"),
        (gzip.compress(networks.dense()), "unpack it first"),
        (networks.dense()[:5000], "net.onnx"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_no_model_is_named(tmp_path, contents, message):
    (tmp_path / "net.onnx").write_bytes(contents)
    with pytest.raises(shohin.ModelError, match=message):
        shohin.load(tmp_path / "net.onnx")


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (["net.xml", "net.bin"], "net.bin", "weights of net.xml"),
        (["saved_model.pb"], "", "TensorFlow SavedModel"),
        (["saved_model.pb"], "saved_model.pb", "TensorFlow SavedModel"),
    ],
)
def test_a_file_is_named_by_its_neighbours(tmp_path, files, given, message):
    for name in files:
        (tmp_path / name).write_bytes(b"\x08\x01\x12\x7f" + bytes(9))
    with pytest.raises(shohin.ModelError, match=message):
        shohin.load(tmp_path / given)


def test_missing_file_and_bad_threads(tmp_path):
    with pytest.raises(shohin.ModelError, match=r"absent\.onnx: No such file"):
        shohin.load(tmp_path / "absent.onnx")
    with pytest.raises(shohin.InputError, match="threads"):
        shohin.load(networks.dense(), threads=0)


def test_a_tensor_too_large_for_the_machine_is_refused():
    text = """huge (float[1] x) => (float[100000, 1000000] y) {
        shape = Constant<value = int64[2] {100000, 1000000}>()
        y = Expand(x, shape)
    }"""
    with pytest.raises(shohin.MemoryBudgetError, match="762,939 MiB"):
        shohin.load(networks.model_bytes(text)).run(np.ones(1, np.float32))


def test_calls_from_several_threads(model):
    batches = [np.tile(X, (1 + n % 3 * 20, 1)) + n for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for x, found in zip(batches, pool.map(model.run, batches), strict=True):
            assert_close(found["y"], expected(x))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_call_after_a_fork(model):
    x = np.tile(X, (100, 1))
    before = model.run(x)["y"]
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            os._exit(int(not np.array_equal(model.run(x)["y"], before)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_loading_many_models_leaks_nothing(tmp_path):
    (tmp_path / "net.onnx").write_bytes(networks.dense())

    def usage(loads):
        for _ in range(loads):
            shohin.load(tmp_path / "net.onnx", threads=2).run(X)
        gc.collect()
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd")), resident()

    threads, files, memory = usage(20)
    after = usage(1000)
    assert after[0] <= threads and after[1] <= files and after[2] < memory + (2 << 20)


@pytest.mark.parametrize(
    ("last", "looped"),
    [
        ("y = Tanh(x)", True),
        ("y = Softmax<axis = 0>(x)", False),
        ("n = Size(x) count = Cast<to = 1>(n) y = Div(x, count)", False),
    ],
)
@pytest.mark.parametrize("n", ["n", 20])
def test_a_large_batch_runs_in_parts_only_if_that_changes_nothing(monkeypatch, last, looped, n):
    monkeypatch.setattr("shohin.compiler.free.LARGEST_TENSOR", X.nbytes)
    contents = networks.model_bytes(f"net (float[{n}, 200] x) => (float[{n}, 200] y) {{ {last} }}")
    x, model = np.tile(X, (4, 1)) * np.arange(20, dtype=np.float32)[:, None], shohin.load(contents)
    assert_close(model.run(x)["y"], onnxruntime.InferenceSession(contents).run(None, {"x": x})[0])
    ports = [executable.inputs[0] for executable in model._first.programs.values()]
    assert (len(ports[0]) == 5 or "Gather" in [s.kernel for s in model.profile(x, 1)]) == looped


def test_many_shapes_take_bounded_memory(monkeypatch):
    monkeypatch.setattr("shohin.compiler.assembly._KEPT_OBJECTS", 16)
    model = shohin.load(networks.model_bytes("net (float[n] x) => (float[n] y) { y = Neg(x) }"))

    def memory_after(sizes):
        for size in sizes:
            assert model.run(np.ones(size, np.float32))["y"].sum() == -size
        gc.collect()
        return resident()

    before = memory_after(range(1, 200))
    assert memory_after(range(200, 1001)) < before + (3 << 20)


def test_profile_names_the_models_nodes(model):
    (step,) = model.profile(X, 2)
    assert (step.kernel, step.operations) == ("Matmul", 2 * 5 * 200 * 90)
    assert [origin.split()[0] for origin in step.origins] == ["Gemm", "Relu"]
