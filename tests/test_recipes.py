"""Runs each recipe of the manual on small stand-ins, which must learn their jobs."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from PIL import Image

import shohin
from tests.data.support import tone, write_tokenizer
from tests.deploy.exports import shohin as command
from tests.formats.tflite import building
from tests.networks import model_bytes
from tests.training.support import blobs, write_model, write_photos

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text()
RECIPES = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", PAGE, re.M | re.S))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def follow(title):
    """What the recipe's commands print."""
    printed = ""
    for language, block in re.findall(r"^```(sh|python)\n(.*?)^```", RECIPES[title], re.M | re.S):
        if language == "python":
            exec(block, {})
        for line in block.replace("\\\n", "").splitlines() if language == "sh" else ():
            printed += command(*shlex.split(line)[1:])
    return printed


def save(name, text, scale=1, **shapes):
    model = onnx.load_from_string(model_bytes(text, **shapes))
    first = model.graph.initializer[0]  # Larger features let a new head learn in few steps.
    first.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(first) * scale, first.name)
    )
    onnx.save(model, name)


def in_onnx_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=True)})


def photos():
    write_photos(Path("photos"), 20)
    Image.new("RGB", (30, 20), (210, 30, 30)).save("photo.png")
    body = "f = Conv(x, w)  r = Relu(f)"
    save(
        "backbone.onnx",
        f"g (float[n,3,8,8] x) => (float[n,32,8,8] r) {{{body}}}",
        9,
        w=(32, 3, 1, 1),
    )
    body += " p = GlobalAveragePool(r)  v = Flatten(p)  y = Gemm<transB=1>(v, d, b)"
    shapes = {"w": (32, 3, 1, 1), "d": (10, 32), "b": (10,)}
    save("resnet18.onnx", f"g (float[1,3,8,8] x) => (float[1,10] y) {{{body}}}", 9, **shapes)


def test_every_recipe_is_run():
    assert set(re.findall(r'follow\("(.*?)"\)', Path(__file__).read_text())) >= set(RECIPES)


def test_photos_and_a_new_class():
    photos()
    printed = follow("Photos")
    assert "validating on 12" in printed
    assert "Validation recall: blue 100.0%, green 100.0%, red 100.0%" in printed
    assert "photo.png: red (" in printed
    write_photos(Path("more-photos"), 10)
    Path("more-photos/amber").mkdir()
    for name in [*(f"more-photos/amber/{n}.png" for n in range(90)), "new-photo.png"]:
        Image.new("RGB", (9, 9), (250, 250, 250)).save(name)
    assert "new-photo.png: amber (" in follow("A new class later")
    assert "Classes     blue, green, red, amber" in command("inspect", "retuned.onnx")
    assert "red (" in command("run", "retuned.onnx", "photo.png")


def test_a_backbone():
    photos()
    assert "photo.png: red (" in follow("A backbone")


def test_an_int8_model():
    photos()
    shohin.quantize("resnet18.onnx", "photos", "resnet18-int8.onnx")
    assert "photo.png: red (" in follow("An int8 model")
    kinds = {
        each.data_type for each in onnx.load("tuned-int8.onnx").graph.initializer if each.dims[1:]
    }
    assert kinds == {onnx.TensorProto.INT8}
    red = np.broadcast_to(np.float32([210, 30, 30])[:, None, None] / 255, (1, 3, 8, 8))
    assert in_onnx_runtime("tuned-int8.onnx", red)[0].argmax() == 2


def test_an_update():
    photos()
    assert "photo.png: red (" in follow("Shipping an update")


def test_text():
    requests = [
        "turn on the lights,light",
        "dim lamps,light",
        "play songs,music",
        "next song,music",
    ]
    names = ["call Ann now,O PER O", "Bobs left,PER O", "now call Bobs,O O PER"]
    Path("requests.csv").write_text("\n".join(["text,label", *requests * 40]))
    Path("names.csv").write_text("\n".join(["text,tags", *names * 50]))
    library = write_tokenizer("tokenizer.json", [line.split(",")[0] for line in requests + names])
    text = """g (int64[n,t] input_ids, int64[n,t] attention_mask) => (float[n,t,32] hidden) {
        words = Gather(table, input_ids)
        hidden = Tanh(words)
    }"""
    save("minilm.onnx", text, 9, table=(24, 32))
    printed = follow("Text")
    assert "turn on the lights: light (" in printed
    assert "call Ann now: call/O Ann/PER now/O" in printed
    ids = np.array([library.encode("play songs").ids])
    (expected,) = in_onnx_runtime("intents.onnx", ids, ids**0)
    record = json.loads(command("run", "intents.onnx", "--text", "play songs", "--json"))
    np.testing.assert_allclose(*record["outputs"].values(), expected, atol=1e-5)
    assert "requests.csv, line 4: music (" in command("run", "intents.onnx", "requests.csv")


def test_sound(random):
    for word, hertz in (("high", 2000), ("low", 300)):
        Path("words", word).mkdir(parents=True)
        for number in range(12):
            rate, suffix = ((8000, "wav"), (22050, "flac"))[number % 2]
            clip = tone(hertz + 9 * number, 0.9 + number / 30, rate)
            soundfile.write(f"words/{word}/{number}.{suffix}", clip, rate)
    soundfile.write("word.wav", tone(320, 1.5, 44100), 44100)
    weights = building.constant(random.normal(size=(12, 490)).astype("f4") / 99)
    inputs = [building.fed(np.zeros((1, 49, 10, 1), "f4")), weights]
    outputs = [building.Tensor(np.dtype("f4"), shape=(1, 12))]
    graph = building.single("FULLY_CONNECTED", inputs, outputs=outputs)
    Path("keywords.tflite").write_bytes(building.build(graph))
    printed = follow("Sound")
    assert "taken as 0.99 s at 16000 Hz, as 10 MFCC every 20 ms" in printed
    assert "word.wav: low (" in printed


def test_segmentation(random):
    colours = np.array([[0, 0, 0], [0, 0, 255], [255, 0, 0]], np.uint8)
    for kind in ("images", "masks"):
        Path("scenes", kind).mkdir(parents=True)
    for number in range(160):
        classes = random.integers(0, 3, (2, 2)).repeat(8, 0).repeat(8, 1)
        Image.fromarray(colours[classes]).save(f"scenes/masks/{number}.png")
        for name in (f"scenes/images/{number}.bmp", "scene.png"):
            Image.fromarray(255 * np.eye(3, dtype=np.uint8)[classes]).save(name)
    text = """g (float[1,3,16,16] x) => (float[1,5,16,16] y) {
        f = Conv(x, w)  r = Relu(f)  y = Conv(r, d, b)
    }"""
    save("segmenter.onnx", text, 6, w=(32, 3, 1, 1), d=(5, 32, 1, 1), b=(5,))
    printed = follow("Segmentation")
    assert "Validation IoU: #000000 100.0%, #0000ff 100.0%, #ff0000 100.0%" in printed
    assert (np.asarray(Image.open("mask.png").convert("RGB")) == colours[classes]).all()


def test_a_recogniser(random):
    Path("lines").mkdir()
    rows = []
    for number in range(200):
        letters = random.integers(1, 4, random.integers(1, 4))
        columns = np.zeros(
            7, int
        )  # Each letter lights a row of its own, and a gap lights the first.
        columns[1 : 2 * len(letters) : 2] = letters
        for name in (f"lines/{number}.png", "line.png"):
            Image.fromarray(255 * np.eye(4, dtype=np.uint8)[:, columns]).save(name)
        rows.append((f"lines/{number}.png", "".join(" 07A"[each] for each in letters)))
    Path("lines.csv").write_text("\n".join(map(",".join, [("file", "text"), *rows])))
    text = """g (float[n,1,4,7] x) => (float[n,7,9] y) {
        f = Conv(x, w)  shape = Constant<value_ints = [0, 32, 7]>()  s = Reshape(f, shape)
        t = Transpose<perm = [0, 2, 1]>(s)  m = MatMul(t, d)  y = Add(m, b)
    }"""
    save("recogniser.onnx", text, 4, w=(32, 1, 4, 1), d=(32, 9), b=(9,))
    assert follow("A recogniser").endswith(f"line.png: {rows[-1][1]}\n")


def test_an_anomaly_detector(random):
    normal = np.outer(random.normal(size=400), [1, 2, -1, 0.5])
    np.savetxt("normal.csv", normal, delimiter=",", header="a,b,c,d")
    np.savetxt("today.csv", today := np.array([normal[0], [1, -2, 1, 2]]), delimiter=",")
    text = "g (float[n,4] x) => (float[n,4] y) {h = MatMul(x, w) y = MatMul(h, v)}"
    save("autoencoder.onnx", text, w=(4, 1), v=(1, 4))
    errors = list(
        map(float, re.findall(r"reconstruction error (\S+)", follow("An anomaly detector")))
    )
    (rebuilt,) = in_onnx_runtime("detector.onnx", today.astype("f4"))
    np.testing.assert_allclose(errors, ((rebuilt - today) ** 2).mean(1), rtol=1e-2, atol=1e-6)
    assert errors[1] > 20 * errors[0]


def test_several_outputs_and_a_live_device():
    x, y = blobs(60)
    np.savez("objects.npz", x=x, kind=y, box=x[:, :2])
    text = """g (float[n,4] x) => (float[n,2] box, float[n,3] kind) {
        box = MatMul(x, v)
        kind = MatMul(x, w)
    }"""
    save("locator.onnx", text, w=(4, 3), v=(4, 2))
    first, _, last = map(float, re.findall(r"loss ([\d.]+)", follow("Several outputs")))
    assert last < first
    before, after = (in_onnx_runtime(name, x) for name in ("locator.onnx", "located.onnx"))
    assert all((old != new).any() for old, new in zip(before, after, strict=True))
    assert re.search(
        r"kind: class \d.*box: float32", command("run", "located.onnx", "objects.npz"), re.S
    )

    write_model("classifier.onnx")
    follow("A live device")
    states = (shohin.Trainer("classifier.onnx", train="head", state=s) for s in ("live", None))
    learnt, untrained = (trainer.weights()["head.weight"] for trainer in states)
    assert (learnt != untrained).any()


def test_ones_own_loss(capsys, random):
    x = random.normal(size=(32, 1, 8, 8)).astype("f4")
    np.savez("depths.npz", x=x, y=2 * x)
    save(
        "depth.onnx",
        "g (float[n,1,8,8] x) => (float[n,1,8,8] depth) {depth = Conv(x, w)}",
        w=(1, 1, 1, 1),
    )
    follow("Your own loss")
    first, last = map(float, re.findall(r"[\d.]+", capsys.readouterr().out))
    assert (
        last
        < first
        == pytest.approx(np.abs(in_onnx_runtime("depth.onnx", x)[0] - 2 * x).mean(), 1e-3)
    )
    Path("mine.py").write_text(
        re.search(r"import.*?\n\n(?=trainer)", RECIPES["Your own loss"], re.S)[0]
    )
    command(
        "fit", "depth.onnx", "depths.npz", "-o", "same.onnx", "--loss", "mine.py:absolute_error"
    )
    assert onnx.load("same.onnx").graph == onnx.load("deeper.onnx").graph
