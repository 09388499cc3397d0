"""Exported training steps against the Trainer, and the way back to a model file."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

from shohin import SGD, AdamW, InputError, Trainer, UnsupportedError, load
from shohin.deploy import read_weights
from tests.deploy.exports import compiled, shohin
from tests.support import assert_close, shared_path
from tests.training.support import blobs, write_model
from tests.training.test_live import RELEASED, released_data

X, Y = blobs(45)
ROWS = np.eye(3, dtype="f4")[Y]


def python_losses(trainer, x, y, size):
    return [trainer.step(x[at : at + size], y[at : at + size]) for at in range(0, len(x), size)]


def write_convolutional(path, extent=8):
    random = np.random.default_rng(0)
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 3, {extent}, {extent}] input) => (float[1, 3] output)
        <float rate = {{0.25}}> {{
            a = Conv<pads = [1, 1, 1, 1]>(input, first)
            b = BatchNormalization(a, scale, shift, mean, variance)
            c = Relu(b)
            d = Conv<pads = [1, 1, 1, 1]>(c, second)
            e = Dropout(d, rate)
            f = Tanh(e)
            g = GlobalAveragePool(f)
            h = Flatten(g)
            output = Gemm<transB = 1>(h, head, bias)
        }}"""
    model = onnx.parser.parse_model(text)
    shapes = {"first": (24, 3, 3, 3), "second": (16, 24, 3, 3), "head": (3, 16), "bias": 3}
    arrays = {name: random.normal(size=shape) / 5 for name, shape in shapes.items()}
    arrays |= {name: random.uniform(0.5, 1, 24) for name in ("scale", "shift", "mean", "variance")}
    for name, array in arrays.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--train all --lr 0.01", {"train": "all", "optimizer": AdamW(0.01)}),
        (
            "--train lora:2 --optimizer sgd --lr 0.1 --momentum 0.9 --clip-norm 0.5 --seed 3",
            {"train": "lora:2", "optimizer": SGD(0.1, 0.9), "clip_norm": 0.5, "seed": 3},
        ),
        (
            "--train head --classes 5 --loss mse --batch-size 4",
            {"train": "head", "classes": 5, "loss": "mse", "batch_size": 4},
        ),
    ],
)
def test_steps_give_pythons_losses_and_weights(flags, options, architecture, tmp_path):
    """45 samples end in a short batch."""
    model, size = write_model(tmp_path / "net.onnx"), options.get("batch_size", 8)
    rows, trainer = np.eye(options.get("classes", 3), dtype="f4")[Y], Trainer(model, **options)
    example = compiled(model, tmp_path, architecture, *flags.split())
    # The second program resumes from the state that the first saved.
    losses = example.train("state", [X[:16], rows[:16]]) + example.train(
        "state", [X[16:], rows[16:]]
    )
    np.testing.assert_allclose(losses, python_losses(trainer, X, rows, size), rtol=1e-4)
    found, expected = read_weights(tmp_path / "state"), trainer.weights()
    assert found.keys() == expected.keys()
    for name in expected:
        assert_close(found[name], expected[name])

    shohin("collect", model, tmp_path / "state", "-o", tmp_path / "device.onnx")
    trainer.export(tmp_path / "python.onnx")
    device, python = (
        onnxruntime.InferenceSession(tmp_path / name).run(None, {"input": X[:1]})
        for name in ("device.onnx", "python.onnx")
    )
    assert_close(device[0], python[0])
    assert_close(example.infer([X[:1]], python, "--state", "state")[0], python[0])


@pytest.mark.parametrize("batch_norm", ["frozen", "train"])
def test_a_convolutional_network_with_dropout_trains_on_arm(batch_norm, tmp_path):
    model = write_convolutional(tmp_path / "net.onnx")
    x = np.random.default_rng(0).normal(size=(24, 3, 8, 8)).astype("f4")
    trainer = Trainer(model, optimizer=SGD(0.1), batch_norm=batch_norm)
    flags = f"--train all --optimizer sgd --lr 0.1 --batch-norm {batch_norm} --threads 3"
    example = compiled(model, tmp_path, "aarch64", *flags.split())
    losses = example.train("state", [x, ROWS[:24]])
    np.testing.assert_allclose(losses, python_losses(trainer, x, Y[:24], 8), rtol=1e-4)
    found = read_weights(tmp_path / "state")
    for name, expected in trainer.weights().items():
        assert_close(found[name], expected)
    if batch_norm == "train":  # Its statistics would count a short batch's padding.
        short = example("--train", "state", "model.weights", *example.files([x[:5], ROWS[:5]]))
        assert (short.returncode, "expected 1 x" in short.stderr) == (1, True)


def test_a_memory_cap_is_kept_or_refused_with_one_that_works(tmp_path):
    model = write_convolutional(tmp_path / "net.onnx", 64)
    command = ["compile", model, "-o", tmp_path, "--target", "x86_64-linux", "--train", "all"]
    uncapped = json.loads(shohin(*command, "--json"))["total_bytes"]
    refusal = shohin(*command, "--memory", "512KiB", status=1)
    minimum = int(re.search(r"does is (\d+)MiB", refusal)[1])
    capped = json.loads(shohin(*command, "--memory", f"{minimum}MiB", "--json"))["total_bytes"]
    assert capped <= minimum * 2**20 < uncapped

    x = np.random.default_rng(0).normal(size=(13, 3, 64, 64)).astype("f4")
    example = compiled(model, tmp_path, "x86_64", "--train", "all", "--memory", f"{minimum}MiB")
    losses = example.train("state", [x, ROWS[:13]])
    np.testing.assert_allclose(losses, python_losses(Trainer(model), x, Y[:13], 8), rtol=1e-4)


def test_a_quantised_model_is_collected(tmp_path):
    model = shared_path("models", "mlperf-tiny", "kws_ref_model.tflite")
    random = np.random.default_rng(0)
    x, y = random.integers(-128, 128, (16, 49, 10, 1)).astype("i1"), np.full(16, 7)
    example = compiled(model, tmp_path, "x86_64", "--train", "head", "--lr", 0.05)
    losses = example.train("state", [np.tile(x, (10, 1, 1, 1)), np.eye(12, dtype="f4")[[7] * 160]])
    assert losses[0] == pytest.approx(Trainer(model, train="head").step(x[:8], y[:8]), rel=1e-4)
    command = ["collect", model, tmp_path / "state", "-o", tmp_path / "tuned.tflite"]
    shohin(*command)
    before, after = (
        load(each).run(x[:1]).popitem()[1] for each in (model, tmp_path / "tuned.tflite")
    )
    assert before.argmax() != after.argmax() == 7


def test_an_ini_file_trains_from_scratch_with_its_own_settings(tmp_path):
    model = shared_path("nntrainer", "mnist", "mnist.ini")
    rows = np.fromfile(model.with_name("mnist_trainingSet.dat"), "<f4").reshape(-1, 794)[:24]
    x, y = rows[:, :784].reshape(-1, 1, 28, 28), rows[:, 784:]
    flags = ["--train", "head", "--from-scratch", "--batch-size", 8]
    example = compiled(model, tmp_path, "x86_64", *flags)
    trainer = Trainer(model, train="head", from_scratch=True, batch_size=8)
    losses = example.train("state", [x, y])
    np.testing.assert_allclose(losses, python_losses(trainer, x, y, 8), rtol=1e-4)
    shohin("collect", model, tmp_path / "state", "-o", tmp_path / "tuned.ini")
    expected = list(load(tmp_path / "tuned.ini").run(x[:1]).values())
    assert_close(example.infer([x[:1]], expected, "--state", "state")[0], expected[0])


@pytest.fixture
def trained(tmp_path):
    example = compiled(write_model(tmp_path / "net.onnx"), tmp_path, "x86_64", "--train", "all")
    example.train("state", [X, ROWS])
    return example


def test_a_batch_of_nan_is_refused_and_leaves_the_state(trained, tmp_path):
    before = (tmp_path / "state").read_bytes()
    finished = trained("--train", "state", "model.weights", *trained.files([X * np.nan, ROWS]))
    assert (finished.returncode, "not finite" in finished.stderr) == (1, True)
    assert (tmp_path / "state").read_bytes() == before


def test_a_state_goes_only_with_its_own_model(trained, tmp_path):
    other, state = write_model(tmp_path / "other.onnx", seed=1), tmp_path / "state"
    assert "another model" in shohin("collect", other, state, "-o", tmp_path / "out.onnx", status=1)
    example = compiled(other, tmp_path / "other", "x86_64", "--train", "all")
    finished = example("--train", state, "model.weights", *example.files([X, ROWS]))
    assert (finished.returncode, "another object's state" in finished.stderr) == (1, True)


def test_damaged_states_are_refused(trained, tmp_path):
    whole, path = (tmp_path / "state").read_bytes(), tmp_path / "damaged"
    for contents, error, words in [
        (b"", InputError, "not the saved state"),
        ((tmp_path / "model.weights").read_bytes(), InputError, "not the saved state"),
        (whole[:-1], InputError, "should have"),
        (whole.replace(b'{"model"', b'["model"'), InputError, "damaged"),
        (whole.replace(b'"offset"', b'"offsex"'), InputError, "damaged"),
        (whole[:8] + b"\2" + whole[9:], UnsupportedError, "newer Shohin"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(error, match=words):
            read_weights(path)


def test_a_state_of_the_first_version_still_reads():
    """It was saved by an export of `write_model` with --train head --lr 0."""
    weights = read_weights(Path(__file__).with_name("version-1.state"))
    random = np.random.default_rng(0)
    random.normal(size=(16, 4))
    np.testing.assert_array_equal(
        weights["head.weight"], (random.normal(size=(3, 16)) / 4).astype("f4")
    )


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("all", "--train all --lr 0.02"),
        ("lora", "--train lora:2 --lr 0.02"),
        ("momentum", "--train all --optimizer sgd --momentum 0.9 --lr 0.1"),
    ],
)
def test_states_of_the_first_release_resume_in_a_new_object(name, flags, tmp_path):
    """They had taken two steps. `unbroken.json` has the next four, as that release took them."""
    x, y = released_data(32, 0)
    batches = [np.tile(x[16:], (2, 1, 1, 1)), np.tile(np.eye(3, dtype="f4")[y[16:]], (2, 1))]
    shutil.copy(RELEASED / f"{name}.state", tmp_path / "state")
    shohin("collect", RELEASED / "net.onnx", tmp_path / "state", "-o", tmp_path / "tuned.onnx")
    example = compiled(RELEASED / "net.onnx", tmp_path, "x86_64", *flags.split())
    expected = json.loads((RELEASED / "unbroken.json").read_text())[f"{name}.state"]["losses"]
    np.testing.assert_allclose(example.train("state", batches), expected, rtol=1e-4)
