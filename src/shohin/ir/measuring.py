"""Arithmetic on shapes that a model does with tensors, folded while some extents are free.

It mirrors the folding of constants, on arrays of Python objects. What it does not know is left
in the graph, and computed by a kernel.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shohin.ir import extents
from shohin.ir.core import Measured, Node, Value, constant
from shohin.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from shohin.ir.elementwise import Cast, Map, Select
from shohin.ir.indexing import CheckIndex, Gather, Scatter
from shohin.ir.movement import Broadcast, Concat, Reshape, Slice, Transpose
from shohin.ir.reduction import Reduce
from shohin.specs import Array

_MOST_ELEMENTS = 64
_TYPES = (BOOL, INT32, INT64, FLOAT32, FLOAT64)
_EXACT_IN_FLOAT32 = 2**24


def _divide(a: int, b: int) -> int:
    """Towards zero, and zero for a division by zero."""
    if b > 0:
        return a // b if a >= 0 else -(-a // b)
    return -_divide(a, -b) if b < 0 else 0


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "divide": _divide,
    "remainder": lambda a, b: a - _divide(a, b) * b if b else 0,
    "abs": lambda a: a if a >= 0 else -a,
    "relu": lambda a: a if a >= 0 else 0,
    "maximum": max,
    "minimum": min,
    "clip": lambda a, low, high: min(max(a, low), high),
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    **dict.fromkeys(("floor", "ceil", "round", "truncate", "stop_gradient"), lambda a: a),
}


def whole_numbers(value: Value) -> Array | None:
    """The elements as integers and extents, if they are known, few and whole."""
    if isinstance(value.operation, Measured) and not extents.is_free(*value.shape):
        return np.array(value.operation.numbers, object).reshape(value.shape)
    array = value.array
    if array is None or array.size > _MOST_ELEMENTS or array.dtype not in _TYPES:
        return None
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == np.rint(array))).all():
        return None
    return np.array([int(each) for each in array.flat], object).reshape(array.shape)


def _meaning(node: Node, arrays: Sequence[Array]) -> Any:
    operation, is_real = node.operation, node.inputs[0].dtype.kind == "f"
    match operation:
        case Map("divide") if is_real:
            quotients = np.asarray(np.frompyfunc(extents.exactly, 2, 1)(*arrays), object)
            return None if any(each is None for each in quotients.flat) else quotients
        case Map(function) if function in _FUNCTIONS:
            return np.frompyfunc(_FUNCTIONS[function], len(arrays), 1)(*arrays)
        case Select():
            return np.where(arrays[0].astype(bool), *arrays[1:])
        case Cast(dtype):
            return np.frompyfunc(bool, 1, 1)(arrays[0]) if dtype == BOOL else arrays[0]
        case Reduce(function, axes):
            fold = np.frompyfunc(_FUNCTIONS[function], 2, 1)
            return fold.reduce(arrays[0], axes[0], keepdims=True) if len(axes) == 1 else None
        case CheckIndex(extent) if all(-extent <= each < extent for each in arrays[0].flat):
            return np.frompyfunc(lambda each: each + extent * (each < 0), 1, 1)(arrays[0])
        case Gather() | Scatter(function="replace") if node.inputs[1].array is not None:
            return operation.evaluate(arrays[0], node.inputs[1].array, *arrays[2:])
        case Reshape() | Transpose() | Broadcast() | Concat() | Slice():
            return None if extents.holds_extents(operation) else operation.evaluate(*arrays)
    return None


def folded(node: Node) -> Value | None:
    """The node's result as constants and extents, if its inputs are such."""
    result = node.outputs[0]
    if len(node.outputs) > 1 or extents.is_free(*result.shape) or result.size > _MOST_ELEMENTS:
        return None
    arrays = [array for value in node.inputs if (array := whole_numbers(value)) is not None]
    if len(arrays) < len(node.inputs) or result.dtype not in _TYPES:
        return None
    if (meaning := _meaning(node, arrays)) is None:
        return None
    numbers = np.asarray(meaning, object).reshape(result.shape)
    limit = {INT32: 2**31, FLOAT32: _EXACT_IN_FLOAT32, FLOAT64: 2**53}.get(result.dtype, 2**63)
    if not all(-limit <= each < limit for each in numbers.flat):
        return None  # It would wrap around, or be rounded.
    return constant(numbers, result.dtype)
