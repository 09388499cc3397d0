"""Linear algebra."""

from __future__ import annotations

from shohin import ops
from shohin.formats.onnx.operators.common import real, widened
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.quantized import widen_weights
from shohin.ir.shapes import require
from shohin.ops.einsum import einsum


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if is_float(a.dtype) and a.dtype == b.dtype:
        return ops.cast(ops.matmul(ops.widen(a), widen_weights(b)), a.dtype)
    return ops.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank and b.rank == 2, f"expected rows and a matrix, found {a.type} and {b.type}")
    left = ops.move_axis(a, -1, -2) if transA and a.rank > 1 else a
    right = ops.transpose(b, (1, 0)) if transB else b
    y = ops.matmul(ops.widen(left), widen_weights(right))
    if not is_float(y.dtype) and (alpha != 1 or beta != 1):
        y = real(y)
    if alpha != 1:
        y = y * alpha
    if c is not None and beta != 0:
        addend = ops.cast(c, y.dtype)
        total = y + (addend if beta == 1 else addend * beta)
        require(total.shape == y.shape, f"{c.type} does not broadcast to {list(y.shape)}")
        y = total
    return ops.cast(y, a.dtype)


@operator("Einsum")
def summation(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)


@operator("Det")
@widened
def determinant(x: Value) -> Value:
    """Gaussian elimination with partial pivoting. Used rows are masked rather than moved."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"expected square matrices, not {x.type}")
    size = x.shape[-1]
    numbers = ops.iota((size, 1))

    def eliminate(matrix: Value, free: Value, product: Value, turn: Value) -> list[Value]:
        column = ops.gather(matrix, ops.reshape(turn, [1]), -1, check=False)
        best = ops.arg_extreme("maximum", ops.where(free, ops.absolute(column), -1), -2, keep=True)
        chosen = ops.equal(numbers, best)
        row = ops.reduce_sum(ops.where(chosen, matrix, 0), -2, keep=True)
        pivot = ops.reduce_sum(ops.where(chosen, column, 0), -2, keep=True)
        passed = ops.reduce_sum(ops.cast(free & (numbers < best), best.dtype), -2, keep=True)
        product = product * ops.where(ops.equal(passed & 1, 0), pivot, -pivot)
        factors = column / ops.where(ops.equal(pivot, 0), 1, pivot)
        return [matrix - factors * row, free & ~chosen, product]

    batch = x.shape[:-2]
    start = [x, ops.full((*batch, size, 1), True, bool), ops.full((*batch, 1, 1), 1, x.dtype)]
    return ops.reshape(ops.scan(eliminate, start, [ops.iota([size])], size)[2], batch)
