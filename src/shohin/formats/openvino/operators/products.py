"""Matrix products and attention."""

from __future__ import annotations

import math

import numpy as np

from shohin import ops
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, INT16, INT32, is_float
from shohin.ir.elementwise import Cast, Map
from shohin.ir.movement import Reshape
from shohin.ir.shapes import require
from shohin.ops.einsum import einsum


def _swapped(x: Value) -> Value:
    return ops.move_axis(x, -1, -2) if x.rank > 1 else x


def _is_byte(x: Value) -> bool:
    if x.array is not None:
        return bool(x.array.min(initial=0) >= -255 and x.array.max(initial=0) <= 255)
    if isinstance(x.operation, Reshape):
        return _is_byte(x.node.inputs[0])
    return isinstance(x.operation, Cast) and x.node.inputs[0].dtype.itemsize == 1


def _fits_int16(x: Value) -> bool:
    """Whether these int32 are bytes, perhaps less a zero point, as in a quantised layer."""
    parts = x.node.inputs if x.operation == Map("subtract") else [x]
    return all(map(_is_byte, parts))


@operator("MatMul", roles="ww")
def matmul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    dtype = a.dtype
    if a.dtype == b.dtype == INT32 and _fits_int16(a) and _fits_int16(b):
        a, b = ops.cast(a, INT16), ops.cast(b, INT16)  # The integer kernels take these.
    product = ops.matmul(_swapped(a) if transpose_a else a, _swapped(b) if transpose_b else b)
    return ops.cast(product, dtype)


@operator("Einsum", 7, "w*")
def einsum_(first: Value, *others: Value, equation: str) -> Value:
    return einsum(equation, [first, *others])


@operator("ScaledDotProductAttention", 13, "wwwd-o")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    scale: Value | None = None,
    sink: Value | None = None,
    *,
    causal: bool = False,
) -> Value:
    """`sink` is one more score in each softmax, with no value behind it."""
    require(
        min(query.rank, key.rank, value.rank) >= 2 and query.size and is_float(query.dtype),
        f"cannot attend with {query.type}, {key.type} and {value.type}",
    )
    factor = 1 / math.sqrt(query.shape[-1]) if scale is None else ops.reshape(scale, ())
    scores = ops.matmul(query, _swapped(key)) * factor
    if causal:
        rows, columns = (ops.arange(extent) for extent in scores.shape[-2:])
        mask = ops.expand_axis(rows, 1) >= columns
    if mask is not None and mask.rank:
        hidden = float(np.finfo(scores.dtype).min)
        scores = ops.where(mask, scores, hidden) if mask.dtype == BOOL else scores + mask
    if sink is None:
        return ops.matmul(ops.softmax(scores), value)
    scores = ops.concat([scores, ops.broadcast(sink, (*scores.shape[:-1], 1))], -1)
    return ops.matmul(ops.slice_axis(ops.softmax(scores), -1, 0, -1), value)
