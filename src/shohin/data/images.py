"""Decoding an image of any kind to 8-bit pixels of one size, in little memory."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from shohin.data.foreign import why_unreadable
from shohin.errors import InputError, ShohinError
from shohin.runtime.memory import libc
from shohin.specs import Array

if TYPE_CHECKING:
    from PIL.Image import Image

# HEIC and the like are listed so that such photos are reported as unreadable, not passed over.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".heic", ".heif", ".jxl"),
}
# The first five need only small plugins; Pillow loads all the others if it gets past them.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BITS_PER_SAMPLE, _PHOTOMETRIC, _ORIENTATION = 0x0102, 0x0106, 0x0112
_WHITE_IS_ZERO = 0
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def load_decoders() -> None:
    """Import what decoding needs, so that a memory plan made afterwards counts it."""
    from PIL import Image

    Image.preinit()


def release_memory() -> None:
    """Hand freed memory back: glibc keeps tens of megabytes after a large photo."""
    trim = getattr(libc, "malloc_trim", None)
    if trim is not None:
        trim(0)


def decode(
    path: Path,
    channels: int,
    size: tuple[int, int] | None,
    announce: Callable[[int], None] | None = None,
) -> Array:
    """The file's pixels as [height, width, channels], upright and resized to (height, width).

    `announce` is told how many bytes decoding will take, before it takes them.
    """
    with opened(path, size) as (image, needed):
        if announce is not None:
            announce(needed)
        return pixels(image, channels, size)


@contextmanager
def opened(path: Path, size: tuple[int, int] | None) -> Iterator[tuple[Image, int]]:
    """The image, not yet decoded, and the bytes that decoding it for this size will take."""
    from PIL import UnidentifiedImageError

    try:
        # Given a path, Pillow maps uncompressed files, and then garbles a rotated TIFF.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            yield _open(file, size)
        return
    except ShohinError:
        raise
    except (UnidentifiedImageError, KeyError):  # KeyError: this Pillow lacks the last format.
        problem = why_unreadable(path, f"it is none of {', '.join(_FORMATS)}")
    except Exception as error:  # Pillow's plugins raise many kinds of error for damaged files.
        problem = getattr(error, "strerror", None) or str(error)
    raise InputError(f"cannot read the image {path}: {problem}")


def pixels(image: Image, channels: int, size: tuple[int, int] | None) -> Array:
    from PIL import Image

    tags = getattr(image, "tag_v2", {})  # A TIFF's.
    image = upright(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image, tags)
    if image.has_transparency_data and channels != 4:
        # Transparent pixels hold arbitrary colours, so show them as a viewer does: on white.
        colours = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(colours, mask=colours)
    mode = _MODES[channels]
    if image.mode not in ("L", mode):  # Grey is widened after resizing, which is cheaper.
        image = image.convert(mode)
    if size is not None:
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
    if image.mode != mode:
        image = image.convert(mode)
    return np.asarray(image).reshape(image.height, image.width, channels)


def resized(array: Array, channels: int, size: tuple[int, int] | None) -> Array:
    """8-bit pixels of [height, width, 1, 3 or 4], brought to these channels and this size."""
    if array.shape[2] == channels and size in (None, array.shape[:2]):
        return array
    from PIL import Image

    return pixels(Image.fromarray(array[..., 0] if array.shape[2] == 1 else array), channels, size)


def _open(file: IO[bytes], size: tuple[int, int] | None) -> tuple[Image, int]:
    from PIL import Image, JpegImagePlugin

    if file.read(2) in (b"II", b"MM"):
        _add_tiff_layouts()
    file.seek(0)
    limit = None
    try:
        image = Image.open(file, formats=_FORMATS)
    except Image.DecompressionBombError:
        # Phones take photos beyond Pillow's limit, but a JPEG need not be decoded at full size.
        file.seek(0)
        if file.read(2) != b"\xff\xd8":
            raise
        file.seek(0)
        image, limit = JpegImagePlugin.JpegImageFile(file), 8 * (Image.MAX_IMAGE_PIXELS or 0)
    width, height = image.size
    if size is not None:
        # JPEG can decode at down to an eighth of its size. Stopping at twice the size
        # needed leaves the result within rounding of a full decode and resize.
        image.draft(None, (2 * max(size), 2 * max(size)))
    needed = _decoding_bytes(image, width * height)
    if limit is not None and needed > limit:
        raise ValueError(f"{width} x {height} pixels are too many; scale it down")
    return image, needed


def _add_tiff_layouts() -> None:
    """Pillow can unpack deep grey in either byte order and polarity, but lists only some."""
    from PIL.TiffImagePlugin import II, MM, OPEN_INFO

    for order, polarity in product((II, MM), (0, 1)):
        OPEN_INFO.setdefault((order, polarity, (1,), 1, (12,), ()), ("I;16", "I;12"))
    OPEN_INFO.setdefault((MM, _WHITE_IS_ZERO, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


def upright(image: Image) -> Image:
    """Not ImageOps.exif_transpose, which writes the other tags again and fails on odd ones."""
    from PIL import Image

    image.load()  # A TIFF turns itself as it loads.
    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION, 1))
    except SyntaxError:  # Damaged tags, which viewers pass over too.
        turn = None
    return image if turn is None else image.transpose(Image.Transpose[turn])


def upright_size(image: Image) -> tuple[int, int]:
    """The width and height, without decoding. A TIFF has turned its own already."""
    with suppress(SyntaxError):
        if "exif" in image.info and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            return image.height, image.width
    return image.size


def _eight_bits(image: Image, tags: Mapping[int, Any]) -> Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white.

    Beyond eight bits, it also passes over a TIFF's depth, and its saying that zero is white.
    """
    from PIL import Image

    deep = np.asarray(image)
    bits = min(16, *tags.get(_BITS_PER_SAMPLE, (16,)))
    white = 1.0 if deep.dtype.kind == "f" else 2.0**bits - 1
    if not (deep.min() >= 0 and deep.max() <= white):
        raise ValueError(f"its pixels are outside 0..{white:g}")
    if bits == 16 and 1 < deep.max() <= 255:
        _warn_of_darkness()
    scaled = deep.astype(np.float32)
    scaled *= 255 / white
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        np.subtract(255, scaled, out=scaled)
    eight = Image.fromarray(np.rint(scaled, out=scaled).astype(np.uint8))
    if "transparency" in image.info:
        eight.putalpha(Image.fromarray(deep != image.info["transparency"]))
    return eight


@cache  # Once, not for every image in every epoch.
def _warn_of_darkness() -> None:
    logging.getLogger("shohin").warning(
        "a 16-bit image has no pixel above 255 of 65535, so it is black; "
        "if it holds 8-bit values, save it as an 8-bit image"
    )


def _decoding_bytes(image: Image, stored_pixels: int) -> int:
    """An upper bound. Pillow keeps four bytes a pixel, and each conversion makes a copy."""
    copies = 2  # The decoded image, and its first resizing pass or a change of mode.
    if image.mode not in ("L", "RGB") or image.has_transparency_data:
        copies += 2
    if image.format not in ("JPEG", "MPO", "PNG", "BMP", "PPM"):
        copies += 3  # These libraries decode into buffers of their own.
    if "exif" in image.info:
        copies += 1
    # A progressive JPEG keeps every coefficient at full size, however small the result.
    coefficients = 2 * len(image.getbands()) * stored_pixels if "progressive" in image.info else 0
    return 4 * copies * image.width * image.height + coefficients
