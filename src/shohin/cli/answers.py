"""Reading a model's outputs for people: classes, text, masks, and how well an input is rebuilt."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shohin.cli.feeding import Call
from shohin.data.transcripts import spelled
from shohin.specs import Array, TensorSpec
from shohin.training.metadata import Answer

_CLASSIFYING = ("cross_entropy", "bce")


@dataclass(frozen=True)
class Reading:
    """What one output says, as a line for each sample, and as JSON under `key`."""

    key: str
    lines: list[str]
    record: list[Any]
    masks: Array | None = field(default=None, repr=False)  # Class numbers.


def real_values(array: Array, spec: TensorSpec) -> Array | None:
    """None unless it holds finite real numbers."""
    if not isinstance(array, np.ndarray) or not array.size or array.dtype.kind in "UO":
        return None
    real, scheme = array.astype(np.float64), spec.quantization
    if scheme is not None:
        real = (real - scheme.zero_point[0]) * scheme.scale[0]
    elif array.dtype.kind in "iub":
        return None
    return real if np.isfinite(real).all() else None


def read(scores: Array, answer: Answer, call: Call, top: int, may_guess: bool) -> Reading | None:
    """`may_guess` lets a row of numbers be class scores though no training has said so."""
    if scores.ndim < 2:
        return None
    axis = answer.class_axis if 0 < (answer.class_axis or 0) < scores.ndim else -1
    if answer.class_names and answer.loss != "bce" and len(answer.class_names) not in scores.shape:
        return None
    if answer.loss == "ctc" and scores.ndim == 3:
        texts = [spelled(row, answer.class_names) for row in scores.argmax(-1)]
        return Reading("texts", texts, texts)
    is_row = sum(extent > 1 for extent in scores.shape[1:]) <= 1
    if is_row and not (call.words and scores.ndim > 2 and answer.loss in _CLASSIFYING):
        rows = scores.reshape(len(scores), -1)
        if not answer.class_names and not (
            may_guess and rows.shape[1] > 1 and answer.loss != "mse"
        ):
            return None
        return _ranking(rows, answer, top)
    if answer.loss not in _CLASSIFYING or answer.class_axis is None:
        return None
    chances = _chances(np.moveaxis(scores, axis or -1, -1), answer)
    if call.words and chances.ndim == 3:
        tagged = [{"word": word, **_entry(chances[0, at], None, answer)} for word, at in call.words]
        line = " ".join(f"{each['word']}/{each['name'] or each['class']}" for each in tagged)
        return Reading("words", [line], [tagged])
    return _shares(chances.argmax(-1), answer)


def reconstruction(rebuilt: Array, original: Array | None) -> Reading | None:
    if original is None or original.size != rebuilt.size:
        return None
    squares = np.square(rebuilt.reshape(original.shape) - original)
    errors = squares.reshape(len(original), -1).mean(axis=1).tolist()
    return Reading("errors", [f"reconstruction error {error:.6g}" for error in errors], errors)


def _ranking(rows: Array, answer: Answer, top: int) -> Reading | None:
    """Each sample's likeliest classes."""
    rows = _chances(rows, answer)
    if answer.class_names and len(answer.class_names) != rows.shape[1]:
        return None
    ranked = [
        [_entry(row, n, answer) for n in np.argsort(-row, kind="stable")[:top]] for row in rows
    ]
    form = ".3f" if answer.loss == "mse" else ".1%"
    lines = [
        ", ".join(f"{_called(each)} ({each['score']:{form}})" for each in row) for row in ranked
    ]
    return Reading("classes", lines, ranked)


def _shares(masks: Array, answer: Answer) -> Reading:
    """How much of each sample each class covers."""
    found = []
    for mask in masks:
        shares = np.bincount(mask.ravel()) / mask.size
        order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        found.append([_entry(shares, number, answer, "share") for number in order])
    lines = [
        ", ".join(f"{_called(each)} covers {each['share']:.1%}" for each in row) for row in found
    ]
    return Reading("areas", lines, found, masks)


def _chances(scores: Array, answer: Answer) -> Array:
    """Along the last axis. A single score stands for the second of two classes."""
    if answer.loss != "mse" and not _are_probabilities(scores, answer):
        if answer.loss == "bce":
            scores = (1 + np.tanh(scores / 2)) / 2
        else:
            scores = np.exp(scores - scores.max(axis=-1, keepdims=True))
            scores /= scores.sum(axis=-1, keepdims=True)
    return np.concatenate([1 - scores, scores], axis=-1) if scores.shape[-1] == 1 else scores


def _are_probabilities(scores: Array, answer: Answer) -> bool:
    if answer.loss in _CLASSIFYING:
        return answer.probabilities
    # The tolerance is for a softmax that was rounded to 8 bits.
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=-1), 1, atol=0.05))


def _entry(row: Array, number: int | None, answer: Answer, key: str = "score") -> dict[str, Any]:
    """For this class, or else for the likeliest."""
    number = int(row.argmax() if number is None else number)
    names: Sequence[str] = answer.class_names or ()
    name = names[number] if number < len(names) else None
    return {"class": number, "name": name, key: float(row[number])}


def _called(entry: dict[str, Any]) -> str:
    return str(entry["name"] or f"class {entry['class']}")
