"""The example and the table of layers in docs/nntrainer.md."""

import re
import shlex
from pathlib import Path

import numpy as np

import shohin
import shohin.formats.nntrainer.layers
from shohin.formats.nntrainer.registry import LAYER_TYPES
from tests.deploy.exports import shohin as command
from tests.formats.nntrainer.support import normal, only

PAGE = (Path(__file__).parents[3] / "docs" / "nntrainer.md").read_text()


def test_the_example_learns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = dict(re.findall(r"^```(\w+)\n(.*?)^```", PAGE, re.M | re.S))
    Path("model.ini").write_text(blocks["ini"])
    labels = np.arange(240) % 3
    x = normal(240, 4) / 4 + 3 * np.eye(4)[labels]
    for name in ("train.dat", "samples.dat"):
        np.hstack([x, np.eye(3)[labels]]).astype("<f4").tofile(name)
    for line in blocks["sh"].splitlines():
        command(*shlex.split(line, comments=True)[1:])
    scores = only(shohin.load("tuned.ini").run(np.float32(x).reshape(-1, 1, 1, 4)))
    assert scores.argmax(-1).ravel().tolist() == labels.tolist()


def test_every_layer_type_is_listed():
    assert set(LAYER_TYPES) <= set(re.findall(r"`(\w+)`", PAGE))
