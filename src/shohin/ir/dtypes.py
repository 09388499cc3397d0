"""Element types. Narrow types only store values: arithmetic on them is done in a wider type."""

from __future__ import annotations

from functools import cache

import numpy as np

from shohin.specs import DType

BOOL: DType = np.dtype(np.bool_)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


@cache
def is_narrow(dtype: DType) -> bool:
    """Whether this is float16 or one of the ml_dtypes, which processors do not compute in."""
    return dtype == np.float16 or dtype.type.__module__.startswith("ml_dtypes")


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


@cache
def compute_type(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    if not is_narrow(dtype):
        return dtype
    if is_float(dtype):
        return FLOAT32
    return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and highest values of a compute type: the infinities, for floats."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == BOOL:
        return False, True
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
