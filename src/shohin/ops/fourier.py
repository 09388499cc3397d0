"""Discrete Fourier transforms of the last axis, on pairs of real and imaginary parts.

A short transform is a matrix product, which the tuned kernels do faster than butterflies would.
A long one is split into two short ones.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.specs import Array

Complex: TypeAlias = tuple[Value, Value]
LONGEST_DIRECT = 512  # Its two matrices take 2 MiB.


def _roots(steps: Array, length: int) -> Array:
    """exp(-2 pi i steps / length), exact at the quarter turns."""
    turns = steps % length
    roots = np.exp(-2j * np.pi * turns / length)
    return np.asarray(np.where(4 * turns % length == 0, np.round(roots), roots))


def _parts(table: Array, like: Value) -> Complex:
    return ops.constant(table.real, like.dtype), ops.constant(table.imag, like.dtype)


def _times(x: Complex, table: Array) -> Complex:
    (a, b), (c, d) = x, _parts(table, x[0])
    return a * c - b * d, a * d + b * c


def _direct(real: Value, imaginary: Value | None, count: int) -> Complex:
    length = real.shape[-1]
    c, d = _parts(_roots(np.outer(np.arange(length), np.arange(count)), length), real)
    a, b = ops.matmul(real, c), ops.matmul(real, d)
    if imaginary is None:
        return a, b
    return a - ops.matmul(imaginary, d), b + ops.matmul(imaginary, c)


def _split(x: Complex, factor: int) -> Complex:
    """Cooley and Tukey's: transform the columns of a table, turn each cell, then the rows."""
    shape = x[0].shape
    other = shape[-1] // factor
    a, b = (ops.move_axis(ops.reshape(each, (*shape[:-1], factor, other)), -1, -2) for each in x)
    twiddles = _roots(np.outer(np.arange(other), np.arange(factor)), shape[-1])
    a, b = (ops.move_axis(each, -1, -2) for each in _times(transform(a, b), twiddles))
    a, b = (ops.reshape(ops.move_axis(each, -1, -2), shape) for each in transform(a, b))
    return a, b


def _by_convolution(x: Complex) -> Complex:
    """Bluestein's, for a prime length: a convolution with a chirp, done at a power of two."""
    length = x[0].shape[-1]
    padded = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    a, b = (fitted(each, padded) for each in _times(x, chirp))
    a, b = inverse(*_times(transform(a, b), np.fft.fft(kernel)))
    return _times((fitted(a, length), fitted(b, length)), chirp)


def fitted(x: Value, length: int) -> Value:
    """The last axis cut, or padded with zeros, to this length."""
    return ops.pad_constant(x, [*[(0, 0)] * (x.rank - 1), (0, length - x.shape[-1])])


def transform(real: Value, imaginary: Value | None = None, count: int | None = None) -> Complex:
    """The first `count` frequencies, or all of them."""
    length = real.shape[-1]
    count = length if count is None else count
    if length <= LONGEST_DIRECT:
        return _direct(real, imaginary, count)
    x = real, imaginary or ops.zeros_like(real)
    factor = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    a, b = _split(x, factor) if factor > 1 else _by_convolution(x)
    return fitted(a, count), fitted(b, count)


def inverse(real: Value, imaginary: Value) -> Complex:
    b, a = transform(imaginary, real)
    return a / real.shape[-1], b / real.shape[-1]


def inverse_real(real: Value, imaginary: Value, length: int) -> Value:
    """The real signal of this length, from the first half of its spectrum."""
    steps = np.arange(length)
    uses = np.where(2 * steps > length, 0, np.where(2 * steps % length == 0, 1, 2))
    a, b = (fitted(each, length) * ops.constant(uses, real.dtype) for each in (real, imaginary))
    return inverse(a, b)[0]
