"""Operators that draw random numbers. Each call draws new ones.

With a seed, a model draws the same sequence each time that it is loaded.
"""

from __future__ import annotations

from shohin import ops
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import scalar
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.tensors import element_type, type_code
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import require
from shohin.ops import random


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


@operator("RandomUniform")
def uniform(
    *,
    shape: list[int],
    dtype: int = 1,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    context: Context,
) -> Value:
    draws = random.uniform(context.random_key(seed), shape)
    return ops.cast(draws * (high - low) + low, element_type(dtype))


@operator("RandomUniformLike")
def uniform_like(
    x: Value,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    context: Context,
) -> Value:
    code = dtype or type_code(x.dtype)
    return uniform(shape=list(x.shape), dtype=code, high=high, low=low, seed=seed, context=context)


@operator("RandomNormal")
def normal(
    *,
    shape: list[int],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Value:
    draws = random.normal(context.random_key(seed), shape)
    return ops.cast(draws * scale + mean, element_type(dtype))


@operator("RandomNormalLike")
def normal_like(
    x: Value,
    *,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    context: Context,
) -> Value:
    code = dtype or type_code(x.dtype)
    return normal(
        shape=list(x.shape), dtype=code, mean=mean, scale=scale, seed=seed, context=context
    )


@operator("Bernoulli")
def bernoulli(
    x: Value, *, dtype: int | None = None, seed: float | None = None, context: Context
) -> Value:
    hits = random.uniform(context.random_key(seed), x.shape) < ops.cast(x, FLOAT32)
    return ops.cast(hits, element_type(dtype) if dtype else x.dtype)


@operator("Multinomial")
def multinomial(
    x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, context: Context
) -> Value:
    require(x.rank == 2, f"expected a row of log-probabilities for each sample, found {x.type}")
    totals = ops.cumulative("add", ops.softmax(ops.cast(x, FLOAT32)), 1)
    bounds = ops.expand_axis(totals / ops.slice_axis(totals, 1, -1, None), 1)
    draws = random.uniform(context.random_key(seed), (x.shape[0], sample_size, 1))
    return ops.reduce_sum(ops.cast(bounds <= draws, element_type(dtype)), 2)
