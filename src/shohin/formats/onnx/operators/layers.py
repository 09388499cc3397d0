"""Matrix products, batch normalisation and dropout."""

from __future__ import annotations

from typing import Literal

from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import real, scalar
from shohin.formats.onnx.registry import operator
from shohin.graph import ops, random
from shohin.graph.core import Value, require
from shohin.graph.dtypes import FLOAT32, is_float


@operator("MatMul")
def matmul(a: Value, b: Value) -> Value:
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
    require(a.rank == b.rank == 2, f"expected two matrices, found {a.type} and {b.type}")
    left = ops.transpose(a, (1, 0)) if transA else a
    right = ops.transpose(b, (1, 0)) if transB else b
    y = ops.matmul(ops.widen(left), ops.widen(right))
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


@operator("BatchNormalization")
def batch_normalization(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: Literal[0, 1] = 1,
    training_mode: int = 0,
    context: Context,
) -> tuple[Value, ...]:
    rows = x if spatial and x.rank > 1 else ops.reshape(x, (x.shape[0], -1))

    def normalized(mean: Value, variance: Value) -> Value:
        y = ops.batch_norm(rows, scale, shift, mean, variance, 1, epsilon, momentum)
        return ops.reshape(y, x.shape)

    if not training_mode and context.output_count == 1:
        return (normalized(mean, variance),)
    wide, others = ops.widen(rows), [0, *range(2, rows.rank)]
    centre = ops.reduce_mean(wide, others, keep=True)
    spread = ops.reduce_mean((wide - centre) * (wide - centre), others, keep=True)
    running, saved = [], []
    for old, new in ((mean, centre), (variance, spread)):
        new = ops.reshape(new, old.shape)
        blend = ops.cast(old, new.dtype) * momentum + new * (1 - momentum)
        running.append(ops.cast(blend, old.dtype))
        saved.append(ops.cast(new, old.dtype))
    return normalized(centre, spread), *running, *saved


@operator("Dropout")
def dropout(
    x: Value,
    ratio: Value | None = None,
    training_mode: Value | None = None,
    *,
    seed: int | None = None,
    context: Context,
) -> tuple[Value, Value]:
    rate = ops.constant(0.5, FLOAT32) if ratio is None else ops.cast(scalar(ratio), FLOAT32)
    if training_mode is None or (training_mode.array is not None and not training_mode.array):
        y = x if rate.array is None else ops.dropout(x, float(rate.array))
        return y, ops.full(x.shape, True, bool if context.opset >= 10 else x.dtype)
    rate = ops.where(scalar(training_mode), rate, 0)
    kept = random.uniform(context.random_key(seed), x.shape) >= rate
    wide = ops.widen(x)
    return ops.cast(ops.where(kept, wide / ops.cast(1 - rate, wide.dtype), 0), x.dtype), kept
