"""Layers on raw bytes: with the zero points taken out of the products."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

import numpy as np

from shohin import ops
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.core import Primitive, Value, apply, without_repeats
from shohin.ir.dtypes import INT16, INT32, is_float
from shohin.ir.elementwise import Bitcast, Cast, Map
from shohin.ir.movement import Reshape, Transpose
from shohin.ir.quantized import FEW_WEIGHTS, FilledConv, Stored, flipped
from shohin.specs import Array, DType

_WORTH_SUMS = 2048  # Weights. With fewer, summing the activations costs more than bytes save.
_NO_OFFSET = np.zeros((), INT16)

Layer = Conv | ConvTranspose | Matmul


def _unmoved(x: Value) -> tuple[Value, Callable[[Value], Value]]:
    """What x is a reshaped or transposed view of, and the function that makes that view."""
    views: list[Primitive] = []
    while isinstance(x.operation, Reshape | Transpose):
        views.insert(0, x.operation)
        x = x.node.inputs[0]
    return x, lambda other: reduce(lambda value, view: apply(view, value), views, other)


def _uncentred(centred: Value) -> tuple[Value, Value] | None:
    """The bytes of cast(bytes) - zero, and the int32 zero point: one, or one a channel."""
    (x, move), zero = _unmoved(centred), ops.constant(0, INT32)
    if x.operation in (Map("add"), Map("subtract")):
        amount = x.node.inputs[1]
        if amount.size != 1:
            spread = None if amount.array is None else move(ops.broadcast(amount, x.shape)).array
            if spread is None or without_repeats(spread).size != without_repeats(spread).shape[-1]:
                return None
            amount = ops.constant(without_repeats(spread))
        amount = ops.reshape(ops.cast(amount, INT32), (-1,))
        x, zero = x.node.inputs[0], -amount if x.operation == Map("add") else amount
        if zero.array is None and not _is_widened_byte(_unshaped(amount)):
            return None  # A larger one could wrap around in int16.
    if not _is_widened_byte(x) or (zero.array is not None and np.abs(zero.array).max() > 255):
        return None
    return move(x.node.inputs[0]), zero


def _unshaped(x: Value) -> Value:
    while isinstance(x.operation, Reshape) or x.operation == Cast(INT32):
        x = x.node.inputs[0]
    return x


def _is_widened_byte(x: Value) -> bool:
    return isinstance(x.operation, Cast) and x.node.inputs[0].dtype in (np.int8, np.uint8)


def _flipped(raw: Value) -> Value:
    """As `flipped`, but it undoes a flip that is already there."""
    inner, move = _unmoved(raw)
    if inner.operation == Map("xor") and isinstance(inner.node.inputs[0].operation, Bitcast):
        cast, mask = inner.node.inputs
        (original,) = cast.node.inputs
        if mask.array is not None and np.all(mask.array.view(np.uint8) == 128):
            return move(ops.bitcast(original, "i1" if raw.dtype == "u1" else "u1"))
    return flipped(raw)


def is_depthwise(operation: Layer, weights: Value) -> bool:
    return not isinstance(operation, Matmul) and operation.groups > 1 and weights.shape[-2] == 1


def _summed_axes(operation: Layer, rank: int) -> tuple[int, ...]:
    return (-2,) if isinstance(operation, Matmul) else tuple(range(rank - 1))


def _with_byte_weights(
    operation: Layer, x: Value, weights: Array, contract: Callable[[Array], Value]
) -> Value | None:
    """x w -> x (w - c) + c sum(x), where c brings each column of int16 weights into int8.

    `contract` multiplies x by the int8 weights that it is given.
    """
    if weights.min() >= -128 and weights.max() <= 127:
        return contract(weights.astype(np.int8, copy=False))
    if not isinstance(operation, Matmul) and (
        isinstance(operation, ConvTranspose) or operation.groups > 1
    ):
        return None
    axes = _summed_axes(operation, weights.ndim)
    low, high = weights.min(axes, keepdims=True), weights.max(axes, keepdims=True)
    if weights.size < _WORTH_SUMS or np.any(high.astype(np.int32) - low > 255):
        return None
    shift = np.maximum(high - 127, 0) + np.minimum(low + 128, 0)
    dtype = x.dtype if is_float(x.dtype) else INT32
    sums = ops.reduce_sum(ops.cast(x, dtype), -1, keep=True)
    if isinstance(operation, Conv):
        sums = ops.sum_pool(sums, operation.window)
    return contract((weights - shift).astype(np.int8)) + sums * ops.constant(shift, dtype)


def contract_weights(operation: Layer, x: Value, raw: Value, zero: Array) -> Value | None:
    """x (raw - zero), with the constant `raw` kept at its size for the kernel to widen."""
    assert raw.array is not None
    if raw.size <= FEW_WEIGHTS or is_depthwise(operation, raw) or 1 in raw.shape[-2:]:
        return None
    if raw.dtype.itemsize == 2 and (is_float(raw.dtype) or raw.dtype == INT16) and x.dtype != INT16:
        return None if zero.any() else apply(operation, x, raw)
    if raw.dtype.kind not in "iu" or not np.can_cast(raw.dtype, INT16) or np.abs(zero).max() > 255:
        return None
    if raw.dtype == np.int8 and not zero.any():
        return apply(operation, x, raw)
    weights = raw.array - zero.astype(INT16)
    return _with_byte_weights(operation, x, weights, lambda w: apply(operation, x, ops.constant(w)))


def take_stored_bytes(operation: Primitive, inputs: list[Value]) -> Value | None:
    """x cast(stored int8) -> x int8, so that compiling never holds the weights as int16."""
    if not isinstance(operation, Layer) or inputs[1].dtype != INT16:
        return None
    wide, move = _unmoved(inputs[1])
    source = wide.node.inputs[0].operation if isinstance(wide.operation, Cast) else None
    if not isinstance(source, Stored) or source.array.dtype != np.int8:
        return None
    return contract_weights(operation, inputs[0], move(ops.constant(source.array)), _NO_OFFSET)


def contract_bytes(
    operation: Primitive, inputs: list[Value], dtype: DType | None, in_pairs: bool = False
) -> Value | None:
    """(cast(x) - zero) w -> x w - zero * sum(w), with x as bytes and w as int8.

    `dtype` is the type of byte that the processor has a dot product for, if any.
    Where it multiplies int16 `in_pairs`, a depthwise layer takes any bytes and weights.
    """
    if not isinstance(operation, Layer) or inputs[0].dtype != INT16:
        return None
    centred, weights = inputs
    if weights.array is None:
        return None
    found = None if isinstance(operation, ConvTranspose) else _uncentred(centred)
    depthwise = is_depthwise(operation, weights)
    if found is None or not _can_take(operation, weights, *found):
        return contract_weights(operation, centred, weights, _NO_OFFSET)
    x, zero = found
    if dtype is not None and x.dtype != dtype:
        x, zero = _flipped(x), zero + (128 if dtype.kind == "u" else -128)

    def contract(array: Array) -> Value:
        if isinstance(operation, Matmul):
            product = apply(operation, x, ops.constant(array))
        else:
            fill = ops.cast(zero, x.dtype)
            product = apply(
                FilledConv(operation.window, operation.groups), x, ops.constant(array), fill
            )
        sums = array.sum(_summed_axes(operation, array.ndim), np.int32, keepdims=True)
        return product + zero * ops.constant(-sums)

    fits = weights.array.min() >= -128 and weights.array.max() <= 127
    if depthwise and not (dtype and fits):
        return contract(weights.array) if in_pairs else None
    if not (dtype or fits or weights.size > FEW_WEIGHTS):
        return None
    return _with_byte_weights(operation, centred, weights.array, contract)


def _can_take(operation: Layer, weights: Value, x: Value, zero: Value) -> bool:
    """Whether a kernel for bytes has this geometry, and padding can hold the zero point."""
    depthwise = is_depthwise(operation, weights)
    if isinstance(operation, Matmul) or (zero.size > 1 and not depthwise):
        return zero.size == 1
    axes = operation.window.axes
    if depthwise and (weights.shape[-1] != x.shape[-1] or len(axes) > 2):
        return False
    if depthwise and (operation.window.tap_count > 81 or max(a.span + a.stride for a in axes) > 64):
        return False
    if zero.array is None:
        source = _unshaped(zero)
        return _is_widened_byte(source) and source.node.inputs[0].dtype == x.dtype
    return bool(np.all(zero.array.astype(x.dtype) == zero.array))


def merge_offsets(operation: Primitive, inputs: list[Value]) -> Value | None:
    """(x + a) + b -> x + (a + b) of int32, as for a layer's zero points and its bias."""
    if operation != Map("add") or inputs[0].dtype != INT32 or inputs[1].array is None:
        return None
    outer, second = inputs
    inner = outer.node.inputs[0] if isinstance(outer.operation, Reshape) else outer
    if inner.operation != Map("add") or inner.shape[-1:] != outer.shape[-1:] or not outer.rank:
        return None
    x, first = inner.node.inputs
    if first.array is None or first.size != first.shape[-1] or x.shape != inner.shape:
        return None
    return ops.reshape(x, outer.shape) + (ops.reshape(first, (-1,)) + second)
