"""Runs the manual's examples, on small stand-ins for the files that they name."""

import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from tests import networks
from tests.deploy.exports import shohin as command
from tests.emulation import toolchain
from tests.support import assert_close

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NETWORK = """net (float[1, 3, 224, 224] input) => (float[1, 6] output) {
    features = Conv<strides = [16, 16]>(input, filters)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    output = Gemm<transB = 1>(flat, dense)
}"""


# Gives the C snippets of deployment.md what they take for granted.
C_PROGRAM = """
#include <stdio.h>
#include <string.h>
#include "out/model.h"
static _Alignas(64) char weights[MODEL_WEIGHTS_BYTES];
static float image[3 * 224 * 224], images[2][3 * 224 * 224], labels[2][10] = {{1}, {1}};
int main(void) {
    size_t weights_bytes = fread(weights, 1, sizeof weights, fopen("out/model.weights", "rb"));
    size_t samples = 2, image_bytes = sizeof image, label_bytes = sizeof labels[0];
    %s
    printf("%%d %%f %%f", status, scores[0], loss);
}
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shohin.runtime.memory.resident", lambda: 40 << 20)  # As in a new process.
    for name in ("resnet18.onnx", "net.onnx"):
        Path(name).write_bytes(networks.model_bytes(NETWORK, filters=(8, 3, 3, 3), dense=(6, 8)))
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 9, 9), "u1")):
        folder = Path("photos", ["cat", "dog"][number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / f"{number}.png", "photo.png"):
            Image.fromarray(pixels).save(path)


def examples(page, languages="sh|python"):
    blocks = re.findall(rf"^```({languages})\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    assert blocks
    return blocks


def run_examples(page):
    for language, text in examples(page):
        if language == "python":
            exec(text, {})
            continue
        for program, *arguments in (shlex.split(line, comments=True) for line in text.splitlines()):
            if program == "shohin":
                command(*arguments)
            elif shutil.which(program) or not program.endswith("-gcc"):
                subprocess.run([program, *arguments], check=True)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/fine-tuning.md",
        "docs/memory.md",
        "docs/precision.md",
        "docs/reference.md",
    ],
)
def test_examples_run(page, stand_ins):
    run_examples(page)
    assert Path("tuned.onnx").exists() == any("tuned.onnx" in text for _, text in examples(page))


def test_the_examples_of_deployment_run(stand_ins):
    compiler, _ = toolchain(platform.machine())
    images = np.random.default_rng(0).random((8, 3, 224, 224), np.float32)
    images[:1].tofile("input.bin")
    images.tofile("images.bin")
    np.eye(10, dtype=np.float32)[:8].tofile("labels.bin")
    run_examples("docs/deployment.md")
    (expected,) = onnxruntime.InferenceSession("tuned.onnx").run(None, {"input": images[:1]})
    assert_close(np.fromfile("output.bin", np.float32)[None], expected)

    snippets = "".join(text for _, text in examples("docs/deployment.md", "c"))
    Path("main.c").write_text(C_PROGRAM % snippets)
    subprocess.run([*compiler, "-Iout", "main.c", "out/model.o", "-o", "main"], check=True)
    status, _, loss = map(float, subprocess.check_output("./main").split())
    assert (status, loss) == (0, pytest.approx(np.log(10), rel=1e-5))  # Black images, no bias.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
        assert (page.parent / target).exists(), target
