"""Sound files as a model takes them: samples, or a spectrogram on the mel scale.

The defaults are those of MLPerf Tiny's keyword model, which follow TensorFlow's `tf.signal`.
"""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shohin.data.extras import extra
from shohin.data.foreign import why_unreadable
from shohin.errors import InputError
from shohin.specs import Array, format_shape

# The last three are listed so that such files are reported as unreadable, not passed over.
_SUFFIXES = {
    ".wav",
    ".wave",
    ".flac",
    ".ogg",
    ".opus",
    ".mp3",
    ".aif",
    ".aiff",
    ".m4a",
    ".aac",
    ".wma",
}
_USUAL_WIDTHS = {10, 12, 13, 16, 20, 24, 26, 32, 40, 48, 64, 80, 96, 128}
_MELS, _COEFFICIENTS = 40, 10
_FLOOR = 1e-6  # Added before the logarithm.
_FRAMES_AT_ONCE = 32
_SLACK = 1.05  # A clip that is longer by less than this just loses its end.
_LOUDNESS_STEPS = 50  # The loudest part of a long clip is found to this share of its length.


@dataclass(frozen=True)
class Features:
    """The option `features`. What is None comes from the model's input, or from the data."""

    kind: str = "samples"
    rate: int = 16000
    seconds: float | None = None
    peak: bool | None = None  # Whether each clip is scaled so that its highest sample is 1.
    window: float = 30.0  # This and the next are in milliseconds.
    hop: float = 20.0
    low: float = 20.0  # This and the next are in hertz.
    high: float = 4000.0
    mels: int | None = None
    coefficients: int | None = None
    time: str | None = None  # Whether its axis is the "first" or the "last".

    def __str__(self) -> str:
        """As `parse_features` reads it."""
        settings = {key: asdict(self)[key] for key in _SETTINGS[self.kind]}
        settings["peak"] = {True: "yes", False: "no", None: None}[self.peak]
        return f"{self.kind}:" + ",".join(f"{k}={v}" for k, v in settings.items() if v is not None)


_SETTINGS: dict[str, tuple[str, ...]] = {"samples": ("rate", "seconds", "peak")}
_SETTINGS["log_mel"] = (*_SETTINGS["samples"], "window", "hop", "low", "high", "mels", "time")
_SETTINGS["mfcc"] = (*_SETTINGS["log_mel"], "coefficients")
_WORDS: dict[str, dict[str, Any]] = {
    "peak": {"yes": True, "no": False},
    "time": {"first": "first", "last": "last"},
}


def parse_features(option: str) -> Features:
    kind, _, rest = str(option).lower().replace(" ", "").partition(":")
    kind = kind.replace("-", "_")
    if kind not in _SETTINGS:
        raise InputError(
            f"features is {option!r}; expected mfcc, log_mel or samples, "
            "with any settings after a colon, as in mfcc:rate=8000,hop=10"
        )
    settings = {}
    for key, _, text in (part.partition("=") for part in rest.split(",") if part):
        if key not in _SETTINGS[kind]:
            raise InputError(f"{kind} has no setting {key!r}; it has {', '.join(_SETTINGS[kind])}")
        settings[key] = _setting(key, text)
    features = Features(kind, **settings)
    if "high" not in settings:
        features = replace(features, high=min(features.high, features.rate / 2))
    if not features.low < features.high <= features.rate / 2:
        raise InputError(f"features is {option!r}; low must be below high, and high at most rate/2")
    if min(features.window, features.hop) * features.rate < 2000:
        raise InputError(f"features is {option!r}; window and hop are in milliseconds")
    return features


def _setting(key: str, text: str) -> Any:
    whole = key in ("rate", "mels", "coefficients")
    try:
        if key in _WORDS:
            return _WORDS[key][text]
        number = int(text) if whole else float(text)
        if 0 < number < 1e6 or (key, number) == ("low", 0):
            return number
    except (KeyError, ValueError):
        pass
    expected = " or ".join(_WORDS.get(key, ())) or f"a positive {'whole ' * whole}number"
    raise InputError(f"the features' {key} is {text!r}; expected {expected}")


def is_sound_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def seconds_in(path: Path) -> float:
    with _opened(path) as file:
        return float(file.frames / file.samplerate)


class Listener:
    """Makes sound into samples of one input, whose shape decides the sizes."""

    def __init__(self, features: Features, extents: tuple[int | None, ...] | None) -> None:
        self._extents = extents
        self._window = round(features.window * features.rate / 1000)
        self._hop = round(features.hop * features.rate / 1000)
        self._points = 1 << (self._window - 1).bit_length()  # Of the Fourier transform.
        axes = [extent for extent in extents or (None,) if extent != 1]
        if features.peak is None:
            features = replace(features, peak=features.kind != "samples")
        self.features = features
        if features.kind != "samples":
            frames = self._lay_out(axes)
            fixed = frames and (frames - 1) * self._hop + self._window
        elif len(axes) == 1:
            fixed = axes[0]
        else:
            raise self._misfit("samples; give the option `features`, as mfcc or log_mel")
        asked = features.seconds and round(features.seconds * features.rate)
        if fixed and asked and not fixed <= asked <= fixed * _SLACK:
            raise self._misfit(f"{features.seconds:g} s, but {fixed / features.rate:g} s")
        self.length = fixed or asked or None  # In samples; None takes each clip as it is.

    def __str__(self) -> str:
        features = self.features
        length = f"{self.length / features.rate:.3g} s" if self.length else "any length"
        form = {
            "samples": "samples",
            "log_mel": f"{features.mels} log-mel bands every {features.hop:g} ms",
            "mfcc": f"{features.coefficients} MFCC every {features.hop:g} ms",
        }
        return f"{length} at {features.rate} Hz, as {form[features.kind]}"

    @property
    def working_bytes(self) -> int:
        """For a clip of 48 kHz stereo on its way to the model."""
        length = self.length or 0
        return 12 * length * 48000 // self.features.rate + 24 * length + (1 << 19)

    def waveform(self, sound: Path | Array, whole: bool = False) -> Array:
        """Mono, at the model's rate and length. With `whole`, cutting a clip is an error."""
        if isinstance(sound, Path):
            samples = self._read(sound, whole)
        else:
            scale = np.iinfo(sound.dtype).max + 1 if sound.dtype.kind == "i" else 1
            samples = sound.astype(np.float32).ravel() / scale
            if (span := self._span(len(samples), self.features.rate, whole)) < len(samples):
                step = max(1, span // _LOUDNESS_STEPS)
                blocks = (samples[start : start + step] for start in range(0, len(samples), step))
                samples = samples[_loudest(blocks, step, len(samples) - span) :][:span]
        if self.features.peak:
            samples /= max(samples.max(), 0) or -samples.min() or 1
        length = self.length or max(len(samples), self._window)
        return np.pad(samples[:length], (0, max(0, length - len(samples))))

    def sample(self, waveform: Array) -> Array:
        """The waveform, or its features, in the order of the input's axes."""
        if self.features.kind == "samples":
            return waveform
        frames = np.lib.stride_tricks.sliding_window_view(waveform, self._window)[:: self._hop]
        starts = range(0, len(frames), _FRAMES_AT_ONCE)
        rows = np.concatenate([self._rows(frames[n : n + _FRAMES_AT_ONCE]) for n in starts])
        return rows.T if self.features.time == "last" else rows

    def _rows(self, frames: Array) -> Array:
        """einsum, unlike a matrix product, starts no BLAS threads and maps no buffers for them."""
        taper = np.hanning(self._window + 1)[:-1]
        spectrum = np.abs(np.fft.rfft(frames * taper, self._points))
        rows: Array = np.log(np.einsum("tf,mf->tm", spectrum, self._triangles) + _FLOOR)
        if self.features.kind == "mfcc":
            rows = np.einsum("tm,cm->tc", rows, self._cosines)
        return rows.astype(np.float32)

    @cached_property
    def _triangles(self) -> Array:
        features, count = self.features, self.features.mels or _MELS
        low, high = _mel(np.array([features.low, features.high]))
        edges = np.linspace(low, high, count + 2)
        bins = _mel(np.fft.rfftfreq(self._points, 1 / features.rate))
        weights: Array = 1 - np.abs(bins - edges[1:-1, None]) / (edges[1] - edges[0])
        return weights.clip(0)

    @cached_property
    def _cosines(self) -> Array:
        count = self.features.mels or _MELS
        orders = np.arange(self.features.coefficients or _COEFFICIENTS)[:, None]
        cosines: Array = np.cos(np.pi * orders * (np.arange(count) + 0.5) / count)
        return cosines * math.sqrt(2 / count)

    def _lay_out(self, axes: list[int | None]) -> int | None:
        """Settle the width of a frame and the axis of time, and return the number of frames."""
        features = self.features
        setting = "coefficients" if features.kind == "mfcc" else "mels"
        asked: int | None = getattr(features, setting)
        usual = asked or (_COEFFICIENTS if features.kind == "mfcc" else _MELS)
        if len(axes) == 1 and self._extents is not None:  # The frames lie end to end.
            if axes[0] is None or axes[0] % usual:
                raise self._misfit(f"frames of {usual} numbers; set the features' {setting}")
            axes = [axes[0] // usual, usual]
            features = replace(features, time="first")
        if len(axes) > 2:
            raise self._misfit("a spectrogram")
        first, last = axes if len(axes) == 2 else (None, None)
        time = features.time or self._time_axis(first, last, asked)
        frames, width = (first, last) if time == "first" else (last, first)
        if asked and width not in (None, asked):
            raise self._misfit(f"{asked} {setting}")
        sizes: dict[str, Any] = {"mels": features.mels or _MELS, setting: width or usual}
        if sizes.get("coefficients", 0) > sizes["mels"]:
            raise self._misfit(f"the MFCC of only {sizes['mels']} bands; set the features' mels")
        self.features = replace(features, time=time, **sizes)
        return frames

    def _time_axis(self, first: int | None, last: int | None, width: int | None) -> str:
        if first is None or last is None:
            return "last" if first else "first"
        if width and first != last:
            return "last" if first == width else "first"
        most = self.features.mels or _MELS if self.features.kind == "mfcc" else math.inf
        likely = [extent in _USUAL_WIDTHS and extent <= most for extent in (first, last)]
        time = "last" if likely == [True, False] or first <= most < last else "first"
        if likely[0] == likely[1]:
            logging.getLogger("shohin").warning(
                "taking the %s axis of the input's %d x %d for time; "
                "the features' setting time=first or time=last settles it",
                *(time, first, last),
            )
        return time

    def _misfit(self, what: str) -> InputError:
        return InputError(f"an input of {format_shape(self._extents)} does not take {what}")

    def _span(self, count: int, rate: int, whole: bool) -> int:
        """How many of a clip's samples to use."""
        if not count:
            raise InputError("the sound is empty")
        span = count if self.length is None else math.ceil(self.length * rate / self.features.rate)
        if count <= span * _SLACK:
            return count
        if whole:
            raise InputError(
                f"the sound lasts {count / rate:.3g} s, but the model takes {span / rate:.3g} s, "
                "and cutting it would lose words"
            )
        return span

    def _read(self, path: Path, whole: bool) -> Array:
        with _opened(path) as file:
            span = self._span(file.frames, file.samplerate, whole)
            if span < file.frames:
                step = max(1, span // _LOUDNESS_STEPS)
                file.seek(_loudest(file.blocks(step, dtype="float32"), step, file.frames - span))
            samples: Array = file.read(span, "float32", always_2d=True).mean(axis=1)
            rate = file.samplerate
        if rate != self.features.rate:
            samples = extra("soxr", "sound").resample(samples, rate, self.features.rate)
        if not len(samples):
            raise InputError(f"{path} holds no sound")
        return samples


def _mel(hertz: Array) -> Array:
    mels: Array = 1127 * np.log1p(hertz / 700)
    return mels


def _loudest(blocks: Iterator[Array], step: int, latest: int) -> int:
    """Where to start a clip, so that the loudest part of a long sound is in its middle."""
    energy = np.fromiter((np.square(block).sum() for block in blocks), np.float64)
    around = np.convolve(energy, np.hanning(_LOUDNESS_STEPS + 2)[1:-1])
    return min(max(0, int(around.argmax()) + 1 - _LOUDNESS_STEPS) * step, latest)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    soundfile = extra("soundfile", "sound")
    try:
        with path.open("rb") as raw, soundfile.SoundFile(raw.fileno(), closefd=False) as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read the sound {path}: {error.strerror}") from None
    except soundfile.SoundFileError:
        problem = why_unreadable(path, "it is damaged, or none of WAV, FLAC, Ogg, MP3 and AIFF")
        raise InputError(f"cannot read the sound {path}: {problem}") from None
