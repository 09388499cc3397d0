"""Finds weights that a model dequantises by block with ordinary operations, and keeps them small.

That is how ONNX's DequantizeLinear and OpenVINO's weight compression arrive here.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from shohin import ops
from shohin.backend.kernels import layout
from shohin.backend.plan.views import View
from shohin.ir.block_formats import CODE_BITS, BlockMatrix, linear_matrix
from shohin.ir.blocks import BlockMatmul, BlockRows
from shohin.ir.contraction import Matmul
from shohin.ir.core import Constant, Node, Primitive, Value, apply, without_repeats
from shohin.ir.dtypes import FLOAT32, is_float
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import Graph, ancestors, interpret
from shohin.ir.indexing import Gather
from shohin.ir.movement import Reshape, Transpose
from shohin.ir.quantized import Stored
from shohin.specs import Array

_SMALLEST_BLOCK = 16


def _through_views(value: Value) -> tuple[Value, list[Node]]:
    """What it is a view of, in whatever float type, and the views' nodes in running order."""
    views = []
    while True:
        if isinstance(value.operation, Reshape | Transpose):
            views.append(value.node)
        elif not (isinstance(value.operation, Cast) and is_float(value.dtype)):
            return value, views[::-1]
        value = value.node.inputs[0]


def _contents(value: Value) -> Array | None:
    leaves = (node.operation for node in ancestors([value]) if not node.inputs)
    if not all(isinstance(leaf, Constant | Stored) for leaf in leaves):
        return None
    return interpret(Graph((), (value,)), [])[0]


def _codes(value: Value) -> Array | None:
    """The stored integers that the value is, as floats."""
    source, views = _through_views(value)
    while (
        isinstance(source.operation, Cast)
        and source.dtype.kind == "i"
        and source.dtype.itemsize > 1
    ):
        source, earlier = _through_views(source.node.inputs[0])
        views = earlier + views
    if not isinstance(source.operation, Stored) or source.dtype.name not in CODE_BITS:
        return None
    return _viewed(source.operation.array, views)


def _viewed(array: Array, views: list[Node]) -> Array:
    for node in views:
        array = np.asarray(node.operation.evaluate(array))
    return array


@dataclass(frozen=True)
class _Dequantized:
    """A matrix that is some views of (codes - zeros) * scales."""

    codes: Array
    zeros: Array
    scales: Array
    views: list[Node]

    @classmethod
    def find(cls, weights: Value) -> _Dequantized | None:
        product, views = _through_views(weights)
        if weights.rank != 2 or weights.dtype != FLOAT32 or product.operation != Map("multiply"):
            return None
        for steps, scale in (product.node.inputs, product.node.inputs[::-1]):
            centred, between = _through_views(steps)
            zero = ops.constant(0, FLOAT32)
            if centred.operation == Map("subtract") and not between:
                steps, zero = centred.node.inputs
            if steps.shape == product.shape and (codes := _codes(steps)) is not None:
                zeros, scales = _contents(zero), _contents(scale)
                return None if zeros is None or scales is None else cls(codes, zeros, scales, views)
        return None

    def _runs(self, factor: Array) -> layout.Runs | None:
        """Where the factor of each of the matrix's elements lies."""
        shape = (1,) * (self.codes.ndim - factor.ndim) + factor.shape
        view = View(None, factor.dtype, layout.contiguous(factor.size)).broadcast(
            shape, self.codes.shape
        )
        for node in self.views:
            if view is not None and isinstance(node.operation, Transpose):
                view = view.transposed(node.inputs[0].shape, node.operation.order)
        return None if view is None else view.runs

    def matrix(self, name: str, axis: int) -> BlockMatrix | None:
        """If its blocks run along this axis."""
        shape, factors = self.views[-1].output.shape, []
        block = shape[axis]
        for factor in map(without_repeats, (self.scales, self.zeros)):
            runs = self._runs(factor)
            if runs is None or not (axes := layout.split(runs, shape)) or not axes[axis]:
                return None
            extent, stride = axes[axis][-1]
            block = math.gcd(block, 1 if stride else extent)
            factors.append((np.ascontiguousarray(factor), runs))
        if block == shape[axis] or block % _SMALLEST_BLOCK:
            return None
        by_block = (*shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
        arrays = []
        for factor, runs in factors:
            if (strides := layout.strides(runs, by_block)) is None:
                return None
            spread = np.ndarray(
                by_block, factor.dtype, factor, 0, [n * factor.itemsize for n in strides]
            )
            arrays.append(spread[:, :, 0] if axis else spread[:, 0].T)
        codes, (scales, zeros) = _viewed(self.codes, self.views), arrays
        if (parts := block // (block & -block)) > 1:  # The kernels take powers of two.
            block, scales, zeros = block // parts, scales.repeat(parts, 1), zeros.repeat(parts, 1)
        if (scales.astype(np.float16) == scales).all():
            scales = scales.astype(np.float16)
        bits = CODE_BITS[codes.dtype.name]
        return linear_matrix(
            name, codes if axis else codes.T, shape[axis], bits, block, scales, zeros
        )


@dataclass(frozen=True)
class StoredBlocks:
    _matrices: dict[object, BlockMatrix | None] = field(default_factory=dict)

    def _matrix(self, weights: Value, axis: int) -> BlockMatrix | None:
        # A product and its gradient see one matrix, turned two ways.
        while weights.operation == Transpose((1, 0)):
            weights, axis = weights.node.inputs[0], 1 - axis
        if (weights, axis) not in self._matrices:
            found = _Dequantized.find(weights)
            with np.errstate(over="ignore"):
                matrix = found.matrix(weights.node.origin, axis) if found and found.views else None
            self._matrices[weights, axis] = matrix
        return self._matrices[weights, axis]

    def rule(self, operation: Primitive, inputs: list[Value]) -> Value | None:
        """x ((codes - zeros) * scales) -> a product on the codes; and likewise a gather."""
        if operation == Gather(0) and inputs[0].rank == 2:
            matrix = self._matrix(inputs[0], 1)
            return None if matrix is None else apply(BlockRows(matrix), inputs[1])
        for axis in (0, 1) if isinstance(operation, Matmul) and inputs[1].rank == 2 else ():
            if matrix := self._matrix(inputs[1], axis):
                return apply(
                    BlockMatmul(matrix, range(matrix.rows), "float32", axis == 1), inputs[0]
                )
        return None
