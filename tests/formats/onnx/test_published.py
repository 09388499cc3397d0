"""Published models, and small ones for the faults that other runtimes' users have reported."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import shohin
from tests.formats.onnx.building import RANDOM, reference
from tests.support import shared_path

FAULTS = """conv_asymmetric_pads conv_groups conv_same_dilated convtranspose_output_padding
    external_data_shape fused_value_is_output initializer_as_input int_div_mod
    maxpool_ceil_last_window maxpool_indices_planes maxpool_neg_inf pad_avgpool_fusion
    rerun_buffers resize_modes resize_nearest_ties scatternd_negative softmax_opset11
    train_branch_gradient train_conv_bn_inplace unsorted_nodes zero_size_tensors"""


def assert_matches(found, path):
    expected = np.load(path)
    assert set(found) == set(expected)
    for name, array in found.items():
        assert (array.shape, array.dtype) == (expected[name].shape, expected[name].dtype)
        if array.dtype.kind == "f":
            np.testing.assert_allclose(array, expected[name], rtol=1e-4, atol=1e-5)
        else:
            np.testing.assert_array_equal(array, expected[name])


@pytest.mark.parametrize("name", FAULTS.split())
def test_fault(name):
    folder = shared_path("faults", name)
    model = shohin.load(folder / "model.onnx")
    turns = ["", "2", ""] if (folder / "inputs2.npz").exists() else [""]
    results = [model.run(dict(np.load(folder / f"inputs{turn}.npz"))) for turn in turns]
    for turn, found in zip(turns, results, strict=True):
        assert_matches(found, folder / f"expected{turn}.npz")
    if (folder / "grads.npz").exists():
        batch = dict(np.load(folder / "inputs.npz"))
        trainer = shohin.Trainer(
            folder / "model.onnx", loss="output:loss", batch_size=len(batch["x"])
        )
        assert_matches(trainer.gradients(batch), folder / "grads.npz")


def page(height, width):
    """Dark text on white, scaled to -1..1. On noise, a text detector's outputs are all zero."""
    image = Image.new("RGB", (width, height), "white")
    ImageDraw.Draw(image).text((8, 10), "Shohin bonsai", "black", font_size=22)
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None] / 127.5 - 1


def noise(*shape):
    return RANDOM.uniform(-1, 1, shape).astype(np.float32)


MODELS = {
    "rapidocr/ch_PP-OCRv4_det_infer.onnx": [[page(96, 192)]],
    "rapidocr/ch_ppocr_mobile_v2.0_cls_infer.onnx": [[page(48, 192)]],
    "silero-vad/silero_vad.onnx": [
        [noise(1, 576), noise(2, 1, 128), np.array(16000)],
        [noise(2, 288), noise(2, 2, 128), np.array(8000)],
    ],
    "ultraface/version-RFB-320.onnx": [[noise(1, 3, 240, 320)]],
    "yunet/yunet_n_dynamic.onnx": [[(page(96, 160) + 1) * 127], [noise(1, 3, 64, 64) * 127 + 127]],
}


@pytest.mark.parametrize("name", MODELS)
def test_model_matches_onnx_runtime(name):
    path = shared_path("models", name)
    model = shohin.load(path)
    for inputs in MODELS[name]:
        expected = reference(path.read_bytes(), inputs)
        for found, wanted in zip(model.run(inputs).values(), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            # ONNX Runtime's sigmoid is only within 2e-7, which shows where a score is near zero.
            np.testing.assert_allclose(found, wanted, 0, 1e-3 * np.abs(wanted).max() + 2e-7)
