"""What training and evaluation give back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The mean loss over `samples`. Accuracy, from 0 to 1, is None unless the loss classifies."""

    loss: float
    accuracy: float | None
    samples: int
    # How often each (true, predicted) pair of class numbers occurred.
    confusion: Mapping[tuple[int, int], int] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One pass over the data. `loss` and `accuracy` are means over its steps."""

    number: int  # From 1.
    loss: float
    accuracy: float | None
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True, kw_only=True)
class History:
    """A run of `fit`, with the epochs from before it was resumed."""

    epochs: tuple[Epoch, ...]
    best: Epoch | None  # The epoch whose weights the trainer now has; None without validation.
    steps: int
    finished: bool = True  # False if a signal stopped the run and its handler returned.
