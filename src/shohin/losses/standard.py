"""The losses that compare an output with labels of its own shape. Their formulas are PyTorch's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from shohin.errors import InputError
from shohin.losses.base import (
    INPUT,
    Labels,
    Measurement,
    OnOneOutput,
    Scores,
    output_named,
    shared_out,
)
from shohin.specs import Array, DType, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Value

IGNORED = -100
_TINY = 1e-37  # Its logarithm is near the floor that PyTorch gives a probability's.


def _without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def one_channel(output: str) -> str:
    return (
        f"cross_entropy needs two classes or more, and {output} has one channel: "
        'use loss="bce" for a mask or a yes or no, or "mse" for a quantity'
    )


def examined(name: str, output: Value, absorbs: Sequence[str]) -> tuple[Value, Scores, str]:
    """The output without a last activation of those kinds, and the kind that it has."""
    from shohin import ops
    from shohin.ops.endings import Ending, class_axis, ending_of

    ending = ending_of(output) if absorbs else Ending("", output, False)
    absorbed = ending.activation in absorbs
    scores = ops.widen(ending.scores if absorbed else output)
    probabilities = not absorbed and (ending.are_probabilities or bool(ending.activation))
    axis = class_axis(output)[0] or output.rank - 1
    found = Scores(name, scores.shape, scores.dtype, axis, absorbed, probabilities)
    return scores, found, ending.activation


def log_probabilities(scores: Value, found: Scores) -> Value:
    from shohin import ops

    if found.probabilities:
        scores = ops.log(ops.maximum(scores, _TINY))
    return ops.log_softmax(scores, found.class_axis)


@dataclass(frozen=True)
class _OnRows(OnOneOutput):
    """Its labels have the output's shape. Class numbers become rows of zeros with a single one."""

    takes_any_number: ClassVar[bool] = False

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        return {self.port: (found[0].shape, found[0].dtype)}

    def _counts(self, numbers: Array) -> Array:
        return np.ones(numbers.shape, bool)

    def _numbers(self, labels: Array, shape: Shape, axis: int) -> Array | None:
        """The labels as a class at each position of scores of this shape. None if they are rows."""
        given, positions = _without_ones(labels.shape), (*shape[:axis], *shape[axis + 1 :])
        if given == _without_ones(shape):
            return None
        numbered = not (self.takes_any_number and labels.dtype.kind == "f")
        if given == _without_ones(positions) and numbered:
            return labels.reshape(positions)
        other = f"class numbers {[shape[0], *_without_ones(positions[1:])]} or "
        expected = f"{other * (not self.takes_any_number)}{list(shape)}"
        raise InputError(f"labels have shape {list(labels.shape)}: expected {expected}")

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        port, axis, labels = ports[self.port], found[0].class_axis, np.asarray(labels)
        if labels.dtype.kind not in "fiub":
            raise InputError(f"labels have type {labels.dtype.name}: expected numbers")
        if not np.isfinite(labels).all():
            raise InputError("the labels have NaN or infinite values")
        if (numbers := self._numbers(labels, port.shape, axis)) is None:
            if not self.takes_any_number and (labels.min() < 0 or labels.max() > 1):
                seen = f"{labels.min():g} to {labels.max():g}"
                raise InputError(f"{self.name} takes rows of labels from 0 to 1, found {seen}")
            port[...] = labels.reshape(port.shape)
            return
        counts, classes = self._counts(numbers), port.shape[axis]
        if (
            wrong := numbers[counts & ((numbers < 0) | (numbers >= classes) | (numbers % 1 != 0))]
        ).size:
            raise InputError(f"label {wrong[0]:g} is no class: expected 0 to {classes - 1}")
        places = np.where(counts, numbers, 0).astype(np.intp)
        port[...] = 0
        np.put_along_axis(port, np.expand_dims(places, axis), np.expand_dims(counts, axis), axis)


@dataclass(frozen=True)
class CrossEntropy(_OnRows):
    """A row of zeros is a position that does not count."""

    name: str = "cross_entropy"
    axis: int | None = field(default=None, kw_only=True)  # Of the classes, if the user says so.
    ignore_label: int = field(default=IGNORED, kw_only=True)
    label_smoothing: float = field(default=0.0, kw_only=True)
    class_weights: tuple[float, ...] | str | None = field(default=None, kw_only=True)

    def settings(self) -> dict[str, Any]:
        prefix = f"{self.output}'s " if self.output else ""
        return {
            f"{prefix}class axis": self.axis,
            f"{prefix}ignore_label": None if self.ignore_label == IGNORED else self.ignore_label,
            f"{prefix}label_smoothing": self.label_smoothing or None,
            f"{prefix}class_weights": self.class_weights,
        }

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        from shohin.ops.endings import class_axis

        ((name, output),) = outputs.items()
        scores, found, activation = examined(name, output, ("softmax", "sigmoid"))
        (axis, sure), warnings = class_axis(output), []
        if self.axis is not None:
            if not 0 < abs(self.axis) < output.rank:
                raise InputError(f"output {name!r}, {output.type}, has no class axis {self.axis}")
            axis, sure = self.axis % output.rank, True
        if axis is None or output.shape[axis] == 1:
            raise InputError(one_channel(f"output {name!r}"))
        if not sure:
            warnings.append(
                f"the graph does not show which axis of output {name!r}, {list(output.shape)}, "
                f'has the classes; taking axis {axis}. loss="cross_entropy:AXIS" names another'
            )
        if activation == "sigmoid":
            warnings.append(
                f"output {name!r} ends in a sigmoid, so cross_entropy takes the scores before it; "
                'for classes that do not exclude each other, use loss="bce"'
            )
        if isinstance(weights := self.class_weights, tuple) and len(weights) != output.shape[axis]:
            raise InputError(
                f"class_weights has {len(weights)} numbers, for {output.shape[axis]} classes"
            )
        return [(scores, replace(found, class_axis=axis, warnings=tuple(warnings)))]

    def _counts(self, numbers: Array) -> Array:
        return np.asarray(numbers != self.ignore_label)

    def _weighted(self, rows: Value, found: Scores) -> Value:
        from shohin import ops

        if not isinstance(self.class_weights, tuple):
            return rows
        weights = ops.constant(self.class_weights, rows.dtype)
        return rows * ops.along_axis(weights, found.class_axis, rows.rank)

    def totals(
        self, labels: Mapping[str, Value], shares: Value, found: Sequence[Scores]
    ) -> dict[str, Value]:
        """The factor that turns a mean over all positions into one by their labels' weights."""
        from shohin import ops

        rows = self._weighted(labels[self.port], found[0])
        weights = ops.reduce_sum(rows, found[0].class_axis, keep=True)
        counted, whole = shared_out(weights, shares), ops.reduce_sum(ops.cast(shares, rows.dtype))
        return {f"{self.port}/factor": ops.where(ops.equal(counted, 0), 0, whole / counted)}

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        from shohin import ops

        rows, axis = labels[self.port], found[0].class_axis
        if smoothing := self.label_smoothing:
            rows = rows * (1 - smoothing) + ops.reduce_mean(rows, axis, keep=True) * smoothing
        rows = self._weighted(rows, found[0])
        # A class that is masked to minus infinity must not turn a zero label into NaN.
        terms = ops.where(ops.equal(rows, 0), 0, log_probabilities(scores[0], found[0]) * rows)
        total = shared_out(-ops.reduce_sum(terms, axis, keep=True), shares)
        return total * labels[f"{self.port}/factor"]

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        return [scores[0]]

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        if self.class_weights == "balanced":
            raise InputError(
                'class_weights="balanced" counts the classes in a data set: call fit first, or '
                "give the weights as a list"
            )
        super().fill(ports, shares, labels, found)
        port, axis = ports[self.port], found[0].class_axis
        if not self.output and self._numbers(np.asarray(labels), port.shape, axis) is None:
            # For rows of probabilities, PyTorch divides by their number, and not by their weight.
            weighted = np.moveaxis(port, axis, -1) * np.asarray(self.class_weights or 1, port.dtype)
            shares *= weighted.sum(-1).mean(dtype=np.float64)

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        (scores,), axis, labels = shown, found[0].class_axis, np.asarray(labels)
        predictions, numbers = scores.argmax(axis), self._numbers(labels, scores.shape, axis)
        unit = samples / predictions.size
        if numbers is None:
            truths = labels.reshape(scores.shape).argmax(axis)
        else:
            counts = self._counts(numbers)
            truths, predictions = numbers[counts].astype(np.int64), predictions[counts]
        weight = float(truths.size)
        if numbers is not None and isinstance(self.class_weights, tuple):
            weight = float(np.take(self.class_weights, truths).sum())
        return _counted(loss, weight * unit, predictions, truths, unit)


def _counted(
    loss: float, weight: float, predictions: Array, truths: Array, unit: float
) -> Measurement:
    """`unit` is the part of a sample that one position is."""
    correct, count = np.count_nonzero(predictions == truths) * unit, truths.size * unit
    return Measurement(loss, weight, float(correct), count, predictions.ravel(), truths.ravel())


@dataclass(frozen=True)
class BinaryCrossEntropy(_OnRows):
    name: str = "bce"

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        ((name, output),) = outputs.items()
        return [examined(name, output, ("sigmoid",))[:2]]

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        from shohin import ops

        (x,) = scores
        if not found.probabilities:
            return ops.softplus(x) - x * labels
        yes, no = (ops.log(ops.maximum(each, _TINY)) for each in (x, 1 - x))
        return -(labels * yes + (1 - labels) * no)

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        return [scores[0], labels[self.port] > 0.5]

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        predictions = shown[0] > (0.5 if found[0].probabilities else 0)
        return _counted(
            loss,
            samples,
            predictions.view(np.uint8),
            shown[1].astype(np.uint8),
            samples / predictions.size,
        )


@dataclass(frozen=True)
class SquaredError(_OnRows):
    name: str = "mse"
    takes_any_number: ClassVar[bool] = True

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        return [examined(name, output, ())[:2] for name, output in outputs.items()]

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        return (scores[0] - labels) * (scores[0] - labels)


@dataclass(frozen=True)
class Reconstruction(OnOneOutput):
    """The squared error between an output and the model's own input."""

    name: str = "reconstruct"
    takes_labels: ClassVar[bool] = False

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        return {**super().outputs(specs), "": INPUT}

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        from shohin import ops

        (name, output), (_, given) = outputs.items()
        # An image may come back as a row, but other shapes would pair the wrong elements.
        shapes = [_without_ones(each.shape[1:]) for each in (output, given)]
        if output.size != given.size or (shapes[0] != shapes[1] and min(map(len, shapes)) > 1):
            raise InputError(
                f"reconstruct compares output {name!r}, {list(output.shape)}, with the first "
                f'input, {list(given.shape)}: for other targets, give them to loss="mse"'
            )
        output = ops.widen(output)
        return super().examine(
            {name: output, "": ops.cast(ops.reshape(given, output.shape), output.dtype)}
        )

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        return (scores[0] - scores[1]) * (scores[0] - scores[1])


@dataclass(frozen=True)
class OwnLoss(OnOneOutput):
    """An output of the model, whose labels are among its inputs. The name is "output:NAME"."""

    takes_labels: ClassVar[bool] = False

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        number = output_named(self.name.removeprefix("output:"), specs)
        return {specs[number].name: number}

    def at_each_position(self, scores: Sequence[Value], labels: Value, found: Scores) -> Value:
        from shohin import ops

        return ops.widen(scores[0])
