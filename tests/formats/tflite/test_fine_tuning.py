"""Fine-tuning, checked in the runtimes that the files came from."""

import numpy as np
import pytest

import shohin
from tests.formats.tflite.building import LiteRT, as_tflite, read, run, run_in_onert, steps_apart
from tests.support import assert_close, shared_path

OPTIMIZERS = {
    "sgd": lambda: shohin.SGD(0.05),
    "adam": lambda: shohin.Adam(0.05, eps=1e-7, eps_first=True),
}
LOSSES = {"mse": "mse", "cce": "cross_entropy"}


@pytest.fixture
def batch():
    return np.load(shared_path("onert/onert_run.npz"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("loss", LOSSES)
def test_three_steps_give_onerts_losses_and_weights(optimizer, loss, batch, tmp_path):
    path = shared_path("onert/tiny.circle")
    trainer = shohin.Trainer(path, LOSSES[loss], OPTIMIZERS[optimizer](), batch_size=4)
    losses = [trainer.step(batch["x"], batch["y"]) for _ in range(3)]
    np.testing.assert_allclose(losses, batch[optimizer + loss], rtol=1e-4)
    trainer.export(tmp_path / "tuned.circle")
    found = read((tmp_path / "tuned.circle").read_bytes()).parameters
    expected = read(shared_path(f"onert/{optimizer}_{loss}.circle").read_bytes()).parameters
    assert list(found) == list(expected)
    for name in expected:
        assert_close(found[name], expected[name])


def test_stored_settings_are_the_defaults(batch):
    trainer = shohin.Trainer(shared_path("onert/tiny_plus.circle"))
    before = trainer.weights()
    assert list(before) == ["fw", "fb"]
    # The squared error is summed over the batch, and Adam's first step is as long as its rate.
    assert trainer.step(batch["x"], batch["y"]) == pytest.approx(4 * batch["sgdmse"][0], 1e-4)
    assert np.abs(trainer.weights()["fb"] - before["fb"]).max() == pytest.approx(0.025, 1e-2)


@pytest.mark.parametrize("name", ["tiny.circle", "pkg"])
@pytest.mark.parametrize("runtime", ["LiteRT", "onert"])
def test_circle_with_a_new_classifier(name, runtime, batch, tmp_path):
    trainer = shohin.Trainer(shared_path("onert", name), optimizer=shohin.Adam(0.05), classes=3)
    labels, path = np.array([2, 0, 1, 2]), tmp_path / name
    trainer.fit((batch["x"], labels), epochs=30)
    trainer.export(path)
    for x, label in zip(batch["x"][:, None], labels, strict=True):
        if runtime == "onert":
            (found,) = run_in_onert(path, x)
        else:
            (found,) = LiteRT(
                as_tflite((path / "m.circle" if path.is_dir() else path).read_bytes())
            )(x)
        assert_close(found, run(path, x)[0])
        assert found.shape == (1, 3) and found.argmax() == label


def stripes(count, spec, seed):
    """Noisy pictures of horizontal stripes, vertical stripes and checks, as bytes."""
    random = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    rows, columns = (np.indices(spec.shape[1:3]) // 4 % 2)[..., None]
    patterns = np.stack([rows, columns, rows ^ columns])[labels]
    colours = random.uniform(80, 160, (count, 1, 1, 3))
    pictures = patterns * colours + random.uniform(0, 90, (count, *spec.shape[1:]))
    return (pictures - (128 if spec.dtype == np.int8 else 0)).astype(spec.dtype), labels


@pytest.mark.parametrize("train", ["head", "all"])
@pytest.mark.parametrize("name", ["pretrainedResnet.tflite", "pretrainedResnet_quant.tflite"])
def test_tflite_with_a_new_classifier_runs_in_litert(name, train, tmp_path):
    path = shared_path("models/mlperf-tiny", name)
    original = read(path.read_bytes())
    optimizer = shohin.Adam(0.02 if train == "head" else 0.0003)
    trainer = shohin.Trainer(path, optimizer=optimizer, train=train, classes=3)
    trainer.fit(stripes(96, original.inputs[0], seed=0), epochs=8)
    trainer.export(tmp_path / name)
    contents = (tmp_path / name).read_bytes()
    tuned = read(contents)
    assert tuned.inputs == original.inputs and tuned.operators == original.operators
    assert tuned.outputs[0].shape == (None, 3)
    x, labels = stripes(60, original.inputs[0], seed=1)
    for kernels in ("AUTO", "BUILTIN_REF"):
        (scores,) = LiteRT(contents, kernels)(x)
        assert scores.dtype == original.outputs[0].dtype
        assert np.mean(scores.argmax(1) == labels) >= 0.9
    if scores.dtype == np.int8:
        assert steps_apart(run(contents, x)[0], scores) <= 1
    else:
        assert_close(run(contents, x)[0], scores, 1e-3)
