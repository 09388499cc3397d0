"""Batch and layer normalisation."""

from __future__ import annotations

from shohin import ops
from shohin.formats.nntrainer.registry import DECAY_KEYS, Layer, layer_type
from shohin.ir.core import Value
from shohin.ops.normalization import layer_norm
from shohin.specs import Shape

_KEYS = ("axis", "epsilon", "gamma_initializer", "beta_initializer", *DECAY_KEYS)


def _scale_and_shift(layer: Layer, shape: Shape) -> tuple[Value, Value]:
    return (
        layer.tensor("gamma", shape, layer.initializer("gamma_initializer", "ones"), "weight"),
        layer.tensor("beta", shape, layer.initializer("beta_initializer", "zeros"), "bias"),
    )


@layer_type(
    "batch_normalization",
    *_KEYS,
    "momentum",
    "moving_mean_initializer",
    "moving_variance_initializer",
)
def batch_normalization(layer: Layer, x: Value) -> Value:
    axis = layer.keys.integer("axis", 1 if x.shape[1] > 1 else 3, most=3)
    shape = (x.shape[axis],)
    mean, variance = (
        layer.tensor(name, shape, layer.initializer(f"{name}_initializer", default), "statistic")
        for name, default in (("moving_mean", "zeros"), ("moving_variance", "ones"))
    )
    scale, shift = _scale_and_shift(layer, shape)
    epsilon = layer.keys.number("epsilon", 0.001)
    momentum = layer.keys.number("momentum", 0.99, below=1)
    return ops.batch_norm(x, scale, shift, mean, variance, axis, epsilon, momentum, unbiased=False)


@layer_type("layer_normalization", *_KEYS)
def layer_normalization(layer: Layer, x: Value) -> Value:
    axes = sorted(set(layer.keys.integers("axis", most=3)))
    spread = [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]
    scale, shift = (
        ops.reshape(each, spread)
        for each in _scale_and_shift(layer, tuple(x.shape[axis] for axis in axes))
    )
    return layer_norm(x, axes, layer.keys.number("epsilon", 0.001), scale, shift)
