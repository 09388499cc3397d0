"""Exports that take their extents at the call."""

import logging

import pytest

from tests.deploy.exports import compiled, shohin
from tests.formats.onnx.building import assert_same, floats, parse, reference, serialised
from tests.runtime.test_shapes import ENCODER, PYRAMID, sentences


def saved(model, folder):
    (folder / "net.onnx").write_bytes(serialised(model))
    return folder / "net.onnx"


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_one_object_takes_every_length_in_its_range(tmp_path, architecture):
    shapes = ["--shape", "ids=1..3,1..40", "--shape", "mask=1..3,1..40", "--threads", "2"]
    program = compiled(saved(ENCODER, tmp_path), tmp_path / "out", architecture, *shapes)
    for inputs in sentences((1, 1), (3, 40), (2, 17)):
        expected, extents = reference(ENCODER, inputs), ",".join(map(str, inputs[0].shape))
        assert_same(program.infer(inputs, expected, "--extents", extents), expected, 1e-4)
    (inputs,) = sentences((3, 40))
    assert_same(program.infer(inputs, expected := reference(ENCODER, inputs)), expected, 1e-4)
    for extents in ("1,41", "0,5", "4,5", "1,-1"):
        refused = program("--extents", extents, "model.weights", "a", "b", "c")
        assert "does not take these extents" in refused.stderr


def test_shapes_that_do_not_fit_the_model_are_announced_and_refused(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "shohin"):
        program = compiled(
            saved(PYRAMID, tmp_path), tmp_path / "out", "x86_64", "--shape", "1,3,2..20,2..30"
        )
    assert "refuses 401 of 551 shapes" in caplog.text
    expected = reference(PYRAMID, x := [floats(1, 3, 6, 18)])
    assert_same(program.infer(x, expected, "--extents", "6,18"), expected, 1e-4)
    assert "does not take" in program("--extents", "7,18", "model.weights", "a", "b").stderr


@pytest.mark.parametrize(
    ("shape", "complaint"),
    [
        ("1,4..8,1", "DFT 'y' needs to know dimension 1 of 'x'"),
        ("1,8..4,1", "8..4 is empty"),
        ("1,4,1..2", "expected"),
    ],
)
def test_a_range_that_cannot_be_honoured_is_refused(tmp_path, shape, complaint):
    model = parse("g (float[b, n, 1] x) => (float[b, n, 2] y) { y = DFT<onesided = 0>(x) }", 17)
    command = ["compile", saved(model, tmp_path), "-o", tmp_path / "out", "--shape", shape]
    assert complaint in shohin(*command, status=2 if "empty" in complaint else 1)
    assert not list(tmp_path.glob("out/*"))
