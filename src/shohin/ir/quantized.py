"""The primitives of quantised and compressed models.

Dequantising needs none: it is a cast, a subtraction and a multiplication, which
`transforms.integers` follows through the graph.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from shohin.ir.contraction import Conv
from shohin.ir.core import Leaf, Node, TensorType, Value, constant
from shohin.ir.dtypes import FLOAT32, INT32, is_float
from shohin.ir.elementwise import Elementwise, bitcast, elementwise, where, widen
from shohin.ir.movement import broadcast
from shohin.ir.shapes import require
from shohin.specs import Array, DType

# So few weights are widened once and for all: their layers reuse them most, and run quickest so.
FEW_WEIGHTS = 1 << 16


@dataclass(frozen=True, eq=False)
class Stored(Leaf):
    """A constant that nothing folds, so that what decodes it stays in the graph.

    The pipeline hands it to kernels as it is where it can, and folds what remains.
    """

    array: Array

    def evaluate(self) -> Array:
        return self.array


def stored(x: Value) -> Value:
    """x, kept from folding if it is a constant of under 32 bits that could be a layer's weights."""
    if x.array is None or x.rank < 2 or x.size < 2 or x.dtype.itemsize > 2:
        return x
    return Node(Stored(x.type, x.array), ()).output


def widen_weights(x: Value) -> Value:
    """As `widen`, but many constants of float16 or bfloat16 stay so until a kernel loads them."""
    is_large = x.array is not None and x.dtype.itemsize == 2 and x.size > FEW_WEIGHTS
    return widen(stored(x) if is_large and is_float(x.dtype) else x)


@dataclass(frozen=True)
class Quantize(Elementwise):
    """clip(round(steps) + zero, low, high) of float32 operands, with halves to even.

    As float32 it keeps NaN, and the gradient passes straight through to the steps that were not
    clipped. As int8 or uint8, NaN becomes `low`. `zero` is whole, and fits `dtype`.
    """

    dtype: DType
    low: int
    high: int
    moderate: bool = False  # A promise that the steps are numbers well inside int32's range.

    def result_type(self, *dtypes: DType) -> DType:
        require(dtypes == (FLOAT32, FLOAT32), f"cannot quantise {dtypes[0]}")
        return self.dtype

    def meaning(self, steps: Array, zero: Array) -> Any:
        larger = np.maximum if self.dtype == FLOAT32 else np.fmax
        return np.minimum(larger(np.rint(steps) + zero, self.low), self.high)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value | None:
        if position:
            return None
        whole = elementwise("round", node.inputs[0]) + node.inputs[1]
        return where((whole >= self.low) & (whole <= self.high), cotangent, 0)


@dataclass(frozen=True)
class MultiplyAdd(Elementwise):
    """a * b + c of float32, rounded once where the processor can."""

    def result_type(self, *dtypes: DType) -> DType:
        return dtypes[0]

    def meaning(self, a: Array, b: Array, c: Array) -> Any:
        return a.astype(np.float64) * b + c


@dataclass(frozen=True)
class HalfCast(Elementwise):
    """From float32 to float16 or back, for a processor that has the instructions."""

    dtype: DType

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype

    def meaning(self, x: Array) -> Any:
        return x.astype(self.dtype)


@dataclass(frozen=True)
class Lookup(Elementwise):
    """Any function from bytes to bytes: the table's entry at the operand's bits."""

    dtype: DType
    table: bytes

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype

    def meaning(self, x: Array) -> Any:
        return np.frombuffer(self.table, self.dtype)[x.view(np.uint8)]


@dataclass(frozen=True)
class FilledConv(Conv):
    """A convolution of bytes whose padding holds a third operand: a byte, or one a channel."""

    def infer(self, x: TensorType, weights: TensorType, *fill: TensorType) -> TensorType:
        return super().infer(x, weights)

    def evaluate(self, x: Array, weights: Array, *fill: Array) -> Array:
        wide = weights.astype(INT32)
        sums = wide.sum(tuple(range(len(self.window.axes))), INT32)
        by_group = sums.reshape(len(sums), self.groups, -1)
        pixel = np.broadcast_to(fill[0].astype(INT32), x.shape[-1:])
        filled = np.einsum("gi,igo->go", pixel.reshape(self.groups, -1), by_group)
        return np.asarray(super().evaluate(x.astype(INT32) - fill[0], wide) + filled.ravel())


def padding_pixel(fill: Value, channels: int) -> Value:
    """The fill for each channel. As a constant it is spelt out, so that no call need write it."""
    pixel = broadcast(fill, (channels,))
    return pixel if pixel.array is None else constant(pixel.array.copy())


def flipped(raw: Value) -> Value:
    """uint8 less 128 as int8, or int8 plus 128 as uint8."""
    other = np.dtype(np.int8 if raw.dtype == np.uint8 else np.uint8)
    return bitcast(raw, other) ^ np.array(128).astype(other).item()
