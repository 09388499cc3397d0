"""`shohin compile` on whole models, against their own runtimes."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from shohin import load
from tests.deploy.exports import Program, compiled, shohin
from tests.formats.tflite.building import LiteRT
from tests.support import assert_close, shared_path
from tests.training.support import write_model


def random_inputs(model):
    random = np.random.default_rng(0)
    types = [([extent or 1 for extent in spec.shape], spec.dtype) for spec in load(model).inputs]
    return [
        (random.normal(size=shape) * (1 if dtype.kind == "f" else 30)).astype(dtype)
        for shape, dtype in types
    ]


def onnx_runtime(model, inputs):
    return onnxruntime.InferenceSession(model).run(None, inputs)


def test_mobilenet_on_a_cortex_a53_matches_onnx_runtime(tmp_path):
    pytest.importorskip("torch")
    from benchmarks.models import onnx_path

    model = onnx_path("mobilenetv2")
    (x,) = random_inputs(model)
    expected = onnx_runtime(model, {"input": x})
    example = compiled(model, tmp_path, "aarch64", "--shape", "input=1,3,224,224", "--threads", 2)
    assert_close(example.infer([x], expected)[0], expected[0])


@pytest.mark.parametrize("name", ["vww_96_int8", "kws_ref_model", "pretrainedResnet_quant"])
@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"])
def test_int8_models_on_arm_match_litert_exactly(name, cpu, tmp_path):
    model = shared_path("models", "mlperf-tiny", f"{name}.tflite")
    inputs = random_inputs(model)
    expected = LiteRT(model.read_bytes())(*inputs)
    program = compiled(model, tmp_path, "aarch64", arm=cpu)
    assert_close(program.infer(inputs, expected)[0], expected[0])
    (quantization,) = (spec.quantization for spec in load(model).inputs)
    assert (
        f"{quantization.scale[0]}, {quantization.zero_point[0]}}}"
        in (tmp_path / "model.h").read_text()
    )


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize(
    "path",
    [
        "models/tico/cnn.circle",
        "models/open-model-zoo/landmarks-regression-retail-0009.xml",
        "models/tflite-micro/trained_lstm.tflite",
        "onert/pkg",
    ],
)
def test_every_format_gives_what_python_does_call_after_call(path, architecture, tmp_path):
    model = shared_path(path)
    inputs, loaded = random_inputs(model), load(model)
    calls = [loaded.run(inputs).values() for _ in range(2)]
    expected = [np.stack(each) for each in zip(*calls, strict=True)]
    found = compiled(model, tmp_path, architecture).infer([[x, x] for x in inputs], expected)
    for output, wanted in zip(found, expected, strict=True):
        assert_close(output, wanted)


@pytest.fixture
def reshaping(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
        reshaping (float[n] x, int64[2] size, float gain) => (float[a, b] y) {
            scaled = Mul(x, gain)
            y = Reshape(scaled, size)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "reshaping.onnx")
    return tmp_path / "reshaping.onnx"


def test_constant_inputs_are_built_in(reshaping, tmp_path):
    np.save(tmp_path / "size.npy", [2, 3])
    x = np.arange(6, dtype="f4")
    for size in ("[2,3]", tmp_path / "size.npy"):
        options = ["--shape", "6", "--constant", f"size={size}", "--constant", "gain=2"]
        example = compiled(reshaping, tmp_path / "out", "x86_64", *options)
        assert_close(example.infer([x], [x.reshape(2, 3)])[0], 2 * x.reshape(2, 3))


def test_the_name_starts_the_files_and_the_symbols(tmp_path):
    model = write_model(tmp_path / "net.onnx")
    options = ["--target", "x86_64-linux", "--name", "Wake_word", "--json"]
    report = json.loads(shohin("compile", model, "-o", tmp_path / "out", *options))
    names = ["Wake_word.h", "Wake_word.o", "Wake_word.weights", "example.c"]
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == names
    assert report["weights_bytes"] == (tmp_path / "out" / names[2]).stat().st_size
    assert (
        f"ARENA_BYTES ((size_t){report['arena_bytes']})"
        in (tmp_path / "out" / names[0]).read_text()
    )
    (x,) = random_inputs(model)
    expected = onnx_runtime(model, {"input": x})
    found = Program(tmp_path / "out", "x86_64").infer([x], expected, weights=names[2])
    assert_close(found[0], expected[0])


def test_the_same_command_writes_the_same_bytes(tmp_path):
    model = write_model(tmp_path / "net.onnx")
    for folder in "ab":
        shohin("compile", model, "-o", tmp_path / folder, "--train", "all")
    for path in (tmp_path / "a").iterdir():
        assert path.read_bytes() == (tmp_path / "b" / path.name).read_bytes()


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ("", 1, "needs its --shape"),
        ("--shape x=6", 1, "decides a shape"),
        ("--shape z=6", 1, "no input 'z'"),
        ("--shape x=6,1", 1, "expected [n]"),
        ("--shape x=7 --constant size=[2,3]", 1, "cannot run on"),
        ("--shape x=6 --constant size=1.5", 1, "expected int64"),
        ("--shape x=6 --constant size=wide", 2, "not of the form"),
        ("--shape x=6 --shape size=2 --constant size=[2,3]", 1, "takes no --shape"),
        ("--target aarch64-linux --cpu x86-64-v3", 1, "cortex-a53"),
        ("--target riscv", 2, "aarch64-linux"),
        ("--name 2fast", 1, "expected a letter"),
        ("--threads 1000", 1, "threads must be"),
        ("--lr 0.1", 2, "--lr needs --train"),
        ("--memory 1GiB", 2, "--memory needs --train"),
        ("--train all --constant gain=2", 2, "cannot be used with --train"),
    ],
)
def test_mistakes_are_explained_and_write_nothing(options, status, words, reshaping, tmp_path):
    folder = tmp_path / "out"
    assert words in shohin("compile", reshaping, "-o", folder, *options.split(), status=status)
    assert not folder.exists()
