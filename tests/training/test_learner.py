"""What is trained, and that no way of taking a step changes its mathematics."""

import os

import numpy as np
import onnxruntime
import pytest

import shohin
from shohin.compiler.bundles import Choices, Paging
from shohin.compiler.search import Search
from shohin.runtime.workspace import Executable
from tests import networks
from tests.support import assert_close


def with_choices(monkeypatch, choices):
    """`choices` may be a function of the search. The cache must not answer with other ones."""

    def fastest(search):
        return search.candidate(choices(search) if callable(choices) else choices, Paging.NOTHING)

    monkeypatch.setattr(Search, "fastest", fastest)
    monkeypatch.setattr("shohin.compiler.entries.compiler_identity", lambda: repr(choices))


def probabilities(path, x):
    session = onnxruntime.InferenceSession(path)
    return np.concatenate([session.run(None, {"x": sample[None]})[0] for sample in x])


@pytest.mark.parametrize("batch", [1, "batch"])
@pytest.mark.parametrize(
    "choices",
    [Choices(2), Choices(1, False, False), Choices(0, segments=2), Choices(2, segments=4)],
)
def test_every_plan_gives_the_same_gradients(monkeypatch, batch, choices):
    model, (x, y) = networks.classifier(batch, dropout=True), networks.images(3)
    expected = shohin.Trainer(model, batch_size=4).gradients(x, y)
    with_choices(monkeypatch, choices)
    trainer = shohin.Trainer(model, batch_size=4)
    for name, found in trainer.gradients(x, y).items():
        assert_close(found, expected[name])
    assert trainer.plan.micro_batch == (choices.micro_batch or 4)


def test_a_batch_that_the_file_fixes_in_a_reshape_is_not_cut(monkeypatch):
    text = """net (float[4, 2, 3] x) => (float[4, 5] y) {
        shape = Constant<value = int64[2] {4, -1}>()
        flat = Reshape(x, shape)
        y = MatMul(flat, w)
    }"""
    model = networks.model_bytes(text, w=(6, 5))
    with_choices(monkeypatch, lambda search: Choices(search.micro_batches()[-1]))
    assert shohin.Trainer(model, batch_size=4).plan.micro_batch == 4
    free = networks.model_bytes(text.replace("{4, -1}", "{-1, 6}"), w=(6, 5))
    assert shohin.Trainer(free, batch_size=4).plan.micro_batch == 1


def test_recomputation_and_freezing_shrink_the_arena(monkeypatch):
    model = networks.classifier(side=64, depth=10)
    with_choices(monkeypatch, Choices())
    whole, frozen = (shohin.Trainer(model, train=each).plan.arena for each in ("all", "last:2"))
    with_choices(monkeypatch, Choices(segments=4))
    assert shohin.Trainer(model).plan.arena < 0.8 * whole and frozen < 0.5 * whole


@pytest.mark.parametrize(
    ("train", "names"),
    [
        ("head", {"dense", "shift"}),
        ("last:2", {"w3", "b3", "dense", "shift"}),
        ("bias", {"b0", "b1", "b2", "b3", "shift"}),
        (["w[12]", "sh*"], {"w1", "w2", "shift"}),
    ],
)
def test_chosen_weights_get_their_own_gradients(train, names):
    model, (x, y) = networks.classifier(), networks.images(8)
    expected = shohin.Trainer(model).gradients(x, y)
    found = shohin.Trainer(model, train=train).gradients(x, y)
    assert set(found) == names
    for name in names:
        assert_close(found[name], expected[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": "last:9"}, "5 layers with weights"),
        ({"train": "lora:x"}, "lora:N"),
        ({"train": ["dence"]}, "'dence' matches no parameter.*'dense'"),
        ({"loss": "output:cost"}, "names no output"),
        ({"batch_norm": "train"}, "has none"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(shohin.InputError, match=message):
        shohin.Trainer(networks.classifier(), **options).weights()


def test_a_classifier_with_fixed_weights_is_not_mistaken_for_the_layer_before():
    text = """net (float[1, 3] x) => (float[1, 2] y) {
        hidden = MatMul(x, w)
        raw = Constant<value = int8[4, 2] {1, 2, 3, 4, 5, 6, 7, 8}>()
        fixed = Cast<to = 1>(raw)
        y = MatMul(hidden, fixed)
    }"""
    with pytest.raises(shohin.UnsupportedError, match="MatMul 'y', has fixed weights"):
        shohin.Trainer(networks.model_bytes(text, w=(3, 4)), classes=4).weights()


def test_a_free_batch_that_the_file_fixes_at_one_still_trains():
    text = """net (float[n, 2, 3] x) => (float[n, 5] y) {
        shape = Constant<value = int64[2] {1, 6}>()
        flat = Reshape(x, shape)
        y = MatMul(flat, w)
    }"""
    x, y = np.random.default_rng(0).random((8, 2, 3)), np.arange(8) % 5
    found, expected = (
        shohin.Trainer(networks.model_bytes(each, w=(6, 5))).gradients(x, y)["w"]
        for each in (text, text.replace("{1, 6}", "{-1, 6}"))
    )
    assert_close(found, expected)


def test_weights_that_no_gradient_reaches_are_named_and_do_not_decay(caplog):
    text = """net (float[1, 3] x) => (float[1, 2] y, float[1, 2] z) {
        y = MatMul(x, w)
        z = MatMul(x, v)
    }"""
    model = networks.model_bytes(text, w=(3, 2), v=(3, 2))
    trainer = shohin.Trainer(model, optimizer=shohin.AdamW(0.1, weight_decay=0.5))
    before = trainer.weights()
    trainer.step(np.ones((8, 3)), np.zeros(8))
    assert [np.array_equal(before[name], trainer.weights()[name]) for name in "wv"] == [False, True]
    assert "takes the first, 'y'" in caplog.text and "no gradient reaches 'v'" in caplog.text
    with pytest.raises(shohin.UnsupportedError, match="does not depend on any"):
        shohin.Trainer(model, train=["v"]).step(np.ones((8, 3)), np.zeros(8))


def test_given_shapes_count_before_the_first_batch():
    text = "net (float[n, m] x) => (float[n, 2] y) { y = MatMul(x, w) }"
    trainer = shohin.Trainer(networks.model_bytes(text, w=(5, 2)), shapes={"x": (1, 5)})
    assert trainer.weights()["w"].shape == (5, 2)


def test_text_is_no_target_for_one_output_of_mse():
    text = "net (float[1, 3] x) => (float[1, 1] y) { y = MatMul(x, w) }"
    trainer = shohin.Trainer(networks.model_bytes(text, w=(3, 1)), loss="mse")
    with pytest.raises(shohin.InputError, match="such as '45%'"):
        trainer.fit((np.ones((3, 3)), ["45%", "50%", "55%"]))


def test_an_export_replaces_only_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(shohin.InputError, match="not a regular file"):
        shohin.Trainer(networks.dense()).export(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("options", [{"train": "lora:2"}, {"train": "lora:3", "classes": 16}])
def test_the_export_computes_what_was_trained(tmp_path, options):
    (x, y), optimizer = networks.images(8), shohin.Adam(0.01)
    trainer = shohin.Trainer(networks.classifier(), optimizer=optimizer, **options)
    losses = [trainer.step(x, y) for _ in range(10)]
    assert "w1.lora_a" in trainer.weights() and losses[-1] < 0.9 * losses[0]
    trainer.export(tmp_path / "tuned.onnx")
    found = probabilities(tmp_path / "tuned.onnx", x)
    assert found.shape == (8, options.get("classes", 6))
    assert -np.log(found[np.arange(8), y]).mean() == pytest.approx(trainer.step(x, y), rel=1e-4)


def test_a_step_that_is_not_finite_changes_nothing():
    x, y = networks.images(8)
    trainer, twin = (shohin.Trainer(networks.classifier(dropout=True)) for _ in range(2))
    with pytest.raises(shohin.InputError, match=r"loss is|NaN"):
        trainer.step(x * np.float32(5e37), y)
    assert [trainer.step(x, y) for _ in range(3)] == [twin.step(x, y) for _ in range(3)]


def test_a_step_is_one_native_call(monkeypatch):
    with_choices(monkeypatch, Choices(2))
    trainer, calls, run = shohin.Trainer(networks.classifier()), [], Executable.run
    monkeypatch.setattr(Executable, "run", lambda self: calls.append(run(self)))
    trainer.step(*networks.images(8))
    assert len(calls) == 1


def test_a_frozen_prefix_is_computed_once_for_each_sample(monkeypatch):
    model, data, prefixes, run = (
        networks.classifier(width=64, depth=10),
        networks.images(20),
        [],
        Executable.run,
    )

    def counted(self):
        prefixes.append(len(self.program.inputs) == 1)
        return run(self)

    monkeypatch.setattr(Executable, "run", counted)
    reusing, plain = (shohin.Trainer(model, train="last:2") for _ in range(2))
    reusing.fit(data, epochs=4)
    assert sum(prefixes) == 3
    monkeypatch.setattr("shohin.training.features.has_room", lambda folder, size: False)
    plain.fit(data, epochs=4)
    assert sum(prefixes) == 3
    for name, array in plain.weights().items():
        np.testing.assert_array_equal(reusing.weights()[name], array)
