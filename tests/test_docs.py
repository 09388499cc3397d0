"""Runs the manual's examples, on small stand-ins for the files that they name."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests import networks
from tests.deploy.exports import shohin as command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NETWORK = """net (float[1, 3, 224, 224] input) => (float[1, 6] output) {
    features = Conv<strides = [16, 16]>(input, filters)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    output = Gemm<transB = 1>(flat, dense)
}"""


@pytest.mark.parametrize(
    "page", ["README.md", "docs/fine-tuning.md", "docs/memory.md", "docs/reference.md"]
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shohin.runtime.memory.resident", lambda: 40 << 20)  # As in a new process.
    model = networks.model_bytes(NETWORK, filters=(8, 3, 3, 3), dense=(6, 8))
    Path("resnet18.onnx").write_bytes(model)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 9, 9), "u1")):
        folder = Path("photos", ["cat", "dog"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / f"{number}.png", "photo.png"):
            Image.fromarray(pixels).save(path)
    blocks = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    for language, text in blocks:
        if language == "python":
            exec(text, {})
        else:
            for line in text.splitlines():
                command(*shlex.split(line, comments=True)[1:])
    assert Path("tuned.onnx").exists() == any("tuned.onnx" in text for _, text in blocks)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
