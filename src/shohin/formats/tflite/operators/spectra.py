"""The Fourier transform of audio front ends. A complex number is two float32 in one uint64."""

from __future__ import annotations

import numpy as np

from shohin.formats.tflite.registry import Layer, integers, operator
from shohin.graph import ops
from shohin.graph.core import Value, require
from shohin.graph.dtypes import FLOAT32, UINT32

COMPLEX_OPERATORS = {
    *("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SHAPE"),
    *("CONCATENATION", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "GATHER", "REVERSE_V2"),
}
LONGEST_TRANSFORM = 8192  # It is a matrix product, whose table grows with the square of this.


def _parts(z: Value) -> tuple[Value, Value]:
    require(z.dtype == np.uint64, f"expected complex numbers, found {z.dtype}")
    return ops.bitcast(ops.cast(z, UINT32), FLOAT32), ops.bitcast(
        ops.cast(z >> 32, UINT32), FLOAT32
    )


def _waves(inputs: int, outputs: int, length: int) -> tuple[Value, Value]:
    """The real and imaginary parts of a transform's matrix, [inputs, outputs]."""
    circle = np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64)
    waves = circle[np.outer(np.arange(inputs), np.arange(outputs)) % length]
    return ops.constant(waves.real.copy()), ops.constant(waves.imag.copy())


@operator("RFFT2D")
def real_fourier_2d(layer: Layer, x: Value, lengths: Value) -> Value:
    height, width = integers(lengths, 2)
    require(
        x.rank >= 2 and min(height, width) > 0 and max(height, width) <= LONGEST_TRANSFORM,
        f"cannot transform {list(x.shape)} over {height} by {width}",
    )
    x = ops.slice_axis(ops.slice_axis(x, -2, 0, height), -1, 0, width)
    real, imaginary = (ops.matmul(x, each) for each in _waves(x.shape[-1], width // 2 + 1, width))
    if height > 1:
        cosines, sines = _waves(height, x.shape[-2], height)
        real, imaginary = (
            ops.matmul(cosines, real) - ops.matmul(sines, imaginary),
            ops.matmul(sines, real) + ops.matmul(cosines, imaginary),
        )
    low, high = (ops.cast(ops.bitcast(each, UINT32), np.uint64) for each in (real, imaginary))
    return low | (high << 32)


@operator("REAL", "IMAG")
def part(layer: Layer, z: Value) -> Value:
    return _parts(z)[layer.operator.kind == "IMAG"]


@operator("COMPLEX_ABS")
def magnitude(layer: Layer, z: Value) -> Value:
    real, imaginary = _parts(z)
    return ops.sqrt(real * real + imaginary * imaginary)
