"""Models that ONNX Runtime's own tools have quantised."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import shohin
from tests.formats.onnx.building import (
    assert_agrees,
    floats,
    integers,
    parse,
    reference,
    run,
    serialised,
    single,
    source_of,
)

IMAGE = floats(2, 3, 9, 9)
NETWORK = parse(
    """g (float[2,3,9,9] x) => (float[2,5] y, float[2,5] scores) {
        a = Conv <pads = [1, 1, 1, 1]> (x, first, shift)
        leaky = LeakyRelu <alpha = 0.1> (a)
        gate = Sigmoid(a)
        gated = Mul(leaky, gate)
        b = Conv <pads = [1, 1, 1, 1], group = 4> (gated, second)
        sum = Add(b, a)
        both = Concat <axis = 1> (sum, leaky)
        smaller = AveragePool <kernel_shape = [3, 3], strides = [2, 2]> (both)
        pooled = GlobalAveragePool(smaller)
        flat = Flatten(pooled)
        hidden = MatMul(flat, mixer)
        scores = Gemm <transB = 1> (hidden, head, bias)
        y = Softmax(scores)
    }""",
    first=floats(4, 3, 3, 3) / 4,
    shift=floats(4),
    second=floats(4, 1, 3, 3) / 3,
    mixer=floats(8, 6) / 3,
    head=floats(5, 6) / 3,
    bias=floats(5),
)
del NETWORK.opset_import[1:]


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": IMAGE}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_quantised_network(tmp_path, form):
    original, path = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
    onnx.save(NETWORK, original)
    # Unsigned weights, because ONNX Runtime's mixed-sign products saturate on some processors.
    weights = quantization.QuantType.QUInt8
    if form == "dynamic":
        quantization.quantize_dynamic(original, path, weight_type=weights)
    else:
        quantization.quantize_static(
            original,
            path,
            Calibration(),
            quantization.QuantFormat[form],
            weight_type=weights,
            activation_type=weights,
        )
    model = path.read_bytes()
    assert not any("scale" in name for name in source_of(model).parameters)
    for found, expected in zip(run(model, [IMAGE]), reference(model, [IMAGE]), strict=True):
        np.testing.assert_allclose(found, expected, atol=np.abs(expected).max() / 100)


@pytest.mark.parametrize("zeros", [None, integers(0, 256, 10, dtype=np.uint8)])
def test_weights_packed_in_four_bits(zeros):
    packed = integers(0, 256, 5, 3, 8, dtype=np.uint8)
    attributes = {"K": 40, "N": 5, "block_size": 16, "bits": 4}
    operands = floats(2, 40), packed, floats(15), zeros
    assert_agrees(*single("com.microsoft.MatMulNBits", *operands, **attributes))


@pytest.mark.parametrize("columns", [(), (5,)], ids=["per-tensor", "per-column"])
def test_products_that_give_floats(columns):
    weights = integers(0, 256, 9, 5, dtype=np.uint8)
    scale, zero = np.array(floats(*columns)), integers(0, 256, *columns, dtype=np.uint8)
    operands = floats(2, 3, 9), weights, scale, zero, floats(5)
    assert_agrees(*single("com.microsoft.DynamicQuantizeMatMul", *operands))
    steps = integers(0, 256, 3, 9, dtype=np.uint8)
    operands = steps, weights, np.float32(0.1), scale, np.uint8(7), zero, floats(5)
    model, inputs = single("com.microsoft.MatMulIntegerToFloat", *operands)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_agrees(model, inputs)


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_dynamically_quantised_lstm(tmp_path, per_channel):
    model = parse(
        """g (float[5,2,4] x) => (float[5,2,2,3] y) {
            y = LSTM <hidden_size = 3, direction = "bidirectional"> (x, weights, recurrence, bias)
        }""",
        weights=floats(2, 12, 4) / 2,
        recurrence=floats(2, 12, 3) / 2,
        bias=floats(2, 24) / 2,
    )
    del model.opset_import[1:]
    path, x = tmp_path / "quantised.onnx", floats(5, 2, 4)
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    source = source_of(path.read_bytes())
    assert list(source.operators) == ["com.microsoft.DynamicQuantizeLSTM"]
    assert list(source.parameters) == ["bias"]
    found, expected = run(path.read_bytes(), [x]), reference(path.read_bytes(), [x])
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_the_gradient_passes_through_dynamic_rounding_and_not_its_scale():
    model = parse(
        """g (float[2,3] x) => (float[2,3] y) {
            scaled = Mul(x, gain)
            steps, scale, zero = DynamicQuantizeLinear(scaled)
            rounded = DequantizeLinear(steps, scale, zero)
            y = Add(rounded, bias)
        }""",
        gain=floats(3),
        bias=floats(3),
    )
    with shohin.Trainer(serialised(model), loss="mse", batch_size=2, threads=1) as trainer:
        gradients = trainer.gradients(x := np.tile(floats(3), (2, 1)), floats(2, 3))
    np.testing.assert_allclose(gradients["gain"], gradients["bias"] * x[0], 1e-4)
