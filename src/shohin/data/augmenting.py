"""Random changes to training samples.

A sample's changes follow from the seed, the epoch and its index alone, so a resumed run makes the
same ones, and a checkpoint need hold no generator.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from shohin.errors import InputError
from shohin.specs import Array, Shape

FOR_IMAGES = ("flip", "crop", "color", "rotate")
FOR_SOUND = ("shift", "noise")
MOVING = ("flip", "crop", "rotate")
_MOST_COORDINATES = 6  # An axis that is no longer may be those of a box, and not pixels.
_LEAST_CROP = 0.75  # Of each side.
_MOST_TURN = math.radians(15)
_MOST_COLOUR = 0.2  # Brightness, contrast and saturation each change by up to this share.
_MOST_SHIFT = 0.1  # Of the clip's length.
_NOISE_DECIBELS = (15, 40)  # Below the clip's own level.


def parse_augment(option: str | Sequence[str] | None) -> tuple[str, ...]:
    given = option.replace(",", " ").split() if isinstance(option, str) else option or ()
    known = (*FOR_IMAGES, *FOR_SOUND)
    if isinstance(given, Sequence):
        words = {str(word).lower().replace("colour", "color") for word in given} - {"none"}
        if words <= set(known):
            return tuple(word for word in known if word in words)
    raise InputError(
        f"augment is {option!r}; expected some of {','.join(FOR_IMAGES)} for images, "
        f"or of {','.join(FOR_SOUND)} for sound"
    )


def is_row(shape: Shape) -> bool:
    return math.prod(shape) > 1 and math.prod(shape) in shape


def plane_axis(shape: Shape, aspect: float) -> int | None:
    """The axis of a label's height, if that and the next have the proportions of the picture."""
    planes = [
        (height * width, axis)
        for axis, (height, width) in enumerate(pairwise(shape))
        if min(height, width) > _MOST_COORDINATES and abs(width - height * aspect) <= max(1, aspect)
    ]
    return max(planes)[1] if planes else None


class Variation:
    """The changes to one sample in one epoch. Its images and its masks all move alike."""

    def __init__(self, words: Sequence[str], seed: int, turn: int, index: int) -> None:
        self._words = words
        self._random = np.random.default_rng([seed, turn, index])
        flip, turning, zoom, *self._place = self._random.uniform(-1, 1, 5).tolist()
        self._flipped = "flip" in words and flip < 0
        self._turning = turning * ("rotate" in words)
        self._zoom = 1 - abs(zoom) * (1 - _LEAST_CROP) * ("crop" in words)
        self._aspect = 1.0  # The picture's width over its height.

    def picture(self, pixels: Array) -> Array:
        """[height, width, channels] of any type."""
        self._aspect = pixels.shape[1] / pixels.shape[0]
        if self._turning or self._zoom < 1:
            if pixels.dtype == np.uint8 and pixels.shape[2] == 3:
                pixels = self._warped(pixels, True)
            else:
                planes = pixels.transpose(2, 0, 1).astype(np.float32)
                pixels = _like(np.dstack([self._warped(plane, True) for plane in planes]), pixels)
        if "color" in self._words:
            pixels = _like(self._recoloured(pixels), pixels)
        return pixels[:, ::-1] if self._flipped else pixels

    def array(self, sample: Array, channel_axis: int | None) -> Array:
        """A sample that came as the model takes it: planes are a picture, and a row is sound."""
        if channel_axis is not None and set(self._words) & set(FOR_IMAGES):
            return np.moveaxis(self.picture(np.moveaxis(sample, channel_axis, 2)), 2, channel_axis)
        if is_row(sample.shape) and set(self._words) & set(FOR_SOUND):
            changed = self.waveform(sample.ravel().astype(np.float32))
            return _like(changed, sample).reshape(sample.shape)
        return sample

    def moves(self, labels: Shape) -> bool:
        return plane_axis(labels, self._aspect) is not None

    def label(self, labels: Array) -> Array:
        """Those that lie over the picture move with it. No two values are blended."""
        axis = plane_axis(labels.shape, self._aspect)
        if axis is None or not set(self._words) & set(MOVING):
            return labels
        height, width = labels.shape[axis : axis + 2]
        sources = np.arange(height * width, dtype=np.int32).reshape(height, width)
        if self._turning or self._zoom < 1:
            sources = self._warped(sources, False)
        flat = labels.reshape(*labels.shape[:axis], -1, *labels.shape[axis + 2 :])
        return flat.take(sources[:, ::-1] if self._flipped else sources, axis)

    def waveform(self, samples: Array) -> Array:
        if "shift" in self._words:
            most = int(_MOST_SHIFT * len(samples))
            start = self._random.integers(2 * most + 1)
            samples = np.pad(samples, most)[start : start + len(samples)]
        if "noise" in self._words and self._random.random() < 0.5:  # The rest stay clean.
            level = np.sqrt(np.square(samples).mean())
            level *= 10 ** (-self._random.uniform(*_NOISE_DECIBELS) / 20)
            samples = samples + level * self._random.standard_normal(len(samples), np.float32)
        return samples

    def _warped(self, plane: Array, smooth: bool) -> Array:
        """A window that lies wholly inside the picture, so that no corner need be made up."""
        from PIL import Image

        long = max(self._aspect, 1 / self._aspect)
        angle = self._turning * _MOST_TURN / long
        cosine, sine = math.cos(angle), math.sin(angle)
        zoom = min(self._zoom, 1 / (cosine + abs(sine) * long))
        # From a place in the result to one in the picture, both as shares of the sides.
        matrix = zoom * np.array([[cosine, -sine / self._aspect], [sine * self._aspect, cosine]])
        room = (1 - np.abs(matrix).sum(axis=1)) / 2 * ("crop" in self._words)
        origin = 0.5 + room * self._place - matrix.sum(axis=1) / 2
        sides = np.array(plane.shape[1::-1])
        terms = np.column_stack([matrix / sides, origin]) * sides[:, None]
        method = Image.Resampling.BILINEAR if smooth else Image.Resampling.NEAREST
        image = Image.fromarray(np.ascontiguousarray(plane))
        terms = terms.ravel().tolist()
        return np.asarray(image.transform(image.size, Image.Transform.AFFINE, terms, method))

    def _recoloured(self, pixels: Array) -> Array:
        brightness, contrast, saturation = (
            1 + _MOST_COLOUR * self._random.uniform(-1, 1, 3)
        ).tolist()
        planes = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
        colours = planes[:3]  # A fourth channel is transparency.
        grey = colours.mean(axis=0)
        shift = grey * (contrast * (1 - saturation)) + grey.mean() * (1 - contrast)
        colours *= brightness * contrast * saturation
        colours += brightness * shift
        return planes.transpose(1, 2, 0)


def _like(changed: Array, original: Array) -> Array:
    if changed.dtype != original.dtype and original.dtype.kind in "iu":
        limits = np.iinfo(original.dtype)
        changed = np.rint(changed).clip(limits.min, limits.max)
    return changed.astype(original.dtype, copy=False)
