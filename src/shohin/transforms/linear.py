"""What is known of a tensor that was dequantised: it is a linear function of integers."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from shohin import ops
from shohin.ir.core import Value, apply, without_repeats
from shohin.ir.dtypes import FLOAT32, INT32, extremes, is_integer
from shohin.ir.quantized import MultiplyAdd, Quantize
from shohin.specs import Array, DType, Shape

MOST_TERMS = 3  # A layer's sum, a residual, and one to spare.


def compact(array: Array | float) -> Array:
    """One number, if the elements agree."""
    array = without_repeats(np.asarray(array))
    return np.asarray(array.flat[0]) if np.all(array == array.flat[0]) else array


def factor(value: Value) -> Array | None:
    """A constant's contents, if it has one number for the tensor or for each channel."""
    if value.array is None or not value.size or value.dtype.kind not in "fiu":
        return None
    array = without_repeats(value.array)
    return compact(array) if array.size == max(array.shape, default=1) else None


def operand(array: Array | float, dtype: DType, rank: int) -> Value:
    return ops.with_rank(ops.constant(compact(array).astype(dtype)), rank)


def reshaped(array: Array, old: Shape, new: Shape) -> Array | None:
    """A factor that broadcast over shape `old`, for the same elements in shape `new`."""
    if array.ndim == 0:
        return array
    varying = [axis for axis, extent in enumerate(array.shape) if extent > 1]
    first, stop = varying[0], varying[-1] + 1
    # Counted from the end, so that free extents before the channels play no part.
    inner, outer = math.prod(old[stop:]), math.prod(old[first:])
    sizes = [math.prod(new[axis:]) for axis in range(len(new) + 1)]
    if not all(isinstance(size, int) for size in (inner, outer)):
        return None
    known = [(axis, size) for axis, size in enumerate(sizes) if isinstance(size, int)]
    start = max((axis for axis, size in known if size % outer == 0), default=None)
    end = min(axis for axis, size in known if inner % size == 0)
    if start is None or sizes[start] // sizes[end] > 64 * array.size:
        return None
    middle = np.broadcast_to(array.reshape(array.shape[first:stop]), old[first:stop])
    whole = (sizes[start] // outer, middle.size, inner // sizes[end])
    spread = np.broadcast_to(middle.reshape(-1, 1), whole)
    return spread.reshape((1,) * start + new[start:end] + (1,) * (len(new) - end))


def whole_numbers(array: Array) -> Array | None:
    """The integers that these are, but for float32's rounding of scales."""
    nearest = np.rint(array)
    close = np.abs(array - nearest) <= 1e-3 + 3e-7 * np.abs(nearest)
    return compact(nearest.astype(np.int64)) if np.all(close & (abs(nearest) < 2**30)) else None


def span(raw: Value) -> tuple[float, float]:
    """The lowest and highest values that integers can hold."""
    operation = raw.operation
    return (
        (operation.low, operation.high) if isinstance(operation, Quantize) else extremes(raw.dtype)
    )


@dataclass(frozen=True)
class Linear:
    """clip(sum of cast(term) * scale + offset, low, high). Arrays broadcast over the tensor.

    Scales are float32, and combine in the order that other runtimes multiply them.
    """

    terms: tuple[Value, ...]
    scales: tuple[Array, ...]
    offset: Array = field(default_factory=lambda: np.zeros(()))
    low: Array = field(default_factory=lambda: np.array(-np.inf))
    high: Array = field(default_factory=lambda: np.array(np.inf))

    @staticmethod
    def of(term: Value, scale: Array | float = 1) -> Linear:
        return Linear((term,), (compact(scale).astype(np.float32),))

    @property
    def is_clipped(self) -> bool:
        return bool(np.isfinite(self.low).any() or np.isfinite(self.high).any())

    @property
    def is_bytes(self) -> bool:
        """Whether it is one tensor of bytes, dequantised."""
        return len(self.terms) == 1 and self.terms[0].dtype.itemsize == 1 and not self.is_clipped

    @property
    def zero_point(self) -> Array | None:
        """For one term: what it holds where the tensor is zero, if that is a whole number."""
        return whole_numbers(np.where(self.offset == 0, 0, -self.offset / self.scales[0]))

    @property
    def largest(self) -> float:
        """A bound on its size before it is clipped."""
        sizes = [max(map(abs, span(term))) for term in self.terms]
        products = (
            size * np.abs(scale).max() for size, scale in zip(sizes, self.scales, strict=True)
        )
        return float(sum(products) + np.abs(self.offset).max())

    def scaled(self, change: Callable[[Array], Array]) -> Linear | None:
        """After a multiplication or a division."""
        scales = tuple(compact(change(scale)) for scale in self.scales)
        if not all(np.isfinite(scale).all() for scale in scales):
            return None
        result = Linear(self.terms, scales, compact(change(self.offset)))
        if not self.is_clipped:
            return result
        ends = change(self.low), change(self.high)
        if np.isnan(ends[0] + 0 * np.sign(ends[1])).any():
            return None
        return result.clipped(np.minimum(*ends), np.maximum(*ends))

    def shifted(self, amount: Array) -> Linear | None:
        offset, low, high = (compact(each + amount) for each in (self.offset, self.low, self.high))
        return (
            replace(self, offset=offset, low=low, high=high) if np.isfinite(amount).all() else None
        )

    def plus(self, other: Linear) -> Linear | None:
        terms = self.terms + other.terms
        if self.is_clipped or other.is_clipped or len(terms) > MOST_TERMS:
            return None
        return Linear(terms, self.scales + other.scales, compact(self.offset + other.offset))

    def clipped(self, low: Array | float, high: Array | float) -> Linear:
        ends = (compact(np.minimum(np.maximum(end, low), high)) for end in (self.low, self.high))
        return Linear(self.terms, self.scales, self.offset, *ends)

    def moved(
        self, terms: tuple[Value, ...], move: Callable[[Array], Array | None]
    ) -> Linear | None:
        """For rearranged terms. `move` does likewise to a factor that varies, if it can."""
        arrays = []
        for array in (self.offset, self.low, self.high, *self.scales):
            if (found := move(array) if array.ndim else array) is None:
                return None
            arrays.append(found)
        return Linear(terms, tuple(arrays[3:]), *arrays[:3])

    def unclipped_value(self) -> Value:
        """As float32. A sum's offset is added while it is an integer, where that is exact."""
        rank, zero = self.terms[0].rank, self.zero_point
        if len(self.terms) == 1 and zero is not None and is_integer(self.terms[0].dtype):
            (term,), exact = self.terms, INT32 if self.terms[0].dtype == INT32 else FLOAT32
            centred = ops.cast(term, exact) + operand(-zero, exact, rank) if zero.any() else term
            return ops.cast(centred, FLOAT32) * operand(self.scales[0], FLOAT32, rank)

        def add(total: Value, pair: tuple[Value, Array]) -> Value:
            term, scale = ops.cast(pair[0], FLOAT32), operand(pair[1], FLOAT32, rank)
            return apply(MultiplyAdd(), term, scale, total)

        pairs = zip(self.terms, self.scales, strict=True)
        return reduce(add, pairs, operand(self.offset, FLOAT32, rank))
