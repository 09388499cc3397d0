"""How far one model's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shohin.quantizing.report import OutputDifference
from shohin.specs import Array


class Difference:
    """For one output, over many samples."""

    def __init__(self) -> None:
        self._error = self._signal = self._largest = 0.0
        self._rows = self._agreeing = 0

    def add(self, found: Array, expected: Array) -> None:
        is_scores = expected.dtype.kind == "f" and expected.ndim == 2 and expected.shape[1] > 1
        if is_scores and found.shape == expected.shape:
            self._rows += len(expected)
            self._agreeing += int((found.argmax(1) == expected.argmax(1)).sum())
        # Where the data decides a length, as it does of a list of boxes, what is missing is zero.
        size = max(found.size, expected.size)
        found, expected = (
            np.pad(
                np.nan_to_num(each.astype(np.float64).ravel(), posinf=0, neginf=0),
                (0, size - each.size),
            )
            for each in (found, expected)
        )
        gaps = np.abs(found - expected)
        self._error += float(gaps @ gaps)
        self._signal += float(expected @ expected)
        self._largest = max(self._largest, float(gaps.max(initial=0)))

    @property
    def result(self) -> OutputDifference:
        error = math.sqrt(self._error / self._signal) if self._signal else float(self._error > 0)
        agreement = self._agreeing / self._rows if self._rows else None
        return OutputDifference(error, self._largest, agreement)


class Comparison:
    def __init__(self, count: int) -> None:
        self.outputs = [Difference() for _ in range(count)]

    def add(self, found: Sequence[Array], expected: Sequence[Array]) -> None:
        for difference, *pair in zip(self.outputs, found, expected, strict=True):
            difference.add(*pair)

    @property
    def error(self) -> float:
        """Each output counts alike, whatever its size and scale."""
        return math.sqrt(sum(each.result.error**2 for each in self.outputs) / len(self.outputs))
