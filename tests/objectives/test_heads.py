"""New heads and new classes, judged in each format's own runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import shohin
from tests.objectives.runtimes import run_elsewhere, saved_as_ir
from tests.objectives.support import classes, model_of, normal
from tests.support import shared_path

BACKBONE = model_of(
    "(float[N,3,6,6] x) => (float[N,8,4,4] e) { c = Conv(x, w) e = Relu(c) }", w=normal(8, 3, 3, 3)
)
ENCODER = model_of(
    """(int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,6] e, float[N,T,2] other) {
        g = Gather(table, ids) a = MatMul(g, w) e = Tanh(a) other = MatMul(e, u) }""",
    table=normal(9, 6),
    w=normal(6, 6),
    u=normal(6, 2),
)
PICTURES = normal(6, 3, 6, 6)
TEXTS = {"ids": classes(9, 6, 5), "attention_mask": 1 * (np.arange(5) < np.c_[[5, 1, 3, 2, 4, 5]])}


def saved(model, suffix, folder):
    (folder / "net.onnx").write_bytes(model)
    return saved_as_ir(folder / "net.onnx") if suffix == ".xml" else folder / "net.onnx"


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("job", ["pixels", "tokens", "tags"])
def test_a_new_head_pools_what_counts(job, suffix, tmp_path):
    x = {"x": PICTURES} if job == "pixels" else TEXTS
    y = classes(3, 6, 5) if job == "tags" else np.arange(6) % 3
    path = saved(BACKBONE if job == "pixels" else ENCODER, suffix, tmp_path)
    trainer = shohin.Trainer(path, train="head", add_head=True)
    trainer.fit((x, y), epochs=1)
    trainer.export(tuned := tmp_path / f"tuned{suffix}")
    features, weights = run_elsewhere(path, x), trainer.weights()
    if job == "pixels":
        features = features.mean((2, 3))
    elif job == "tokens":
        mask = x["attention_mask"][..., None]
        features = (features * mask).sum(1) / mask.sum(1)
    matrix = weights["head.weight"] if suffix == ".onnx" else weights["head.weight"].T
    expected = features @ matrix + weights["head.bias"]
    np.testing.assert_allclose(run_elsewhere(tuned, x), expected, atol=1e-5)
    if suffix == ".onnx":
        onnx.checker.check_model(tuned, full_check=True)


def test_a_new_head_on_int8_tflite(tmp_path):
    path = shared_path("models/mlperf-tiny/ad01_int8.tflite")
    x = normal(8, *shohin.load(path).inputs[0].shape[1:])
    trainer = shohin.Trainer(path, train="head", add_head=True)
    trainer.fit((x, ["no", "yes"] * 4), epochs=1)
    trainer.export(tuned := tmp_path / "tuned.tflite")
    weights = trainer.weights()
    expected = run_elsewhere(path, x) @ weights["head.weight"].T + weights["head.bias"]
    np.testing.assert_allclose(run_elsewhere(tuned, x), expected, 1e-4, 1e-4)


def test_a_new_head_has_a_rate_of_its_own():
    trainer = shohin.Trainer(BACKBONE, classes=3, add_head=True)
    before = trainer.weights()
    trainer.step(PICTURES, np.arange(6) % 3)
    moved = {name: np.abs(each - before[name]).max() for name, each in trainer.weights().items()}
    assert moved == pytest.approx({"w": 5e-5, "head.weight": 1e-3, "head.bias": 1e-3}, 0.05)


def test_a_backbones_last_layer_is_replaced_only_if_asked():
    text = """(float[N,3,6,6] x) => (float[N,8] e) {
        c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) e = Flatten(p) }"""
    model, data = model_of(text, w=normal(8, 3, 3, 3)), (PICTURES, list("ababab"))
    with pytest.raises(shohin.InputError, match=r"Relu.*add_head=True.*classes=2"):
        shohin.Trainer(model).fit(data)
    trainer = shohin.Trainer(model, classes=2)
    trainer.fit(data, epochs=1)
    assert trainer.weights()["w"].shape == (2, 3, 3, 3)


@pytest.mark.parametrize(
    ("given", "options", "expected"),
    [
        ("abc", {}, "abc"),
        ("cd", {}, "cd"),
        ("ea", {"add_classes": True}, "bcdae"),
        ("d", {"add_classes": True}, "bcd"),
    ],
)
def test_known_classes_keep_their_rows(given, options, expected, tmp_path):
    weights = {"w": normal(5, 3), "b": normal(3)}
    model = model_of("(float[N,5] x) => (float[N,3] y) { y = Gemm(x, w, b) }", **weights)
    x, still = normal(6, 5), shohin.SGD(0)
    first = shohin.Trainer(model, optimizer=still)
    first.fit((x, list("bcdbcd")), epochs=1)
    first.export(tmp_path / "first.onnx")
    second = shohin.Trainer(tmp_path / "first.onnx", optimizer=still, **options)
    second.fit((x, list(given * 6)[:6]), epochs=1)
    second.export(tmp_path / "second.onnx")
    assert second.class_names == tuple(expected)
    (found,) = onnxruntime.InferenceSession(tmp_path / "second.onnx").run(None, {"x": x})
    old = dict(zip("bcd", (x @ weights["w"] + weights["b"]).T, strict=True))
    for name, column in zip(expected, found.T, strict=True):
        kept = [each for each in old if np.allclose(column, old[each], atol=1e-6)]
        assert kept == [name] * (name in old)


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
def test_a_last_transposed_convolution_takes_other_classes(suffix, tmp_path):
    text = """(float[N,3,6,6] x) => (float[N,3,12,12] y) {
        y = ConvTranspose <strides = [2, 2]> (x, w, b) }"""
    path = saved(model_of(text, w=normal(3, 3, 2, 2), b=normal(3)), suffix, tmp_path)
    trainer = shohin.Trainer(path, classes=5)
    trainer.step(PICTURES, classes(5, 6, 12, 12))
    trainer.export(tuned := tmp_path / f"tuned{suffix}")
    (expected,) = trainer.run(PICTURES).values()
    assert expected.shape == (6, 5, 12, 12)
    np.testing.assert_allclose(run_elsewhere(tuned, PICTURES), expected, atol=1e-5)
