"""Augmentation across a power cut, patience, and what the results say of each class."""

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from shohin.errors import CheckpointError, InputError
from shohin.training import fitting
from shohin.training.optimizers import SGD
from shohin.training.trainer import Trainer
from tests.networks import model_bytes
from tests.training.support import blobs, write_model, write_photos

X, Y = blobs()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx")


def stop_at(step):
    def callback(event):
        if event["event"] == "step" and event["step"] == step:
            raise KeyboardInterrupt

    return callback


def assert_same_weights(first, second):
    for name, array in first.weights().items():
        np.testing.assert_array_equal(second.weights()[name], array)


def test_an_augmented_run_resumes_with_the_same_bits(tmp_path):
    pictures, photos = (
        write_model(tmp_path / "net.onnx", (3, 8, 8)),
        write_photos(tmp_path / "photos"),
    )
    options = {"augment": "flip,crop,color,rotate", "optimizer": SGD(0.1)}
    kept = {"state": tmp_path / "state", "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        Trainer(pictures, **options, **kept).fit(photos, callback=stop_at(5))
    resumed, unbroken = Trainer(pictures, **options, **kept), Trainer(pictures, **options)
    histories = [trainer.fit(photos) for trainer in (resumed, unbroken)]
    assert (histories[0], histories[0].recall) == (histories[1], histories[1].recall)
    assert_same_weights(resumed, unbroken)
    assert Trainer(pictures, optimizer=SGD(0.1)).fit(photos) != histories[0]
    with pytest.raises(CheckpointError, match="augment was flip,crop,color,rotate and is now flip"):
        Trainer(pictures, **options | {"augment": "flip"}, **kept).fit(photos)


def test_a_step_is_augmented_but_gradients_are_not(tmp_path):
    pictures = write_model(tmp_path / "net.onnx", (3, 8, 8))
    batch = np.random.default_rng(0).random((8, 3, 8, 8), "f4"), Y[:8]
    plain, varied = (Trainer(pictures, optimizer=SGD(0.1), augment=how) for how in (None, "flip"))
    np.testing.assert_equal(plain.gradients(*batch), varied.gradients(*batch))
    assert plain.step(*batch) != varied.step(*batch)


def test_patience_stops_at_the_same_epoch_when_it_is_run_again(model, tmp_path):
    worsening = X, (Y + 1) % 3
    trainer = Trainer(model, optimizer=SGD(0.1), state=tmp_path)
    history = trainer.fit((X, Y), 50, worsening, patience=2)
    assert (len(history.epochs), history.finished) == (history.best.number + 2, True)
    assert trainer.evaluate(worsening).loss == history.best.validation_loss
    again = Trainer(model, optimizer=SGD(0.1), state=tmp_path)
    assert again.fit((X, Y), 50, worsening, patience=2) == history
    assert_same_weights(trainer, again)
    with pytest.raises(InputError, match="patience needs validation"):
        Trainer(model).fit((X, Y), patience=2)


def test_a_class_that_is_never_found_is_told(model, caplog):
    names = np.array(["ant", "bee", "wasp"])[Y].astype(object)
    names[Y == 2], names[[0, 3, 6]] = "bee", "wasp"  # Three that look like ants.
    trainer = Trainer(model, optimizer=SGD(0.1))
    history = trainer.fit((X, names), 5, 1 / 3)
    assert history.best.validation_accuracy > 0.9
    assert history.recall == {"ant": 1, "bee": 1, "wasp": 0}
    assert (
        "never finds the class 'wasp' (0 of 1) in the validation data; class_weights" in caplog.text
    )
    assert trainer.evaluate((X, names)).recall == history.recall
    assert "'wasp' (0 of 3) in the data" in caplog.text


def test_a_run_that_was_split_with_no_regard_to_class_keeps_its_split(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "_was_split_plainly", lambda _: True)
        Trainer(model, optimizer=SGD(0.1), state=tmp_path).fit((X, Y), 1, 0.4)
        unbroken = Trainer(model, optimizer=SGD(0.1)).fit((X, Y), 2, 0.4)
    assert Trainer(model, optimizer=SGD(0.1), state=tmp_path).fit((X, Y), 2, 0.4) == unbroken
    assert Trainer(model, optimizer=SGD(0.1)).fit((X, Y), 2, 0.4) != unbroken


def test_masks_follow_an_output_whose_size_only_compiling_shows(tmp_path):
    text = """g (float[n,3,h,w] x) => (float[n,3,a,b] y) {y = Conv<strides = [4, 4]>(x, w)}"""
    model, blocks = (
        model_bytes(text, w=(3, 3, 1, 1)),
        np.random.default_rng(0).integers(0, 3, (4, 6)),
    )
    for kind, pixels in (("images", 255 * np.eye(3)[blocks]), ("masks", blocks)):
        (tmp_path / kind).mkdir()
        Image.fromarray(pixels.astype("u1").repeat(4, 0).repeat(4, 1)).save(
            tmp_path / kind / "1.png"
        )
    result = Trainer(model).evaluate(tmp_path)
    found = onnxruntime.InferenceSession(model).run(
        None, {"x": np.eye(3, dtype="f4")[:, :, None, None]}
    )
    predicted = found[0].reshape(3, 3).argmax(1)[blocks]
    pairs = {n: (blocks == n, predicted == n) for n in range(3)}
    assert result.iou == {n: (a & b).sum() / (a | b).sum() for n, (a, b) in pairs.items()}
