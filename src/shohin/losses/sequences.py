"""The loss for recognisers, whose labels are shorter than their outputs and not aligned."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from shohin.errors import InputError
from shohin.losses.base import Labels, Loss, Measurement, OnOneOutput, Scores
from shohin.losses.standard import IGNORED, examined, log_probabilities
from shohin.specs import Array, DType, Shape

if TYPE_CHECKING:
    from shohin.ir.core import Value

_WIDTH_STEP = 16  # Labels are padded to a multiple of this, so that few widths are compiled.


@dataclass(frozen=True)
class Transcription(OnOneOutput):
    """CTC with blank 0. As in PyTorch, each sample's loss is divided by its label's length."""

    name: str = "ctc"
    width: int | None = field(default=None, kw_only=True)  # Of the labels; else that of the time.

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        from shohin import ops

        ((name, output),) = outputs.items()
        scores, found, _ = examined(name, output, ("softmax",))
        scores = ops.move_axis(scores, found.class_axis, -1)
        if output.rank < 3 or scores.shape[-1] < 2 or sum(n > 1 for n in scores.shape[1:-1]) > 1:
            raise InputError(
                f"ctc takes scores as batch, time and class, but output {name!r} is {output.type}"
            )
        scores = ops.reshape(scores, (scores.shape[0], -1, scores.shape[-1]))
        return [(scores, replace(found, shape=scores.shape, class_axis=2))]

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        samples, time, _ = found[0].shape
        return {self.port: ((samples, min(self.width or time, time)), np.dtype(np.int64))}

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        from shohin import ops
        from shohin.ops.ctc import ctc_losses

        # Zero is the blank, so it can only be the padding of a short batch.
        labels = ops.where(labels > 0, labels, IGNORED)
        losses = ctc_losses(log_probabilities(scores[0], found), labels)
        return losses / ops.maximum(ops.reduce_sum(ops.cast(labels > 0, losses.dtype), 1), 1)

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        from shohin import ops

        return [ops.arg_extreme("maximum", scores[0], 2)]

    def form(self, labels: Labels) -> Hashable:
        if labels is None:
            return None
        return -(-int(np.asarray(labels).shape[-1]) // _WIDTH_STEP) * _WIDTH_STEP

    def fitted(self, form: Hashable, samples: int, examine: Callable[[], Sequence[Scores]]) -> Loss:
        return replace(self, width=form) if isinstance(form, int) else self

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        port, (_, time, classes) = ports[self.port], found[0].shape
        port[...] = IGNORED
        for place, row in zip(port, np.asarray(labels), strict=True):
            row = row[row != IGNORED]
            if (wrong := row[(row < 1) | (row >= classes)]).size:
                raise InputError(
                    f"label {wrong[0]} is no class: expected 1 to {classes - 1}, since 0 is the "
                    f"blank, or {IGNORED} for padding"
                )
            # Two equal symbols need a blank between them.
            if (needed := len(row) + np.count_nonzero(row[1:] == row[:-1])) > time:
                raise InputError(
                    f"a label of {len(row)} symbols needs {needed} steps of time, but the model "
                    f"gives {time}: use longer inputs, or leave that sample out"
                )
            place[: len(row)] = row

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        """A sample is correct if its likeliest classes spell its whole label."""
        correct = sum(
            np.array_equal(best[(np.diff(best, prepend=0) != 0) & (best != 0)], row[row != IGNORED])
            for best, row in zip(shown[0], np.asarray(labels), strict=True)
        )
        return Measurement(loss, samples, correct, samples)
