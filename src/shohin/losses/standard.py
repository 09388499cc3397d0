"""The losses that have names. Their formulas are PyTorch's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from shohin.errors import InputError
from shohin.losses.base import Loss, Measurement, Scores
from shohin.specs import Array, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Value

_LOWEST_LOG = -100  # PyTorch's floor for the logarithm of a probability.


def _without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _counted(loss: float, predictions: Array, right: Array) -> Measurement:
    count = len(predictions)
    predictions = predictions.reshape(count, *_without_ones(predictions.shape[1:]))
    return Measurement(loss, float(right.mean()) * count, count, predictions)


@dataclass(frozen=True)
class _OnRows(Loss):
    """Its labels have the output's shape. Class numbers become rows of zeros with a single one."""

    takes_any_number: ClassVar[bool] = False

    def fill(self, port: Array, labels: Array, found: Scores) -> None:
        axis, given = found.class_axis, _without_ones(labels.shape)
        positions, classes = (*port.shape[:axis], *port.shape[axis + 1 :]), port.shape[axis]
        if labels.dtype.kind not in "fiub":
            raise InputError(f"labels have type {labels.dtype.name}: expected numbers")
        if not np.isfinite(labels).all():
            raise InputError("the labels have NaN or infinite values")
        numbered = not (self.takes_any_number and labels.dtype.kind == "f")
        if given == _without_ones(port.shape):
            if not self.takes_any_number and (labels.min() < 0 or labels.max() > 1):
                seen = f"{labels.min():g} to {labels.max():g}"
                raise InputError(f"{self.name} takes rows of labels from 0 to 1, found {seen}")
            port[...] = labels.reshape(port.shape)
        elif given == _without_ones(positions) and numbered:
            wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
            if wrong.size:
                raise InputError(
                    f"label {wrong.flat[0]:g} is no class: expected 0 to {classes - 1}"
                )
            numbers = np.expand_dims(labels.reshape(positions).astype(np.intp), axis)
            port[...] = 0
            np.put_along_axis(port, numbers, 1, axis)
        else:
            other = f"class numbers {[len(port), *_without_ones(positions[1:])]} or "
            expected = f"{other * (not self.takes_any_number)}{list(port.shape)}"
            raise InputError(f"labels have shape {list(labels.shape)}: expected {expected}")


@dataclass(frozen=True)
class CrossEntropy(_OnRows):
    name: str = "cross_entropy"

    def examine(self, output: Value, classes: int | None) -> Scores:
        found = super().examine(output, classes)
        if output.shape[found.class_axis] == 1:
            raise InputError(
                'cross_entropy needs two classes or more; for one output, use loss="bce"'
            )
        return found

    def absorbs(self, output: Value) -> Value | None:
        from shohin.ops.scores import final_softmax

        return final_softmax(output)

    def graph(self, scores: Value, labels: Value, found: Scores) -> Value:
        from shohin import ops

        # A class that is masked to minus infinity must not turn a zero label into NaN.
        logs = ops.log_softmax(scores, found.class_axis)
        terms = ops.where(ops.equal(labels, 0), 0, logs * labels)
        return -ops.reduce_sum(terms, found.class_axis, keep=True)

    def measure(self, loss: float, scores: Array, labels: Array, found: Scores) -> Measurement:
        predictions = scores.argmax(found.class_axis)
        return _counted(loss, predictions, predictions == labels.argmax(found.class_axis))


@dataclass(frozen=True)
class BinaryCrossEntropy(_OnRows):
    name: str = "bce"

    def examine(self, output: Value, classes: int | None) -> Scores:
        from shohin.ops.scores import final_softmax

        found = super().examine(output, classes)
        return replace(found, probabilities=final_softmax(output) is not None)

    def absorbs(self, output: Value) -> Value | None:
        from shohin.ops.scores import final_sigmoid

        return final_sigmoid(output)

    def graph(self, scores: Value, labels: Value, found: Scores) -> Value:
        from shohin import ops

        if not found.probabilities:
            return ops.softplus(scores) - scores * labels
        yes, no = (
            ops.maximum(ops.log(ops.maximum(p, 1e-37)), _LOWEST_LOG) for p in (scores, 1 - scores)
        )
        return -(labels * yes + (1 - labels) * no)

    def measure(self, loss: float, scores: Array, labels: Array, found: Scores) -> Measurement:
        predictions = (scores > (0.5 if found.probabilities else 0)).astype(np.int64)
        return _counted(loss, predictions, predictions == (labels > 0.5))


@dataclass(frozen=True)
class SquaredError(_OnRows):
    name: str = "mse"
    takes_any_number: ClassVar[bool] = True

    def graph(self, scores: Value, labels: Value, found: Scores) -> Value:
        return (scores - labels) * (scores - labels)


@dataclass(frozen=True)
class OwnLoss(Loss):
    """An output of the model, whose labels are among its inputs. The name is "output:NAME"."""

    takes_labels: ClassVar[bool] = False

    def output(self, outputs: Sequence[TensorSpec]) -> int:
        for number, spec in enumerate(outputs):
            if self.name.removeprefix("output:") in (spec.name, *spec.aliases):
                return number
        listed = ", ".join(repr(spec.name) for spec in outputs)
        raise InputError(f"loss={self.name!r} names no output: the model has {listed}")
