"""The kernels of primitives that take contiguous operands and fuse with nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shohin.backend.kernels.indexing import (
    CheckIndexKernel,
    CompactKernel,
    GatherKernel,
    ScatterKernel,
)
from shohin.backend.kernels.kernel import Kernel, Machine
from shohin.backend.kernels.ordering import ArgsortKernel, CumulativeKernel, SuppressKernel
from shohin.backend.kernels.slices import around_axis
from shohin.backend.kernels.trees import VoteKernel
from shohin.ir.core import Primitive, TensorType
from shohin.ir.extents import common_factor
from shohin.ir.indexing import CheckIndex, Compact, Gather, Scatter, Suppress
from shohin.ir.reduction import Argsort, Cumulative
from shohin.ir.trees import Vote
from shohin.specs import DType


def _as_words(dtype: DType, elements: int) -> tuple[DType, int]:
    """A slice that is only copied, in the widest words that make it up."""
    size = dtype.itemsize * elements
    word = math.gcd(common_factor(size), 8)
    return np.dtype(f"u{word}"), size // word


def generic_kernel(
    machine: Machine, operation: Primitive, input_types: Sequence[TensorType]
) -> Kernel:
    """Its pointers are the node's inputs and then its outputs, and no operand is empty.

    Scatter alone works in place: its pointers are (indices, updates, target), and the target must
    already hold x.
    """
    x = input_types[0]
    match operation:
        case CheckIndex(extent):
            return CheckIndexKernel(machine, x.size, extent)
        case Gather(axis):
            outer, extent, inner = around_axis(x.shape, axis)
            word, inner = _as_words(x.dtype, inner)
            return GatherKernel(machine, word, outer, extent, input_types[1].size, inner)
        case Scatter(axis, function):
            outer, extent, inner = around_axis(x.shape, axis)
            dtype, inner = _as_words(x.dtype, inner) if function == "replace" else (x.dtype, inner)
            count = input_types[1].size
            return ScatterKernel(machine, dtype, outer, extent, count, inner, function)
        case Compact():
            return CompactKernel(machine, x.size)
        case Suppress():
            return SuppressKernel(machine, *x.shape[:2])
        case Vote():
            _, _, roots, weights = input_types
            return VoteKernel(
                machine, operation, x.dtype, weights.dtype, x.shape[0], x.shape[1], roots.size
            )
        case Cumulative(function, axis):
            return CumulativeKernel(machine, x.dtype, function, *around_axis(x.shape, axis))
        case Argsort(descending):
            return ArgsortKernel(machine, x.dtype, descending, math.prod(x.shape[:-1]), x.shape[-1])
    raise AssertionError(f"{operation} has no generic kernel")
