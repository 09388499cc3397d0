"""Quantised files train with their own rounding, so an export does what was evaluated."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnxruntime import quantization

import shohin
from tests.formats.openvino.support import core
from tests.objectives.runtimes import run_elsewhere, saved_as_ir
from tests.objectives.support import check, classes, model_of, normal
from tests.support import shared_path

X = normal(96, 2, 5, 5, scale=1)
NETWORK = model_of(
    """(float[N,2,5,5] x) => (float[N,4] y) { c = Conv(x, k, kb) r = Relu(c) f = Flatten(r)
        m = MatMul(f, v) a = Add(m, vb) h = Relu(a) y = Gemm <transB = 1> (h, w, wb) }""",
    opset=17,
    k=normal(6, 2, 3, 3, scale=0.3),
    kb=normal(6, scale=0.1),
    v=normal(54, 16, scale=0.2),
    vb=normal(16, scale=0.1),
    w=normal(4, 16, scale=0.2),
    wb=normal(4, scale=0.1),
)


class Samples(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


def quantised(form, folder):
    (source := folder / "float.onnx").write_bytes(NETWORK)
    path, unsigned = folder / "int8.onnx", quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=unsigned)
    else:
        kind = quantization.QuantFormat["QOperator" if form == "operators" else "QDQ"]
        quantization.quantize_static(
            *(source, path, Samples(), kind),
            per_channel=form != "float weights",
            activation_type=unsigned,
            extra_options={"AddQDQPairToWeight": form == "float weights"},
        )
    return saved_as_ir(path) if form == "IR" else path


def integer_bytes(path):
    if path.suffix == ".xml":
        constants = [
            n for n in core().read_model(path).get_ops() if n.get_type_name() == "Constant"
        ]
        return sum(each.data.size for each in constants if each.data.itemsize == 1)
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return sum(each.size for each in arrays if each.itemsize == 1)


@pytest.mark.parametrize("form", ["pairs", "float weights", "operators", "dynamic", "IR"])
def test_targets_beyond_the_files_ranges_with_another_number_of_outputs(form, tmp_path):
    path, y = quantised(form, tmp_path), X.reshape(96, -1)[:, [12, 37, 13]] * 3 + 4
    trainer = shohin.Trainer(path, "mse", shohin.Adam(0.01), batch_size=96, classes=3)
    trainer.fit((X, y), epochs=100)
    trainer.export(tuned := tmp_path / f"tuned{path.suffix}")
    said, found = trainer.evaluate((X, y)).loss, np.mean((run_elsewhere(tuned, X) - y) ** 2)
    assert found == pytest.approx(said, 0.05) and found < 0.1 * y.var()
    assert integer_bytes(tuned) >= 0.9 * integer_bytes(path)


@pytest.mark.parametrize("train", ["last:3", "lora:4"])
def test_an_int8_autoencoder_in_tflite(train, tmp_path):
    path = shared_path("models/mlperf-tiny/ad01_int8.tflite")
    x = -20 - np.linspace(0, 20, 640, dtype="f4") + normal(64, 4, scale=2) @ normal(4, 640)
    trainer = shohin.Trainer(path, "reconstruct", train=train)
    trainer.fit(x, epochs=30)
    trainer.step(x[:1] * 0)  # A quiet last batch must not narrow any range.
    trainer.export(tuned := tmp_path / "tuned.tflite")
    before, found = (np.mean((run_elsewhere(each, x) - x) ** 2) for each in (path, tuned))
    assert found == pytest.approx(trainer.evaluate(x).loss, 0.05) and found < 0.5 * before


@pytest.mark.parametrize("form", ["pairs", "operators", "dynamic", "IR"])
def test_an_untrained_export_gives_the_files_own_results(form, tmp_path):
    path = quantised(form, tmp_path)
    shohin.Trainer(path).export(same := tmp_path / f"same{path.suffix}")
    np.testing.assert_array_equal(run_elsewhere(same, X), run_elsewhere(path, X))


def test_gradients_pass_straight_through_rounding_and_stop_where_it_clips():
    weights = {"v": normal(6, 8), "w": normal(8, 3)}
    text = """(float[N,6] x) => (float[N,3] y) { h = MatMul(x, v)
        q = QuantizeLinear(h, step, zero) r = DequantizeLinear(q, step, zero) y = MatMul(r, w) }"""
    model = model_of(text, step=0.01, zero=np.int8(20), **weights)

    def reference(x, y, v, w):
        return F.cross_entropy(
            torch.fake_quantize_per_tensor_affine(x @ v, 0.01, 20, -128, 127) @ w, y
        )

    check(shohin.Trainer(model), normal(8, 6, scale=1), classes(3, 8), weights, reference)
