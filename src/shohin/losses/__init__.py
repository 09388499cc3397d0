"""Losses. Each is one object that knows its labels, its graph and its metric.

A training process imports these, and has no room for the graph builder: only the methods that
run in the compiler import that. A user's own function is the exception, since it is traced there.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, TypeAlias

from shohin.errors import InputError
from shohin.losses.base import Labels, Loss, Measurement, OnOneOutput, Scores
from shohin.losses.language import NextToken
from shohin.losses.sequences import Transcription
from shohin.losses.several import Several
from shohin.losses.standard import (
    IGNORED,
    BinaryCrossEntropy,
    CrossEntropy,
    OwnLoss,
    Reconstruction,
    SquaredError,
)
from shohin.losses.traced import Function

__all__ = ["Labels", "Loss", "Measurement", "Scores", "chosen_loss", "loss_named"]

LossChoice: TypeAlias = str | Mapping[str, str] | Callable[[Any, Any], Any]


def loss_named(name: object) -> Loss:
    named = (
        CrossEntropy(),
        SquaredError(),
        BinaryCrossEntropy(),
        Transcription(),
        Reconstruction(),
        NextToken(),
    )
    for loss in named:
        if name == loss.name:
            return loss
    kind, _, rest = name.partition(":") if isinstance(name, str) else ("", "", "")
    if kind == "output" and rest:
        return OwnLoss(f"output:{rest}")
    if kind == "cross_entropy" and rest.removeprefix("-").isdecimal():
        return CrossEntropy(axis=int(rest))
    raise InputError(
        f"loss is {name!r}: expected cross_entropy, mse, bce, ctc, reconstruct, output:NAME, "
        "a dict of losses by output, or a function"
    )


def _by_output(choice: Mapping[str, str]) -> Loss:
    parts = []
    for output, name in choice.items():
        if callable(name):
            raise InputError("one function is given all the outputs: pass it as the whole loss")
        part = loss_named(name)
        if not isinstance(part, OnOneOutput) or isinstance(part, OwnLoss):
            raise InputError(f"the loss of output {output!r} cannot be {name!r}")
        parts.append(replace(part, output=output))
    if not parts:
        raise InputError("loss is an empty dict: expected a loss for one output or more")
    return Several(",".join(f"{each.output}={each.name}" for each in parts), tuple(parts))


def _weights(given: object) -> tuple[float, ...] | str | None:
    if given is None or (isinstance(given, str) and given == "balanced"):
        return given
    numbers = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(numbers, Sequence) and all(isinstance(each, Real) for each in numbers):
        weights = tuple(map(float, numbers))
        if any(weights) and all(0 <= each < math.inf for each in weights):
            return weights
    raise InputError(
        f"class_weights is {given!r}: expected 'balanced', or a number from 0 for each class"
    )


def chosen_loss(
    choice: LossChoice, ignore_label: int, label_smoothing: float, class_weights: object
) -> Loss:
    """The loss for a Trainer's options."""
    if not isinstance(ignore_label, Integral):
        raise InputError(f"ignore_label is {ignore_label!r}: expected a whole number")
    if not isinstance(label_smoothing, Real) or not 0 <= float(label_smoothing) <= 1:
        raise InputError(f"label_smoothing is {label_smoothing!r}: expected a number from 0 to 1")
    settings: dict[str, Any] = {
        "ignore_label": int(ignore_label),
        "label_smoothing": float(label_smoothing),
        "class_weights": _weights(class_weights),
    }
    if isinstance(choice, Mapping):
        loss = _by_output(choice)
    else:
        loss = Function.of(choice) if callable(choice) else loss_named(choice)
    if not any(isinstance(part, CrossEntropy) for part in loss.parts):
        defaults = (IGNORED, 0, None)
        for (option, setting), default in zip(settings.items(), defaults, strict=True):
            if setting != default:
                raise InputError(f"{option} is for the loss cross_entropy, not {loss.name}")
    return loss.with_parts(
        [
            replace(each, **settings) if isinstance(each, CrossEntropy) else each
            for each in loss.parts
        ]
    )
