"""Kernels for attention. They read their operands with any strides but for the last axis."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shohin import ops
from shohin.backend.kernels import layout
from shohin.backend.kernels.attention.backward import AttentionGradientKernel
from shohin.backend.kernels.attention.blocks import Layout
from shohin.backend.kernels.attention.forward import AttentionKernel
from shohin.backend.kernels.attention.tiles import Words
from shohin.backend.kernels.kernel import Kernel, Machine
from shohin.backend.plan.launches import Operands
from shohin.backend.plan.unfused import Unfused
from shohin.backend.plan.views import View
from shohin.ir.attention import Attention, AttentionGradient, Scoring
from shohin.ir.core import Primitive, TensorType, Value, apply_many
from shohin.ir.dtypes import FLOAT32
from shohin.ir.extents import Defeated, common_factor, is_free


def _strided(operands: Operands, x: Value, rows: bool = True) -> tuple[View, tuple[int, ...]]:
    view = operands.view(x)
    strides = layout.strides(view.runs, x.shape)
    if strides is None or (rows and x.shape[3] != 1 and strides[3] != 1):
        view = operands.dense(x)
        strides = layout.strides(view.runs, x.shape)
    assert strides is not None
    return view, strides[:3] if rows else strides


@dataclass(frozen=True)
class _Attend(Unfused):
    scoring: Scoring
    words: Words
    parts: int = 0  # Of the backward kernel, whose last two inputs are contiguous.

    def bind(self, operands: Operands, *inputs: Value) -> tuple[Kernel, list[View]]:
        others = inputs[-2:] if self.parts else ()
        query, key, value, bounds, *mask = inputs[: len(inputs) - len(others)]
        views, strides = zip(
            *(_strided(operands, each) for each in (query, key, value)), strict=True
        )
        masks = [_strided(operands, each, rows=False) for each in mask]
        batch, heads, queries, size = query.shape
        sizes = batch, key.shape[1], heads // key.shape[1], queries, key.shape[2], size
        steps = strides[0], strides[1], strides[2], masks[0][1] if masks else None
        found = Layout(*sizes, value.shape[3], key.dtype, *steps)
        fields = operands.machine, self.scoring, found, self.words
        kernel = (
            AttentionGradientKernel(*fields, self.parts) if self.parts else AttentionKernel(*fields)
        )
        rest = [operands.dense(bounds), *(view for view, _ in masks), *map(operands.dense, others)]
        return kernel, [*views, *rest]


def _by_position(x: Value) -> Value:
    """Between [batch, heads, positions, size] and [batch, positions, heads, size]."""
    return ops.transpose(x, (0, 2, 1, 3))


def select_attention(
    machine: Machine, operation: Primitive, inputs: list[Value], bfloat16: bool = False
) -> list[Value] | None:
    if not isinstance(operation, Attention | AttentionGradient):
        return None
    if all(each.array is not None for each in inputs):
        return None
    query, key, value = inputs[:3] if isinstance(operation, Attention) else inputs[3:6]
    batch, heads, queries, size = query.shape
    if is_free(*(built_in := (heads, key.shape[1], size, value.shape[3]))):
        raise Defeated(*built_in)
    words = Words(2 if bfloat16 and machine.target.has_bfloat16 else 1)

    def for_queries(size: int) -> TensorType:
        return TensorType((batch, queries, heads, size), FLOAT32)

    if isinstance(operation, Attention):
        launch = _Attend((for_queries(value.shape[3]), for_queries(2)), operation.scoring, words)
        return list(map(_by_position, apply_many(launch, *inputs)))
    # As many parts as give every thread the same number.
    parts = machine.threads // math.gcd(machine.threads, common_factor(batch * key.shape[1]))
    sums = [TensorType((*x.shape[:2], parts, *x.shape[2:]), FLOAT32) for x in (key, value)]
    cotangent, *per_query = map(_by_position, inputs[:3])
    launch = _Attend((for_queries(size), *sums), operation.scoring, words, parts)
    of_queries, *others = apply_many(launch, *inputs[3:], cotangent, ops.concat(per_query, 3))
    return [_by_position(of_queries), *(ops.reduce_sum(each, 2) for each in others)]
