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
from shohin.ir.core import Node, Primitive, TensorType, Value, apply, apply_many
from shohin.ir.dtypes import FLOAT32, INT32, INT64
from shohin.ir.elementwise import cast, elementwise, exp, iota, log, where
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
class BlockCrossEntropy(Composite):
    """For x [m, depth] and labels [m]: the losses under x's logits as [m, 1], and their gradient.

    Both come from one pass over slices of the matrix, with a running softmax. Where the gradient
    is not used, its half of the work is dead code. A label's logit is taken from the slices too,
    and its share is kept apart from the others': however the products round, the loss then stays
    above zero, and its gradient vanishes with it.
    """

    matrix: BlockMatrix
    precision: Precision

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:  # type: ignore[override]
        return [TensorType((x.shape[0], 1), FLOAT32), x]

    def evaluate(self, *inputs: Array) -> list[Array]:  # type: ignore[override]
        (x, labels), product = inputs, BlockMatmul(self.matrix, range(self.matrix.rows), "float32")
        logs = product.evaluate(x)
        logs -= logs.max(1, keepdims=True)
        logs -= np.log(np.exp(logs).sum(1, keepdims=True))
        mean = replace(product, backward=True).evaluate(np.exp(logs))
        return [-np.take_along_axis(logs, labels[:, None], 1), mean - self.matrix.values(labels)]

    def decompose(self, *inputs: Value) -> list[Value]:  # type: ignore[override]
        (x, labels), state = inputs, list[Value]()
        places = reshape(cast(labels, INT32), (x.shape[0], 1))
        for rows in _slices(range(self.matrix.rows)):
            product = BlockMatmul(self.matrix, rows, self.precision)
            logits, numbers = apply(product, x), cast(iota([len(rows)]), INT32)
            is_label = elementwise("equal", numbers, places - rows.start)
            chosen = reduce_sum(where(is_label, logits, 0), 1, keep=True)
            top = reduce_max(logits, 1, keep=True)
            top = elementwise("maximum", top, state[0]) if state else top
            powers = where(is_label, 0, exp(logits - top))
            sums = [
                reduce_sum(powers, 1, keep=True),
                apply(replace(product, backward=True), powers),
            ]
            if state:
                shrink, chosen = exp(state[0] - top), chosen + state[1]
                sums = [new + old * shrink for new, old in zip(sums, state[2:], strict=True)]
            state = [top, chosen, *sums]
        top, chosen, others, weighted = state
        total = others + exp(chosen - top)
        slopes = weighted - others * apply(BlockRows(self.matrix), labels)
        return [top - chosen + log(total), slopes * (1 / total)]

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> list[Value | None]:
        assert cotangents[0] is not None and cotangents[1] is None
        return [cotangents[0] * node.outputs[1], None]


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
    flat = reshape(check_index(labels, matrix.rows), [labels.size])
    losses, _ = apply_many(BlockCrossEntropy(matrix, precision), _as_rows(x, matrix), flat)
    return reshape(losses, labels.shape)
