import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_equal

from shohin.data.inputs import Preprocessing
from shohin.data.loading import Preparation
from shohin.data.order import Shuffle
from shohin.data.sound import Features
from shohin.errors import InputError, ModelError, UnsupportedError
from shohin.training.metadata import Answer, Usage
from shohin.training.optimizers import SGD, Adam
from shohin.training.trainer import Trainer
from tests.training.support import blobs, write_model, write_photos

X, Y = blobs()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def image_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx", (3, 8, 8), outputs=10)


def outputs_in_onnx_runtime(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"input": row[None]})[0] for row in x])


def recorded(path):
    return Usage.from_metadata({each.key: each.value for each in onnx.load(path).metadata_props})


def test_fit_learns_and_the_export_agrees_with_evaluate(model, tmp_path):
    trainer = Trainer(model, optimizer=Adam(0.02))
    before = trainer.evaluate((X, Y))
    history = trainer.fit((X, Y), epochs=4)
    unseen = blobs(seed=1)
    after = trainer.evaluate(unseen)
    assert before.accuracy < 0.8 < 0.95 < after.accuracy
    assert (history.steps, len(history.epochs), history.best) == (24, 4, None)
    trainer.export(tmp_path / "tuned.onnx")
    logits = outputs_in_onnx_runtime(tmp_path / "tuned.onnx", unseen[0])
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(45), unseen[1]]
    assert after.loss == pytest.approx(losses.mean(), rel=1e-4)
    pairs = list(zip(unseen[1], logits.argmax(axis=1), strict=True))
    assert after.confusion == {pair: pairs.count(pair) for pair in pairs}


def test_fit_is_a_step_on_each_shuffled_batch_at_the_scheduled_rate(model):
    options = {"optimizer": SGD(0.1), "seed": 7, "schedule": "linear:10", "warmup": 2}
    fitted, stepped, events = Trainer(model, **options), Trainer(model, **options), []
    fitted.fit((X, Y), epochs=1, callback=events.append)
    fitted.fit((X, Y), epochs=1)
    order = np.array(list(Shuffle(45, 7, 0)))
    losses = [stepped.step(X[part], Y[part]) for part in np.split(order, range(8, 45, 8))]
    steps = [event for event in events if event["event"] == "step"]
    assert [event["loss"] for event in steps] == losses
    assert [event["lr"] for event in steps] == pytest.approx([0.05, 0.1, 0.1, 0.09, 0.08, 0.07])
    assert events[-1]["loss"] == pytest.approx(np.average(losses, weights=[8] * 5 + [5]))


def test_the_seed_decides_the_bits(model):
    def trained(seed):
        trainer = Trainer(model, seed=seed)
        trainer.fit((X, Y), epochs=1)
        return trainer.weights()["head.weight"].tobytes()

    assert trained(1) == trained(1) != trained(2)


def test_step_takes_what_people_have(model):
    trainer = Trainer(model)
    clean = trainer.gradients(X[:5], Y[:5])
    for x, y in [
        ({"input": X[:5].astype("f8")}, Y[:5].astype("f4")),
        ([X[:5].astype(">f4")], Y[:5].tolist()),
        (np.asfortranarray(X[:5]), np.eye(3, dtype=int)[Y[:5]]),
    ]:
        for name, gradient in trainer.gradients(x, y).items():
            assert_allclose(gradient, clean[name], atol=1e-6)
    assert_equal(trainer.gradients(X[1], 1), trainer.gradients(X[1:2], Y[1:2]))


def test_a_batch_may_be_larger_than_batch_size(model):
    trainer = Trainer(model)
    assert trainer.evaluate((X, Y)).loss == pytest.approx(trainer.step(X, Y), rel=1e-5)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X[:4], Y[:3], r"4 samples, but y has shape \[3\]"),
        (X[:4], None, "needs labels"),
        (X[:0], Y[:0], "no samples"),
        (X[:4] * np.nan, Y[:4], "NaN"),
        (X[:4], Y[:4] + 1, "label 3 is out of range"),
    ],
)
def test_a_bad_batch_is_explained(model, x, y, message):
    with pytest.raises(InputError, match=message):
        Trainer(model).step(x, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"clip_norm": -1}, "clip_norm is -1"),
        ({"train": 3}, "train is 3"),
        ({"train": "lats:2"}, "lats:2"),
        ({"loss": "hinge"}, "hinge"),
        ({"memory": "lots"}, "lots"),
        ({"shapes": {"input": (1, 5)}}, r"\[1, 5\], but the model takes \[1, 4\]"),
        ({"checkpoint_every": 5}, "needs a state folder"),
        ({"normalize": "imagenet"}, "normalize is for images"),
        ({"label_column": "y"}, "label_column is for tables"),
    ],
)
def test_a_bad_option_is_explained(model, options, message):
    with pytest.raises(InputError, match=message):
        Trainer(model, **options).fit((X, Y))


def test_the_best_epoch_is_kept(model, tmp_path):
    # The validation labels contradict the training labels, so each epoch is worse than the last.
    contrary = (X, (Y + 1) % 3)
    longer, single = (Trainer(model, optimizer=SGD(0.2)) for _ in range(2))
    history = longer.fit((X, Y), epochs=3, validation=contrary)
    single.fit((X, Y), epochs=1)
    assert history.best == history.epochs[0]
    assert longer.evaluate(contrary).loss == history.best.validation_loss
    longer.export(tmp_path / "longer.onnx")
    single.export(tmp_path / "single.onnx")
    assert (tmp_path / "longer.onnx").read_bytes() == (tmp_path / "single.onnx").read_bytes()


def test_a_run_that_diverges_stops_with_good_weights(model):
    trainer = Trainer(model, optimizer=SGD(1e18))
    with pytest.raises(InputError, match=r"stopped at step \d.*sample \d+ of the data"):
        trainer.fit((X, Y))
    assert all(np.isfinite(array).all() for array in trainer.weights().values())


def test_class_folders_get_a_new_classifier_and_are_recorded(image_model, tmp_path):
    write_photos(tmp_path / "photos" / "train")
    unseen = write_photos(tmp_path / "photos" / "val", count=3, seed=1)
    trainer = Trainer(image_model, optimizer=Adam(0.01), normalize="symmetric")
    assert trainer.weights()["head.bias"].shape == (10,)
    history = trainer.fit(tmp_path / "photos")
    assert trainer.weights()["head.bias"].shape == (3,)
    assert history.best.validation_accuracy == 1
    trainer.export(tmp_path / "tuned.onnx")
    preprocessing = Preprocessing((0.5,), (0.5,), (8, 8))
    usage = Usage(Preparation(preprocessing), (Answer(("blue", "green", "red"), "cross_entropy"),))
    found = recorded(tmp_path / "tuned.onnx")
    assert (found.preparation, found.class_names) == (usage.preparation, usage.class_names)

    again = Trainer(tmp_path / "tuned.onnx")
    assert again.evaluate(unseen).loss == pytest.approx(history.best.validation_loss, abs=1e-6)
    (unseen / "blue").rename(tmp_path / "purple")
    assert again.evaluate(unseen).confusion == {(1, 1): 3, (2, 2): 3}
    (tmp_path / "purple").rename(unseen / "purple")
    with pytest.raises(InputError, match="does not know: 'purple'"):
        again.evaluate(unseen)


def test_trained_weights_are_never_dropped_for_a_new_classifier(image_model, tmp_path):
    trainer = Trainer(image_model)
    trainer.set_weights({"head.bias": np.ones(10, np.float32)})
    with pytest.raises(InputError, match="make the Trainer with classes=3"):
        trainer.fit(write_photos(tmp_path))
    with pytest.raises(InputError, match=r"classes is 4, but .* has 3"):
        Trainer(image_model, classes=4).fit(tmp_path)


def test_steps_survive_replanning_for_image_files(image_model, tmp_path):
    x, weights = np.random.default_rng(0).random((8, 3, 8, 8), np.float32), []
    write_photos(tmp_path, count=2)
    for memory in (None, "16000MiB"):
        trainer = Trainer(image_model, classes=3, memory=memory)
        trainer.step(x, Y[:8])
        trainer.fit(tmp_path, epochs=1)
        weights.append(trainer.weights())
    for name, array in weights[0].items():
        assert_allclose(weights[1][name], array, atol=1e-6)


def test_a_free_image_size_is_given_and_recorded(tmp_path):
    free = write_model(tmp_path / "free.onnx", (3, "height", "width"))
    with pytest.raises(InputError, match="free dimensions"):
        Trainer(free).plan_for()
    trainer = Trainer(free, shapes={"input": (1, 3, 6, 5)})
    trainer.fit(write_photos(tmp_path / "photos"), epochs=1, validation=0.25)
    trainer.export(tmp_path / "tuned.onnx")
    assert recorded(tmp_path / "tuned.onnx").preparation.images.size == (6, 5)


def test_a_closed_trainer_says_so(model):
    with Trainer(model) as trainer:
        trainer.step(X[:8], Y[:8])
    with pytest.raises(InputError, match="closed"):
        trainer.weights()


def test_metadata_of_version_1_stays_readable():
    text = (Path(__file__).parent / "stored" / "metadata-1.json").read_text()
    images = Preprocessing((0.5, 0.25, 0.125), (2.0,), (6, 5))
    usage = Usage(Preparation(images), (Answer(("café", "tea"), "bce", probabilities=True),))
    assert Usage.from_metadata({"shohin": text}) == usage
    with pytest.raises(UnsupportedError, match="newer Shohin"):
        Usage.from_metadata({"shohin": json.dumps({"version": 3})})
    with pytest.raises(ModelError, match="damaged"):
        Usage.from_metadata({"shohin": text[:30]})


def test_metadata_of_version_2_stays_readable():
    text = (Path(__file__).parent / "stored" / "metadata-2.json").read_text()
    sound = Features("mfcc", 8000, peak=False, mels=32, coefficients=13, time="last")
    kind = Answer(("café", "tea"), "cross_entropy", True, "kind", 1)
    usage = Usage(
        Preparation(None, sound, "{}", 24, ("a", "b")), (kind, Answer(None, "mse", False, "box"))
    )
    assert Usage.from_metadata({"shohin": text, "shohin.tokenizer": "{}"}) == usage
    assert Usage.from_metadata(usage.as_metadata()) == usage


READ_EVERYTHING = """
import sys
import numpy as np
from shohin.specs import TensorSpec
from shohin.data.examples import BatchBuffers, Examples
from shohin.data.inputs import Feed
from shohin.data.labels import Target
from shohin.data.opening import Opener
from shohin.data.order import Shuffle
from shohin.runtime.memory import peak_resident

feeds = [Feed(TensorSpec("input", (1, int(sys.argv[2])), np.dtype("f4")), None, None)]
records, _ = Opener(feeds, True, (3,)).open(sys.argv[1])
examples = Examples(records, feeds, Target("cross_entropy", (3,), 3, None))
for _ in examples.batches(8, BatchBuffers(), Shuffle(len(examples), 0, 0)):
    pass
print(peak_resident())
"""


@pytest.mark.parametrize(("name", "width"), [("x.npy", 2000), ("d.npz", 2000), ("d.csv", 100)])
def test_ten_times_the_data_takes_no_more_memory(tmp_path, name, width):
    peaks = []
    for count in (500, 5000):
        x, y = np.ones((count, width), np.float32), np.arange(count) % 3
        np.save(tmp_path / "x.npy", x)
        np.save(tmp_path / "y.npy", y)
        np.savez_compressed(tmp_path / "d.npz", x=x, y=y)
        np.savetxt(tmp_path / "d.csv", np.column_stack([x[:, :100] / 2, y]), "%g", ",")
        command = [sys.executable, "-c", READ_EVERYTHING, tmp_path / name, str(width)]
        peaks.append(int(subprocess.run(command, check=True, capture_output=True).stdout))
    assert peaks[1] - peaks[0] < 1 << 20
