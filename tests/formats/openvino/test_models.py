"""Published IR files, and IR that OpenVINO converts from published ONNX and TFLite models."""

import numpy as np
import pytest

import shohin
from tests.formats.openvino.support import (
    assert_all_close,
    core,
    in_openvino,
    in_shohin,
    oracle,
)
from tests.support import shared_path

# Each model, with shapes for the inputs that have free dimensions other than the batch.
MODELS = {
    "open-model-zoo/gaze-estimation-adas-0002.xml": {},
    "open-model-zoo/head-pose-estimation-adas-0001.xml": {},
    "open-model-zoo/landmarks-regression-retail-0009.xml": {},
    "mediapipe/face_detection_short_range.tflite": {},
    "mlperf-tiny/kws_ref_model_float32.tflite": {},
    "mlperf-tiny/pretrainedResnet.tflite": {},
    "rapidocr/ch_ppocr_mobile_v2.0_cls_infer.onnx": {"x": (2, 3, 48, 96)},
    "rapidocr/ch_PP-OCRv4_det_infer.onnx": {"x": (1, 3, 64, 96)},
    "ultraface/version-RFB-320.onnx": {},
    "yunet/yunet_n_dynamic.onnx": {"input": (1, 3, 64, 96)},
}


def as_ir(name, folder):
    path = shared_path("models", name)
    if path.suffix == ".xml":
        return path
    oracle().save_model(core().read_model(path), folder / "converted.xml")
    return folder / "converted.xml"


def random_inputs(specs, shapes):
    random = np.random.default_rng(0)
    for spec in specs:
        shape = shapes.get(spec.name, [extent or 1 for extent in spec.shape])
        drawn = (
            random.integers(-128, 128, shape) if spec.dtype.kind == "i" else random.random(shape)
        )
        yield drawn.astype(spec.dtype)


@pytest.mark.parametrize("name", MODELS)
def test_float_models_match_openvino(tmp_path, name):
    path = as_ir(name, tmp_path)
    model, theirs = shohin.load(path), core().read_model(path)
    assert [spec.name for spec in (*model.inputs, *model.outputs)] == [
        port.any_name for port in theirs.inputs + theirs.outputs
    ]
    arrays = list(random_inputs(model.inputs, MODELS[name]))
    assert_all_close(in_shohin(path, *arrays), in_openvino(path, *arrays), 1e-3)


@pytest.mark.parametrize("name", ["ad01_int8", "kws_ref_model"])
def test_quantised_models_are_within_a_step(tmp_path, name):
    path = as_ir(f"mlperf-tiny/{name}.tflite", tmp_path)
    (x,) = random_inputs(shohin.load(path).inputs, {})
    (found,), (expected,) = in_shohin(path, x), in_openvino(path, x)
    assert found.dtype == np.int8
    np.testing.assert_allclose(found, expected, rtol=0, atol=1)


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_the_sample_rate_picks_a_branch(tmp_path, rate, samples):
    path = as_ir("silero-vad/silero_vad.onnx", tmp_path)
    random = np.random.default_rng(0)
    arrays = [random.random(shape, np.float32) for shape in ((1, samples), (2, 1, 128))]
    arrays.append(np.array(rate))
    assert_all_close(in_shohin(path, *arrays), in_openvino(path, *arrays), 1e-3)
