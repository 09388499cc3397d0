"""Scores by class, which show what accuracy hides: a rare class that is never found."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from shohin.data.examples import Examples
from shohin.losses import Measurement
from shohin.specs import Array
from shohin.training.results import ByClass

_CLASSES_SHOWN = 5


class Tally:
    """For each class: how often it was true, how often predicted, and how often both."""

    def __init__(self, counts: Sequence[Sequence[int]] = ((), (), ())) -> None:
        self._counts = np.array(counts, np.int64)

    @classmethod
    def of(cls, confusion: Mapping[tuple[int, int], int]) -> Tally:
        counts = np.zeros((3, max(map(max, confusion), default=-1) + 1), np.int64)
        for (true, predicted), count in confusion.items():
            counts[0, true] += count
            counts[1, predicted] += count
            counts[2, true] += count * (true == predicted)
        return cls(counts.tolist())

    def as_lists(self) -> list[list[int]]:
        counts: list[list[int]] = self._counts.tolist()
        return counts

    def add(self, truths: Array, predictions: Array) -> None:
        if not truths.size:
            return
        width = int(max(truths.max(), predictions.max())) + 1
        if width > self._counts.shape[1]:
            self._counts = np.pad(self._counts, [(0, 0), (0, width - self._counts.shape[1])])
        for row, classes in enumerate((truths, predictions, truths[truths == predictions])):
            self._counts[row, :width] += np.bincount(classes, minlength=width)

    def recall(self, names: Sequence[str] | None) -> ByClass:
        true, _, both = self._counts
        return _shares(both, true, names)

    def iou(self, names: Sequence[str] | None) -> ByClass:
        true, predicted, both = self._counts
        return _shares(both, true + predicted - both, names)

    def warn_of_misses(self, names: Sequence[str] | None, where: str, weighted: bool) -> None:
        true, _, both = self._counts
        missed = sorted(np.flatnonzero((true > 0) & (both == 0)).tolist(), key=lambda n: -true[n])
        if not missed:
            return
        listed = [f"{_name(n, names)!r} (0 of {true[n]})" for n in missed[:_CLASSES_SHOWN]]
        listed += [f"{len(missed) - len(listed)} more"] * (len(missed) > len(listed))
        rare = not weighted and true[missed[0]] < true.max() / 2
        advice = "class_weights='balanced' helps a rare class" if rare else "more epochs may help"
        logging.getLogger("shohin").warning(
            "the model never finds the class %s in %s; %s", ", ".join(listed), where, advice
        )


def classes_of(measured: Measurement) -> tuple[Array, Array]:
    """The true and the predicted class of each sample, pixel or token. Both may be empty."""
    if measured.truths is None or measured.predictions is None:
        return np.zeros(0, int), np.zeros(0, int)
    return measured.truths, measured.predictions


def has_masks(examples: Examples) -> bool:
    """Whether the labels are planes, for which IoU is the usual score."""
    labels = examples.shapes[len(examples.feeds) :]
    planar = examples.pictures or any(feed.channel_axis is not None for feed in examples.feeds)
    return planar and bool(labels) and sum(extent > 1 for extent in labels[0]) > 1


def _shares(parts: Array, wholes: Array, names: Sequence[str] | None) -> ByClass:
    return {_name(n, names): float(parts[n] / wholes[n]) for n in np.flatnonzero(wholes).tolist()}


def _name(number: int, names: Sequence[str] | None) -> str | int:
    return names[number] if names and number < len(names) else number
