"""Powers and exact remainders."""

from __future__ import annotations

import math

import numpy as np

from shohin.backend.codegen.mathematics.exponential import exp
from shohin.backend.codegen.mathematics.floats import (
    any_lane,
    bits_of,
    exact_product,
    fraction_bits,
    is_single,
    magnitude,
    smallest_normal,
)
from shohin.backend.codegen.mathematics.logarithm import extended_log, log
from shohin.backend.codegen.vector import Vector


def power(base: Vector, exponent: Vector) -> Vector:
    """C's pow for floats. Integers wrap, and their negative powers round towards zero."""
    base, exponent = base.matched(exponent)
    if exponent.literal in (1, 2, 3):
        return math.prod([base] * (int(exponent.literal) - 1), start=base)
    return _float_power(base, exponent) if base.is_float else _integer_power(base, exponent)


def _integer_power(base: Vector, exponent: Vector) -> Vector:
    code = base.code
    negative = exponent < 0
    # Of a negative exponent, only the parity matters.
    remaining = code.mutable(negative.select(exponent & 1, exponent))
    result, square = code.mutable(base.like(1)), code.mutable(base)
    with code.repeat() as again:
        result.value = (remaining.value & 1).equals(0).select(1, square.value) * result.value
        square.value *= square.value
        remaining.value >>= 1
        again.value = any_lane(remaining.value.differs(0))
    return (negative & base.differs(1) & base.differs(-1)).select(0, result.value)


def _is_whole(size: Vector) -> Vector:
    large = 2.0 ** fraction_bits(size)
    return (size >= large) | (size + large - large).equals(size)


def _positive_power(base: Vector, exponent: Vector) -> Vector:
    """exp(exponent * log(base)). exp magnifies its argument's error, so that has extra bits."""
    if is_single(base):
        product = log(base.convert(np.float64)) * exponent.convert(np.float64)
        high = product.convert(np.float32)
        low = (product - high.convert(np.float64)).convert(np.float32)
    else:
        logarithm, error = extended_log(base)
        high, low = exact_product(logarithm, exponent)
        low = error.multiply_add(exponent, low)
    return exp(high, (magnitude(high) < 1000).select(low, 0))


def _float_power(base: Vector, exponent: Vector) -> Vector:
    size, steps = magnitude(base), magnitude(exponent)
    whole = _is_whole(steps)
    result = (size.equals(1) & whole).select(1, _positive_power(size, exponent))
    result = (whole & ~_is_whole(steps * 0.5)).select(result.intrinsic("copysign", base), result)
    result = ((base < 0) & (base > -math.inf) & ~whole).select(math.nan, result)
    return (base.equals(1) | exponent.equals(0)).select(1, result)


def remainder(dividend: Vector, divisor: Vector) -> Vector:
    """C's fmod, by long division: one turn for each bit of the largest quotient.

    Each subtraction is of a number at least half as large, and so is exact.
    """
    dividend, divisor = dividend.matched(divisor)
    code, width, smallest = dividend.code, fraction_bits(dividend), smallest_normal(dividend)
    valid = (magnitude(dividend) < math.inf) & (magnitude(divisor) > 0)
    start, unit = valid.select(magnitude(dividend), 0), valid.select(magnitude(divisor), 1)
    # The divisor's digits at the dividend's exponent.
    digits = bits_of((unit < smallest).select(unit * 2.0**width, unit)) & (2**width - 1)
    aligned = (bits_of(start.at_least(smallest)) & -(2**width) | digits).bitcast(dividend.dtype)
    rest, multiple = code.mutable(start), code.mutable(aligned)
    with code.repeat() as again:
        fits = (rest.value >= multiple.value) & (rest.value >= unit)
        rest.value -= fits.select(multiple.value, 0)
        multiple.value *= 0.5
        again.value = any_lane(rest.value >= unit)
    return valid.select(rest.value.intrinsic("copysign", dividend), math.nan)
