"""How a constant's elements lie in its buffer: plain, packed below a byte, or sparse."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from shohin.formats.tflite.model import PACKED_BITS, Level, Sparsity, Tensor
from shohin.ir.shapes import require
from shohin.specs import Array, DType

# In elements. A small file could otherwise expand into a vast dense tensor.
LARGEST_SPARSE_TENSOR = 2**30


def integer_range(dtype: DType) -> tuple[int, int]:
    count = 1 << _bits(dtype)
    return (0, count - 1) if dtype.name.startswith("u") else (-count // 2, count // 2 - 1)


def _bits(dtype: DType) -> int:
    return PACKED_BITS.get(dtype, 8 * dtype.itemsize)


def check_storage(tensor: Tensor) -> None:
    if tensor.stored is None:
        return
    count = tensor.size if tensor.sparsity is None else _sparse_count(tensor, tensor.sparsity)
    needed = -(-count * _bits(tensor.dtype) // 8)
    require(
        tensor.stored.size >= needed,
        f"tensor {tensor.name!r} needs {needed} bytes, but its buffer has {tensor.stored.size}",
    )


def _sparse_extents(tensor: Tensor, sparsity: Sparsity) -> list[int]:
    """Each axis's extent, in blocks if it has them, followed by the sizes of the blocks."""
    rank, blocked = len(tensor.shape), sparsity.blocked
    complaint = f"tensor {tensor.name!r} has a sparse layout that does not fit its shape"
    require(
        sorted(sparsity.order) == list(range(rank + len(blocked)))
        and len(sparsity.levels) == len(sparsity.order)
        and len(set(blocked) & set(range(rank))) == len(blocked)
        and 0 < tensor.size <= LARGEST_SPARSE_TENSOR,
        complaint,
    )
    extents = list(tensor.shape)
    for number, axis in enumerate(blocked):
        block = sparsity.levels[sparsity.order.index(rank + number)].size
        require(block > 0 and extents[axis] % block == 0, complaint)
        extents[axis] //= block
        extents.append(block)
    return extents


def _sparse_count(tensor: Tensor, sparsity: Sparsity) -> int:
    """Check that every sparse index is in range, and count the stored elements."""
    extents, count = _sparse_extents(tensor, sparsity), 1
    complaint = f"tensor {tensor.name!r} has sparse indices out of range"
    for axis, level in zip(sparsity.order, sparsity.levels, strict=True):
        if level.segments is None or level.indices is None:
            require(level.size == extents[axis], complaint)
            count *= level.size
            continue
        segments = level.segments.astype(np.int64)
        require(
            segments.size == count + 1
            and (segments[0], segments[-1]) == (0, level.indices.size)
            and np.all(np.diff(segments) >= 0)
            and np.all((level.indices >= 0) & (level.indices.astype(np.int64) < extents[axis])),
            complaint,
        )
        count = level.indices.size
    return count


def _sparse_positions(tensor: Tensor, sparsity: Sparsity) -> Array:
    """Where each stored element lies in the flattened tensor."""
    extents, rank = _sparse_extents(tensor, sparsity), len(tensor.shape)
    strides = [int(np.prod(tensor.shape[axis + 1 :])) for axis in range(rank)]
    for number, axis in enumerate(sparsity.blocked):
        strides.append(strides[axis])
        strides[axis] *= extents[rank + number]
    positions = np.zeros(1, np.int64)
    for axis, level in zip(sparsity.order, sparsity.levels, strict=True):
        if level.segments is None or level.indices is None:
            positions = np.add.outer(positions, np.arange(level.size) * strides[axis]).ravel()
        else:
            rows = np.repeat(positions, np.diff(level.segments).astype(np.int64))
            positions = rows + level.indices.astype(np.int64) * strides[axis]
    return positions


def _elements(stored: Array, dtype: DType, count: int) -> Array:
    bits = _bits(dtype)
    if bits < 8:
        fields = stored[:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & (1 << bits) - 1
        return np.asarray(fields.reshape(-1)[:count].view(dtype))
    elements = stored[: count * dtype.itemsize]
    return elements != 0 if dtype == np.bool_ else elements.view(dtype)


def decode(tensor: Tensor) -> Array:
    """A constant's raw contents: a view of the file, unless it is packed or sparse."""
    assert tensor.stored is not None
    if tensor.sparsity is None:
        return _elements(tensor.stored, tensor.dtype, tensor.size).reshape(tensor.shape)
    positions = _sparse_positions(tensor, tensor.sparsity)
    dense = np.zeros(tensor.size, tensor.dtype)
    dense[positions] = _elements(tensor.stored, tensor.dtype, positions.size)
    return dense.reshape(tensor.shape)


def real_contents(tensor: Tensor) -> Array:
    """The floats that a constant stands for."""
    if tensor.quantization is None:
        return decode(tensor)
    if tensor.unrounded is not None:
        return tensor.unrounded
    scale, zero_point = tensor.quantization.shaped(len(tensor.shape))
    reals: Array = np.asarray(decode(tensor).astype(np.float32))
    reals -= zero_point.astype(np.float32)
    reals *= scale
    return reals


def with_contents(tensor: Tensor, raw: Array) -> Tensor:
    """The constant with other raw contents, of any shape."""
    stored = np.ascontiguousarray(raw, tensor.dtype).reshape(-1).view(np.uint8)
    if (bits := _bits(tensor.dtype)) < 8:
        fields = np.pad(stored & (1 << bits) - 1, (0, -stored.size % (8 // bits)))
        shifted = fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
        stored = np.bitwise_or.reduce(shifted, 1)
    # Training fills in the zeros, but DENSIFY needs a sparse layout. So this one lists every
    # element.
    layout = Sparsity(tuple(range(raw.ndim)), (), tuple(map(Level, raw.shape)))
    return replace(
        tensor,
        shape=raw.shape,
        signature=raw.shape,
        stored=stored,
        sparsity=tensor.sparsity and layout,
        edited=True,
    )
