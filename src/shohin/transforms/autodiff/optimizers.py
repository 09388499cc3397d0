"""The optimisers, as graph. The formulas are PyTorch's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

from shohin import ops
from shohin.ir.core import Value, apply, origin
from shohin.ir.dtypes import FLOAT32, FLOAT64, INT64
from shohin.ir.movement import Barrier
from shohin.runtime.abi import FIRST_MOMENTS, SECOND_MOMENTS, STEPS, WEIGHTS
from shohin.specs import OptimizerSettings


def moment_prefixes(settings: OptimizerSettings) -> list[str]:
    if settings.kind == "sgd":
        return [FIRST_MOMENTS] if settings.momentum else []
    return [FIRST_MOMENTS, SECOND_MOMENTS]


def is_finite(loss: Value, norm: Value) -> Value:
    return ops.absolute(loss) + norm < float("inf")


def updates(
    settings: OptimizerSettings,
    weights: Mapping[str, Value],
    gradients: Mapping[str, Value],
    loss: Value,
    rate: Value,
    clip_norm: float | None,
    boosts: Mapping[str, float],
) -> tuple[dict[str, Value], Value]:
    """Every variable's next contents, and the gradients' norm.

    If the loss or the norm is not finite, all variables keep their contents. `boosts` multiply
    the rate of some weights.
    """
    with origin("gradient norm"):
        squares = [ops.cast(ops.reduce_sum(each * each), FLOAT32) for each in gradients.values()]
        norm = ops.sqrt(reduce(Value.__add__, squares))
        finite = is_finite(loss, norm)
        steps = ops.variable(STEPS, (), INT64)
        scale = ops.minimum(clip_norm / (norm + 1e-6), 1) if clip_norm else None
        # In float32, 1 - 0.999 has only four digits.
        count = ops.cast(steps + 1, FLOAT64)
        first_bias, second_bias = (1 - ops.power(beta, count) for beta in settings.betas)
        step_size = ops.cast(rate, FLOAT64) * ops.sqrt(second_bias) / first_bias
        epsilon = settings.epsilon * (1 if settings.epsilon_first else ops.sqrt(second_bias))
        decay = ops.cast(rate, FLOAT64) * settings.weight_decay
    result: dict[str, Value] = {}
    for name, weight in weights.items():
        with origin(f"update of {name}"):

            def scalar(value: Value | float) -> Value | float:
                return ops.cast(value, weight.dtype) if isinstance(value, Value) else value  # noqa: B023

            boost = boosts.get(name, 1)
            # Or the new moments would be computed early, and wait in memory for the norm.
            gradient = apply(Barrier(), gradients[name])
            gradient = gradient if scale is None else gradient * scalar(scale)
            if settings.weight_decay and settings.kind != "adamw":
                gradient = gradient + weight * settings.weight_decay
            old = {
                prefix + name: ops.variable(prefix + name, weight.shape, weight.dtype)
                for prefix in moment_prefixes(settings)
            }
            if settings.kind == "sgd":
                moments = [each * settings.momentum + gradient for each in old.values()]
                updated = weight - (moments[0] if moments else gradient) * scalar(rate * boost)
            else:
                (first, second), (beta1, beta2) = old.values(), settings.betas
                first = first + (gradient - first) * (1 - beta1)
                second = second * beta2 + gradient * gradient * (1 - beta2)
                decayed = settings.weight_decay and settings.kind == "adamw"
                change = first * scalar(step_size * boost) / (ops.sqrt(second) + scalar(epsilon))
                moments = [first, second]
                updated = (weight * scalar(1 - decay * boost) if decayed else weight) - change
            pairs = zip([*old.items(), (WEIGHTS + name, weight)], [*moments, updated], strict=True)
            result |= {key: ops.where(finite, after, before) for (key, before), after in pairs}
    result[STEPS] = ops.where(finite, steps + 1, steps)
    return result, norm
