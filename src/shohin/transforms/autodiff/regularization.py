"""What a model file asks for single weights: clipping, decay and a penalty in the reported loss."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import reduce

from shohin import ops
from shohin.ir.core import Value, origin
from shohin.specs import TrainingSettings


def _norm(values: Iterable[Value]) -> Value:
    return ops.sqrt(reduce(Value.__add__, [ops.reduce_sum(each * each) for each in values]))


def with_penalties(loss: Value, weights: Mapping[str, Value], own: TrainingSettings) -> Value:
    with origin("regularisation"):
        for name, factor in own.penalties.items():
            if name in weights:
                loss = loss + _norm([weights[name]]) * factor
    return loss


def regularized(
    gradients: Mapping[str, Value], weights: Mapping[str, Value], own: TrainingSettings
) -> dict[str, Value]:
    result = dict(gradients)
    with origin("regularisation"):
        if limits := {name: own.clip_norms[name] for name in result if name in own.clip_norms}:
            norm = _norm(gradients[name] for name in limits) + 1e-6
            for name, limit in limits.items():
                result[name] = result[name] * ops.minimum(limit / norm, 1)
        for name, decay in own.decays.items():
            if name in result:
                result[name] = result[name] + weights[name] * decay
    return result
