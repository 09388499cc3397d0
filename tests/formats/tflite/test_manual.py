"""The manual's page on this format."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from shohin.formats.tflite import operators  # noqa: F401
from shohin.formats.tflite.registry import OPERATORS
from tests.deploy.exports import shohin as command
from tests.formats.tflite.building import LiteRT, Subgraph, Tensor, build, constant, fed, options
from tests.formats.tflite.cases import whole

PAGE = (Path(__file__).parents[3] / "docs" / "tflite.md").read_text()


def classifier():
    graph, image = Subgraph(), fed(whole(1, 4, 4, 3, dtype=np.int8), 1, -128)
    dense = [image, constant(whole(5, 48, dtype=np.int8), 1e-4)]
    logits = graph.add("FULLY_CONNECTED", dense, options("FullyConnected"), Tensor(np.int8, 0.1))
    scores = Tensor(np.int8, 1 / 256, -128, shape=(1, 5))
    graph.add("SOFTMAX", [logits], options("Softmax", beta=1), scores)
    return build(graph)


def test_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("classifier_int8.tflite").write_bytes(classifier())
    for colour in ("blue", "red"):
        Path("photos", colour).mkdir(parents=True)
        for path in (f"photos/{colour}/1.png", f"photos/{colour}/2.png", "photo.png"):
            Image.new("RGB", (9, 9), colour).save(path)
    blocks, names = dict(re.findall(r"^```(sh|python)\n(.*?)^```", PAGE, re.M | re.S)), {}
    for line in blocks["sh"].splitlines():
        command(*shlex.split(line)[1:])
    exec(blocks["python"], names)
    (raw,) = LiteRT(Path("tuned_int8.tflite").read_bytes())(np.zeros((1, 4, 4, 3), np.int8))
    assert raw.shape == (1, 2)
    np.testing.assert_allclose(names["scores"], (raw + 128.0) / 256, atol=1 / 256)


def test_every_operator_is_listed():
    assert {name.removeprefix("custom ").split()[0] for name in OPERATORS} <= set(
        re.findall(r"\w+", PAGE)
    )
