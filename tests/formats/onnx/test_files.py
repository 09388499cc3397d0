"""Reading and writing: parameters, large tensors, external data and a new number of classes."""

import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from shohin.errors import InputError, ModelError
from shohin.formats.files import map_file
from shohin.formats.onnx import document, read, recognises
from shohin.formats.writing import write_model
from tests.formats.onnx.building import (
    assert_agrees,
    floats,
    parse,
    reference,
    run,
    source_of,
    written,
)
from tests.support import assert_close

IMAGE = floats(1, 3, 8, 8)


def network(tail="y = Identity(scores)", output="float[1,7]", **extra):
    return parse(
        f"""g (float[1,3,8,8] x) => ({output} y) {{
            c = Conv(x, filters)
            n = BatchNormalization(c, scale, shift, mean, variance)
            clipped = Clip(n, low, high)
            pooled = GlobalAveragePool(clipped)
            flat = Flatten(pooled)
            scores = Gemm <transB = 1> (flat, weights, bias)
            {tail}
        }}""",
        weights=floats(7, 48),
        bias=floats(7),
        filters=floats(48, 3, 3, 3),
        **dict(zip(["scale", "shift", "mean", "variance"], np.abs(floats(4, 48)), strict=True)),
        low=np.array(0, np.float32),
        high=np.array(6, np.float32),
        **extra,
    )


def test_recognising_does_not_import_onnx():
    code = "import sys, shohin.formats.onnx; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_recognises_models_and_nothing_else():
    contents = network().SerializeToString()
    assert recognises(memoryview(contents))
    assert recognises(memoryview(contents[:500]))
    assert recognises(memoryview(contents[:500].ljust(len(contents), b"\0")))
    for other in [b"", b"<html>", b"version https://git-lfs", b"\x08\0\0\0TFL3", b"PK\3\4"]:
        assert not recognises(memoryview(other))


def test_parameters_are_the_weights_in_order_of_use():
    source = source_of(network("y = Div(scores, root)", root=np.array(1.4, np.float32)))
    assert list(source.parameters) == ["filters", "scale", "shift", "weights", "bias"]
    assert list(source.statistics) == ["mean", "variance"]


def test_constant_nodes_are_parameters_only_without_float_initializers():
    text = """g (float[1,2] x) => (float[1,2] y) {
        w = Constant <value = float[2,2] {1, 2, 3, 4}> ()
        b = Constant <value = float[2] {1, 2}> ()
        gain = Constant <value = float[2] {3, 3}> ()
        h = MatMul(x, w)
        biased = Add(h, b)
        y = Mul(biased, %s)
    }"""
    source = source_of(parse(text % "gain"))
    assert list(source.parameters) == ["w", "b"]
    changed = written(source.with_tensors({"w": np.zeros((2, 2), np.float32)}))
    np.testing.assert_array_equal(reference(changed, [floats(1, 2)])[0], [[3, 6]])
    assert list(source_of(parse(text % "other", other=floats(2))).parameters) == ["other"]


def test_merged_initializers_are_one_parameter_but_never_a_statistic():
    model = parse(
        """g (float[1,2,3] x) => (float[1,2,3] y) {
            variance = Identity(ones)
            mean = Identity(zeros)
            scale = Identity(ones)
            h = BatchNormalization(x, ones, zeros, mean, variance)
            y = BatchNormalization(h, scale, zeros, zeros, ones)
        }""",
        ones=np.ones(2, np.float32),
        zeros=np.zeros(2, np.float32),
    )
    source, x = source_of(model), floats(1, 2, 3)
    assert list(source.parameters) == ["ones", "zeros"]
    assert len(source.statistics) == 4
    exported = written(source.with_tensors({"ones": np.full(2, 3, np.float32)}))
    onnx.checker.check_model(exported, full_check=True)
    assert_close(reference(exported, [x])[0], x * 9)


def test_many_copies_of_one_statistic_keep_short_names(monkeypatch):
    monkeypatch.setattr("shohin.formats.onnx.editing._SPELT_COPIES", 2)
    layers = [f"h{n + 1} = BatchNormalization(h{n}, one, one, one, one)" for n in range(50)]
    text = f"g (float[1,2] h0) => (float[1,2] h50) {{ {' '.join(layers)} }}"
    model = parse(text, one=np.ones(2, np.float32))
    source, x = source_of(model), floats(1, 2)
    assert len(source.statistics) == 100
    assert max(map(len, source.statistics)) < 20
    assert_close(reference(written(source), [x])[0], reference(model, [x])[0])


@pytest.mark.parametrize("low", [-100, -np.inf])
def test_an_attention_mask_is_no_parameter(low):
    text = """g (float[3,3] x) => (float[3,3] y) {
        scores = MatMul(x, x)
        masked = Add(scores, mask)
        y = Add(masked, bias)
    }"""
    mask = np.triu(np.full((3, 3), low, np.float32), 1)
    model = parse(text, mask=mask, bias=np.zeros((3, 3), np.float32))
    assert list(source_of(model).parameters) == ["bias"]


def test_pytorch_s_buffers_and_folded_constants_are_no_parameters():
    """The records are as torch.onnx.export writes them. It needs onnxscript, so is not run here."""
    kind = "pkg.torch.export.graph_signature.InputSpec.kind"
    folded = "pkg.onnxscript.optimizer.folded_from"
    records = {
        "gain": (kind, "PARAMETER"),
        "frequencies": (kind, "BUFFER"),
        "val_1": (folded, "['arange', 'frequencies', 'val_0']"),
        "val_2": (folded, "['conv.weight', 'val_0']"),
        "val_3": (folded, "['conv.weight_bias']"),
    }
    text = f"g (float[2] x) => (float[2] y) {{ y = Sum(x, {', '.join(records)}) }}"
    model = parse(text, **{name: floats(2) for name in records})
    for name, (key, value) in records.items():
        model.graph.value_info.add(name=name).metadata_props.add(key=key, value=value)
    assert list(source_of(model).parameters) == list(records)
    model.graph.metadata_props.add(
        key="pkg.torch.export.ExportedProgram.graph_signature",
        value="# inputs\np_gain: PARAMETER target='gain'\n"
        "p_conv_weight: PARAMETER target='conv.weight'\n"
        "b_frequencies: BUFFER target='frequencies' persistent=False\nx: USER_INPUT\n",
    )
    assert list(source_of(model).parameters) == ["gain", "val_2", "val_3"]


def test_initializers_listed_as_inputs_are_defaults():
    text = "g (float[2] x, float[2] k) => (float[2] y) { y = Mul(x, k) }"
    source = source_of(parse(text, k=floats(2)))
    assert [each.name for each in source.inputs] == ["x"]
    assert list(source.defaults) == list(source.parameters) == ["k"]


def test_free_dimensions():
    model = parse("g (float[N,?,3,5] x) => (float[] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[3].dim_value = -1
    source = source_of(model)
    assert (source.inputs[0].shape, source.outputs[0].shape) == (("N", None, 3, None), None)


def test_an_output_may_be_a_bare_name():
    model = network()
    model.graph.output.add(name="pooled")
    assert source_of(model).outputs[1].dtype == np.float32
    assert_agrees(model, [IMAGE])


def test_nodes_may_come_in_any_order():
    model = network()
    expected = reference(model, [IMAGE])
    model.graph.node.reverse()
    assert_close(run(model, [IMAGE])[0], expected[0])


def test_writing_preserves_every_byte():
    model = network()
    model.doc_string, model.producer_name = "A test.", "tests"
    helper.set_model_props(model, {"kept": "1", "replaced": "2"})
    assert written(source_of(model)) == model.SerializeToString()
    again = source_of(written(source_of(model), {"replaced": "3", "added": "4"}))
    assert again.metadata == {"kept": "1", "replaced": "3", "added": "4"}


def test_new_tensors_are_written_and_the_original_is_left_alone():
    model = network()
    source = source_of(model)
    new = {
        "filters": floats(3, 3, 3, 48).T,
        "bias": floats(7, dtype=np.float64),
        "mean": floats(48),
    }
    exported = onnx.load_from_string(written(source.with_tensors(new)))
    found = {each.name: numpy_helper.to_array(each) for each in exported.graph.initializer}
    for name, array in new.items():
        np.testing.assert_array_equal(found[name], array.astype(np.float32))
    assert written(source) == model.SerializeToString()
    with pytest.raises(InputError, match="no tensor named 'nothing'"):
        source.with_tensors({"nothing": floats(1)})


@pytest.mark.parametrize("raw", [True, False])
def test_large_tensors_are_never_copied(tmp_path, raw):
    weights = floats(1024, 1024)
    model = parse("g (float[1,1024] x) => (float[1,1024] y) { y = MatMul(x, w) }")
    contents = weights.tobytes() if raw else weights.ravel()
    model.graph.initializer.append(helper.make_tensor("w", 1, weights.shape, contents, raw))
    onnx.save(model, tmp_path / "in.onnx")
    file = map_file(tmp_path / "in.onnx")
    source_of(network())
    tracemalloc.start()
    source = read(file)
    with (tmp_path / "out.onnx").open("wb") as stream:
        source.write(lambda suffix: stream, {})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < weights.nbytes / 8
    assert np.shares_memory(source.parameters["w"], np.frombuffer(file.contents, np.uint8))
    (saved,) = onnx.load(tmp_path / "out.onnx").graph.initializer
    np.testing.assert_array_equal(numpy_helper.to_array(saved), weights)


@pytest.fixture
def external(tmp_path):
    model = network()
    expected = reference(model, [IMAGE])[0]
    path = tmp_path / "models" / "net.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="net.data", size_threshold=0)
    return path, expected


def test_external_data_is_read_and_exported(external):
    path, expected = external
    source = read(map_file(path))
    assert source.companions == [path.with_name("net.data")]
    exported = written(source.with_tensors({"bias": source.parameters["bias"] + 1}))
    assert_close(reference(exported, [IMAGE])[0], expected + 1)


def test_a_model_too_large_for_one_file_gets_external_data(external, monkeypatch, tmp_path):
    path, expected = external
    monkeypatch.setattr(document, "_LARGEST_MESSAGE", 4000)
    write_model(read(map_file(path)), tmp_path / "tuned.onnx", {})
    assert (
        (tmp_path / "tuned.onnx").stat().st_size < 4000 < (tmp_path / "tuned.data").stat().st_size
    )
    assert_close(reference(str(tmp_path / "tuned.onnx"), [IMAGE])[0], expected)


def test_external_data_must_be_whole_and_inside_the_folder(external):
    path, _ = external
    data = path.with_name("net.data")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"net\.data is cut short"):
        read(map_file(path))
    data.rename(path.parents[1] / "net.data")
    with pytest.raises(ModelError, match=r"'net\.data' beside it, which is missing"):
        read(map_file(path))
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../net.data"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="outside the model's folder"):
        read(map_file(path))


@pytest.mark.parametrize(
    ("tail", "output", "extra", "shape"),
    [
        ("y = Softmax(scores)", "float[1,7]", {}, (1, 3)),
        (
            "y = Reshape(scores, to)",
            "float[1,7,1,1]",
            {"to": np.array([-1, 7, 1, 1])},
            (1, 3, 1, 1),
        ),
        (
            """batch = Shape <end = 1> (x)
            count = Constant <value_ints = [7]> ()
            to = Concat <axis = 0> (batch, count)
            y = Reshape(scores, to)""",
            "float[1,7]",
            {},
            (1, 3),
        ),
    ],
    ids=["softmax", "reshape", "computed"],
)
def test_shapes_follow_a_new_number_of_classes(tail, output, extra, shape):
    model = onnx.shape_inference.infer_shapes(network(tail, output, **extra))
    source = source_of(model).with_tensors({"weights": floats(3, 48), "bias": floats(3)})
    assert source.outputs[0].shape == shape
    exported = written(source)
    onnx.checker.check_model(exported, full_check=True)
    assert_agrees(exported, [IMAGE])
