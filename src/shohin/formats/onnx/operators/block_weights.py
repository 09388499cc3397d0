"""ONNX Runtime's layers on weights that are quantised by block. The weights stay that small."""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.registry import operator
from shohin.ir.block_formats import BlockMatrix, linear_matrix, unpacked
from shohin.ir.blocks import Precision, block_matmul, block_rows
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64, is_float
from shohin.ir.shapes import normal_axis, replaced, require

_ACCURACY_LEVELS: dict[int, Precision] = {3: "bfloat16", 4: "int8"}


def _check_block(size: int) -> None:
    require(size >= 16 and size.bit_count() == 1, f"block_size {size} is no power of two from 16")


def _fields(packed: Value, bits: int) -> Value:
    """The last axis with each byte's fields in turn, the lowest first."""
    shifts = ops.constant(np.arange(0, 8, bits), INT32)
    fields = (ops.cast(ops.expand_axis(packed, -1), INT32) >> shifts) & (2**bits - 1)
    return ops.reshape(fields, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))


def _stored_matrix(
    name: str, packed: Value, depth: int, bits: int, block: int, scales: Value, zeros: Value | None
) -> BlockMatrix | None:
    """From rows of bytes, of scales and of zero points, unless the model computes one of them."""
    if packed.array is None or scales.array is None or ops.widen(scales).dtype != FLOAT32:
        return None
    points = None if zeros is None else zeros.array
    if zeros is not None and points is None:
        return None
    if points is not None and points.dtype == np.uint8:
        points = unpacked(points, bits)
    return linear_matrix(name, packed.array, depth, bits, block, scales.array, points)


def _dequantized(steps: Value, scales: Value, zeros: Value | float, axis: int, block: int) -> Value:
    blocks = ops.constant(np.arange(steps.shape[axis]) // block, INT64)
    scales = ops.gather(ops.widen(scales), blocks, axis)
    if isinstance(zeros, Value):
        zeros = ops.gather(ops.cast(zeros, scales.dtype), blocks, axis)
    return (ops.cast(steps, scales.dtype) - zeros) * scales


@operator("com.microsoft.MatMulNBits")
def matmul(
    a: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: Literal[0, 1, 2, 3, 4] = 0,
    weight_prepacked: Literal[0] = 0,
    context: Context,
) -> Value:
    """`accuracy_level` permits coarser activations. Prepacked layouts are those of CUDA kernels."""
    _check_block(block_size)
    require(a.shape[-1:] == (K,), f"expected rows of {K} values, found {a.type}")
    wide, blocks = ops.widen(a), -(-K // block_size)
    if packed.size == 0:  # It stands for a layer that is left out.
        y = ops.full((*a.shape[:-1], N), 0, wide.dtype)
    elif groups is not None:
        raise UnsupportedError("g_idx is not supported")
    else:
        require(packed.dtype == np.uint8, f"expected weights packed in uint8, found {packed.type}")
        packed = ops.reshape(packed, (N, blocks * block_size * bits // 8))
        scales = ops.reshape(scales, (N, blocks))
        in_bytes = zeros is not None and not is_float(zeros.dtype)
        zeros = zeros and ops.reshape(zeros, (N, -(-blocks * bits // 8) if in_bytes else blocks))
        name = context.node.inputs[1]
        if matrix := _stored_matrix(name, packed, K, bits, block_size, scales, zeros):
            y = block_matmul(wide, matrix, _ACCURACY_LEVELS.get(accuracy_level, "float32"))
        else:
            centre = (
                2 ** (bits - 1) if zeros is None else _fields(zeros, bits) if in_bytes else zeros
            )
            steps = ops.slice_axis(_fields(packed, bits), 1, 0, K)
            weights = _dequantized(steps, scales, centre, 1, block_size)
            y = ops.matmul(wide, ops.transpose(weights, (1, 0)))
    return ops.cast(y if bias is None else y + ops.widen(bias), a.dtype)


@operator("com.microsoft.GatherBlockQuantized")
def gather(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    context: Context,
) -> Value:
    """As specified, an index out of range gives zeros."""
    axis, along = (normal_axis(each, table.rank) for each in (gather_axis, quantize_axis))
    in_bytes, shape = table.dtype == np.uint8, table.shape
    if in_bytes:
        require(axis == 0, "a table of uint8 must be gathered along its first axis")
        shape = (*shape[:-1], shape[-1] * 8 // bits)
    if block_size or not is_float(table.dtype):
        _check_block(block_size)
    block = block_size or shape[along]
    of_blocks = replaced(shape, along, -(-shape[along] // block))
    require(
        scales.shape == of_blocks or is_float(table.dtype),
        f"expected scales of {list(of_blocks)}, found {scales.type}",
    )
    if zeros is not None:
        columns = -(-of_blocks[-1] * bits // 8) if in_bytes else of_blocks[-1]
        require(
            (zeros.shape, zeros.dtype) == ((*of_blocks[:-1], columns), table.dtype),
            f"the zero points {zeros.type} do not go with the scales {scales.type}",
        )
    indices = ops.cast(indices, INT64)
    present = (indices >= -shape[axis]) & (indices < shape[axis])
    indices, matrix = ops.where(present, indices, 0), None
    if (
        (table.rank, axis, along) == (2, 0, 1)
        and table.size
        and (in_bytes or "int4" in table.dtype.name)
    ):
        points = zeros if in_bytes or zeros else ops.full(scales.shape, 0, table.dtype)
        stored = table, shape[1], bits if in_bytes else 4, block, scales, points
        matrix = _stored_matrix(context.node.inputs[0], *stored)
    if matrix is not None:
        rows = block_rows(matrix, indices)
    else:
        steps, centre = table, zeros or 0.0
        if in_bytes:
            steps = _fields(table, bits)
            centre = _fields(zeros, bits) if zeros else 2.0 ** (bits - 1)
        whole = _dequantized(steps, ops.broadcast(scales, of_blocks), centre, along, block)
        rows = ops.gather(whole, indices, axis)
    present = ops.reshape(present, (*indices.shape, *[1] * (table.rank - axis - 1)))
    return ops.cast(ops.where(present, rows, 0), scales.dtype)
