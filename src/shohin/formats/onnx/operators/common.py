"""What several families of operators share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Concatenate, ParamSpec

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.shapes import normal_axis, require

Rest = ParamSpec("Rest")


def widened(
    function: Callable[Concatenate[Value, Rest], Value],
) -> Callable[Concatenate[Value, Rest], Value]:
    """Compute a formula of several steps in a wide type, so that it is rounded only once."""

    @wraps(function)
    def wrapper(x: Value, /, *arguments: Rest.args, **keywords: Rest.kwargs) -> Value:
        return ops.cast(function(ops.widen(x), *arguments, **keywords), x.dtype)

    return wrapper


def real(x: Value) -> Value:
    """The value in a type that float arithmetic is done in: float64 for integers."""
    return ops.widen(x) if is_float(x.dtype) else ops.cast(x, "float64")


def scalar(x: Value) -> Value:
    require(x.size == 1, f"expected one number, found {x.type}")
    return ops.reshape(x, ())


def known_integer(x: Value) -> int:
    return int(ops.known(scalar(x)))


def known_extent(x: Value) -> int:
    """A size, which may be free."""
    return ops.known_extents(ops.cast(scalar(x), "int64"))[0]


def distinct_axes(axes: Sequence[int], rank: int) -> list[int]:
    normal = [normal_axis(axis, rank) for axis in axes]
    require(len(set(normal)) == len(normal), f"the axes {list(axes)} name one axis twice")
    return normal


def places_along(x: Value, axis: int) -> Value:
    """0, 1, 2 and so on, shaped to broadcast along this axis of x."""
    return ops.along_axis(ops.iota([x.shape[axis]]), axis, x.rank)


def channels_last(x: Value) -> Value:
    require(x.rank > 2, f"expected a batch, channels and spatial axes, found {x.type}")
    return ops.move_axis(x, 1, -1)


def channels_first(x: Value) -> Value:
    return ops.move_axis(x, -1, 1)


def powers(x: Value, p: int) -> Value:
    require(p > 0, f"p must be positive, not {p}")
    return x * x if p == 2 else ops.absolute(x) if p == 1 else ops.power(ops.absolute(x), p)


def root(x: Value, p: int) -> Value:
    """The root of a sum of powers. At zero it has a gradient of zero, where sqrt's is infinite."""
    if p == 1:
        return x
    zero = ops.equal(x, 0)
    safe = ops.where(zero, 1, x)
    return ops.where(zero, 0, ops.sqrt(safe) if p == 2 else ops.power(safe, 1 / p))
