"""The new losses and heads outside the trainer: in C, in adapters and in a reopened state."""

import platform
import runpy

import numpy as np
import pytest

import shohin
from tests.deploy.exports import compiled
from tests.deploy.exports import shohin as command
from tests.objectives.support import classes, model_of, normal, stored_in
from tests.objectives.test_heads import BACKBONE, PICTURES
from tests.objectives.test_rounding import X, quantised
from tests.test_docs import run_examples, stand_ins  # noqa: F401

LOSS = """
import numpy as np

def pinball(outputs, labels):
    errors = labels - outputs["y"]
    return np.mean(np.maximum(0.9 * errors, -0.1 * errors))
"""


def test_a_function_trains_in_c_as_in_python(tmp_path):
    model, x, y = tmp_path / "net.onnx", normal(16, 5), normal(16, 2)
    text = "(float[1,5] x) => (float[1,2] y) { y = MatMul(x, w) }"
    model.write_bytes(model_of(text, w=normal(5, 2)))
    (source := tmp_path / "losses.py").write_text(LOSS)
    flags = ["--train", "all", "--lr", 0.05, "--loss", f"{source}:pinball"]
    losses = compiled(model, tmp_path, platform.machine(), *flags).train("state", [x, y])
    trainer = shohin.Trainer(model, runpy.run_path(str(source))["pinball"], shohin.AdamW(0.05))
    np.testing.assert_allclose(
        losses, [trainer.step(x[:8], y[:8]), trainer.step(x[8:], y[8:])], 1e-5
    )
    command("collect", model, tmp_path / "state", "-o", tmp_path / "tuned.onnx")
    np.testing.assert_allclose(
        stored_in(tmp_path / "tuned.onnx")["w"], trainer.weights()["w"], 1e-4
    )


@pytest.mark.parametrize("job", ["head", "int8"])
def test_an_adapter_and_a_reopened_state_give_the_export(job, tmp_path):
    if job == "head":
        (model := tmp_path / "net.onnx").write_bytes(BACKBONE)
        x, y = PICTURES, list("aaaabc")
        options = {"add_head": True, "class_weights": "balanced", "train": "head"}
    else:
        model, x, y = quantised("operators", tmp_path), X[:8], classes(9, 8, 4) * 9.0
        options = {"loss": lambda outputs, labels: np.abs(outputs["y"] - labels).mean()}
    options |= {"state": tmp_path / "state", "optimizer": shohin.Adam(0.03)}
    with shohin.Trainer(model, **options) as trainer:
        trainer.fit((x, y), epochs=6)
        trainer.export(tmp_path / "tuned.onnx")
        trainer.export_adapter(tmp_path / "update")
        (expected,) = trainer.run(x).values()
        assert job == "head" or trainer.weights()["y_scale.growth"].any()
    with shohin.Trainer(model, **options) as trainer:
        trainer.export(tmp_path / "again.onnx")
        trainer.step(x, y)
    assert (tmp_path / "again.onnx").read_bytes() == (tmp_path / "tuned.onnx").read_bytes()
    for loaded in (
        shohin.load(tmp_path / "tuned.onnx"),
        shohin.load(model, adapter=tmp_path / "update"),
    ):
        np.testing.assert_allclose(*loaded.run(x).values(), expected, 1e-4, 1e-5)


def test_the_manuals_example_runs(stand_ins):  # noqa: F811
    run_examples("docs/losses.md")
    assert shohin.load("tuned.onnx").outputs[0].shape == (1, 6)
