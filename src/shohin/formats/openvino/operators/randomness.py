"""Random numbers. Each call draws new ones, and the seeds pick the stream."""

from __future__ import annotations

from typing import Literal

from shohin import ops
from shohin.formats.openvino.elements import ElementType
from shohin.formats.openvino.operators.operands import IndexType, as_indices, integers, only_integer
from shohin.formats.openvino.registry import Scope, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, FLOAT64, INT64, is_float
from shohin.ir.shapes import require
from shohin.ops import random, rearrange


def _key(scope: Scope, global_seed: int, op_seed: int) -> Value:
    if not (global_seed or op_seed):
        return random.derive_key(scope.key ^ scope.entropy, scope.layer.id)
    return random.derive_key(random.derive_key(scope.key, global_seed), op_seed)


@operator("RandomUniform", 8, "-")
def uniform(
    shape: Value,
    low: Value,
    high: Value,
    *,
    output_type: ElementType,
    global_seed: int = 0,
    op_seed: int = 0,
    alignment: Literal["tensorflow", "pytorch", "mock"] = "tensorflow",
    scope: Scope,
) -> Value:
    """`alignment` names a framework's generator. The distribution is the same for all."""
    wide = FLOAT32 if output_type.computed == FLOAT32 else FLOAT64
    low, high = (ops.cast(ops.reshape(each, ()), wide) for each in (low, high))
    draws = ops.cast(random.uniform(_key(scope, global_seed, op_seed), integers(shape)), wide)
    y = low + draws * (high - low)
    return ops.cast(y if is_float(output_type.computed) else ops.floor(y), output_type.computed)


@operator("Multinomial", 13, "d")
def multinomial(
    x: Value,
    count: Value,
    *,
    convert_type: IndexType,
    with_replacement: bool,
    log_probs: bool,
    global_seed: int = 0,
    op_seed: int = 0,
    scope: Scope,
) -> Value:
    require(x.rank == 2, f"expected a row of probabilities for each sample, found {x.type}")
    key, draws = _key(scope, global_seed, op_seed), only_integer(count)
    chances = ops.softmax(ops.cast(x, FLOAT32)) if log_probs else ops.cast(x, FLOAT32)
    if with_replacement:
        totals = ops.cumulative("add", chances, 1)
        points = random.uniform(key, (x.shape[0], draws)) * ops.slice_axis(totals, 1, -1, None)
        chosen = ops.reduce_sum(
            ops.cast(ops.expand_axis(totals, 1) <= ops.expand_axis(points, 2), INT64), 2
        )
        return as_indices(ops.minimum(chosen, x.shape[1] - 1), convert_type)
    # Each class waits for a random time at its own rate, and those that come first are drawn.
    waits = (2.0**-30 - ops.log1p(-random.uniform(key, x.shape))) / chances
    return as_indices(rearrange.top_k(waits, draws, largest=False)[1], convert_type)
