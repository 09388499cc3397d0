"""Logarithms. With x = 2 ** n (1 + f) and s = f / (2 + f), log x = n ln 2 + 2 atanh s.

1 + f lies between sqrt(1/2) and sqrt(2), so s ** 2 < 0.03 and atanh's Taylor series is short.
"""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from shohin.backend.codegen.mathematics.floats import (
    LN2,
    bits_of,
    exact_product,
    exact_sum,
    exponent_bias,
    fraction_bits,
    is_single,
    magnitude,
    pieces,
    polynomial,
    smallest_normal,
)
from shohin.backend.codegen.vector import Vector

_SERIES = tuple(2 / odd for odd in range(3, 27, 2))  # (2 atanh s - 2 s) / s ** 3, in s ** 2.


def _decompose(x: Vector) -> tuple[Vector, Vector]:
    """n and f, for a positive finite x."""
    width, bias = fraction_bits(x), exponent_bias(x)
    subnormal = x < smallest_normal(x)
    bits = bits_of(subnormal.select(x * 2.0**width, x))
    lowest, one = (int(x.dtype.type(each).view(bits.dtype)) for each in (math.sqrt(0.5), 1))
    moved = bits + (one - lowest)
    count = (moved >> width).convert(np.int32).convert(x.dtype)
    reduced = ((moved & (2**width - 1)) + lowest).bitcast(x.dtype)
    return count - subnormal.select(x.like(bias + width), bias), reduced - 1


def _with_special_cases(x: Vector, result: Vector) -> Vector:
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log(x: Vector, correction: Vector | None = None) -> Vector:
    """log(x) + correction, where the correction is near the result's last place."""
    count, f = _decompose(x)
    s = f / (f + 2)
    square = s * s
    high, low = pieces(LN2, 15 if is_single(x) else 40, 2)
    small = count * low if correction is None else count.multiply_add(low, correction)
    # 2 s = f - s f, which leaves the exact f as the leading term.
    rest = polynomial(square, _SERIES[: 4 if is_single(x) else 10]).multiply_add(square, -f)
    return _with_special_cases(x, count.multiply_add(high, s.multiply_add(rest, small) + f))


def log1p(x: Vector) -> Vector:
    rounded = x + 1
    result = log(rounded, (x - (rounded - 1)) / rounded)
    return (magnitude(x) < 2.0**-60).select(x, result)


def extended_log(x: Vector) -> tuple[Vector, Vector]:
    """The logarithm of a float64 as a sum of two, good to about 64 bits."""
    count, f = _decompose(x)
    divisor, divisor_error = exact_sum(f.like(2), f)
    s = f / divisor
    product, product_error = exact_product(s, divisor)
    s_error = (f - product - product_error - s * divisor_error) / divisor

    square, square_error = exact_product(s, s)
    cube, cube_error = exact_product(square, s)
    two_thirds, two_thirds_error = pieces(Fraction(2, 3), 53, 2)
    cubic, cubic_error = exact_product(cube, two_thirds)
    cubic_error += (cube_error + square_error * s) * two_thirds + cube * two_thirds_error
    tail = cube * square * polynomial(square, _SERIES[1:])

    high, low = pieces(LN2, 40, 2)
    total, first_error = exact_sum(count * high, s * 2)
    total, second_error = exact_sum(total, cubic)
    errors = first_error + second_error + cubic_error + s_error * 2 / (1 - square)
    total, error = exact_sum(total, errors + count * low + tail)
    return _with_special_cases(x, total), error
