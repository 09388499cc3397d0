"""A batch as a step's ports take it, and how many of its predictions were right."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shohin.errors import InputError
from shohin.specs import Array, Shape


@dataclass(frozen=True)
class Measurement:
    loss: float
    correct: float | None  # Samples; one with several positions counts by its share of them.
    count: int
    predictions: Array | None = None


def joined(port: Array) -> Array:
    """A step's inputs are [micro-batches, samples, ...]."""
    return port.reshape(-1, *port.shape[2:])


def fill_inputs(ports: Sequence[Array], arrays: Sequence[Array]) -> None:
    for port, array in zip(map(joined, ports), arrays, strict=False):
        if port.size == array.size:
            port[...] = array.reshape(port.shape)
        else:  # Padding repeats a real sample, which cannot overflow where zeros might.
            port[: len(array)], port[len(array) :] = array, array[0]


def _without_ones(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def fill_labels(
    loss: str, port: Array, labels: Array | None, count: int, behaviour: Mapping[str, Any]
) -> None:
    """Write the labels of the first `count` samples, as floats of the output's own shape."""
    if labels is None:
        raise InputError(f"loss={loss!r} needs labels")
    sample, axis = port.shape[1:], behaviour["class_axis"]
    positions, classes = (*port.shape[1:axis], *port.shape[axis + 1 :]), port.shape[axis]
    if labels.dtype.kind not in "fiub":
        raise InputError(f"labels have type {labels.dtype.name}: expected numbers")
    if not np.isfinite(labels).all():
        raise InputError("the labels have NaN or infinite values")
    given = _without_ones(labels.shape)
    port[count:] = 0
    if loss == "cross_entropy" and classes == 1:
        raise InputError('cross_entropy needs two classes or more; for one output, use loss="bce"')
    if given == _without_ones((count, *sample)):
        if loss != "mse" and (labels.min() < 0 or labels.max() > 1):
            found = f"{labels.min():g} to {labels.max():g}"
            raise InputError(f"{loss} takes rows of labels from 0 to 1, found {found}")
        port[:count] = labels.reshape(count, *sample)
    elif given == _without_ones((count, *positions)) and (
        loss != "mse" or labels.dtype.kind != "f"
    ):
        wrong = labels[(labels < 0) | (labels >= classes) | (labels % 1 != 0)]
        if wrong.size:
            raise InputError(f"label {wrong.flat[0]:g} is no class: expected 0 to {classes - 1}")
        numbers = np.expand_dims(labels.reshape(count, *positions).astype(np.intp), axis)
        port[:count] = 0
        np.put_along_axis(port[:count], numbers, 1, axis)
    else:
        numbered = (
            "" if loss == "mse" else f"class numbers {[count, *_without_ones(positions)]} or "
        )
        raise InputError(
            f"labels have shape {list(labels.shape)}: expected {numbered}{[count, *sample]}"
        )


def measure(
    loss: str, value: float, scores: Array, labels: Array, behaviour: Mapping[str, Any]
) -> Measurement:
    count, axis = len(scores), behaviour["class_axis"]
    if loss == "cross_entropy":
        predictions = scores.argmax(axis)
        right = predictions == labels.argmax(axis)
    elif loss == "bce":
        predictions = (scores > (0.5 if behaviour["probabilities"] else 0)).astype(np.int64)
        right = predictions == (labels > 0.5)
    else:
        return Measurement(value, None, count)
    predictions = predictions.reshape(count, *_without_ones(predictions.shape[1:]))
    return Measurement(value, float(right.mean()) * count, count, predictions)
