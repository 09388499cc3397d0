"""A trainer on a live device: steps that are saved, reopened states, other threads, adapters."""

import json
import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
from numpy.testing import assert_equal

import shohin
from shohin import AdamW, CheckpointError, ModelError, Trainer
from shohin.training.metadata import Usage
from shohin.training.trainer import session_of
from tests.support import assert_close
from tests.training.support import blobs, write_model

X, Y = blobs(24)
NAMED = (X, np.array(["ant", "bee", "cat", "dog"])[np.append(Y[:-1], 3)])
RELEASED = Path(__file__).parent / "stored" / "release-1"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "net.onnx")


@pytest.fixture
def opened(model, tmp_path):
    return lambda **options: Trainer(
        model, optimizer=AdamW(0.05), **{"state": tmp_path / "state"} | options
    )


def output_of(path, x=X[:1]):
    return onnxruntime.InferenceSession(path).run(None, {"input": x})[0]


def test_steps_go_on_after_a_power_cut_as_if_there_had_been_none(opened):
    whole = opened(state=None, schedule="cosine:10")
    expected = [whole.step(X[:8], Y[:8]) for _ in range(8)]
    cut = opened(checkpoint_every=2, schedule="cosine:10")
    for _ in range(5):
        cut.step(X[:8], Y[:8])
    with opened(schedule="cosine:10") as resumed:
        assert [resumed.step(X[:8], Y[:8]) for _ in range(4)] == expected[4:]
    assert_equal(opened().weights(), whole.weights())
    with pytest.raises(CheckpointError, match="another trainer has saved"):
        cut.save()


def test_a_reopened_state_exports_the_best_epoch_with_its_classes(opened, tmp_path):
    with opened() as trainer:
        contrary = X[:3], np.roll(NAMED[1][:3], 1)
        assert trainer.fit(NAMED, 4, contrary).best.number < 4
        trainer.save()
        trainer.export(tmp_path / "first.onnx")
    with opened() as trainer:
        assert trainer.class_names == ("ant", "bee", "cat", "dog")
        trainer.export(tmp_path / "again.onnx")
        assert trainer.fit(NAMED, 5, contrary).steps == 15
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "first.onnx").read_bytes()
    with pytest.raises(CheckpointError, match="train was all and is now head"):
        opened(train="head").export(tmp_path / "other.onnx")


def test_fit_and_step_each_go_on_from_the_other(opened):
    plain = opened(state=None)
    plain.step(X[:8], Y[:8])
    plain.fit((X, Y), 2)
    plain.step(X[:8], Y[:8])
    with opened() as trainer:
        trainer.step(X[:8], Y[:8])
    opened().fit((X, Y), 1)
    opened().fit((X, Y), 2)
    with opened() as trainer:
        trainer.step(X[:8], Y[:8])
    assert_equal(opened().weights(), plain.weights())


def test_a_fit_from_weights_set_by_hand_resumes_when_they_are_set_again(opened):
    def run(epochs, **options):
        trainer = opened(**options)
        trainer.evaluate((X, Y))
        trainer.set_weights({"head.bias": np.ones(3, np.float32)})
        trainer.fit((X, Y), epochs)
        return trainer.weights()

    run(1)
    assert_equal(run(2), run(2, state=None))


def test_a_state_takes_data_that_has_grown_when_asked_to(opened):
    before = opened().fit((X[:15], Y[:15]), 5).epochs
    with pytest.raises(CheckpointError, match=r"the data was 15 samples.*new_data=True"):
        opened().fit((X, Y), 2)
    grown = opened().fit((X, Y), 1, new_data=True)
    assert grown.steps == 3 and grown.epochs[0].loss < before[0].loss / 3
    assert opened().fit((X, Y), 2, new_data=True).epochs[0] == grown.epochs[0]


def test_saving_needs_a_folder(opened):
    with pytest.raises(shohin.InputError, match="state="):
        opened(state=None).save()


def test_other_threads_change_nothing_in_a_fit(opened, tmp_path):
    def learnt(disturbed):
        trainer, stepped = opened(state=tmp_path / str(disturbed)), threading.Event()

        def follow(event):
            if event["event"] == "step":
                stepped.set()

        with ThreadPoolExecutor(1) as pool:
            fitting = pool.submit(trainer.fit, blobs(400), 3, callback=follow)
            stepped.wait(60)
            while disturbed and not fitting.done():
                trainer.evaluate((30 * X, (Y + 1) % 3))
                assert np.isfinite(trainer.run(X[:1])["output"]).all()
                trainer.save()
            fitting.result()
        return trainer.weights()

    assert_equal(learnt(True), learnt(False))


@pytest.mark.parametrize("train", ["all", "lora:2"])
def test_run_gives_what_the_export_does(opened, tmp_path, train):
    trainer = opened(state=None, train=train)
    untrained = trainer.run(X[:1])["output"]
    trainer.fit((X, Y), 2)
    trainer.export(tmp_path / "tuned.onnx")
    assert_close(trainer.run(X[:1])["output"], output_of(tmp_path / "tuned.onnx"))
    assert_close(untrained, output_of(tmp_path / "net.onnx"))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_does_not_keep_the_folder_locked(opened):
    pools = []

    def fork(event):
        if event["event"] == "start":
            pools.append(multiprocessing.get_context("fork").Pool(1))
            pools[0].apply(int)

    opened().fit((X, Y), 1, callback=fork)
    with pools[0]:
        assert opened().fit((X, Y), 2).steps == 6


def test_a_validation_loss_that_is_not_finite_does_not_restore_the_first_epoch(opened, caplog):
    extreme = np.concatenate([X, np.full((1, 4), np.finfo("f4").max)])
    history = opened().fit((X, Y), 4, (extreme, np.append(Y, 0)))
    assert history.best.number == 4 and "the validation loss is" in caplog.text


@pytest.mark.parametrize("train", ["head", "lora:2"])
def test_an_adapter_gives_the_export_and_refuses_another_base(model, opened, tmp_path, train):
    trainer, adapter = opened(state=None, train=train), tmp_path / "update.safetensors"
    trainer.fit(NAMED, 2)
    trainer.export(tmp_path / "tuned.onnx")
    trainer.export_adapter(adapter)
    assert safetensors.numpy.load_file(adapter).keys() == trainer.weights().keys()

    def load(base):
        return shohin.load(base, adapter=adapter)

    assert_close(load(model).run(X[:1])["output"], output_of(tmp_path / "tuned.onnx"))
    assert load(model).metadata == shohin.load(tmp_path / "tuned.onnx").metadata
    with pytest.raises(ModelError, match="trained from another model"):
        load(write_model(tmp_path / "other.onnx", seed=1))
    adapter.write_bytes(adapter.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ModelError, match="checksum does not match"):
        load(model)
    adapter.write_bytes(b"something else")
    with pytest.raises(ModelError, match="not an adapter"):
        load(model)


def released_data(count, seed):
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(size=(count, 2, 6, 6))
    return (noise + labels[:, None, None, None] - 1).astype("f4"), labels


@pytest.mark.parametrize(
    ("name", "options", "validation"),
    [
        ("all", {}, None),
        ("lora", {"train": "lora:2"}, None),
        ("paged", {"memory": "16GiB"}, released_data(6, 1)),
    ],
)
def test_checkpoints_of_the_first_release_resume(tmp_path, name, options, validation):
    """They were cut at step 5. `unbroken.json` has what that release made of the whole runs."""
    state, events = shutil.copytree(RELEASED / name, tmp_path / "state"), []
    trainer = Trainer(RELEASED / "net.onnx", optimizer=AdamW(0.02), state=state, **options)
    history = trainer.fit(released_data(21, 0), 3, validation, callback=events.append)
    expected = json.loads((RELEASED / "unbroken.json").read_text())[name]
    assert next(event["step"] for event in events if event["event"] == "start") == 4
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(expected["losses"], rel=1e-4)
    sums = {name: np.abs(array).sum() for name, array in trainer.weights().items()}
    assert sums == pytest.approx(expected["weights"], rel=1e-4)


def test_a_checkpoint_is_no_adapter(model, opened, tmp_path):
    opened().save()
    with pytest.raises(ModelError, match="it is a shohin-checkpoint, not a shohin-adapter"):
        shohin.load(model, adapter=next(tmp_path.glob("state/checkpoint-*")))


def test_the_tensors_of_a_stored_state_do_not_reach_a_new_run_by_way_of_the_cache(model):
    resumed = Trainer(model)
    session_of(resumed).restart({"head.bias": (0,)})
    resumed.step(X[:8], Y[:8])
    fresh = Trainer(model)
    fresh.step(X[:8], Y[:8])
    assert (len(resumed.weights()), len(fresh.weights())) == (1, 4)


def test_a_short_batch_is_not_spoilt_by_what_came_before(model):
    trainer = Trainer(model)
    trainer.gradients(X[:8], Y[:8])
    executable = session_of(trainer).executable(session_of(trainer).main.bundle, "step")
    executable.inputs[0][...] = np.nan
    assert trainer.step(X[:3], Y[:3]) == Trainer(model).step(X[:3], Y[:3])


def test_files_of_each_stored_version_open(tmp_path):
    """A state of steps, an adapter and an export's metadata, with the output that they gave."""
    stored = Path(__file__).parent / "stored"
    model, x = RELEASED / "net.onnx", released_data(1, 0)[0]
    expected = json.loads((stored / "adapter-1.json").read_text())
    adapted = shohin.load(model, adapter=stored / "adapter-1.safetensors")
    state = shutil.copytree(stored / "state-1-steps", tmp_path / "state")
    for each in (adapted, Trainer(model, train="lora:2", state=state)):
        np.testing.assert_allclose(each.run(x)["output"], expected, rtol=1e-4)
    assert Usage.from_metadata(adapted.metadata).class_names == ("ant", "bee", "cat", "dog")
