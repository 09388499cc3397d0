"""Circular and hyperbolic functions of float32 and float64, composed from the builder's."""

from __future__ import annotations

import math

from shohin import ops
from shohin.ir.core import Value

_HUGE = 2.0**27  # From here on, x * x + 1 rounds to x * x even in float64.


def tan(x: Value) -> Value:
    return ops.sin(x) / ops.cos(x)


def asin(x: Value) -> Value:
    return 2 * ops.atan(x / (1 + ops.sqrt((1 - x) * (1 + x))))


def acos(x: Value) -> Value:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


def sinh(x: Value) -> Value:
    # By the half angle, which neither cancels near zero nor overflows before the result does.
    up, down = ops.expm1(x * 0.5), ops.expm1(x * -0.5)
    return (up - down) * ((up + down) * 0.5 + 1)


def cosh(x: Value) -> Value:
    up, down = ops.exp(x * 0.5), ops.exp(x * -0.5)
    return up * 0.5 * up + down * 0.5 * down


def asinh(x: Value) -> Value:
    size = ops.where(x < 0, -x, x)
    small, large = ops.minimum(size, _HUGE), ops.maximum(size, _HUGE)
    result = ops.log1p(small + small * small / (1 + ops.sqrt(1 + small * small)))
    result = ops.where(size > _HUGE, ops.log(large) + math.log(2), result)
    return ops.where(x < 0, -result, result)


def acosh(x: Value) -> Value:
    excess = ops.minimum(x, _HUGE) - 1
    result = ops.log1p(excess + ops.sqrt(excess) * ops.sqrt(excess + 2))
    return ops.where(x > _HUGE, ops.log(x) + math.log(2), result)


def atanh(x: Value) -> Value:
    return (ops.log1p(x) - ops.log1p(-x)) * 0.5
