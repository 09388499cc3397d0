"""Inverting matrices."""

from __future__ import annotations

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.shapes import require


def inverse(x: Value) -> Value:
    """Gauss and Jordan's elimination on the last two axes, taking the largest pivot of a column."""
    require(x.rank >= 2 and x.shape[-1] == x.shape[-2], f"expected square matrices, not {x.type}")
    size = x.shape[-1]
    numbers = ops.iota((size, 1))

    def eliminate(matrix: Value, turn: Value) -> list[Value]:
        def row(mask: Value) -> Value:
            return ops.reduce_sum(ops.where(mask, matrix, 0), -2, keep=True)

        def column(of: Value) -> Value:
            return ops.gather(of, ops.reshape(turn, [1]), -1, check=False)

        sizes = ops.where(numbers >= turn, ops.absolute(column(matrix)), -1)
        best = ops.equal(numbers, ops.arg_extreme("maximum", sizes, -2, keep=True))
        current, pivot_row = ops.equal(numbers, turn), row(best)
        scaled, swapped = pivot_row / column(pivot_row), ops.where(best, row(current), matrix)
        return [ops.where(current, scaled, swapped - column(swapped) * scaled)]

    identity = ops.cast(ops.equal(numbers, ops.iota([size])), x.dtype)
    both = ops.concat([x, ops.broadcast(identity, x.shape)], -1)
    (solved,) = ops.scan(eliminate, [both], [ops.iota([size])], size)
    return ops.slice_axis(solved, -1, size, None)
