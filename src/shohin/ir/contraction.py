"""Matrix products and convolutions.

Activations are channels-last, and filters are [kernel..., input channels / groups, output
channels]. Operands of int16 give an exact int32 result, which is how quantised layers are
written: subtract the zero points, contract, requantise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from shohin.ir.core import Node, Primitive, TensorType, Value, apply, full
from shohin.ir.dtypes import FLOAT32, INT16, INT32
from shohin.ir.elementwise import cast, widen
from shohin.ir.extents import bounds, most, same
from shohin.ir.movement import expand_axis, move_axis, pad_constant, reshape, with_rank
from shohin.ir.shapes import ShapeError, broadcast_shape, require
from shohin.ir.window import Slide, Window
from shohin.specs import Array, DType


def product_type(a: DType, b: DType) -> DType:
    if a.itemsize + b.itemsize < 4 and {a.kind, b.kind} <= {"i", "u"}:
        return INT32  # The builder widens bytes, but a rewrite may bring them back.
    if a.name == "bfloat16" == b.name or (a == FLOAT32 and b.itemsize < 4):
        return FLOAT32  # Likewise, weights may be narrower than what they multiply.
    if a != b or a.kind not in "fiu":
        raise ShapeError(f"cannot multiply {a} by {b}")
    return INT32 if a == INT16 else a


@dataclass(frozen=True)
class Matmul(Primitive):
    """[batch..., m, k] x [batch..., k, n]. Batch axes of one element broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        require(a.shape[-1] == b.shape[-2], f"cannot multiply {list(a.shape)} by {list(b.shape)}")
        batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
        return TensorType((*batch, a.shape[-2], b.shape[-1]), product_type(a.dtype, b.dtype))

    def evaluate(self, a: Array, b: Array) -> Array:
        shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        result = np.empty(shape, product_type(a.dtype, b.dtype))
        # BLAS keeps narrow products on one thread. Its other threads would spin long after.
        width = max(2**17 // (a.shape[-2] * a.shape[-1] or 1), 256)
        for start in range(0, shape[-1], width):
            columns = (..., slice(start, start + width))
            np.matmul(a, b[columns], result[columns], dtype=result.dtype)
        return result

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        a, b = node.inputs
        if position == 0:
            return matmul(cotangent, move_axis(b, -1, -2))
        return matmul(move_axis(a, -1, -2), cotangent)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == node.output.rank - 1 - position else axis


@dataclass(frozen=True)
class _Convolution(Primitive):
    window: Window
    groups: int

    def _require_filter(self, weights: TensorType) -> None:
        require(
            weights.shape[:-2] == self.window.size and len(weights.shape) > 2,
            f"filters {list(weights.shape[:-2])} do not have kernel {list(self.window.size)}",
        )
        require(
            self.groups > 0 and weights.shape[-1] % self.groups == 0,
            f"{weights.shape[-1]} filters do not divide into {self.groups} groups",
        )

    def _grouped(self, array: Array) -> Array:
        dtype = product_type(array.dtype, array.dtype)
        return array.astype(dtype, copy=False).reshape(*array.shape[:-1], self.groups, -1)


def _require_image(x: TensorType, spatial: tuple[int, ...], channels: int) -> None:
    require(
        x.shape[1:] == (*spatial, channels),
        f"expected {channels} channels of {list(spatial)}, "
        f"found {x.shape[-1]} of {list(x.shape[1:-1])}",
    )


@dataclass(frozen=True)
class Conv(_Convolution):
    def infer(self, x: TensorType, weights: TensorType) -> TensorType:
        self._require_filter(weights)
        _require_image(x, self.window.inputs, weights.shape[-2] * self.groups)
        shape = (x.shape[0], *self.window.outputs, weights.shape[-1])
        return TensorType(shape, product_type(x.dtype, weights.dtype))

    def evaluate(self, x: Array, weights: Array) -> Array:
        x, weights = self._grouped(x), self._grouped(weights)
        y = np.zeros((len(x), *self.window.outputs, *weights.shape[-2:]), x.dtype)
        for tap, source, target in self.window.taps():
            y[target] += np.einsum("...gi,igo->...go", x[source], weights[tap], optimize=True)
        return y.reshape(*y.shape[:-2], -1)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        x, weights = node.inputs
        if position == 0:
            return conv_transpose(cotangent, weights, self.window, self.groups)
        return _contract(ConvFilterGradient(self.window, self.groups), x, cotangent)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return 0 if position == axis == 0 else None


@dataclass(frozen=True)
class ConvTranspose(_Convolution):
    """The adjoint of Conv in its input: from the window's outputs back to its inputs."""

    def infer(self, y: TensorType, weights: TensorType) -> TensorType:
        self._require_filter(weights)
        _require_image(y, self.window.outputs, weights.shape[-1])
        shape = (y.shape[0], *self.window.inputs, weights.shape[-2] * self.groups)
        return TensorType(shape, product_type(y.dtype, weights.dtype))

    def evaluate(self, y: Array, weights: Array) -> Array:
        y, weights = self._grouped(y), self._grouped(weights)
        x = np.zeros((len(y), *self.window.inputs, self.groups, weights.shape[-3]), y.dtype)
        for tap, source, target in self.window.taps():
            x[source] += np.einsum("...go,igo->...gi", y[target], weights[tap], optimize=True)
        return x.reshape(*x.shape[:-2], -1)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        y, weights = node.inputs
        if position == 0:
            return conv(cotangent, weights, self.window, self.groups)
        return _contract(ConvFilterGradient(self.window, self.groups), cotangent, y)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return 0 if position == axis == 0 else None


@dataclass(frozen=True)
class ConvFilterGradient(_Convolution):
    """The adjoint of Conv in its filters, from its input and its output's cotangent."""

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        return TensorType((*self.window.size, x.shape[-1] // self.groups, y.shape[-1]), x.dtype)

    def evaluate(self, x: Array, y: Array) -> Array:
        x, y = self._grouped(x), self._grouped(y)
        weights = np.zeros((*self.window.size, x.shape[-1], *y.shape[-2:]), x.dtype)
        for tap, source, target in self.window.taps():
            pixels = [part.reshape(-1, *part.shape[-2:]) for part in (x[source], y[target])]
            weights[tap] = np.einsum("pgi,pgo->igo", *pixels, optimize=True)
        return weights.reshape(*weights.shape[:-2], -1)


def _contract(operation: Primitive, a: Value, b: Value) -> Value:
    require(a.dtype == b.dtype, f"cannot multiply {a.dtype} by {b.dtype}")
    left, right = widen(a), widen(b)
    if left.dtype.itemsize == 1 and left.dtype.kind in "iu":
        left, right = cast(left, INT16), cast(right, INT16)
    if a.size == 0 or b.size == 0:
        empty = Node(operation, (left, right)).output
        result = full(empty.shape, 0, empty.dtype)
    else:
        result = apply(operation, left, right)
    return result if a.dtype == INT16 else cast(result, a.dtype)


def matmul(a: Value, b: Value) -> Value:
    """numpy.matmul, vectors and broadcasting included."""
    require(a.rank and b.rank, "cannot take the matrix product of a scalar")
    if b.rank == 1:
        product = matmul(a, expand_axis(b, 1))
        return reshape(product, product.shape[:-1])
    if a.rank == 1:
        product = matmul(expand_axis(a, 0), b)
        return reshape(product, (*product.shape[:-2], product.shape[-1]))
    rank = max(a.rank, b.rank)
    a, b = with_rank(a, rank), with_rank(b, rank)
    if rank > 2 and a.size and all(same(extent, 1) for extent in b.shape[:-2]):
        product = matmul(reshape(a, (-1, a.shape[-1])), reshape(b, b.shape[-2:]))
        return reshape(product, (*a.shape[:-1], b.shape[-1]))
    return _contract(Matmul(), a, b)


def _room_after(axis: Slide) -> int:
    """A constant where one will do, as that keeps free extents simple."""
    longest = bounds(axis.after)[1]
    return most(longest if longest <= axis.span else axis.after, 0)


def padded_for_real(x: Value, window: Window, fill: float = 0) -> tuple[Value, Window]:
    """x with the window's padding in memory, and the window that then needs none."""
    pads = [(axis.before, _room_after(axis)) for axis in window.axes]
    x = pad_constant(x, [(0, 0), *pads, (0, 0)], fill)
    pairs = zip(window.axes, x.shape[1:-1], strict=True)
    return x, Window(tuple(replace(axis, inputs=extent, before=0) for axis, extent in pairs))


def conv(x: Value, weights: Value, window: Window, groups: int = 1) -> Value:
    return _contract(Conv(window, groups), x, weights)


def conv_transpose(y: Value, weights: Value, window: Window, groups: int = 1) -> Value:
    """`window` and `weights` are those of the convolution that maps the result back to y."""
    return _contract(ConvTranspose(window, groups), y, weights)
