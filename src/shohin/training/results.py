"""What training and evaluation give back."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

# A score for each class that occurs, by its name, or by its number if classes have no names.
ByClass: TypeAlias = Mapping[str | int, float]


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """The mean loss over `samples`. Accuracy, from 0 to 1, is None unless the loss classifies."""

    loss: float
    accuracy: float | None
    samples: int
    perplexity: float | None = field(default=None, repr=False)  # For a language model.
    recall: ByClass = field(default_factory=dict, repr=False)  # The share of it that was found.
    iou: ByClass = field(default_factory=dict, repr=False)  # Intersection over union, for masks.
    # How often each (true, predicted) pair of class numbers occurred.
    confusion: Mapping[tuple[int, int], int] = field(default_factory=dict, repr=False)

    @property
    def mean_iou(self) -> float | None:
        return mean_of(self.iou)


@dataclass(frozen=True, kw_only=True)
class Epoch:
    """One pass over the data. `loss` and `accuracy` are means over its steps."""

    number: int  # From 1.
    loss: float
    accuracy: float | None
    validation_loss: float | None = None
    validation_accuracy: float | None = None
    validation_recall: float | None = None  # This and the next are means over the classes.
    validation_iou: float | None = None
    validation_perplexity: float | None = None
    seconds: float = field(default=0.0, compare=False)


@dataclass(frozen=True, kw_only=True)
class History:
    """A run of `fit`, with the epochs from before it was resumed."""

    epochs: tuple[Epoch, ...]
    best: Epoch | None  # The epoch whose weights the trainer now has; None without validation.
    steps: int
    finished: bool = True  # False if a signal stopped the run and its handler returned.
    # On the validation data in the best epoch, or else over the last epoch's training steps.
    recall: ByClass = field(default_factory=dict, repr=False, compare=False)
    iou: ByClass = field(default_factory=dict, repr=False, compare=False)


def mean_of(scores: ByClass) -> float | None:
    return sum(scores.values()) / len(scores) if scores else None
