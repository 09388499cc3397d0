"""FakeQuantize as NNCF places it, on float weights, must run in integers."""

import numpy as np

import shohin
from tests.formats.openvino.support import in_openvino, oracle


def test_fake_quantised_layers_multiply_integers(tmp_path):
    openvino, random = oracle(), np.random.default_rng(0)
    ops = openvino.opset13

    def faked(x, low, high, levels=256):
        return ops.fake_quantize(x, *[np.float32(low), np.float32(high)] * 2, levels)

    def weights(*shape):
        values = random.standard_normal(shape, np.float32) / 4
        values[1] = 0  # A dead channel has a range of no width.
        size = np.abs(values).max(tuple(range(1, len(shape))), keepdims=True)
        return faked(ops.constant(values), -size, size, 255)

    geometry = [1, 1], [1, 1], [1, 1], [1, 1]
    x = ops.parameter([1, 5, 9, 9], np.float32, name="x")
    y = ops.convolution(faked(x, -3 * 128 / 127, 3), weights(12, 5, 3, 3), *geometry)
    y = ops.relu(y + random.standard_normal((1, 12, 1, 1), np.float32))
    y = faked(y, np.zeros((1, 12, 1, 1)), 4 + random.random((1, 12, 1, 1)))
    y = ops.group_convolution(y, weights(12, 1, 1, 3, 3), *geometry)
    y = ops.matmul(ops.reshape(faked(y, -5, 12), [1, -1], False), weights(7, 972), False, True)
    path, image = tmp_path / "model.xml", random.standard_normal((1, 5, 9, 9), np.float32)
    openvino.save_model(openvino.Model([y], [x]), path, compress_to_fp16=False)

    model, (expected,) = shohin.load(path, 1), in_openvino(path, image)
    (found,) = model.run(image).values()
    np.testing.assert_allclose(found, expected, atol=np.abs(expected).max() / 100)
    factors = [step.factors for step in model.profile(image, 1) if step.operations]
    assert len(factors) == 3
    assert all("int" in each for each in factors)
