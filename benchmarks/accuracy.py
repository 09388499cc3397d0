"""Fine-tunes ResNet-18 on 300 images of shoes: `python -m benchmarks.accuracy [FIT OPTIONS...]`.

It runs the commands as a user would, and scores the exported file on unseen images. Fashion-MNIST
comes from Debian's dataset-fashion-mnist, or from the folder that FASHION_MNIST names.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.models import onnx_path
from scripts.make_demo import DEBIAN, SHOES, read

PER_CLASS = {"train": 100, "t10k": 300}


def write_photos(folder, part):
    pixels, names = read(Path(os.environ.get("FASHION_MNIST", DEBIAN)), part)
    for name in SHOES:
        (folder / name).mkdir(parents=True)
        for index in np.flatnonzero(names == name)[: PER_CLASS[part]]:
            Image.fromarray(pixels[index]).save(folder / name / f"{index}.png")
    return folder


def shohin(*arguments):
    command = [sys.executable, "-m", "shohin.cli", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(options):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos, tuned = write_photos(folder / "photos", "train"), folder / "tuned.onnx"
        settings = ["--normalize", "imagenet", "--epochs", "3", *options]
        print(shohin("fit", onnx_path("resnet18"), photos, "-o", tuned, *settings), end="")
        unseen = sorted(write_photos(folder / "unseen", "t10k").glob("*/*.png"))
        answers = map(json.loads, shohin("run", tuned, *unseen, "--json").splitlines())
        right = sum(a["classes"][0][0]["name"] == Path(a["input"]).parent.name for a in answers)
    print(f"Accuracy on {len(unseen)} unseen images: {right / len(unseen):.1%}")


if __name__ == "__main__":
    main(sys.argv[1:])
