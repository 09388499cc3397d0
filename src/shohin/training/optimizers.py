"""The optimisers, with PyTorch's formulas and defaults."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Real

from shohin.errors import InputError
from shohin.specs import OptimizerSettings, Shape, TrainingSettings


class _DefaultRate(float):
    """A rate that the user did not choose, so that a new classifier may have another."""


# Measured with benchmarks/accuracy.py. Exporters fold batch normalisation into the weights, which
# then swing from step to step even at 1e-4. What starts from nothing needs the higher rate.
_RATE_FOR_LAYERS = _DefaultRate(5e-5)
_RATE_FOR_ADDITIONS = 1e-3


def _check(name: str, number: object, below: float = math.inf) -> None:
    if not isinstance(number, Real) or not 0 <= float(number) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise InputError(f"{name} is {number!r}; expected a number of at least 0{limit}")


@dataclass(frozen=True)
class SGD:
    """Gradient descent: v = momentum * v + gradient + weight_decay * w, and w -= lr * v."""

    lr: float = 1e-3
    momentum: float = 0.0
    weight_decay: float = field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        _check("momentum", self.momentum, below=1)
        _check("weight_decay", self.weight_decay)


@dataclass(frozen=True)
class Adam:
    """Adam, whose weight decay is added to the gradient.

    `eps_first` adds `eps` before the bias correction, as Keras does, instead of after it.
    """

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    eps_first: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        _check("lr", self.lr)
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r}; expected two numbers")
        for beta in self.betas:
            _check("a beta", beta, below=1)
        _check("eps", self.eps)
        _check("weight_decay", self.weight_decay)


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay: each step first multiplies w by 1 - lr * weight_decay."""

    weight_decay: float = 1e-2


def head_rate(optimizer: SGD | Adam) -> float:
    """The rate of a classifier that the trainer adds or replaces."""
    return _RATE_FOR_ADDITIONS if isinstance(optimizer.lr, _DefaultRate) else float(optimizer.lr)


def optimizer_settings(optimizer: SGD | Adam) -> OptimizerSettings:
    if isinstance(optimizer, SGD):
        return OptimizerSettings(
            "sgd", momentum=float(optimizer.momentum), weight_decay=float(optimizer.weight_decay)
        )
    if not isinstance(optimizer, Adam):
        raise InputError(f"optimizer is {optimizer!r}; expected shohin.SGD(), Adam() or AdamW()")
    return OptimizerSettings(
        "adamw" if isinstance(optimizer, AdamW) else "adam",
        betas=(float(optimizer.betas[0]), float(optimizer.betas[1])),
        epsilon=float(optimizer.eps),
        epsilon_first=optimizer.eps_first,
        weight_decay=float(optimizer.weight_decay),
    )


def default_optimizer(
    own: TrainingSettings | None, train: str | Sequence[str], parameters: Mapping[str, Shape]
) -> SGD | Adam:
    """The model file's own optimiser, or else AdamW at a rate that suits what is trained."""
    own = own or TrainingSettings()
    rate = own.learning_rate
    if rate is None:
        rate = _RATE_FOR_LAYERS if _trains_lower_layers(train, parameters) else _RATE_FOR_ADDITIONS
    if own.optimizer is None:
        return AdamW(rate)
    if own.optimizer == "sgd":
        return SGD(rate, weight_decay=own.weight_decay)
    kind = AdamW if own.optimizer == "adamw" else Adam
    return kind(rate, own.betas, own.epsilon, own.weight_decay, eps_first=own.epsilon_first)


def _trains_lower_layers(train: str | Sequence[str], parameters: Mapping[str, Shape]) -> bool:
    if isinstance(train, str):
        if train in ("head", "bias", "last:1") or train.startswith("lora:"):
            return False
        if train == "all" or train.startswith("last:"):
            return True
        train = [train]
    # Parameters come in order of use, so the last matrix is the head's.
    weights = [name for name, shape in parameters.items() if sum(n > 1 for n in shape) > 1]
    return any(name == glob or fnmatchcase(name, glob) for name in weights[:-1] for glob in train)
