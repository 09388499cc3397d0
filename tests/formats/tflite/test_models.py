"""Published models against their own runtimes."""

import numpy as np
import pytest

from shohin.errors import UnsupportedError
from shohin.formats import tflite
from shohin.formats.files import map_file
from tests.formats.tflite.building import (
    LiteRT,
    Session,
    as_tflite,
    pack,
    random_like,
    read,
    run,
    steps_apart,
    unpack,
)
from tests.support import assert_close, shared_path

FLOAT_MODELS = [
    "mediapipe/face_detection_full_range_sparse.tflite",
    "mediapipe/face_detection_short_range.tflite",
    "mediapipe/selfie_segmentation.tflite",
    "mlperf-tiny/ad01_fp32.tflite",
    "mlperf-tiny/kws_ref_model_float32.tflite",
    "mlperf-tiny/pretrainedResnet.tflite",
    "mlperf-tiny/vww_96_float.tflite",
    "nntrainer/conv4_60classes.tflite",
    "one-vscode/test_onnx.circle",
    "tflite-micro/trained_lstm.tflite",
    "tico/cnn.circle",
    "ultraface/version-slim-320_without_postprocessing.tflite",
]
INTEGER_MODELS = [
    "mlperf-tiny/ad01_int8.tflite",
    "mlperf-tiny/kws_ref_model.tflite",
    "mlperf-tiny/pretrainedResnet_quant.tflite",
    "mlperf-tiny/str_ww_ref_model.tflite",
    "mlperf-tiny/vww_96_int8.tflite",
    "tflite-micro/micro_speech_quantized.tflite",
    "tflite-micro/mobilenet_v2_quantized_1x3x224x224.tflite",
    "tflite-micro/person_detect.tflite",
]


def model_bytes(name):
    return shared_path("models", name).read_bytes()


def random_inputs(contents, batch=1, seed=0):
    random = np.random.default_rng(seed)
    return [random_like(spec, random, batch) for spec in read(contents).inputs]


def for_litert(contents):
    """The model with the axis of each vector's scales corrected, which LiteRT insists on."""
    root = unpack(contents)
    for tensor in root.subgraphs[0].tensors:
        if tensor.quantization and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
    return root


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_float_model_matches_litert(name):
    contents = model_bytes(name)
    arrays = random_inputs(contents)
    oracle = LiteRT(as_tflite(contents) if name.endswith(".circle") else contents, "AUTO")
    is_hybrid = "kws" in name
    for found, expected in zip(run(contents, *arrays), oracle(*arrays), strict=True):
        assert_close(found, expected, 2e-2 if is_hybrid else 1e-3)


@pytest.mark.parametrize("name", INTEGER_MODELS)
def test_integer_model_is_bit_exact_up_to_its_softmax(name):
    contents = model_bytes(name)
    arrays, root = random_inputs(contents), for_litert(contents)
    assert steps_apart(run(contents, *arrays)[0], LiteRT(pack(root))(*arrays)[0]) <= 1
    if "SOFTMAX" in read(contents).operators:
        root.subgraphs[0].outputs = root.subgraphs[0].operators.pop().inputs
    assert_close(run(pack(root), *arrays)[0], LiteRT(pack(root))(*arrays)[0])


def test_circle_from_pytorch_matches_pytorch():
    expected = np.load(shared_path("models/tico/cnn.expected.npz"))
    assert_close(run(model_bytes("tico/cnn.circle"), expected["input"])[0], expected["output"])


@pytest.mark.parametrize(("start", "end"), [(3, 3), (10, 11)])
def test_circle_loop_counts_while_its_input_is_ten(start, end):
    arrays = np.array(start, np.int32), np.ones((2, 3), np.float32)
    assert_close(run(model_bytes("one-vscode/while_000.circle"), *arrays)[0], np.int32(end))


def test_free_batch():
    contents = model_bytes("mlperf-tiny/kws_ref_model.tflite")
    assert read(contents).inputs[0].shape == (None, 49, 10, 1)
    arrays = random_inputs(contents, batch=3)
    assert steps_apart(run(contents, *arrays)[0], LiteRT(contents)(*arrays)[0]) <= 1


def test_variable_tensors_persist_until_reset():
    root = unpack(model_bytes("tflite-micro/trained_lstm.tflite"))
    root.subgraphs[0].outputs = root.subgraphs[0].operators[0].outputs
    contents = pack(root)
    session, oracle, arrays = Session(contents), LiteRT(contents), random_inputs(contents)
    first, second = session(*arrays)[0], session(*arrays)[0]
    assert_close(first, oracle(*arrays)[0])
    assert_close(second, oracle(*arrays)[0])
    assert np.abs(first - second).max() > 0.01
    session.model.reset_state()
    assert_close(session(*arrays)[0], first, 0)


def test_signature_names_are_aliases():
    source = read(model_bytes("mlperf-tiny/str_ww_ref_model.tflite"))
    (spec,) = source.inputs
    assert (spec.name, spec.aliases) == ("serving_default_input_1:0", ("input_1",))
    assert len(spec.quantization.scale) == 1
    assert source.outputs[0].aliases


def test_every_custom_operator_is_named_at_once():
    with pytest.raises(UnsupportedError) as refusal:
        read(model_bytes("tflite-micro/audio_preprocessor_int8.tflite"))
    assert str(refusal.value).count("custom Signal") == 9
    assert "SignalPCAN" in str(refusal.value)


def test_weights_are_views_of_the_mapped_file():
    file = map_file(shared_path("models/mlperf-tiny/pretrainedResnet.tflite"))
    whole = np.frombuffer(file.contents, np.uint8)
    parameters = tflite.read(file).parameters
    assert len(parameters) == 20
    assert all(np.shares_memory(array, whole) for array in parameters.values())


def test_training_settings():
    settings = read(shared_path("onert/tiny_plus.circle").read_bytes()).training
    assert (settings.optimizer, settings.learning_rate, settings.loss) == ("adam", 0.025, "mse")
    assert (settings.batch_size, settings.epochs, settings.trained) == (7, 5, ("fw", "fb"))
    assert settings.sum_over_batch and settings.epsilon_first and settings.epsilon == 1e-7
    assert read(shared_path("onert/tiny.circle").read_bytes()).training is None
