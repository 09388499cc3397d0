"""Training with an INI file's own settings."""

import math

import numpy as np
import pytest
from click.testing import CliRunner

import shohin
from shohin.cli import main
from tests.formats.nntrainer.support import normal, only, read, saved
from tests.support import assert_close

DENSE = "type = fully_connected | input_shape = 2 | unit = 3"


@pytest.mark.parametrize(
    ("optimizer", "epsilon_first", "shrinking"),
    [
        ("adam", True, 0),
        ("adam | torch_ref = true", False, 0),
        ("adamw | weight_decay = 2", True, 2),
    ],
)
def test_adam_with_clipping_decay_and_a_regulariser(tmp_path, optimizer, epsilon_first, shrinking):
    torch = pytest.importorskip("torch", reason="PyTorch is in the extra shohin[torch]")
    arrays = [normal(2, 3), normal(3), normal(3, 2), normal(2)]
    path = saved(
        tmp_path,
        arrays,
        Model="loss = mse | batch_size = 5",
        Optimizer=f"learning_rate = 0.05 | beta1 = 0.8 | epsilon = 0.01 | type = {optimizer}",
        first=f"{DENSE} | clip_grad_by_norm = 0.1 | bias_decay = 0.2 | activation = tanh",
        second="type = fully_connected | unit = 2 | weight_decay = 0.3 | "
        "weight_regularizer = l2norm | weight_regularizer_constant = 0.4",
    )
    trainer, x, y = shohin.Trainer(path), normal(5, 2), normal(5, 2, seed=1)
    weights = [torch.tensor(each, requires_grad=True) for each in arrays]
    moments = [[0, 0] for _ in weights]
    for step in (1, 2, 3):
        a, b, c, d = weights
        loss = (((torch.tensor(x) @ a + b).tanh() @ c + d - torch.tensor(y)) ** 2).mean()
        assert trainer.step(x, y) == pytest.approx((loss + 0.2 * c.norm()).item(), rel=1e-4)
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_([a, b], 0.1) > 0.1
        with torch.no_grad():
            for weight, decay, moment in zip(weights, (0, 0.2, 0.7, 0), moments, strict=True):
                gradient, weight.grad = weight.grad + decay * weight, None
                moment[0] = 0.8 * moment[0] + 0.2 * gradient
                moment[1] = 0.999 * moment[1] + 0.001 * gradient**2
                correction = math.sqrt(1 - 0.999**step)
                divisor = moment[1].sqrt() + 0.01 * (1 if epsilon_first else correction)
                weight *= 1 - 0.05 * shrinking
                weight -= 0.05 * correction / (1 - 0.8**step) * moment[0] / divisor
    for found, expected in zip(trainer.weights().values(), weights, strict=True):
        assert_close(found, expected.detach().numpy())


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("model", "last", "derivative"),
    [
        ("loss = mse", "type = identity", lambda z, y: 2 * (z - y) / z.size),
        ("", "type = mse | distribute = true", lambda z, y: 2 * (z - y) / (4 * 3)),
        ("loss = cross", "type=activation | activation=softmax", lambda z, y: (softmax(z) - y) / 4),
        ("loss = cross_softmax", "type = identity", lambda z, y: (softmax(z) - y) / 4),
        ("", "type = cross_sigmoid", lambda z, y: (1 / (1 + np.exp(-z)) - y) / z.size),
        ("", "type = constant_derivative", lambda z, y: np.ones_like(z)),
    ],
)
@pytest.mark.parametrize("rows", [2, 3])
def test_each_loss_has_nntrainer_s_derivative(tmp_path, model, last, derivative, rows):
    weight, x, y = normal(2, 3), normal(4, 1, rows, 2), softmax(normal(4, 1, rows, 3))
    dense = f"type = fully_connected | input_shape = {rows}:2 | unit = 3 | disable_bias = true"
    path = saved(tmp_path, [weight], Model=f"batch_size = 4 | {model}", dense=dense, last=last)
    found = only(shohin.Trainer(path).gradients(x, None if "constant" in last else y))
    assert_close(found, x.reshape(-1, 2).T @ derivative(x @ weight, y).reshape(-1, 3))


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ("constant | learning_rate=0.4", [0.4] * 6),
        (
            "exponential | learning_rate=0.4 | decay_rate=0.5 | decay_steps=2",
            [0.4 * 0.5 ** (step / 2) for step in range(6)],
        ),
        ("step | learning_rate=0.4,0.5,0.1 | iteration=1,3", [0.4, 0.4, 0.5, 0.5, 0.1, 0.1]),
        (
            "linear | max_learning_rate=0.4 | min_learning_rate=0.1 | decay_steps=3",
            [0.4, 0.3, 0.2, 0.1, 0.1, 0.1],
        ),
        (
            "cosine | max_learning_rate=0.5 | min_learning_rate=0.1 | decay_steps=3",
            [0.5, 0.4, 0.2] * 2,
        ),
    ],
)
def test_schedules(tmp_path, keys, rates):
    path = saved(
        tmp_path,
        Optimizer="type = sgd",
        LearningRateScheduler=f"type = {keys}",
        dense=DENSE,
        loss="type = constant_derivative",
    )
    trainer = shohin.Trainer(path)
    for count in range(1, 7):
        trainer.step(normal(1, 2))
        assert trainer.weights()["dense:bias"] == pytest.approx([-sum(rates[:count])] * 3, rel=1e-5)


def test_batch_normalization_trains_on_the_batch_and_keeps_its_biased_variance(tmp_path):
    mean, variance, scale, shift = normal(3), normal(3) ** 2, normal(3, seed=1), normal(3, seed=2)
    path = saved(
        tmp_path,
        [mean, variance, scale, shift],
        Model="loss = mse | batch_size = 2",
        norm="type = batch_normalization | input_shape = 3:2:2 | momentum = 0.75",
    )

    def normalized(mean, variance):
        channels_last = (x.transpose(0, 2, 3, 1) - mean) / np.sqrt(variance + 1e-3) * scale + shift
        return channels_last.transpose(0, 3, 1, 2)

    x = normal(2, 3, 2, 2)
    seen = x.mean((0, 2, 3)), x.var((0, 2, 3))
    assert_close(only(shohin.load(path).run(x)), normalized(mean, variance))
    trainer = shohin.Trainer(path)
    assert trainer.step(x, x) == pytest.approx(np.mean((normalized(*seen) - x) ** 2), rel=1e-5)
    trainer.export(tmp_path / "tuned.bin")
    stored = np.fromfile(tmp_path / "tuned.bin", "<f4").reshape(4, 3)
    assert_close(stored[:2], np.stack([mean, variance]) * 0.75 + np.stack(seen) * 0.25)


def test_the_seed_draws_the_weights_and_frozen_layers_keep_theirs(tmp_path):
    path = saved(
        tmp_path,
        [np.ones(17)],
        base=f"{DENSE} | trainable = false",
        head="type = fully_connected | unit = 2",
    )
    exports = []
    for seed in (1, 1, 2):
        shohin.Trainer(path, seed=seed, from_scratch=True).export(tmp_path / "new.bin")
        exports.append(np.fromfile(tmp_path / "new.bin", "<f4"))
        assert np.all(exports[-1][:9] == 1)
        assert not np.any(exports[-1][9:] == 1)
    assert np.array_equal(exports[0], exports[1])
    assert not np.array_equal(exports[0], exports[2])


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"Model": "fsu = true", "dense": DENSE}, "fsu is not supported"),
        ({"cell": "type=gru | input_shape=2 | unit=2 | dropout_rate=0.5"}, "dropout inside gru"),
        ({"Model": "loss = mse", "a": DENSE, "b": DENSE}, "several outputs"),
        ({"a": DENSE, "b": "type = mse", "c": "type = flatten"}, "follow the loss layer 'b'"),
        ({"Model": "continue_train = true", "a": DENSE, "weights": [np.ones(11)]}, "be taken up"),
    ],
)
def test_a_setting_that_cannot_be_honoured_blocks_training_but_not_loading(
    tmp_path, sections, message
):
    path = saved(tmp_path, **sections)
    assert read(path).outputs
    with pytest.raises(shohin.UnsupportedError, match=message):
        shohin.Trainer(path)


def test_a_setting_that_nntrainer_skips_is_pointed_out(tmp_path, caplog):
    path = saved(tmp_path, Model="learning_rate = 0.5", Optimizer="type = sgd", dense=DENSE)
    shohin.Trainer(path)
    assert "line 2: learning_rate has no effect" in caplog.text
    assert read(path).training.learning_rate == 1e-4


@pytest.fixture
def project(tmp_path):
    x = normal(60, 2)
    labels = np.eye(3, dtype=np.float32)[np.argmax(x @ [[1, -1, 0], [0, 0, 1]], 1)]
    np.hstack([x, labels]).tofile(tmp_path / "samples.raw")
    return saved(
        tmp_path,
        Model="loss = cross | epochs = 4 | batch_size = 10 | save_path = mine.bin",
        Optimizer="learning_rate = 0.1",
        DataSet="TrainData = samples.raw | ValidData = samples.raw | TestData = samples.raw",
        dense=f"{DENSE} | activation = softmax",
    )


def fit(*arguments):
    return CliRunner().invoke(main, ["fit", *map(str, arguments)])


def test_fit_needs_nothing_but_the_file_and_overwrites_only_when_asked(project):
    text, weights = project.read_text(), project.with_name("mine.bin")
    result = fit(project)
    assert result.exit_code == 0, result.output
    assert all(part in result.output for part in ("Epoch 4/4", "validating on 60", "Test: loss"))
    first = weights.read_bytes()
    rows = np.fromfile(project.with_name("samples.raw"), "<f4").reshape(60, 1, 1, 5)
    scores = only(shohin.load(project).run(rows[..., :2]))
    assert np.mean(scores.argmax(3) == rows[..., 2:].argmax(3)) > 0.85

    result = fit(project, "--seed", 1)
    assert (result.exit_code, weights.read_bytes()) == (1, first)
    assert "--overwrite" in result.output
    assert fit(project, "-o", project.with_name("again.bin")).exit_code == 0
    assert project.with_name("again.bin").read_bytes() == first  # So it began from scratch.

    result = fit(project, project.with_name("samples.raw"), "--overwrite")
    assert "Starting from the weights in mine.bin" in result.output
    assert weights.read_bytes() != first
    assert project.read_text() == text


@pytest.mark.parametrize(("old", "new"), [("= mine", "= ../mine"), ("= samples", "= ../samples")])
def test_fit_stays_inside_the_model_s_folder(project, old, new):
    project.write_text(project.read_text().replace(old, new))
    result = fit(project)
    assert result.exit_code == 1
    assert "outside the model's folder" in result.output
