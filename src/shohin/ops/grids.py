"""The grids that a quantised file rounds to, and how training may stretch them.

Training and the export build the same values from here, so they cannot disagree. A grid starts as
the file has it and never shrinks, so a quiet batch cannot spoil it.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ops.quantization import whole_steps
from shohin.specs import Array, DType

# An activation's state has this suffix. It holds what its range has gained below and above, as
# shares of the width that the file gave it.
GROWTH = ".growth"
BIAS_LIMIT = 2**30  # Half of int32, which leaves the other half for the sum of products.
_LEAST_SCALE = np.float32(1e-8)  # For a channel of zeros, whose scale a file may give as zero.
ALMOST_HALF = 0.49  # How far past its last step a weight may lie, and still round to it.
_SEVEN_BITS = 64  # Some files keep weights this small, so that pairs of products fit in int16.
_LEAST_ROOM = 1 / 8  # A side with less of the range is cut off on purpose, as by a ReLU.


@dataclass(frozen=True)
class Grid:
    """real = (raw - zero) * scale, for raw from low to high. The arrays broadcast against it."""

    scale: Array
    zero: Array
    low: int
    high: int

    @staticmethod
    def of_type(dtype: DType, scale: Array, zero: Array) -> Grid:
        import ml_dtypes

        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        low, high = max(int(limits.min), -BIAS_LIMIT), min(int(limits.max), BIAS_LIMIT)
        scale = np.asarray(scale, np.float32)
        return Grid(np.where(scale == 0, _LEAST_SCALE, scale), zero.astype(np.float32), low, high)

    @staticmethod
    def of_weights(raw: Array, scale: Array, zero: Array) -> Grid:
        """Runtimes rely on weights that avoid -128, or the eighth bit, going on doing so."""
        grid = Grid.of_type(raw.dtype, scale, zero)
        if raw.dtype != np.int8 or raw.min() == grid.low or zero.any():
            return grid
        most = int(np.abs(raw).max())
        most = most if most in (_SEVEN_BITS - 1, _SEVEN_BITS) else grid.high
        return Grid(grid.scale, grid.zero, -most, most)

    def reals(self, raw: Array) -> Array:
        return np.asarray((raw.astype(np.float32) - self.zero) * self.scale)

    def stretch_to_hold(self, weights: Value, exactly: bool = False) -> Value:
        """The factor on the scale with which no weight is clipped: at least 1, unless `exactly`."""
        weights = ops.stop_gradient(ops.cast(weights, FLOAT32))
        shape = (1,) * (weights.rank - self.scale.ndim) + self.scale.shape
        axes = [axis for axis, extent in enumerate(shape) if extent == 1]
        factor = ops.constant(1e-6 if exactly else 1, FLOAT32)
        for extreme, room in (
            (ops.reduce_max(weights, axes, keep=True), self.high - self.zero),
            (-ops.reduce_min(weights, axes, keep=True), self.zero - self.low),
        ):
            reach = np.where(room > 0, room + ALMOST_HALF * (not exactly), np.inf) * self.scale
            factor = ops.maximum(factor, extreme / ops.constant(reach, FLOAT32))
        return factor

    def grown(self, growth: Value, moves_zero: bool) -> tuple[Value, Value]:
        """An activation's factor on the scale, and its zero point."""
        count, zero = self.high - self.low, ops.constant(self.zero)
        below, above = (ops.reshape(each * count, ()) for each in ops.split(growth, 0, [1, 1]))
        if moves_zero:
            factor = (below + above) / count + 1
            return factor, ops.round_even((zero - self.low + below) / factor) + self.low
        rooms = float((self.zero - self.low).max()), float((self.high - self.zero).max())
        first, second = (
            gain * (1 / room if room >= count * _LEAST_ROOM else 0)
            for gain, room in zip((below, above), rooms, strict=True)
        )
        return ops.maximum(first, second) + 1, zero

    @property
    def is_rectified(self) -> bool:
        return bool(np.all(self.zero == self.low))

    @property
    def ends_at_six(self) -> bool:
        """Converters drop a ReLU6 that the range does for free, so that range must stay."""
        ends = (self.high - self.low) * self.scale
        return self.is_rectified and bool(np.all(np.abs(ends - 6) < self.scale / 4))

    def steps(self, x: Value, factor: Value | None = None, zero: Value | None = None) -> Value:
        """The raw numbers, as floats. The gradient passes straight through the rounding."""
        scaled = ops.cast(x, FLOAT32) / self.stretched(factor)
        return whole_steps(scaled, zero or ops.constant(self.zero), self.low, self.high)

    def rounded(self, x: Value, factor: Value | None = None, zero: Value | None = None) -> Value:
        zero = zero or ops.constant(self.zero)
        return (self.steps(x, factor, zero) - zero) * self.stretched(factor)

    def stretched(self, factor: Value | None) -> Value:
        return ops.constant(self.scale) if factor is None else factor * ops.constant(self.scale)


def worked_out(value: Value) -> Array:
    """The contents of a value that was built from constants."""
    assert value.array is not None
    return value.array
