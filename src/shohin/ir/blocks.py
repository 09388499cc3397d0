"""Layers whose weights stay as a file compressed them.

The matrix is an attribute and not an operand, so nothing can fold it into floats. It is frozen:
gradients reach only the activations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import numpy as np

from shohin.ir.block_formats import BlockMatrix
from shohin.ir.composites import Composite
from shohin.ir.core import Node, Primitive, TensorType, Value, apply, apply_many, constant
from shohin.ir.dtypes import FLOAT32, INT64
from shohin.ir.elementwise import cast, elementwise, exp, log
from shohin.ir.indexing import check_index
from shohin.ir.movement import reshape
from shohin.ir.reduction import reduce_max, reduce_sum
from shohin.ir.shapes import require
from shohin.specs import Array

# The coarsest that a kernel may round its operands to. The NumPy meaning never rounds.
Precision: TypeAlias = Literal["float32", "bfloat16", "int8"]

SLICE_ROWS = 2048  # Of a vocabulary: for 256 tokens, the logits of a slice take 2 MiB.


def _slices(rows: range) -> Iterator[range]:
    return (rows[start : start + SLICE_ROWS] for start in range(0, len(rows), SLICE_ROWS))


@dataclass(frozen=True)
class BlockMatmul(Primitive):
    """[m, depth] times the transpose of some rows; or, `backward`, [m, rows] times those rows."""

    matrix: BlockMatrix
    rows: range  # It starts at a multiple of SLICE_ROWS.
    precision: Precision
    backward: bool = False

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        sizes = (self.matrix.depth, len(self.rows))
        depth, columns = sizes[::-1] if self.backward else sizes
        require(x.shape[1] == depth, f"expected rows of {depth} values, found {x.shape[1]}")
        return TensorType((x.shape[0], columns), FLOAT32)

    def evaluate(self, *inputs: Array) -> Array:
        (x,), parts = inputs, []
        for rows in _slices(self.rows):
            weights = self.matrix.values(slice(rows.start, rows.stop))
            start = rows.start - self.rows.start
            parts.append(
                x[:, start : start + len(rows)] @ weights if self.backward else x @ weights.T
            )
        return np.asarray(sum(parts)) if self.backward else np.concatenate(parts, 1)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return apply(replace(self, backward=not self.backward), cotangent)

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis else 0


@dataclass(frozen=True)
class BlockRows(Primitive):
    """The rows that a vector of indices names. It clamps them."""

    matrix: BlockMatrix

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        assert x.dtype == INT64
        return TensorType((*x.shape, self.matrix.depth), FLOAT32)

    def evaluate(self, *inputs: Array) -> Array:
        return self.matrix.values(np.clip(inputs[0], 0, self.matrix.rows - 1))

    def result_axis(self, node: Node, position: int, axis: int) -> int:
        return 0


@dataclass(frozen=True)
class BlockLogTotal(Composite):
    """For x [m, depth] and its logits: log(sum(exp(logits))) as [m, 1], and that one's gradient.

    Both come from one pass over slices of the matrix, with a running softmax. Where the gradient
    is not used, its half of the work is dead code.
    """

    matrix: BlockMatrix
    precision: Precision

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:  # type: ignore[override]
        return [TensorType((x.shape[0], 1), FLOAT32), x]

    def evaluate(self, *inputs: Array) -> list[Array]:  # type: ignore[override]
        return [np.asarray(each.array) for each in self.decompose(constant(inputs[0]))]

    def decompose(self, *inputs: Value) -> list[Value]:  # type: ignore[override]
        state: list[Value] = []
        for rows in _slices(range(self.matrix.rows)):
            product = BlockMatmul(self.matrix, rows, self.precision)
            logits = apply(product, inputs[0])
            top = reduce_max(logits, 1, keep=True)
            top = elementwise("maximum", top, state[0]) if state else top
            powers = exp(logits - top)
            sums = [
                reduce_sum(powers, 1, keep=True),
                apply(replace(product, backward=True), powers),
            ]
            if state:
                shrink = exp(state[0] - top)
                sums = [new + old * shrink for new, old in zip(sums, state[1:], strict=True)]
            state = [top, *sums]
        top, total, weighted = state
        return [top + log(total), weighted * (1 / total)]

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> list[Value]:
        assert cotangents[0] is not None and cotangents[1] is None
        return [cotangents[0] * node.outputs[1]]


def _as_rows(x: Value, matrix: BlockMatrix) -> Value:
    require(
        x.shape[-1:] == (matrix.depth,),
        f"{matrix.name} takes rows of {matrix.depth} values, found {list(x.shape)}",
    )
    return reshape(cast(x, FLOAT32), (math.prod(x.shape[:-1]), matrix.depth))


def block_matmul(x: Value, matrix: BlockMatrix, precision: Precision = "float32") -> Value:
    """[..., depth] -> [..., rows]: a dense layer."""
    product = apply(BlockMatmul(matrix, range(matrix.rows), precision), _as_rows(x, matrix))
    return cast(reshape(product, (*x.shape[:-1], matrix.rows)), x.dtype)


def block_rows(matrix: BlockMatrix, indices: Value) -> Value:
    """[...] -> [..., depth] of float32: an embedding. An index out of range fails the call."""
    flat = reshape(check_index(indices, matrix.rows), [indices.size])
    return reshape(apply(BlockRows(matrix), flat), (*indices.shape, matrix.depth))


def block_cross_entropy(
    x: Value, matrix: BlockMatrix, labels: Value, precision: Precision = "float32"
) -> Value:
    """The loss of each label [...] under the logits of x [..., depth], which are never all held."""
    require(labels.shape == x.shape[:-1], f"labels {labels.type} do not go with {x.type}")
    rows = _as_rows(x, matrix)
    log_total, _ = apply_many(BlockLogTotal(matrix, precision), rows)
    chosen = reduce_sum(rows * reshape(block_rows(matrix, labels), rows.shape), 1, keep=True)
    return reshape(log_total - chosen, labels.shape)
