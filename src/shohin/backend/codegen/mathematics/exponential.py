"""exp, and the functions built on it. All start from x = n ln 2 + r, with |r| <= ln 2 / 2.

float32 is the hot path, and has minimax polynomials, which tools/fit_polynomials.py derives.
float64 has plain Taylor series.
"""

from __future__ import annotations

import math

from shohin.backend.codegen.mathematics.floats import (
    LN2,
    exponent_bias,
    fraction_bits,
    is_single,
    magnitude,
    nearest_multiple,
    pieces,
    polynomial,
)
from shohin.backend.codegen.vector import Vector

# (exp(r) - 1) / r
_EXP = (0.9999997, 0.49999148, 0.16667648, 0.041898254, 0.008289833)  # Relative error 9.2e-08.
# (exp(r) - 1 - r) / r ** 2
_EXPM1 = (0.49999997, 0.16666546, 0.041667435, 0.008366273, 0.0013870713)  # Relative error 1.4e-08.
# erf(x) / sqrt(1 - erf(x) ** 2) / x, in x ** 2
_ERF = (
    1.1283792,
    0.34221905,
    0.08048502,
    0.012578019,
    0.001473296,
    8.608118e-05,
    2.7180968e-05,
    -1.8748153e-06,
    2.3345874e-07,
)  # Relative error 5.2e-08.

_TAYLOR = tuple(1 / math.factorial(power) for power in range(14))
_LN2 = float(LN2)


def _reduce(x: Vector, offset: int) -> tuple[Vector, Vector]:
    """r, and an integer whose low bits are n + offset."""
    count, bits = nearest_multiple(x, 1 / _LN2, offset)
    for piece in pieces(LN2, 15 if is_single(x) else 40, 2):
        x = count.multiply_add(-piece, x)
    return x, bits


def _from_exponent(biased: Vector, like: Vector) -> Vector:
    """A power of two. The lowest biased exponent gives zero, and the highest gives infinity."""
    return (biased << fraction_bits(like)).bitcast(like.dtype)


def _exp_near_zero(r: Vector) -> Vector:
    return polynomial(r, (1, *_EXP) if is_single(r) else _TAYLOR)


def _expm1_near_zero(r: Vector) -> Vector:
    return polynomial(r, _EXPM1 if is_single(r) else _TAYLOR[2:]).multiply_add(r * r, r)


def _saturation(x: Vector) -> float:
    """exp(-saturation) vanishes beside 1."""
    return (fraction_bits(x) + 4) * _LN2


def exp(x: Vector, correction: Vector | None = None) -> Vector:
    """exp(x + correction), where the correction is far smaller than 1."""
    bias = exponent_bias(x)
    # 2 ** n comes as two factors, which reach both overflow and the subnormal numbers. At the lower
    # bound they are zero, so a masked score avoids the slow underflow of some processors.
    r, biased = _reduce(x.at_least(-2 * bias * _LN2).at_most((bias + 2) * _LN2), 2 * bias)
    half = biased >> 1
    near = _exp_near_zero(r if correction is None else r + correction)
    return near * _from_exponent(half, x) * _from_exponent(biased - half, x)


def expm1(x: Vector) -> Vector:
    bias = exponent_bias(x)
    r, biased = _reduce(x.at_least(-_saturation(x)).at_most((bias + 1.25) * _LN2), bias - 1)
    half_scale = _from_exponent(biased, x)  # 2 ** n itself may overflow where the result does not.
    result = half_scale.multiply_add(_expm1_near_zero(r), half_scale - 0.5) * 2
    return (magnitude(x) < 2.0**-60).select(x, result)


def tanh(x: Vector) -> Vector:
    """e / (e + 2) for e = expm1(2 |x|), which cancels nowhere and saturates at exactly 1."""
    size = magnitude(x)
    r, biased = _reduce((size + size).at_most(_saturation(x)), exponent_bias(x))
    scale = _from_exponent(biased, x)
    grown = scale.multiply_add(_expm1_near_zero(r), scale - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


def sigmoid(x: Vector) -> Vector:
    """k / (k + k exp(-x)). A small k puts off overflow until the result has underflowed."""
    bias, shift = exponent_bias(x), fraction_bits(x) + 8
    bounded = x.at_least(-(bias + 1 + shift) * _LN2).at_most(_saturation(x))
    r, biased = _reduce(-bounded, bias - shift)
    return 2.0**-shift / _exp_near_zero(r).multiply_add(_from_exponent(biased, x), 2.0**-shift)


def erf(x: Vector) -> Vector:
    if not is_single(x):
        return _double_erf(x)
    # u / sqrt(1 + u ** 2) flattens the error of u as it nears 1, so one polynomial covers all x.
    bounded = x.at_least(-4.5).at_most(4.5)
    u = bounded * polynomial(bounded * bounded, _ERF)
    return u / u.multiply_add(u, 1).intrinsic("sqrt")


def _double_erf(x: Vector) -> Vector:
    """The Taylor series below 1. Above it, erfc's integral by the trapezoidal rule.

    With a step h, and a term for the integrand's poles, that rule errs by exp(-(pi / h) ** 2).
    """
    size = magnitude(x).at_most(6)
    square, step = size * size, 0.5
    series = [
        (-1) ** term * 2 / (math.sqrt(math.pi) * math.factorial(term) * (2 * term + 1))
        for term in range(19)
    ]
    total = 0.5 / square
    for point in (number * step for number in range(1, 13)):
        total += math.exp(-(point**2)) / (square + point**2)
    poles = 2 / expm1(size * (2 * math.pi / step))
    complement = total * size * (2 * step / math.pi) * exp(-square) - poles
    result = (size < 1).select(size * polynomial(square, series), 1 - complement)
    return result.intrinsic("copysign", x)
