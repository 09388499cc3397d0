"""What the float model's tensors hold, over the calibration samples."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from shohin.errors import InputError
from shohin.formats.quantizable import Range, Step
from shohin.quantizing.assignment import Assignment
from shohin.specs import Array, Shape


class Channels:
    """Statistics of each channel of a layer's input."""

    def __init__(self, layer: Step, x: Array) -> None:
        assert layer.product is not None
        self._axis = layer.product.channel_axis
        width = layer.weights[0].array.shape[layer.product.input_axis]
        self.count = width if self._axis is None else x.shape[self._axis]
        # The shape in which a factor for each channel broadcasts against the tensor, if any does.
        self.shape: Shape | None = (self.count,) if x.shape[-1] == self.count else None
        if self._axis == 1:
            self.shape = (self.count, *[1] * (x.ndim - 2))
        # Even and odd samples are kept apart, to show how far the extremes can be trusted.
        self.lows, self.highs = np.zeros((2, 2, self.count), np.float32)
        self._sums = np.zeros((2, self.count))
        self._rows = self._turns = 0

    def add(self, x: Array) -> None:
        rows = (
            x.reshape(len(x), self.count, -1) if self._axis == 1 else x.reshape(-1, self.count, 1)
        )
        half = self._turns % 2
        np.minimum(self.lows[half], rows.min((0, 2)), out=self.lows[half])
        np.maximum(self.highs[half], rows.max((0, 2)), out=self.highs[half])
        self._sums += np.einsum("ncs->c", rows), np.einsum("ncs,ncs->c", rows, rows)
        self._rows += x.size // self.count
        self._turns += 1

    @property
    def means(self) -> Array:
        return np.asarray(self._sums[0] / max(self._rows, 1))

    @property
    def peaks(self) -> Array:
        """The largest magnitudes, in the even samples and in the odd ones."""
        return np.asarray(np.maximum(-self.lows, self.highs))

    @property
    def variances(self) -> Array:
        return np.asarray(np.maximum(self._sums[1] / max(self._rows, 1) - self.means**2, 0))

    def extremes(self, factors: Array | float = 1.0) -> Range:
        return float((self.lows * factors).min()), float((self.highs * factors).max())


class Measurements:
    def __init__(self, assignment: Assignment) -> None:
        self._layers = assignment.layers
        self.ranges: dict[str, Range] = dict.fromkeys(assignment.rounded, (0.0, 0.0))
        self.channels: dict[Step, Channels] = {}

    def add(self, tensors: Mapping[str, Array]) -> None:
        seen: dict[str, Range] = {}
        for layer in self._layers:
            x = tensors[name := layer.inputs[0]]
            if layer not in self.channels:
                self.channels[layer] = Channels(layer, x)
            if x.size:
                self.channels[layer].add(x)
            seen[name] = self.channels[layer].extremes()
        for name, (low, high) in self.ranges.items():
            x = tensors[name]
            least, most = seen.get(name) or (float(x.min(initial=0)), float(x.max(initial=0)))
            if not (math.isfinite(least) and math.isfinite(most)):
                raise InputError(f"{name!r} cannot be quantised: it holds NaN or infinity")
            self.ranges[name] = min(low, least), max(high, most)
