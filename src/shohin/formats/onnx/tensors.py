"""Element types, and the arrays that TensorProtos hold."""

from __future__ import annotations

import math
import re
from functools import cache

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from shohin.errors import ModelError, UnsupportedError
from shohin.ir.dtypes import is_narrow
from shohin.ir.shapes import MAXIMUM_ELEMENTS
from shohin.runtime import limits
from shohin.specs import Array, DType, Shape

MAXIMUM_RANK = 32


@cache
def element_type(code: int) -> DType:
    if code == TensorProto.UNDEFINED or code not in TensorProto.DataType.values():
        raise ModelError(f"{code} is not an element type")
    dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    if dtype.kind in "Oc":
        name = "string" if dtype.kind == "O" else dtype.name
        raise UnsupportedError(f"{name} tensors are not supported")
    return dtype


def type_code(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


@cache
def bit_width(dtype: DType) -> int:
    """The bits that an element takes in a file, where those of under a byte are packed."""
    if not is_narrow(dtype):
        return dtype.itemsize * 8
    return int(re.findall(r"\d+", dtype.name)[0])  # As in "uint4" and "float8_e4m3fn".


def check_rank(what: str, rank: int) -> None:
    if rank > MAXIMUM_RANK:
        raise ModelError(
            f"{what} has {rank} axes, and the most that is supported is {MAXIMUM_RANK}"
        )


def _shape(name: str, extents: Shape) -> Shape:
    check_rank(f"tensor {name!r}", len(extents))
    elements = math.prod(max(extent, 1) for extent in extents)
    if min(extents, default=0) < 0 or elements > MAXIMUM_ELEMENTS:
        raise ModelError(f"tensor {name!r} has the impossible shape {list(extents)}")
    return extents


def decode(tensor: TensorProto, raw: Array | None) -> Array:
    """A tensor's contents, given its raw bytes if it has any. It is a view where it can be."""
    dtype, shape = element_type(tensor.data_type), _shape(tensor.name, tuple(tensor.dims))
    described = f"tensor {tensor.name!r} ({dtype.name}{list(shape)})"
    if raw is not None:
        expected = -(-math.prod(shape) * bit_width(dtype) // 8)
        if raw.size != expected:
            raise ModelError(f"{described} needs {expected} bytes, but has {raw.size}")
        if dtype == np.bool_:
            return np.asarray(raw != 0).reshape(shape)
        if bit_width(dtype) >= 8:
            return raw.view(dtype).reshape(shape)
        tensor = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=raw.tobytes())
    elif math.prod(shape) > 8 * tensor.ByteSize():
        raise ModelError(f"{described} has too few elements")
    try:
        return np.asarray(numpy_helper.to_array(tensor), dtype)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise ModelError(f"{described} does not match its contents: {error}") from None


def densify(sparse: onnx.SparseTensorProto, values: Array, indices: Array) -> Array:
    name = sparse.values.name
    shape = _shape(name, tuple(sparse.dims))
    limits.require(math.prod(shape) * values.itemsize, f"sparse tensor {name!r}")
    try:
        dense = np.zeros(shape, values.dtype)
        if indices.ndim == 2:
            indices = np.asarray(np.ravel_multi_index(tuple(indices.T), shape))
        dense.reshape(-1)[indices] = values
    except (ValueError, TypeError, IndexError, MemoryError) as error:
        raise ModelError(f"sparse tensor {name!r} cannot be filled in: {error}") from None
    return dense
