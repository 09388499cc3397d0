"""Losses. Each is one object that knows its labels, its graph and its metric.

A training process imports these, and has no room for the graph builder: only the methods that
run in the compiler import that.
"""

from __future__ import annotations

from shohin.errors import InputError
from shohin.losses.base import Loss, Measurement, Scores
from shohin.losses.standard import BinaryCrossEntropy, CrossEntropy, OwnLoss, SquaredError

__all__ = ["Loss", "Measurement", "Scores", "loss_named"]


def loss_named(name: object) -> Loss:
    for loss in (CrossEntropy(), SquaredError(), BinaryCrossEntropy()):
        if name == loss.name:
            return loss
    if isinstance(name, str) and name.startswith("output:"):
        return OwnLoss(name)
    raise InputError(f"loss is {name!r}: expected cross_entropy, mse, bce or output:NAME")
