"""The Fourier transform of audio front ends. A complex number is two float32 in one uint64."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.formats.tflite.layer import Layer, integers
from shohin.formats.tflite.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, UINT32
from shohin.ir.shapes import require
from shohin.ops import fourier

COMPLEX_OPERATORS = {
    *("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG"),
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "SHAPE"),
    *("CONCATENATION", "PACK", "UNPACK", "SPLIT", "SPLIT_V", "GATHER", "REVERSE_V2"),
}
LONGEST_TRANSFORM = 2**20


def _parts(z: Value) -> tuple[Value, Value]:
    require(z.dtype == np.uint64, f"expected complex numbers, found {z.dtype}")
    real, imaginary = (ops.bitcast(ops.cast(word, UINT32), FLOAT32) for word in (z, z >> 32))
    return real, imaginary


@operator("RFFT2D")
def real_fourier_2d(layer: Layer, x: Value, lengths: Value) -> Value:
    height, width = integers(lengths, 2)
    require(
        x.rank >= 2
        and x.dtype == FLOAT32
        and min(height, width) > 0
        and max(height, width) <= LONGEST_TRANSFORM,
        f"cannot transform {x.type} over {height} by {width}",
    )
    real, imaginary = fourier.transform(fourier.fitted(x, width), count=width // 2 + 1)
    columns = [fourier.fitted(ops.move_axis(each, -2, -1), height) for each in (real, imaginary)]
    if height > 1:
        columns = list(fourier.transform(columns[0], columns[1]))
    real, imaginary = (ops.move_axis(each, -1, -2) for each in columns)
    low, high = (ops.cast(ops.bitcast(each, UINT32), np.uint64) for each in (real, imaginary))
    return low | (high << 32)


@operator("REAL", "IMAG")
def part(layer: Layer, z: Value) -> Value:
    return _parts(z)[layer.operator.kind == "IMAG"]


@operator("COMPLEX_ABS")
def magnitude(layer: Layer, z: Value) -> Value:
    real, imaginary = _parts(z)
    return ops.sqrt(real * real + imaginary * imaginary)
