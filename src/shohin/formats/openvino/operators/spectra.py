"""Fourier transforms. A complex tensor has a last axis of two: real, then imaginary."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import integers, only_integer, same_lengths
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import normal_axis, require
from shohin.ops import fourier
from shohin.ops.fourier import Complex

Axis = tuple[int, int]  # An axis, and the length to transform it at, or -1 for its own.


def _parts(x: Value) -> Complex:
    require(x.rank > 1 and x.shape[-1] == 2, f"{x.type} holds no complex numbers")
    real, imaginary = (ops.reshape(each, x.shape[:-1]) for each in ops.split(x, -1, [1, 1]))
    return real, imaginary


def _axes(rank: int, axes: Value, sizes: Value | None) -> list[Axis]:
    chosen = [normal_axis(axis, rank) for axis in integers(axes)]
    lengths = [-1] * len(chosen) if sizes is None else integers(sizes)
    same_lengths(axes=chosen, signal_size=lengths)
    require(chosen and len(set(chosen)) == len(chosen), f"cannot transform the axes {chosen}")
    require(all(each == -1 or each > 0 for each in lengths), f"cannot transform at sizes {lengths}")
    return list(zip(chosen, lengths, strict=True))


def _last(x: Value, axis: int, length: int) -> Value:
    moved = ops.move_axis(x, axis, -1)
    return moved if length == -1 else fourier.fitted(moved, length)


def _along(x: Complex, axes: list[Axis], transform: Callable[[Value, Value], Complex]) -> Complex:
    for axis, length in axes:
        real, imaginary = transform(_last(x[0], axis, length), _last(x[1], axis, length))
        x = ops.move_axis(real, -1, axis), ops.move_axis(imaginary, -1, axis)
    return x


@operator("DFT", 7)
def dft(x: Value, axes: Value, sizes: Value | None = None) -> Value:
    return ops.stack(_along(_parts(x), _axes(x.rank - 1, axes, sizes), fourier.transform), -1)


@operator("IDFT", 7)
def inverse_dft(x: Value, axes: Value, sizes: Value | None = None) -> Value:
    return ops.stack(_along(_parts(x), _axes(x.rank - 1, axes, sizes), fourier.inverse), -1)


def _half_spectrum(x: Value) -> Complex:
    return fourier.transform(x, None, x.shape[-1] // 2 + 1)


@operator("RDFT", 9)
def real_dft(x: Value, axes: Value, sizes: Value | None = None) -> Value:
    """The axis that is listed last keeps only half of its spectrum."""
    *others, (axis, length) = _axes(x.rank, axes, sizes)
    real, imaginary = (ops.move_axis(v, -1, axis) for v in _half_spectrum(_last(x, axis, length)))
    return ops.stack(_along((real, imaginary), others, fourier.transform), -1)


@operator("IRDFT", 9)
def inverse_real_dft(x: Value, axes: Value, sizes: Value | None = None) -> Value:
    *others, (axis, length) = _axes(x.rank - 1, axes, sizes)
    real, imaginary = (_last(v, axis, -1) for v in _along(_parts(x), others, fourier.inverse))
    length = 2 * (x.shape[axis] - 1) if length == -1 else length
    require(length > 0, "one frequency does not say how long the signal is")
    return ops.move_axis(fourier.inverse_real(real, imaginary, length), -1, axis)


def _framing(window: Value, size: Value, step: Value) -> tuple[Value, int, int]:
    """The window, in the middle of a frame of zeros; the frame's size; and the step."""
    length, hop = only_integer(size), only_integer(step)
    require(
        window.rank == 1 and 0 < window.size <= length and hop > 0,
        f"the window {window.type} does not fit frames of {length} at steps of {hop}",
    )
    spare = length - window.size
    return ops.pad_constant(window, [(spare // 2, spare - spare // 2)]), length, hop


def _frame_positions(count: int, length: int, hop: int) -> Value:
    return ops.iota((count, 1)) * hop + ops.iota((1, length))


@operator("STFT", 15, "d")
def stft(x: Value, window: Value, size: Value, step: Value, *, transpose_frames: bool) -> Value:
    window, length, hop = _framing(window, size, step)
    require(x.rank in (1, 2) and x.shape[-1] >= length, f"{x.type} has no frame of {length}")
    positions = _frame_positions((x.shape[-1] - length) // hop + 1, length, hop)
    y = ops.stack(_half_spectrum(ops.gather(x, positions, -1, check=False) * window), -1)
    return ops.move_axis(y, -2, -3) if transpose_frames else y


@operator("ISTFT", 16, "d")
def inverse_stft(
    x: Value,
    window: Value,
    size: Value,
    step: Value,
    signal_length: Value | None = None,
    *,
    center: bool,
    normalized: bool,
) -> Value:
    window, length, hop = _framing(window, size, step)
    require(x.rank in (3, 4), f"expected frequencies by frames, found {x.type}")
    frames = fourier.inverse_real(*_parts(ops.move_axis(x, -3, -2)), length) * window
    count = x.shape[-2]
    positions, total = _frame_positions(count, length, hop), (count - 1) * hop + length

    def overlapped(parts: Value) -> Value:
        silence = ops.full((*parts.shape[:-2], total), 0, parts.dtype)
        return ops.scatter(silence, positions, parts, -1, "add", check=False)

    power = overlapped(ops.broadcast(window * window, (count, length)))
    y = overlapped(frames) / ops.where(ops.equal(power, 0), 1, power)
    margin = length // 2 if center else 0
    wanted = total - 2 * margin if signal_length is None else only_integer(signal_length)
    y = fourier.fitted(ops.slice_axis(y, -1, margin, None), wanted)
    return y * float(np.sqrt(length)) if normalized else y
