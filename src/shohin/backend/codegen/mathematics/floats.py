"""What the elementary functions share: the layout of floats, polynomials and exact arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from shohin.backend.codegen.vector import Number, Vector

PRECISE_BITS = 1280  # Enough of pi to reduce the largest float64.


def _inverse_tangent(divisor: int, sign: int) -> Fraction:
    """atan(1 / divisor) for a sign of -1, and atanh for +1, by the Taylor series in fixed point."""
    one = 1 << (PRECISE_BITS + 32)
    total, term, number = 0, one // divisor, 0
    while term:
        total += sign**number * (term // (2 * number + 1))
        term, number = term // divisor**2, number + 1
    return Fraction(total, one)


LN2 = 2 * _inverse_tangent(3, 1)
PI = 16 * _inverse_tangent(5, -1) - 4 * _inverse_tangent(239, -1)  # Machin's formula.


def pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to `number`. All but the last have `bits` bits, for exact multiples."""
    found = []
    for _ in range(count - 1):
        fraction, exponent = math.frexp(number)
        found.append(math.ldexp(round(fraction * 2**bits), exponent - bits))
        number -= Fraction(found[-1])
    return [*found, float(number)]


def is_single(x: Vector) -> bool:
    return x.dtype.itemsize == 4


def fraction_bits(x: Vector) -> int:
    return 23 if is_single(x) else 52


def exponent_bias(x: Vector) -> int:
    return 127 if is_single(x) else 1023


def smallest_normal(x: Vector) -> float:
    return 2.0 ** (1 - exponent_bias(x))


def bits_of(x: Vector) -> Vector:
    return x.bitcast(np.uint32 if is_single(x) else np.uint64)


def magnitude(x: Vector) -> Vector:
    return x.intrinsic("fabs")


def nearest_multiple(x: Vector, factor: float, offset: int = 0) -> tuple[Vector, Vector]:
    """n = round(x * factor) as a float, and an integer whose low bits are n + offset.

    Adding a large number leaves the sum no bits for a fraction. |n| must be under 2 ** 21.
    """
    large = 1.5 * 2 ** fraction_bits(x) + offset
    shifted = x.multiply_add(factor, large)
    return shifted - large, bits_of(shifted)


def polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """By Horner's rule. The constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def any_lane(condition: Vector) -> Vector:
    if condition.lanes == 1:
        return condition
    name = f"llvm.vector.reduce.or.v{condition.lanes}i1"
    return condition.code.call(name, [condition], condition.dtype, 1)


def exact_sum(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """a + b and its rounding error (Knuth)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def exact_product(a: Vector, factor: Number) -> tuple[Vector, Vector]:
    """a * factor and its rounding error, in float64. Both must be well short of overflow."""
    b = a.like(factor)
    product = a * b
    if a.code.target.has_fused_multiply_add:
        return product, a.multiply_add(b, -product)

    def halves(x: Vector) -> tuple[Vector, Vector]:
        """Two parts of 26 bits, whose products are exact (Dekker)."""
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
