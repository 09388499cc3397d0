"""What every loss offers to the compiler and to the trainer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from shohin.specs import Array, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Value


@dataclass(frozen=True)
class Scores:
    """What a loss has found out about the output that it takes."""

    shape: Shape  # For a whole batch.
    class_axis: int
    absorbed: bool = False  # Whether the loss takes the place of the model's last activation.
    probabilities: bool = False  # Whether the scores are probabilities even so.


@dataclass(frozen=True)
class Measurement:
    loss: float
    correct: float | None  # Samples; one with several positions counts by its share of them.
    count: int
    predictions: Array | None = None


@dataclass(frozen=True)
class Loss:
    """Its repr is part of the cache's keys, and checkpoints and exports store its name."""

    name: str
    takes_labels: ClassVar[bool] = True

    # In the compiler. The output is [samples, ...].

    def output(self, outputs: Sequence[TensorSpec]) -> int:
        """Which of the model's outputs it is computed from."""
        return 0

    def examine(self, output: Value, classes: int | None) -> Scores:
        from shohin.ops.scores import class_axis

        return Scores(output.shape, class_axis(output, classes), self.absorbs(output) is not None)

    def absorbs(self, output: Value) -> Value | None:
        """The model's last activation, if the loss starts from that one's input."""
        return None

    def graph(self, scores: Value, labels: Value, found: Scores) -> Value:
        """The loss at each position of each sample. The labels have the scores' shape."""
        raise NotImplementedError

    # In the trainer.

    def fill(self, port: Array, labels: Array, found: Scores) -> None:
        """Check a batch's labels, and write them as `graph` takes them."""
        raise NotImplementedError

    def measure(self, loss: float, scores: Array, labels: Array, found: Scores) -> Measurement:
        return Measurement(loss, None, len(scores))
