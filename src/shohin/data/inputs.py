"""Fitting one sample, an image, a sound or an array, to one input of a model."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import repeat
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from shohin.data import images
from shohin.data.augmenting import Variation
from shohin.data.records import spec_named
from shohin.data.sound import Features, Listener, is_sound_name
from shohin.errors import InputError
from shohin.specs import Array, DType, Shape, TensorSpec, format_shape

Extents: TypeAlias = tuple[int | None, ...]
Normalize: TypeAlias = str | tuple[float | Sequence[float], float | Sequence[float]]
_CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class Preprocessing:
    """Pixels are scaled to 0..1, and then become (pixel - mean) / deviation."""

    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    size: tuple[int, int] | None = None  # Height and width, for a model that leaves them free.


_NORMALIZATIONS = {
    "none": Preprocessing(),
    "imagenet": Preprocessing((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "symmetric": Preprocessing((0.5,), (0.5,)),
    "bytes": Preprocessing((0.0,), (1 / 255,)),
}


def parse_normalize(option: Normalize) -> Preprocessing:
    if isinstance(option, str) and option.lower() in _NORMALIZATIONS:
        return _NORMALIZATIONS[option.lower()]
    try:
        parts: Any = option
        if isinstance(option, str):
            parts = [part.split(",") for part in option.split("/")]
        mean, deviation = (tuple(map(float, np.ravel(part))) for part in parts)
        if mean and all(map(math.isfinite, mean + deviation)) and min(deviation) > 0:
            return Preprocessing(mean, deviation)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"normalize is {option!r}; expected {', '.join(_NORMALIZATIONS)}, or a mean and a positive "
        "deviation such as 0.5/0.25 or 0.49,0.46,0.41/0.23,0.22,0.23"
    )


def given_shapes(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int]] | None
) -> dict[str, Shape]:
    """The user's shapes by input name, checked against the model's apart from the batch."""
    checked = {}
    for name, shape in (shapes or {}).items():
        spec = spec_named(name, specs)
        if not all(isinstance(extent, int | np.integer) and extent > 0 for extent in shape):
            raise InputError(f"the shape of {name!r} is {shape}; expected positive whole numbers")
        if spec.shape is not None and not (
            len(shape) == len(spec.shape) and fits(tuple(shape[1:]), extents_of(spec.shape[1:]))
        ):
            raise InputError(
                f"the shape given for {name!r} is {format_shape(tuple(shape))}, "
                f"but the model takes {format_shape(spec.shape)}"
            )
        checked[spec.name] = tuple(map(int, shape))
    return checked


def extents_of(shape: Sequence[int | str | None]) -> Extents:
    return tuple(extent if isinstance(extent, int) else None for extent in shape)


def fits(shape: Shape, extents: Extents) -> bool:
    return len(shape) == len(extents) and all(
        wanted in (None, found) for found, wanted in zip(shape, extents, strict=True)
    )


def as_array(given: Any) -> Array:
    if type(given) is np.ndarray and not given.dtype.hasobject:
        return given
    if hasattr(given, "filled") and np.ma.is_masked(given):
        raise InputError("an array has masked values; fill them in, or leave those samples out")
    try:
        array = np.asarray(given.detach() if hasattr(given, "requires_grad") else given)
        if array.dtype.hasobject and all(isinstance(each, Real | np.bool_) for each in array.flat):
            return np.array(array.tolist())  # As pandas gives columns of mixed types.
        return array
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"cannot make an array of a {type(given).__name__}: {error}") from None


def is_picture(sample: Any) -> bool:
    """A path or a Pillow image, as against an array."""
    return isinstance(sample, str | os.PathLike) or hasattr(sample, "getbands")


def check_finite(array: Array, what: str) -> None:
    # The extremes show NaN and infinity without a temporary array.
    if array.dtype.kind in "iub" or not array.size:
        return
    if not (math.isfinite(array.min()) and math.isfinite(array.max())):
        where = [int(index) for index in np.argwhere(~np.isfinite(array))[0]]
        found = "NaN" if np.isnan(array[tuple(where)]) else f"a value too large for {array.dtype}"
        raise InputError(f"{what} has {found}" + (f" at {where}" if where else ""))


class Feed:
    """Converts samples for one input where that is safe, and otherwise says what is wrong."""

    def __init__(
        self,
        spec: TensorSpec,
        shape: Shape | None,
        preprocessing: Preprocessing | None,
        features: Features | None = None,
    ) -> None:
        self.spec, self.features = spec, features
        whole = spec.shape if shape is None else shape
        self.extents = None if whole is None else extents_of(whole[1:])  # Of one sample.
        self.preprocessing = preprocessing or _default_preprocessing(spec)
        self._normalized = self.preprocessing != Preprocessing(size=self.preprocessing.size)
        self.channel_axis = _channel_axis(self.extents)
        self.channels = 1
        plane: Extents = self.extents if self.extents and len(self.extents) == 2 else (None, None)
        if self.extents is not None and self.channel_axis is not None:
            self.channels = self.extents[self.channel_axis] or 3
            plane = self.extents[1:] if self.channel_axis == 0 else self.extents[:2]
        recorded = self.preprocessing.size or (None, None)
        height, width = plane[0] or recorded[0], plane[1] or recorded[1]
        self.size = (height, width) if height and width and min(height, width) > 1 else None

    @property
    def width(self) -> int | None:
        """How many numbers a sample has, if that is fixed."""
        if self.extents is None or None in self.extents:
            return None
        return math.prod(extent or 0 for extent in self.extents)

    def stated_shape(self) -> Shape:
        """One sample's shape, where it is known without data."""
        extents = self.extents
        if self.size is not None and self.channel_axis is not None:
            first = self.channel_axis == 0
            extents = (self.channels, *self.size) if first else (*self.size, self.channels)
        if extents is None or None in extents:
            raise InputError(
                f"input {self.spec} has free dimensions, so planning needs its shape or some data"
            )
        return tuple(extent or 0 for extent in extents)

    @cached_property
    def listener(self) -> Listener:
        return Listener(self.features or Features(), self.extents)

    def is_sound(self, sample: Any) -> bool:
        """Sound files are. With `features`, so is a row of numbers that is not features already."""
        if isinstance(sample, str | os.PathLike):
            return is_sound_name(os.fspath(sample))
        if self.features is None or is_picture(sample):
            return False
        array = as_array(sample)
        ready = self.features.kind != "samples" and array.size == self.width
        return array.size > 1 and array.size in array.shape and not ready

    def is_image(self, sample: Any) -> bool:
        """Paths and Pillow images are; so are 8-bit planes that are meant for a float input."""
        if is_picture(sample):
            return not self.is_sound(sample)
        if self.spec.dtype.kind in "iub" or not hasattr(sample, "shape"):
            return False
        array = as_array(sample)
        planes = (2,) if self.channel_axis is None else (2, 3)
        return array.dtype == np.uint8 and array.ndim in planes

    def convert(self, sample: Any, variation: Variation | None = None) -> Array:
        if self.is_image(sample):
            return self.from_pixels(self.pixels(sample), variation)
        if self.is_sound(sample):
            return self.from_waveform(self.waveform(sample), variation)
        array = self.typed(self._shaped(as_array(sample)))
        return array if variation is None else variation.array(array, self.channel_axis)

    def waveform(self, sound: Any, whole: bool = False) -> Array:
        if isinstance(sound, str | os.PathLike):
            return self.listener.waveform(Path(sound), whole)
        check_finite(samples := as_array(sound), "the sound")
        return self.listener.waveform(samples, whole)

    def from_waveform(self, waveform: Array, variation: Variation | None = None) -> Array:
        array = self.listener.sample(variation.waveform(waveform) if variation else waveform)
        if self.spec.dtype == np.int16 and self.spec.quantization is None and array.ndim == 1:
            array = np.rint(array * 32768).clip(-32768, 32767)
        return self.typed(self._shaped(array))

    def pixels(self, image: Any) -> Array:
        if isinstance(image, str | os.PathLike):
            return images.decode(Path(image), self.channels, self.size)
        if hasattr(image, "getbands"):
            return images.pixels(image, self.channels, self.size)
        array = as_array(image)
        if array.ndim == 2:
            array = array[..., None]
        elif array.shape[2] not in _CHANNEL_COUNTS or (
            self.channel_axis == 0 and self.extents and fits(array.shape, self.extents)
        ):
            if array.shape[0] not in _CHANNEL_COUNTS:
                raise self._shape_error(array.shape)
            array = array.transpose(1, 2, 0)
        return images.resized(array, self.channels, self.size)

    def from_pixels(self, pixels: Array, variation: Variation | None = None) -> Array:
        """[height, width, channels] bytes in the input's layout, scale and type."""
        if variation is not None:
            pixels = variation.picture(pixels)
        if self.channel_axis == 0:
            pixels = pixels.transpose(2, 0, 1)
        if self.channel_axis is not None and not fits(pixels.shape, self.extents or ()):
            raise InputError(
                f"input {self.spec} leaves a side of its images free; "
                "give the input's shape, and they are resized to it"
            )
        dtype = self.spec.dtype
        if dtype.kind in "iub" and self.spec.quantization is None:
            if dtype != np.uint8 or self._normalized:
                raise InputError(
                    f"input {self.spec} takes plain integers, "
                    f"so it cannot take {'normalised ' * self._normalized}images"
                )
            return self._shaped(pixels)
        real = pixels.astype(np.float32, order="C")
        real /= 255
        if self._normalized:
            real -= self._by_channel(self.preprocessing.mean)
            real /= self._by_channel(self.preprocessing.deviation)
        return self.typed(self._shaped(real))

    def typed(self, array: Array) -> Array:
        """A sample or a batch in the input's type. Real numbers are quantised where need be."""
        what, dtype = f"input {self.spec.name!r}", self.spec.dtype
        if array.dtype != dtype:
            if not np.can_cast(array.dtype, np.longdouble):
                raise InputError(f"{what} takes {dtype.name}, found {array.dtype.name}")
            if dtype.kind in "iub":
                check_finite(array, what)
                return _exact_integers(self._quantized(array), dtype, what)
            with np.errstate(over="ignore"):
                array = array.astype(dtype)
        check_finite(array, what)
        return array

    def _quantized(self, array: Array) -> Array:
        scheme = self.spec.quantization
        if scheme is None or array.dtype.kind != "f" or len(scheme.scale) != 1:
            return array
        limits = np.iinfo(self.spec.dtype)
        raw = np.rint(array / scheme.scale[0]) + scheme.zero_point[0]
        clipped: Array = np.clip(raw, limits.min, limits.max)
        return clipped

    def _by_channel(self, numbers: tuple[float, ...]) -> Array:
        if len(numbers) not in (1, self.channels):
            raise InputError(
                f"normalize is for {len(numbers)} channels, "
                f"but input {self.spec} has {self.channels}"
            )
        return np.array(numbers, np.float32).reshape((-1, 1, 1) if self.channel_axis == 0 else -1)

    def _shaped(self, array: Array) -> Array:
        """Add or drop axes of one, and flatten or unflatten: none of these reorders anything."""
        extents = self.extents
        if extents is None or fits(array.shape, extents):
            return array
        found = tuple(extent for extent in array.shape if extent != 1)
        wanted = tuple(extent for extent in extents if extent != 1)
        if fits(found, wanted):
            remaining = iter(found)
            return array.reshape([1 if extent == 1 else next(remaining) for extent in extents])
        if (len(found) == 1 or len(wanted) == 1) and self.width == array.size:
            return array.reshape(self.stated_shape())
        raise self._shape_error(array.shape)

    def _shape_error(self, shape: Shape) -> InputError:
        message = (
            f"input {self.spec.name!r} takes samples of shape {format_shape(self.extents)}, "
            f"found {format_shape(shape)}"
        )
        if self.extents is not None and len(shape) == 3:
            if fits((shape[2], *shape[:2]), self.extents):
                message += "; the channels must come first: use x.transpose(0, 3, 1, 2)"
            elif fits((*shape[1:], shape[0]), self.extents):
                message += "; the channels must come last: use x.transpose(0, 2, 3, 1)"
        return InputError(message)

    def lacks_batch_axis(self, shape: Shape) -> bool:
        return bool(self.extents) and fits(shape, self.extents or ())

    def convert_batch(
        self, samples: Array | list[Any], variations: Sequence[Variation] | None = None
    ) -> Array:
        """Samples with the batch first. An array that is right already is not copied."""
        if not isinstance(samples, list):
            if self.spec.shape == ():
                return self.typed(samples)
            if not samples.ndim or not len(samples):
                shape = list(samples.shape)
                raise InputError(f"input {self.spec} has no samples: its shape is {shape}")
            ready = not variations and (
                self.extents is None or fits(samples.shape[1:], self.extents)
            )
            if ready and not (self.is_image(samples[0]) or self.is_sound(samples[0])):
                return self.typed(samples)
        arrays = list(map(self.convert, samples, variations or repeat(None)))
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"the samples differ in size, so give the shape of input {self.spec}")
        return np.stack(arrays)


def _default_preprocessing(spec: TensorSpec) -> Preprocessing:
    """0..1, unless the input is quantised in steps of about 1, which would leave two levels."""
    scheme = spec.quantization
    if scheme is None or spec.dtype.kind not in "iu" or min(scheme.scale) < 0.5:
        return Preprocessing()
    lowest = (np.iinfo(spec.dtype).min - scheme.zero_point[0]) * scheme.scale[0]
    return replace(_NORMALIZATIONS["bytes"], mean=(-lowest / 255,))


def _channel_axis(extents: Extents | None) -> int | None:
    """0 for channels first, 2 for channels last, None if the input is not a stack of planes."""
    if extents is None or len(extents) != 3:
        return None
    first, middle, last = extents
    if middle == 1:
        return None
    counts = {axis: n for axis, n in ((0, first), (2, last)) if n and n in _CHANNEL_COUNTS}
    if counts:
        return min(counts, key=counts.__getitem__)
    return 0 if first is None else None


def _exact_integers(array: Array, dtype: DType, what: str) -> Array:
    with np.errstate(invalid="ignore"):
        converted = array.astype(dtype)
    changed = converted != array
    if changed.any():
        raise InputError(f"{what} takes {dtype.name}, which cannot hold {array[changed].flat[0]}")
    return converted
