"""The example in docs/openvino.md."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

from tests.deploy.exports import shohin as command
from tests.formats.openvino.support import Net, in_openvino

PAGE = (Path(__file__).parents[3] / "docs" / "openvino.md").read_text()


def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    net, image = Net(), np.ones((1, 3, 8, 8), np.float32)
    means = net.layer("ReduceMean", 1, net.input(image), [2, 3])
    net.save(Path("net.xml"), net.layer("MatMul", 1, means, np.ones((3, 6), np.float32)))
    for name, colour in (("cat", "black"), ("dog", "white")):
        Path("photos", name).mkdir(parents=True)
        for path in (f"photos/{name}/0.png", "photo.png"):
            Image.new("RGB", (8, 8), colour).save(path)
    (block,) = re.findall(r"^```sh\n(.*?)^```", PAGE, re.M | re.S)
    *_, printed = (command(*shlex.split(line, comments=True)[1:]) for line in block.splitlines())
    (scores,) = in_openvino("tuned.xml", image)
    assert scores.shape == (1, 2)
    assert re.findall("cat|dog", printed)[0] == ["cat", "dog"][scores.argmax()]
