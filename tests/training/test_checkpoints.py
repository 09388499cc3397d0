import errno
import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_equal

from shohin import tensorfile
from shohin.errors import CheckpointError
from shohin.training.checkpoints import StateFolder
from shohin.training.optimizers import Adam
from shohin.training.trainer import Trainer
from tests.training.support import blobs, write_model

DATA = blobs(21)
# The second epoch does best on this, so the best weights are neither the first nor the last.
VALIDATION = (DATA[0][2:3], [[0.2, 0.2, 0.6]])
OPTIONS = {"optimizer": Adam(0.03), "schedule": "cosine:12", "checkpoint_every": 2}


class Store(dict):
    def tensor(self, name):
        return nullcontext(self[name])


class PowerCut(BaseException):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "net.onnx")


def train(model, state, epochs=3, data=DATA, callback=None, **changes):
    """The exported bytes and the history."""
    with Trainer(model, state=state, **OPTIONS | changes) as trainer:
        history = trainer.fit(data, epochs, VALIDATION, callback=callback)
        trainer.export(Path(f"{state}.onnx"))
    return Path(f"{state}.onnx").read_bytes(), history


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    result = train(model, tmp_path_factory.mktemp("unbroken") / "state")
    assert result[1].best.number == 2
    return result


def at_step(number, action):
    return lambda event: event["event"] == "step" and event["step"] == number and action()


def cut_power():
    raise PowerCut


def stop_at(model, state, step):
    with pytest.raises(PowerCut):
        train(model, state, callback=at_step(step, cut_power))
    return sorted(state.glob("checkpoint-*"))


def test_the_library_reads_our_files_and_any_changed_byte_is_noticed():
    store = Store(w=np.arange(6, dtype="f4").reshape(2, 3), step=np.array(7), none=np.zeros(0))
    file = io.BytesIO()
    tensorfile.write(file, store, list(store), {"note": "é"})
    whole = file.getvalue()
    assert_equal(safetensors.numpy.load(whole), store)
    assert tensorfile.verify(file).record == {"note": "é"}
    for position in range(len(whole)):
        changed = whole[:position] + bytes([whole[position] ^ 4]) + whole[position + 1 :]
        for damaged in (changed, whole[:position]):
            with pytest.raises(tensorfile.DamagedError):
                tensorfile.verify(io.BytesIO(damaged))


def test_saving_and_loading_hold_no_copy_of_the_state(tmp_path):
    store = Store(w=np.arange(4 << 20, dtype="f4"))
    with StateFolder(tmp_path).locked() as folder:
        tracemalloc.start()
        folder.save(store, ["w"], {"position": None})
        store["w"][:] = 0
        folder.load(folder.newest(), store, ["w"])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20
    assert_equal(store["w"], np.arange(4 << 20))


def test_a_checkpoint_of_version_1_still_resumes(model, unbroken, tmp_path):
    state = shutil.copytree(Path(__file__).parent / "stored" / "state-1", tmp_path / "state")
    events = []
    _, history = train(state / "net.onnx", state, callback=events.append)
    assert next(event["step"] for event in events if event["event"] == "start") == 4
    losses = [epoch.loss for epoch in unbroken[1].epochs]
    assert [epoch.loss for epoch in history.epochs] == pytest.approx(losses, rel=1e-3)


def test_a_checkpoint_keeps_tensors_that_a_new_run_would_not_train(tmp_path):
    """It has a mask among its weights, and several copies of one statistic."""
    state = shutil.copytree(
        Path(__file__).parent / "stored" / "state-1-buffers", tmp_path / "state"
    )
    options = {"batch_norm": "train", "batch_size": 15, "optimizer": Adam(0.01)}
    assert "mask" not in Trainer(state / "net.onnx", **options).weights()
    assert list(Trainer(state / "net.onnx", train=["mask"]).weights()) == ["mask"]
    trainer = Trainer(state / "net.onnx", state=state, **options)
    losses = [epoch.loss for epoch in trainer.fit(blobs(), 2).epochs]
    assert losses == pytest.approx([34.49670, 34.39162], rel=1e-5)  # Those of its unbroken run.
    assert {"mask", "one.copy.copy"} <= trainer.weights().keys()
    trainer.export(tmp_path / "tuned.onnx")


def test_a_newer_checkpoint_is_refused_and_left_alone(model, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tensorfile, "VERSION", 2)
        files = stop_at(model, tmp_path, 5)
    with pytest.raises(CheckpointError, match="newer Shohin"):
        train(model, tmp_path)
    assert sorted(tmp_path.glob("checkpoint-*")) == files


@pytest.mark.parametrize("step", range(1, 10))
def test_resuming_from_any_step_gives_the_same_bytes(model, unbroken, tmp_path, step):
    assert len(stop_at(model, tmp_path / "state", step)) <= 2
    events = []
    assert train(model, tmp_path / "state", callback=events.append) == unbroken
    assert sum(event["event"] == "step" for event in events) <= 9 - step + 2


KILLED_RUN = """
import os, pickle, signal, sys
from shohin.training.trainer import Trainer

model, state, options, data, validation, left = pickle.load(sys.stdin.buffer)

def watch(frame, event, function):
    global left
    inside = frame.f_code.co_filename.endswith(("checkpoints.py", "tensorfile.py"))
    if event == "c_call" and inside and function.__name__ in ("write", "flush", "fsync", "open"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

def start_watching(event):
    if event["event"] == "start":
        sys.setprofile(watch)

Trainer(model, state=state, **options).fit(data, 3, validation, callback=start_watching)
"""


def test_being_killed_again_and_again_inside_saves(model, unbroken, tmp_path):
    state, kills = tmp_path / "state", 0
    for calls in (3, 17, 30, 9, 44, 20, 35):
        arguments = pickle.dumps((model, state, OPTIONS, DATA, VALIDATION, calls))
        status = subprocess.run([sys.executable, "-c", KILLED_RUN], input=arguments).returncode
        assert status in (0, -signal.SIGKILL)
        kills += status != 0
    assert kills >= 5
    assert train(model, state) == unbroken
    assert not list(state.glob("*.partial"))


def damage(path):
    with path.open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"\1" * 32)


def test_a_damaged_checkpoint_is_reported_and_passed_over(model, unbroken, tmp_path, caplog):
    older, newest = stop_at(model, tmp_path / "state", 8)
    damage(newest)
    events = []
    assert train(model, tmp_path / "state", callback=events.append) == unbroken
    assert f"passing over {newest}" in caplog.text
    assert str(older) in [event.get("resumed_from") for event in events]


@pytest.mark.parametrize("pattern", ["checkpoint-*", "best-*"])
def test_with_nothing_good_the_run_starts_afresh(model, unbroken, tmp_path, caplog, pattern):
    stop_at(model, tmp_path / "state", 8)
    for path in (tmp_path / "state").glob(pattern):
        damage(path)
    assert train(model, tmp_path / "state") == unbroken
    assert "starts afresh" in caplog.text


def test_a_full_disk_loses_nothing(model, unbroken, tmp_path, monkeypatch):
    state = tmp_path / "state"
    stop_at(model, state, 5)
    before = {path: path.read_bytes() for path in state.iterdir()}

    def fill(file, *_):
        file.write(b"half a checkpoint")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(tensorfile, "write", fill)
        with pytest.raises(CheckpointError, match=r"No space left.*intact"):
            train(model, state)
    assert {path: path.read_bytes() for path in state.iterdir()} == before
    assert train(model, state) == unbroken


def test_another_runs_folder_is_refused_with_the_reason(model, tmp_path):
    state = tmp_path / "state"
    stop_at(model, state, 5)
    for changes, reason in [
        ({"model": write_model(tmp_path / "other.onnx", seed=1)}, "another model"),
        ({"data": blobs(21, seed=1)}, "the data was 21 samples"),
        ({"optimizer": Adam(0.5)}, "the learning rate was 0.03 and is now 0.5"),
        ({"batch_size": 4, "seed": 1}, "batch size was 8 and is now 4; the seed was 0"),
        ({"epochs": 1}, "already past epoch 1"),
    ]:
        with pytest.raises(CheckpointError, match=reason):
            train(**{"model": model, "state": state, **changes})


def test_weights_set_by_hand_are_not_overwritten_by_a_checkpoint(model, tmp_path):
    trainer = Trainer(model, state=tmp_path)
    trainer.fit(DATA, 1)
    assert trainer.fit(DATA, 2).steps == 6
    trainer.set_weights({"head.bias": np.ones(3, np.float32)})
    with pytest.raises(CheckpointError, match="starting weights"):
        trainer.fit(DATA, 3)


def test_a_folder_in_use_is_refused(model, tmp_path):
    with StateFolder(tmp_path).locked(), pytest.raises(CheckpointError, match="in use"):
        train(model, tmp_path)


def test_more_epochs_just_go_on(model, unbroken, tmp_path):
    train(model, tmp_path / "state", epochs=1)
    assert train(model, tmp_path / "state") == unbroken
    assert train(model, tmp_path / "state") == unbroken
    assert train(model, tmp_path / "state", epochs=5) == train(model, tmp_path / "five", epochs=5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("step", [3, 5])
def test_a_signal_saves_and_then_takes_effect(model, unbroken, tmp_path, number, step):
    usual = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(
                model, tmp_path / "s", callback=at_step(step, lambda: signal.raise_signal(number))
            )
        assert signal.getsignal(number) is signal.default_int_handler
    finally:
        signal.signal(number, usual)
    events = []
    assert train(model, tmp_path / "s", callback=events.append) == unbroken
    assert sum(event["event"] == "step" for event in events) == 9 - step
