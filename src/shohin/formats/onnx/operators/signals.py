"""Spectra and filter banks. A complex tensor has a last axis of two: real, then imaginary."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import known_integer, scalar, widened
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import element_type
from shohin.ir.core import Value
from shohin.ir.shapes import normal_axis, require
from shohin.ops import fourier


def _parts(x: Value) -> tuple[Value, Value | None]:
    require(x.rank > 1 and x.shape[-1] in (1, 2), f"{x.type} is neither real nor complex")
    parts = [ops.reshape(each, x.shape[:-1]) for each in ops.split(x, -1, [1] * x.shape[-1])]
    return parts[0], parts[1] if len(parts) == 2 else None


def _spectrum(x: Value, length: int, onesided: int) -> Value:
    real, imaginary = _parts(x)
    real, imaginary = fourier.fitted(real, length), imaginary and fourier.fitted(imaginary, length)
    return ops.stack(fourier.transform(real, imaginary, length // 2 + 1 if onesided else None), -1)


def _signal(x: Value, length: int, onesided: int) -> Value:
    real, imaginary = _parts(x)
    imaginary = imaginary or ops.zeros_like(real)
    if onesided:
        return ops.expand_axis(fourier.inverse_real(real, imaginary, length), -1)
    return ops.stack(fourier.inverse(*(fourier.fitted(v, length) for v in (real, imaginary))), -1)


@operator("DFT")
@widened
def dft(
    x: Value,
    dft_length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Value:
    along = normal_axis(known_integer(axis) if axis else 1 if context.opset < 20 else -2, x.rank)
    require(along < x.rank - 1, "the last axis holds the complex parts, and cannot be transformed")
    natural = 2 * (x.shape[along] - 1) if inverse and onesided else x.shape[along]
    length = known_integer(dft_length) if dft_length else natural
    require(length > 0, f"its length must be positive, not {length}")
    y = (_signal if inverse else _spectrum)(ops.move_axis(x, along, -2), length, onesided)
    return ops.move_axis(y, -2, along)


@operator("STFT")
@widened
def stft(
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = ops.expand_axis(x, 2) if x.rank == 2 else x
    require(x.rank == 3, f"expected a batch of signals, found {x.type}")
    step = known_integer(frame_step)
    length = known_integer(frame_length) if frame_length else window.size if window else x.shape[1]
    require(
        step > 0 and 0 < length <= x.shape[1],
        f"frames of {length} at steps of {step} do not fit {x.type}",
    )
    count = (x.shape[1] - length) // step + 1
    frames = ops.gather(x, ops.iota((count, 1)) * step + ops.iota((1, length)), 1, check=False)
    if window is not None:
        frames = frames * ops.reshape(ops.widen(window), (length, 1))
    return _spectrum(frames, length, onesided)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    bands: Value,
    dft_length: Value,
    sample_rate: Value,
    lowest: Value,
    highest: Value,
    *,
    output_datatype: int = 1,
) -> Value:
    count, length = known_integer(bands), known_integer(dft_length)
    low, high, rate = (
        ops.cast(scalar(each), np.float64) for each in (lowest, highest, sample_rate)
    )
    low, high = ops.log1p(low / 700), ops.log1p(high / 700)
    mels = low + ops.cast(ops.iota([count + 2]), np.float64) * ((high - low) / (count + 2))
    edges = ops.floor(ops.expm1(mels) * 700 * (length + 1) / rate)
    left, centre, right = (ops.slice_axis(edges, 0, start, start + count) for start in range(3))
    bins = ops.cast(ops.iota((length // 2 + 1, 1)), np.float64)
    rising = (bins - left) / ops.maximum(centre - left, 1)
    falling = (right - bins) / ops.maximum(right - centre, 1)
    slopes = ops.maximum(ops.where(bins < centre, rising, falling), 0)
    return ops.cast(ops.where(ops.equal(bins, centre), 1, slopes), element_type(output_datatype))
