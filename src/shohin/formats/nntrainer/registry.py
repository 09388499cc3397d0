"""The table of layer types, and what a layer's function is given.

Every tensor is [batch, channels, height, width].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from shohin import ops
from shohin.formats.nntrainer.document import Section
from shohin.formats.nntrainer.weights import INITIALIZERS, Weight
from shohin.ir.core import Value
from shohin.specs import Shape

COMMON_KEYS = (
    *("type", "input_layers", "input_shape", "trainable", "activation", "flatten", "distribute"),
    *("shared_from", "clip_grad_by_norm"),
)
# NNTrainer writes these for every layer when it saves a model. None changes a float32 result.
SAVED_KEYS = ("name", "packed", "print", "skip_prefill", "loss_scale", "weight_dtype", "engine")
DECAY_KEYS = ("weight_decay", "bias_decay")
WEIGHT_KEYS = (
    *("weight_initializer", "bias_initializer", "disable_bias", *DECAY_KEYS),
    *("weight_regularizer", "weight_regularizer_constant"),
)
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "none": lambda x: x,
    "tanh": ops.tanh,
    "sigmoid": ops.sigmoid,
    "relu": ops.relu,
    "swish": ops.swish,
    "gelu": ops.gelu,
    "tanh_gelu": partial(ops.gelu, approximate=True),
    "sigmoid_gelu": lambda x: x * ops.sigmoid(x * 1.702),
    "softmax": ops.softmax,
    "softplus": ops.softplus,
    "leaky_relu": lambda x: ops.leaky_relu(x, 0.01),
    "elu": ops.elu,
    "selu": lambda x: ops.elu(x, 1.6732632423543772) * 1.0507009873554805,
    "mish": ops.mish,
}


@dataclass(frozen=True)
class Layer:
    """Weights must be asked for in the order that the .bin has them."""

    keys: Section
    owner: str  # The layer whose weights these are: this one, unless it shares another's.
    supply: Callable[[Weight], Value]

    def initializer(self, key: str, default: str) -> str:
        return self.keys.choice(key, INITIALIZERS, default)

    def activation(self, key: str, default: str) -> Callable[[Value], Value]:
        return ACTIVATIONS[self.keys.choice(key, ACTIVATIONS, default)]

    def weight(
        self, name: str, shape: Shape, initializer: str | None = None, frozen: bool = False
    ) -> Value:
        initializer = initializer or self.initializer("weight_initializer", "xavier_uniform")
        return self.tensor(name, shape, initializer, "weight", frozen)

    def bias(self, name: str, size: int, frozen: bool = False) -> Value | None:
        if self.keys.flag("disable_bias"):
            return None
        initializer = self.initializer("bias_initializer", "zeros")
        return self.tensor(name, (size,), initializer, "bias", frozen)

    def tensor(
        self,
        name: str,
        shape: Shape,
        initializer: str,
        role: Literal["weight", "bias", "statistic"],
        frozen: bool = False,
    ) -> Value:
        keys, norm = self.keys, 0.0
        if role == "weight" and (
            keys.choice("weight_regularizer", ("l2norm", "none"), "none") == "l2norm"
        ):
            norm = keys.number("weight_regularizer_constant", 1.0)
        weight = Weight(
            name=f"{self.owner}:{name}",
            shape=shape,
            initializer=initializer,
            is_statistic=role == "statistic",
            trained=keys.flag("trainable", True) and not frozen,
            decay=keys.number(f"{role}_decay", 0.0) + norm,
            penalty=norm / 2,
            clip_norm=keys.number("clip_grad_by_norm", 0.0),
        )
        return self.supply(weight)


@dataclass(frozen=True)
class LayerType:
    build: Callable[..., Value | Sequence[Value]]  # From a Layer and its inputs.
    keys: tuple[str, ...]
    several_inputs: bool = False
    size_key: str | None = None  # The key that a new number of classes changes.


LAYER_TYPES: dict[str, LayerType] = {}
_Build = TypeVar("_Build", bound=Callable[..., Value | Sequence[Value]])


def layer_type(
    name: str, *keys: str, several_inputs: bool = False, size_key: str | None = None
) -> Callable[[_Build], _Build]:
    def register(build: _Build) -> _Build:
        LAYER_TYPES[name] = LayerType(build, (*COMMON_KEYS, *keys), several_inputs, size_key)
        return build

    return register


def dimensions(x: Value) -> str:
    """One sample's shape, as an INI file writes it."""
    return ":".join(map(str, x.shape[1:]))
