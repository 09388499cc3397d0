"""Models that ONNX Runtime's own tools have quantised."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from tests.formats.onnx.building import (
    assert_agrees,
    floats,
    integers,
    parse,
    reference,
    run,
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
    model, inputs = single("MatMulNBits", floats(2, 40), packed, floats(15), zeros, **attributes)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.add(domain="com.microsoft", version=1)
    assert_agrees(model, inputs)
