"""Constants that have a scale for each block of their elements, as language models' weights do.

They never train. A dense layer or an embedding reads them as they are stored.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shohin.formats.tflite.model import ABSENT, PACKED_BITS, Blocking, Operator, Subgraph, Tensor
from shohin.formats.tflite.schema import scalar, slot_position
from shohin.formats.tflite.storage import decode
from shohin.ir.block_formats import BlockMatrix, linear_matrix
from shohin.ir.dtypes import is_float, is_integer
from shohin.ir.shapes import require
from shohin.specs import Array

DENSE_LAYER, EMBEDDING = "FULLY_CONNECTED by blocks", "EMBEDDING_LOOKUP by blocks"
_BY_BLOCKS = {"FULLY_CONNECTED": DENSE_LAYER, "EMBEDDING_LOOKUP": EMBEDDING}


def read_blocking(quantization: Any, rank: int, is_circle: bool) -> Blocking | None:
    """The blocks that a tensor's quantisation table describes, if it does."""
    if quantization is None or quantization.DetailsType() != (3 if is_circle else 2):
        return None
    details = quantization.Details()
    require(details is not None, "a blockwise tensor does not describe its blocks")
    scales, zero_points, size = (scalar(details, slot, "Int32") for slot in range(3))
    shape = (*[1] * (rank - 1), size)
    if (field := details.Offset(slot_position(3))) and details.VectorLen(field):
        start, count = details.Vector(field), details.VectorLen(field)
        shape = tuple(np.frombuffer(details.Bytes, "<i4", count, start)[: rank + 1].tolist())
    return Blocking(scales, zero_points, shape, quantization.DetailsType())


@dataclass(frozen=True)
class BlockingTable:
    """For FlatBuffers to write. Circle's classes give TFLite's number for it to another table."""

    blocking: Blocking

    def Pack(self, builder: Any) -> Any:
        *leading, size = shape = self.blocking.shape
        simple = math.prod(leading) == 1
        vector = 0 if simple else builder.CreateNumpyVector(np.array(shape, np.int32))
        builder.StartObject(4)
        for slot, number in enumerate((self.blocking.scales, self.blocking.zero_points, size)):
            builder.PrependInt32Slot(slot, number, 0)
        builder.PrependUOffsetTRelativeSlot(3, vector, 0)
        return builder.EndObject()


def _factors(tensor: Tensor, tensors: Sequence[Tensor]) -> tuple[Array, Array | None]:
    """The scales and zero points, with an element for each block."""
    assert tensor.blocking is not None
    blocking = tensor.blocking
    require(
        tensor.stored is not None
        and is_integer(tensor.dtype)
        and len(blocking.shape) == len(tensor.shape)
        and min(*blocking.shape, tensor.size) > 0,
        f"tensor {tensor.name!r} is not a constant of integers in blocks of {list(blocking.shape)}",
    )
    counts = [-(-extent // size) for extent, size in zip(tensor.shape, blocking.shape, strict=True)]

    def contents(number: int, what: str) -> Array:
        require(
            0 <= number < len(tensors)
            and tensors[number].stored is not None
            and tensors[number].size == math.prod(counts),
            f"tensor {tensor.name!r} needs a constant of {counts} {what}",
        )
        return decode(tensors[number]).reshape(counts)

    scales = contents(blocking.scales, "scales")
    require(is_float(scales.dtype), f"the scales of {tensor.name!r} are {scales.dtype}")
    has_zeros = blocking.zero_points != ABSENT
    return scales, contents(blocking.zero_points, "zero points") if has_zeros else None


def expanded(tensor: Tensor, tensors: Sequence[Tensor]) -> Array:
    """The floats that a blockwise constant stands for. `tensors` are those of its subgraph."""
    scales, zero_points = _factors(tensor, tensors)
    assert tensor.blocking is not None
    pairs = zip(tensor.shape, tensor.blocking.shape, strict=True)
    block_of = np.ix_(*(np.arange(extent) // size for extent, size in pairs))
    reals: Array = decode(tensor).astype(np.float32)
    if zero_points is not None:
        reals -= zero_points.astype(np.float32)[block_of]
    reals *= scales.astype(np.float32)[block_of]
    return reals


def _matrix(tensor: Tensor, tensors: Sequence[Tensor]) -> BlockMatrix | None:
    """The weights as the kernels for compressed matrices take them, if they are of that kind."""
    if tensor.blocking is None or tensor.sparsity is not None or len(tensor.shape) != 2:
        return None
    scales, zero_points = _factors(tensor, tensors)
    (rows, depth), (height, size) = tensor.shape, tensor.blocking.shape
    bits = PACKED_BITS.get(tensor.dtype, 8 * tensor.dtype.itemsize)
    if bits > 8 or height != 1 or size < 16 or size.bit_count() != 1 or depth % size:
        return None
    assert tensor.stored is not None
    packed = tensor.stored[: tensor.size * bits // 8].reshape(rows, -1)
    # The kernels take unsigned codes, so a signed one is moved up by half of its range.
    offset = 0 if tensor.dtype.name.startswith("u") else 1 << bits - 1
    zeros = None
    if zero_points is not None or not offset:
        zeros = np.full(scales.shape, offset, np.float32)
        zeros += 0 if zero_points is None else zero_points.astype(np.float32)
    scales = scales if scales.dtype == np.float16 else scales.astype(np.float32)
    stored = linear_matrix(tensor.name, packed, depth, bits, size, scales, zeros)

    def read(chosen: slice | Array) -> Any:
        blocks = stored.read(chosen)
        return replace(blocks, codes=blocks.codes ^ np.uint8(offset))

    return replace(stored, read=read)


def with_block_layers(subgraph: Subgraph, operators: Sequence[Operator]) -> list[Operator]:
    """The operators, where each that can takes its blockwise weights as an option."""

    def changed(operator: Operator) -> Operator:
        if operator.kind not in _BY_BLOCKS:
            return operator
        first, weights, *rest = operator.inputs
        if (matrix := _matrix(subgraph.tensors[weights], subgraph.tensors)) is None:
            return operator
        options = {**operator.options, "matrix": matrix}
        kind = _BY_BLOCKS[operator.kind]
        return replace(operator, kind=kind, inputs=(first, *rest), options=options)

    return list(map(changed, operators))
