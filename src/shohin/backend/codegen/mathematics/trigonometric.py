"""sin, cos and atan: an exact reduction to a short interval, then the Taylor series."""

from __future__ import annotations

import math

import numpy as np

from shohin.backend.codegen.mathematics.floats import (
    PI,
    any_lane,
    bits_of,
    is_single,
    magnitude,
    nearest_multiple,
    pieces,
    polynomial,
)
from shohin.backend.codegen.vector import INDEX, Vector

_SINE = tuple((-1) ** term / math.factorial(2 * term + 1) for term in range(1, 9))
_COSINE = tuple((-1) ** term / math.factorial(2 * term) for term in range(9))
_ARCTANGENT = tuple((-1) ** term / (2 * term + 1) for term in range(1, 20))
_LARGE = 2.0**20  # Below it, a count of quarter turns times 33 bits of pi / 2 is exact.


def _reduce_large(x: Vector) -> tuple[Vector, Vector]:
    """`_reduce` for one large float64, by Payne and Hanek's method.

    x is an integer times a power of two. That power picks the 192 bits of 2 / pi which matter:
    earlier ones add whole turns, and later ones too little. Their product with the integer has two
    bits of quadrant, and then the fraction.
    """
    code, bits = x.code, bits_of(x)
    digits = bits & (2**52 - 1) | 2**52
    exponent = (bits >> 52).at_least(1023)
    scaled_inverse = int(2 ** (2047 - 1075 + 190) * 2 / PI)
    shift = code.name(f"zext {2047 - exponent} to i1216")
    window = code.name(f"trunc i1216 {code.name(f'lshr i1216 {scaled_inverse}, {shift}')} to i192")
    product = code.name(f"mul i192 {window}, {code.name(f'zext {digits} to i192')}")

    def word(lowest: int) -> Vector:
        return code.value(f"trunc i192 {code.name(f'lshr i192 {product}, {lowest}')} to i64", INDEX)

    # A signed fraction, in parts short enough that a cancellation between them is exact.
    parts = [word(126) >> 16, word(94) & (2**48 - 1), word(46) & (2**48 - 1)]
    first, second, third = (part.convert(np.float64) for part in parts)
    fraction = (first * 2.0**48 + second) * 2.0**48 + third
    return fraction * (math.pi / 2 * 2.0**-144), (((word(189) + 1) >> 1).convert(np.uint64))


def _reduce(size: Vector) -> tuple[Vector, Vector]:
    """r and the low bits of n, where size = n pi / 2 + r and |r| <= pi / 4."""
    code, lanes, wide = size.code, size.lanes, size.convert(np.float64)
    count, turns = nearest_multiple(wide, 2 / math.pi)
    r = wide
    for piece in pieces(PI / 2, 33, 2 if is_single(size) else 4):
        r = count.multiply_add(-piece, r)
    angle, quadrant = code.mutable(r), code.mutable(turns)
    large = (wide >= _LARGE) & (wide < math.inf)
    with code.when(any_lane(large)):
        angles, quadrants = code.local(np.float64, lanes), code.local(np.uint64, lanes)
        angles.store(wide)
        for lane in code.loop(0, lanes):
            reduced, counted = _reduce_large((angles + lane).load())
            (angles + lane).store(reduced)
            (quadrants + lane).store(counted)
        angle.value = large.select(angles.load(lanes), r)
        quadrant.value = large.select(quadrants.load(lanes), turns)
    return angle.value.convert(size.dtype), quadrant.value.convert(f"u{size.dtype.itemsize}")


def _shifted_sine(size: Vector, quarter_turns: int) -> Vector:
    r, quadrant = _reduce(size)
    quadrant += quarter_turns
    square, single = r * r, is_single(r)
    sine = polynomial(square, _SINE[:4] if single else _SINE).multiply_add(square * r, r)
    cosine = polynomial(square, _COSINE[:6] if single else _COSINE)
    result = (quadrant & 1).equals(0).select(sine, cosine)
    return (quadrant & 2).equals(0).select(result, -result)


def sin(x: Vector) -> Vector:
    return _shifted_sine(magnitude(x), 0) * x.like(1).intrinsic("copysign", x)


def cos(x: Vector) -> Vector:
    return _shifted_sine(magnitude(x), 1)


def atan(x: Vector) -> Vector:
    """Turning back by none, one or two eighths of a turn leaves a tangent under tan(pi / 8)."""
    size = magnitude(x)
    steep, middling = size > math.sqrt(2) + 1, size > math.sqrt(2) - 1
    rise = steep.select(-1, middling.select(size - 1, size))
    run = steep.select(size, middling.select(size + 1, 1))
    eighths = steep.select(2, middling.select(x.like(1), 0))
    r = rise / run
    square = r * r
    high, low = pieces(PI / 4, 20, 2)
    series = polynomial(square, _ARCTANGENT[:8] if is_single(x) else _ARCTANGENT)
    small = series.multiply_add(square * r, eighths * low)
    return (eighths.multiply_add(high, r) + small).intrinsic("copysign", x)
