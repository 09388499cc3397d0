"""What people call their arrays and folders: x_train.npy, train-labels-idx1-ubyte, val/."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shohin.data.folders import entries, subfolders
from shohin.errors import InputError

INPUT_WORDS = ("x", "images", "image", "inputs", "input", "features", "data", "arr_0")
LABEL_WORDS = ("y", "labels", "label", "targets", "target", "arr_1")
TRAINING_WORDS = ("train", "training")
VALIDATION_WORDS = ("val", "valid", "validation")
_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "photos", "pictures", "jpegimages")
_MASK_FOLDERS = (
    "masks",
    "mask",
    "segmentationclass",
    "segmentations",
    "annotations",
    "labels",
    "gt",
)
_TEST_WORDS = ("test", "testing", "pred")
_PART_WORDS = (*TRAINING_WORDS, *VALIDATION_WORDS, *_TEST_WORDS)
_ARRAY_NAME = re.compile(r".*(\.npy|idx\d-\w+(\.gz)?)", re.IGNORECASE)

_log = logging.getLogger("shohin")


def find(arrays: Mapping[str, Any], words: Sequence[str], part: str) -> Any:
    """The array called by one of these words, with `part` before or after it, or None."""
    names = {_key(str(name)): name for name in arrays}
    keys = (_key(key) for word in words for key in (f"{word}_{part}", f"{part}_{word}"))
    return next((arrays[names[key]] for key in keys if key in names), None)


def is_for_training(name: str) -> bool:
    """Whether an array is named as labels or as validation data."""
    return _key(name) in LABEL_WORDS or _has_word(name, VALIDATION_WORDS)


def array_files(folder: Path) -> dict[str, Path]:
    names = sorted(entry.name for entry in entries(folder) if _ARRAY_NAME.fullmatch(entry.name))
    return {name: folder / name for name in names}


def labels_beside(path: Path, needed: bool = True) -> Path | None:
    """The file named like this one but for labels: y_train.npy beside x_train.npy."""
    key = _key(path.name)
    wanted = [
        re.sub(rf"(?<![a-z]){word}(?![a-z])", label, key)
        for label in LABEL_WORDS
        for word in INPUT_WORDS
    ]
    by_key = {_key(name): file for name, file in array_files(path.parent).items()}
    for name in [*wanted, f"{key}_labels"]:
        if name != key and name in by_key:
            return by_key[name]
    if not needed:
        return None
    raise InputError(
        f"found no labels beside {path}: name the files alike, as in x.npy and y.npy, "
        "or give both (--labels FILE, or a pair of paths)"
    )


def split_folders(folder: Path) -> tuple[Path, Path | None] | None:
    """The training and the validation folder, or None if the subfolders are classes."""
    inside = subfolders(folder)

    def called(words: Sequence[str]) -> list[Path]:
        return [path for name, path in inside.items() if name.lower() in words]

    def mentioning(words: Sequence[str]) -> list[Path]:
        return [path for name, path in inside.items() if _has_word(name, words)]

    training, held = called(TRAINING_WORDS), called(VALIDATION_WORDS)
    # seg_train beside seg_test is a part, but toy_train beside toy_car or steam_train is a class.
    only_parts = (
        len(mentioning(_PART_WORDS)) == len(inside) and len(mentioning(TRAINING_WORDS)) == 1
    )
    if only_parts and not training:
        training, held = mentioning(TRAINING_WORDS), mentioning(VALIDATION_WORDS)
    if not training:
        return None
    # A class may be called "train" too, but then it holds images, not folders or arrays.
    if not only_parts and not subfolders(training[0]) and not array_files(training[0]):
        return None
    expected = [training[0], *held[:1], *mentioning(_TEST_WORDS)]
    if spare := [name for name, path in inside.items() if path not in expected]:
        _log.warning("taking %s as the data, and leaving out %s", training[0], ", ".join(spare))
    return training[0], held[0] if held else None


def mask_folders(folder: Path) -> list[tuple[Path, Path]]:
    """The images with their masks, and then any others for validation. Empty if there are none.

    The parts may be named as in train_images and val_masks, or as in images/train and masks/val.
    """
    inside = {_key(name): path for name, path in subfolders(folder).items()}

    def pair(parts: Sequence[str]) -> list[tuple[Path, Path]]:
        found = (
            (find(inside, _IMAGE_FOLDERS, part), find(inside, _MASK_FOLDERS, part))
            for part in parts
        )
        return [(images, masks) for images, masks in found if images and masks][:1]

    pairs = pair(("", *TRAINING_WORDS))
    if not pairs:
        return []
    ((images, masks),) = pairs
    below = {name.lower(): name for name in subfolders(images)}
    names = [below[word] for word in (*TRAINING_WORDS, *VALIDATION_WORDS) if word in below]
    if names and names[0].lower() in TRAINING_WORDS:
        return [(images / name, masks / name) for name in names[:2]]
    return pairs + pair(VALIDATION_WORDS)


def others(arrays: Mapping[str, Any], taken: Sequence[Any], part: str) -> dict[str, Any]:
    """The remaining arrays of this part, under their names without it."""
    found = {}
    for name, array in arrays.items():
        stem = str(name).removesuffix(".npy")
        if not any(array is each for each in taken):
            key = re.sub(rf"^{part}[-_]|[-_]{part}$", "", stem) if part else stem
            if key != stem if part else not _has_word(stem, _PART_WORDS):
                found[key] = array
    return found


def _has_word(name: str, words: Sequence[str]) -> bool:
    return any(word in words for word in re.findall("[a-z]+", name.lower()))


def _key(name: str) -> str:
    name = re.sub(r"\.npy$|[-.]idx\d-\w+(\.gz)?$", "", name.lower())
    return name.replace("-", "_").strip("_")
