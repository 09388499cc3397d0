"""Writes each job's data as a user would have it, in a folder "train" and a folder "test"."""

import csv
import os
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

from scripts.make_demo import DEBIAN, SHOES, read

FORTUNES = Path("/usr/share/games/fortunes")
TOPICS = ("computers", "food", "law", "sports")
WORDS = ("alarm", "kitchen", "window", "zero")  # The keyword model knows none of them.
ACCENTS = ("en-us", "en-gb", "en-gb-scotland", "en-029", "en-gb-x-rp")
SPEAKERS = {"train": ("m1", "m2", "m3", "f1", "f2", "m4"), "test": ("m5", "m6", "m7", "f3", "f4")}
THINGS = {"trousers": (0, 0, 255), "bag": (0, 255, 0), "ankle boot": (255, 0, 0)}
SCENE = 64


def _fashion(part):
    folder = Path(os.environ.get("FASHION_MNIST", DEBIAN))
    return read(folder, {"train": "train", "test": "t10k"}[part])


def photos(folder):
    for part, count in (("train", 100), ("test", 300)):
        pixels, names = _fashion(part)
        for name in SHOES:
            (folder / part / name).mkdir(parents=True)
            for index in np.flatnonzero(names == name)[:count]:
                Image.fromarray(pixels[index]).save(folder / part / name / f"{index}.png")


def sentences(folder):
    """Short sayings, labelled by the file of fortunes that they come from."""
    rows = []
    for topic in TOPICS:
        sayings = (" ".join(each.split()) for each in (FORTUNES / topic).read_text().split("\n%\n"))
        rows += [(saying, topic) for saying in sayings if 5 < len(saying.split()) < 40][:130]
    for part, chosen in (("train", rows[::2]), ("test", rows[1::2])):
        with (folder / f"{part}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *chosen])


def sounds(folder):
    """Synthetic speech at 22,050 Hz, of several lengths, with other speakers for the test."""
    random = np.random.default_rng(0)
    for part, word in product(SPEAKERS, WORDS):
        (folder / part / word).mkdir(parents=True)
        for number, (accent, speaker, _) in enumerate(product(ACCENTS, SPEAKERS[part], range(3))):
            path = folder / part / word / f"{number}.wav"
            manner = ["-s", str(random.integers(130, 200)), "-p", str(random.integers(30, 70))]
            voice = f"{accent}+{speaker}"
            subprocess.run(["espeak-ng", "-v", voice, *manner, "-w", path, word], check=True)
            speech, rate = soundfile.read(path)
            clip = np.pad(speech, (random.integers(rate // 4), rate))[
                : random.integers(0.9 * rate, rate)
            ]
            soundfile.write(path, 0.5 * clip + random.normal(0, 0.003, len(clip)), rate)


def scenes(folder):
    """Two things on a noisy ground in each image, with masks in colour."""
    random = np.random.default_rng(0)
    for part, count in (("train", 300), ("test", 200)):
        pixels, names = _fashion(part)
        chosen = np.flatnonzero(np.isin(names, list(THINGS)))
        for kind in ("images", "masks"):
            (folder / part / kind).mkdir(parents=True)
        for number in range(count):
            image = random.integers(0, 60, (SCENE, SCENE), np.uint8)
            mask = np.zeros((SCENE, SCENE, 3), np.uint8)
            for index in chosen[2 * number : 2 * number + 2]:
                top, left = random.integers(0, SCENE - 28, 2)
                place, solid = np.s_[top : top + 28, left : left + 28], pixels[index] > 30
                image[place][solid], mask[place][solid] = pixels[index][solid], THINGS[names[index]]
            Image.fromarray(image).save(folder / part / "images" / f"{number}.png")
            Image.fromarray(mask).save(folder / part / "masks" / f"{number}.png")
