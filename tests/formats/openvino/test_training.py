"""Fine-tuned IR files, run in OpenVINO."""

import numpy as np
import pytest

import shohin
from tests.formats.openvino.support import Net, assert_all_close, in_openvino, in_shohin
from tests.formats.openvino.test_models import as_ir
from tests.support import assert_close, shared_path


def test_a_compressed_classifier_learns_new_classes(tmp_path):
    random = np.random.default_rng(0)
    labels = np.arange(12) % 3
    images = random.uniform(0, 100, (12, 32, 32, 3)) + 150 * np.eye(3)[labels][:, None, None]
    images = images.astype(np.float32)
    path = as_ir("mlperf-tiny/pretrainedResnet.tflite", tmp_path)
    trainer = shohin.Trainer(path, classes=3, batch_size=12, optimizer=shohin.Adam(2e-3))
    for _ in range(30):
        trainer.step(images, labels)
    trainer.export(tmp_path / "tuned.xml")
    (scores,) = in_openvino(tmp_path / "tuned.xml", images)
    assert scores.shape == (12, 3)
    assert scores.argmax(1).tolist() == labels.tolist()
    assert_all_close(in_shohin(tmp_path / "tuned.xml", images), [scores], 1e-3)
    loss = -np.log(scores[np.arange(12), labels]).mean()
    assert trainer.step(images, labels) == pytest.approx(loss, rel=1e-2, abs=1e-5)


def test_a_half_precision_model_for_one_sample_trains_in_batches(tmp_path):
    random = np.random.default_rng(0)
    images = random.uniform(0, 255, (4, 3, 48, 48)).astype(np.float32)
    targets = random.random((4, 10, 1, 1), np.float32)
    path = shared_path("models", "open-model-zoo", "landmarks-regression-retail-0009.xml")
    trainer = shohin.Trainer(path, loss="mse", batch_size=4, optimizer=shohin.Adam(1e-4))
    first, *_ = (trainer.step(images, targets) for _ in range(10))
    trainer.export(tmp_path / "tuned.xml")
    outputs = np.concatenate([in_openvino(tmp_path / "tuned.xml", x[None])[0] for x in images])
    loss = np.mean((outputs - targets) ** 2)
    assert loss < 0.9 * first
    assert trainer.step(images, targets) == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("reduction", ["none", "sum", "sub", "prod", "min", "max"])
def test_gradients_flow_through_scatter_and_pool(tmp_path, reduction):
    random = np.random.default_rng(0)
    x, scale = (random.normal(size=(1, 2, 5, 5)).astype(np.float32) for _ in range(2))
    updates, target = (
        random.normal(size=each).astype(np.float32) for each in ((3, 5), (1, 2, 2, 2))
    )

    def model(scale, updates):
        net, rows = Net(), [[0, 0, 1], [0, -1, 2], [0, 1, -3]]
        y = net.layer("Multiply", 1, net.input(x), net.constant(scale, "scale"))
        y = net.layer(
            "ScatterNDUpdate", 15, y, rows, net.constant(updates, "updates"), reduction=reduction
        )
        window = {"kernel": [2, 2], "strides": [2, 2], "dilations": [2, 2]}
        y, _ = net.layer("MaxPool", 14, y, outputs=2, pads_begin=[0, 0], pads_end=[0, 0], **window)
        return net.save(tmp_path / "net.xml", y)

    def loss(scale, updates):
        return np.mean((np.float64(in_openvino(model(scale, updates), x)[0]) - target) ** 2)

    found = shohin.Trainer(model(scale, updates), loss="mse", batch_size=1).gradients(x, target)
    assert list(found) == ["scale", "updates"]
    a, b = (np.float32(1e-3 * random.normal(size=each.shape)) for each in (scale, updates))
    slope = (loss(scale + a, updates + b) - loss(scale - a, updates - b)) / 2
    assert_close(np.float64(np.sum(found["scale"] * a) + np.sum(found["updates"] * b)), slope, 1e-2)


def test_a_classifier_of_integers_is_not_replaced(tmp_path):
    net = Net()
    x = net.layer("MatMul", 1, net.input(np.ones((1, 4), np.float32)), np.ones((4, 6), np.float32))
    raw = net.layer("Convert", 1, np.ones((6, 5), np.int8), destination_type="f32")
    scores = net.layer("MatMul", 1, net.layer("ReLU", 1, x), raw, name="head")
    with pytest.raises(shohin.UnsupportedError, match=r"MatMul 'head'.* has fixed weights"):
        shohin.Trainer(net.save(tmp_path / "net.xml", scores), classes=6).weights()
