"""Casts from and to narrow types, as arithmetic on their bits.

Kernels see a narrow type only as bits. The results here are those of NumPy and ml_dtypes to the
bit, except that a float16 NaN is given the standard payload. The codes of special values differ
from one format to the next, so they are found by converting those values with NumPy.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from shohin.ir.core import Value, constant
from shohin.ir.dtypes import FLOAT32, INT32, UINT32, compute_type, is_float, is_narrow
from shohin.ir.elementwise import bitcast, cast, elementwise, where
from shohin.specs import DType

_float_layout: Callable[[DType], Any] = ml_dtypes.finfo
_integer_layout: Callable[[DType], Any] = ml_dtypes.iinfo


def expand_narrow_cast(x: Value, dtype: DType) -> Value:
    """Cast(dtype)(x)  ->  operations on wide types, with Bitcasts from and to narrow ones."""
    if is_narrow(x.dtype):
        x = _widen_float(x) if is_float(x.dtype) else _widen_integer(x)
    if not is_narrow(dtype):
        return cast(x, dtype)
    if is_float(dtype):
        return _narrow_float(x if is_float(x.dtype) else cast(x, FLOAT32), dtype)
    return bitcast(cast(x, np.uint8) & (2 ** _integer_layout(dtype).bits - 1), dtype)


def _unsigned(dtype: DType) -> DType:
    return np.dtype(f"u{dtype.itemsize}")


def _code(number: float, dtype: DType) -> int:
    with np.errstate(all="ignore"):
        return int(np.array(number, np.float32).astype(dtype).view(_unsigned(dtype)))


def _widen_integer(x: Value) -> Value:
    unused: int = 8 - _integer_layout(x.dtype).bits
    return bitcast(x, compute_type(x.dtype)) << unused >> unused


def _widen_float(x: Value) -> Value:
    dtype, layout = x.dtype, _float_layout(x.dtype)
    code = cast(bitcast(x, _unsigned(dtype)), UINT32)
    if dtype == ml_dtypes.bfloat16:
        return bitcast(code << 16, FLOAT32)
    sign_bit = 1 << (layout.nexp + layout.nmant)
    size = code & (sign_bit - 1)
    bias = _code(1, dtype) >> layout.nmant
    bits = (size << (23 - layout.nmant)) + ((127 - bias) << 23)
    if layout.nmant:
        subnormal = cast(bitcast(size, INT32), FLOAT32) * float(layout.smallest_subnormal)
        bits = where(size < 1 << layout.nmant, bitcast(subnormal, UINT32), bits)
    else:  # A bare exponent has no zero, and its lowest power is subnormal in float32.
        bits = where(size < 1, _code(float(layout.smallest_normal), FLOAT32), bits)

    largest, nan, infinity = (_code(each, dtype) for each in (float(layout.max), np.nan, np.inf))
    if largest < sign_bit - 1:
        bits = where(size > largest, _code(np.nan, FLOAT32), bits)
    if largest < infinity != nan:
        bits = where(elementwise("equal", size, infinity), _code(np.inf, FLOAT32), bits)
    if _code(-0.0, dtype) == 0 and nan == sign_bit:
        bits = where(elementwise("equal", code, nan), _code(np.nan, FLOAT32), bits)
    return bitcast(where(code >= sign_bit, bits | 1 << 31, bits), FLOAT32)


def _rounded_code(size: Value, source: DType, dtype: DType) -> Value:
    """The code nearest to a positive float's bits, ties to even, were there no highest exponent."""
    width, layout = np.finfo(source).nmant, _float_layout(dtype)
    # The source's exponent field at the target's smallest normal number.
    lowest = np.finfo(source).maxexp - (_code(1, dtype) >> layout.nmant)
    if not layout.nmant:  # Bare powers of two: ties go up, and the lowest stands for all below.
        code = ((size + (1 << (width - 1))) >> width) - (lowest - 1)
        return where(size < _code(1.5 * float(layout.smallest_normal), source), 0, code)
    shift = constant(width - layout.nmant, size.dtype)
    if lowest > 1:
        # Below it, each halving shifts one more digit out, the leading one included.
        exponent = elementwise("clip", size >> width, 1, lowest)
        size = size - ((exponent - 1) << width)
        shift = elementwise("minimum", shift + (lowest - exponent), width + 2)
    odd = size >> shift & 1
    return (size + ((constant(1, size.dtype) << (shift - 1)) - 1) + odd) >> shift


def _narrow_float(x: Value, dtype: DType) -> Value:
    layout, bits = _float_layout(dtype), bitcast(x, _unsigned(x.dtype))
    top, sign_bit = 1 << (8 * x.dtype.itemsize - 1), 1 << (layout.nexp + layout.nmant)
    size, negative = bits & (top - 1), bits >= top
    code = _rounded_code(size, x.dtype, dtype)
    code = where(code > _code(float(layout.max), dtype), _code(np.inf, dtype), code)
    if _code(-1, dtype) == _code(np.nan, dtype):  # There is no sign bit.
        code = where(negative, _code(np.nan, dtype), code)
        code = where(size < 1, _code(0, dtype), code)
    else:
        signed = code | sign_bit
        if _code(-0.0, dtype) == 0:
            signed = where(code < 1, 0, signed)
        code = where(negative, signed, code)
    nan = where(negative, constant(_code(-np.nan, dtype), code.dtype), _code(np.nan, dtype))
    code = where(size > _code(np.inf, x.dtype), nan, code)
    return bitcast(cast(code, _unsigned(dtype)), dtype)
