"""Segmentation: a folder of images beside a folder of masks, matched by name."""

from __future__ import annotations

import logging
import os
import pickle
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.data import images
from shohin.data.disk import Spool, sorted_on_disk
from shohin.data.folders import files_below
from shohin.data.records import Named, Records
from shohin.errors import InputError
from shohin.specs import Array

if TYPE_CHECKING:
    from PIL.Image import Image

_log = logging.getLogger("shohin")
_MASK_ENDING = re.compile(r"[-_. ](mask|label|seg|segmentation|gt|annotation)s?$")
_MOST_COLOURS = 256
_LEVEL_GAP = 10  # Grey levels that were chosen for the eye lie at least this far apart.
_VOID = 255  # Pascal VOC and Cityscapes mark unlabelled pixels so.

# A pixel's key holds its grey level, or else _COLOUR and its red, green and blue. Above those bits,
# a palette image has the pixel's index plus one.
_COLOUR, _INDEX_SHIFT = 1 << 24, 32
_SHADE = (1 << _INDEX_SHIFT) - 1


@dataclass(frozen=True)
class MaskSettings:
    size: tuple[int, int] | None = None  # The height and width at which masks are kept.
    classes: int | None = None  # How many the model has. None where its outputs are not classes.
    ignore: int = -100
    reading: str | None = None  # That of the training masks, which later ones must share.
    check_room: Callable[[Path, int], None] | None = None  # Told what decoding will take.


class MaskRecords(Records):
    """Masks are read once and kept small on disk, since what a value means depends on them all.

    `reading` is what the values are: "numbers" or "indices" of classes, "colours" that name them,
    "binary" for dark and light, or "quantities" such as depths.
    """

    def __init__(self, pictures: Path, masks: Path, settings: MaskSettings) -> None:
        self.name, self._settings = str(pictures.parent), settings
        self._paths, self._masks = Spool(), Spool()
        self._indices_differ = False  # Whether a palette has two indices of one colour.
        pixels: Counter[int] = Counter()
        for picture, mask in _pairs(pictures.absolute(), masks.absolute()):
            self._paths.append(os.fsencode(picture))
            keys, choices = self._decode(Path(picture), Path(mask))
            self._masks.append(zlib.compress(pickle.dumps((keys, choices)), 1))
            if keys.dtype.kind != "f" and len(pixels) <= _MOST_COLOURS:
                counts = np.bincount(choices.ravel()).tolist()
                pixels.update(dict(zip(keys.tolist(), counts, strict=True)))
                self._indices_differ |= len(set((keys & _SHADE).tolist())) < len(keys)
        self.reading = settings.reading or self._judge(pixels, masks)
        self._void: int | None = None
        self._check(pixels, masks)

    def __len__(self) -> int:
        return len(self._paths)

    def read(self, index: int) -> tuple[list[Any], Any]:
        return [Path(self.place(index))], self.label(index)

    def place(self, index: int) -> str:
        return os.fsdecode(self._paths[index])

    def label(self, index: int) -> Named:
        keys, choices = pickle.loads(zlib.decompress(self._masks[index]))  # This process wrote it.
        if self.reading != "colours":
            return Named(self._numbers(keys)[choices])
        counted = keys & _SHADE != self._settings.ignore
        names = list(map(_colour_name, (keys[counted] & _SHADE).tolist()))
        return Named(np.where(counted, counted.cumsum() - 1, -1)[choices], names)

    def _numbers(self, keys: Array) -> Array:
        if keys.dtype.kind == "f":
            return keys
        numbers: Array = (keys >> _INDEX_SHIFT) - 1 if self.reading == "indices" else keys & _SHADE
        if self.reading == "binary":
            return (numbers >= 128).astype(np.int64)
        if self.reading == "quantities":
            return numbers.astype(np.float32)
        return np.where(numbers == self._void, self._settings.ignore, numbers)

    def _decode(self, picture: Path, mask: Path) -> tuple[Array, Array]:
        """The keys that the mask has, and each pixel's position among them."""
        from PIL import Image

        with images.opened(picture, None) as (image, _):
            width, height = images.upright_size(image)
        with images.opened(mask, None) as (image, needed):
            if self._settings.check_room is not None:
                self._settings.check_room(mask, needed)
            lossy = image.format == "JPEG"
            image = images.upright(image)
            if width != height and image.size == (height, width):
                raise InputError(
                    f"{mask} is {height} x {width}, but {picture} is {width} x {height} once it is "
                    "upright; turn one of them"
                )
            if self._settings.size is not None:
                image = image.resize(self._settings.size[::-1], Image.Resampling.NEAREST)
            pixels = _keys(image.convert("L") if lossy else image)
        # Masks are mostly long runs of one value, so only where a run starts need be sorted.
        flat = pixels.ravel()
        starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        keys, runs = np.unique(flat[starts], return_inverse=True)
        runs = runs.astype(np.min_scalar_type(len(keys)))
        keys = keys if keys.dtype.kind == "f" else keys.astype(np.int64)
        return keys, runs.repeat(np.diff(starts, append=flat.size)).reshape(pixels.shape)

    def _judge(self, pixels: Counter[int], folder: Path) -> str:
        classes = self._settings.classes
        if not pixels:
            return "quantities"
        shades = Counter[int]()
        for key, count in pixels.items():
            shades[key & _SHADE] += count
        coloured = max(shades) >= _COLOUR
        # Editors that shrink a palette number its colours afresh in each file.
        one_palette = len({key >> _INDEX_SHIFT for key in pixels}) == len(pixels)
        if (
            min(pixels) > _SHADE
            and one_palette
            and (self._indices_differ or (coloured and len(shades) == len(pixels)))
        ):
            return "indices"
        if coloured:
            return "colours"
        levels = sorted(shades.keys() - {self._settings.ignore})
        if set(levels) <= {0, 255} or levels == [0, 65535]:
            return "binary" if self._settings.ignore != 255 else "numbers"
        between = sum(count for level, count in shades.items() if 32 <= level < 224)
        blurred = any(224 <= level < 255 for level in levels) and len(levels) > 8
        if (
            blurred
            and levels[-1] <= 255
            and between < 0.15 * shades.total()
            and (classes or 0) < 224
        ):
            _log.warning("the masks in %s have soft edges; taking 128 and above as class 1", folder)
            return "binary"
        if classes is None:
            return "numbers" if len(levels) <= 64 and levels[-1] <= 255 else "quantities"
        apart = all(high - low >= _LEVEL_GAP for low, high in pairwise(levels))
        fit = all(level < classes or level == _VOID for level in levels)
        return "colours" if apart and not fit else "numbers"

    def _check(self, pixels: Counter[int], folder: Path) -> None:
        """Name the classes or find the void, and refuse what cannot be trained on."""
        settings = self._settings
        shades = {key & _SHADE for key in pixels} - {settings.ignore}
        if self.reading == "colours":
            if len(shades) > _MOST_COLOURS // 4:
                raise InputError(
                    f"the masks in {folder} have over {_MOST_COLOURS // 4} colours; "
                    "save them as PNG, with no smoothing at the edges"
                )
            self.class_names = tuple(sorted(map(_colour_name, shades)))
            return
        indexed = self.reading == "indices"
        if min(pixels, default=0) <= _SHADE if indexed else max(shades, default=0) >= _COLOUR:
            raise InputError(f"the masks in {folder} are not saved as the training masks are")
        numbers = set(self._numbers(np.array(list(pixels), np.int64)).tolist())
        if pixels and settings.reading is None and numbers <= {0, settings.ignore}:
            raise InputError(f"the masks in {folder} mark nothing: every counted pixel is 0")
        numbered = self.reading in ("numbers", "indices") and 0 < (settings.classes or 0) <= _VOID
        if numbered and _VOID in numbers and settings.ignore != _VOID:
            _log.warning(
                "leaving the pixels of 255 in %s out of the loss, as ignore_label=255 would", folder
            )
            self._void = _VOID


def mask_image(classes: Array, names: Sequence[str] | None) -> Image:
    """Class numbers with a palette, which has the training masks' colours if they had any."""
    from PIL import Image

    image = Image.fromarray(classes.astype(np.uint8 if classes.max() < 256 else np.uint16))
    colours = [name[1:] for name in names or () if re.fullmatch("#[0-9a-f]{6}", name)]
    if image.mode == "L":
        # Otherwise 0 is black, 1 is white, and the others are colours that are easy to tell apart.
        spread = np.arange(-2, 254)[:, None] * [97, 57, 151] + [230, 60, 30]
        spread[:2] = [[0], [255]]
        image.putpalette(bytes.fromhex("".join(colours)) or spread.astype(np.uint8).tobytes())
    return image


def _keys(image: Image) -> Array:
    if image.mode == "P":
        palette = np.zeros(768, np.uint8)
        given = image.getpalette() or []
        palette[: len(given)] = given
        keys = _shades(palette.reshape(256, 3)) + (np.arange(1, 257) << _INDEX_SHIFT)
        found: Array = keys[np.asarray(image)]
        return found
    if image.mode == "F":
        return np.asarray(image)
    if image.mode == "L" or image.mode.startswith("I"):
        return np.asarray(image).astype(np.int32).clip(0, _COLOUR - 1)
    pixels = np.asarray(image.convert("RGBA"))
    return np.where(pixels[..., 3] < 128, 0, _shades(pixels))  # Unpainted pixels are background.


def _shades(colours: Array) -> Array:
    red, green, blue = (colours[..., channel].astype(np.int32) for channel in range(3))
    return np.where((red == green) & (red == blue), red, _COLOUR | red << 16 | green << 8 | blue)


def _colour_name(shade: int) -> str:
    if shade < 256:
        shade *= 0x010101
    elif shade < _COLOUR:
        return f"grey {shade:05}"
    return f"#{shade & 0xFFFFFF:06x}"


def _pairs(pictures: Path, masks: Path) -> Iterator[tuple[str, str]]:
    """Each image with its mask, by walking both folders in the order of their names."""
    remaining, spare, count = _by_stem(masks), "", 0
    stem, mask = next(remaining, (None, ""))
    for wanted, picture in _by_stem(pictures):
        while stem is not None and stem < wanted:
            spare = spare or mask
            stem, mask = next(remaining, (None, ""))
        if stem != wanted:
            raise InputError(f"{picture} has no mask of the same name in {masks}")
        yield picture, mask
        count += 1
        stem, mask = next(remaining, (None, ""))
    if not count:
        raise InputError(f"{pictures} holds no images")
    if spare or mask:
        _log.warning("left out masks that have no image, such as %s", spare or mask)


def _by_stem(folder: Path) -> Iterator[tuple[bytes, str]]:
    def entry(path: str) -> bytes:
        stem = os.path.splitext(os.path.relpath(path, folder))[0].lower()
        stem = os.path.splitext(stem)[0] if images.is_image_name(stem) else stem  # 1.jpg.png
        stem = _MASK_ENDING.sub("", unicodedata.normalize("NFC", stem))
        return os.fsencode(f"{stem}\0{path}")

    last = (b"", "")
    for line in sorted_on_disk(map(entry, filter(images.is_image_name, files_below(folder)))):
        stem, _, path = line.partition(b"\0")
        if stem == last[0]:
            raise InputError(f"{last[1]} and {os.fsdecode(path)} have the same name; keep one")
        last = stem, os.fsdecode(path)
        yield last
