"""Evening out the channels of a layer's input.

All channels share one grid, so a small one is lost beside a large one. Scaling it up, and its
weights down, changes no float result. It moves error from the activations to the weights, so each
tensor is scaled only as far as an estimate of both errors says.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from shohin.formats.quantizable import Role, Step
from shohin.quantizing.assignment import Assignment
from shohin.quantizing.measuring import Channels, Measurements
from shohin.quantizing.weights import by_group
from shohin.specs import Array

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_HEADROOM = 1.5  # Other inputs will pass a channel's measured peak.
_LEAST_GAIN = 1.1  # In noise power, where the factors are folded into the layer before.
_LEAST_GAIN_FOR_A_PRODUCT = 2.0  # And where they need a multiplication of their own.


def balancing_factors(assignment: Assignment, measured: Measurements) -> dict[str, Array]:
    """For some tensors, what each channel is multiplied by, in a shape that broadcasts."""
    uses = Counter(step.weights[0].name for step in assignment.layers)
    found: dict[str, Array] = {}
    for name in assignment.rounded:
        readers = [step for step in assignment.readers[name] if step in assignment.integer]
        if not readers or any(s.role != Role.LAYER or uses[s.weights[0].name] > 1 for s in readers):
            continue
        channels = measured.channels[readers[0]]
        if channels.shape is None or any(
            measured.channels[s].shape != channels.shape for s in readers
        ):
            continue
        least_gain, chain = _LEAST_GAIN_FOR_A_PRODUCT, [name]
        if name in assignment.born_rounded:
            least_gain, chain = _LEAST_GAIN, assignment.picked_from(name)
            maker = assignment.makers[chain[-1]]
            if not (assignment.only_layers_read(name) and _can_scale(maker, readers[0], channels)):
                continue
            if uses[maker.weights[0].name] > 1:
                continue
        if (factors := _best_factors(readers, channels, least_gain)) is not None:
            found |= dict.fromkeys(chain, factors.astype(np.float32).reshape(channels.shape))
    return found


def _can_scale(maker: Step, reader: Step, channels: Channels) -> bool:
    """Whether the maker is a layer whose outputs are the reader's channels."""
    if maker.product is None or reader.product is None:
        return False
    (weights,) = maker.weights
    same_axis = (maker.product.channel_axis == 1) == (reader.product.channel_axis == 1)
    return same_axis and weights.array.shape[weights.axis] == channels.count


def _best_factors(readers: Sequence[Step], channels: Channels, least_gain: float) -> Array | None:
    peaks = channels.peaks.astype(np.float64)
    smaller, larger = peaks.min(0), peaks.max(0)
    if not smaller.any():
        return None
    # A channel whose peak differs between two halves of the samples may go as far again. One that
    # is silent in either half is left alone. No channel passes the largest, so a ReLU6 still holds.
    with np.errstate(all="ignore"):
        expected = np.where(smaller > 0, _HEADROOM * larger * (larger / smaller), np.inf)
    room = np.maximum(larger.max() / expected, 1)
    tried = [room**strength for strength in _STRENGTHS]
    noises = [_noise(readers, channels, factors) for factors in tried]
    unbalanced = _noise(readers, channels, np.ones(channels.count))
    return tried[int(np.argmin(noises))] if min(noises) * least_gain < unbalanced else None


def _noise(readers: Sequence[Step], channels: Channels, factors: Array) -> float:
    """The error that rounding adds to the readers' results, as a power, up to a constant."""
    low, high = channels.extremes(factors)
    total = 0.0
    for layer in readers:
        weights = by_group(layer, layer.weights[0].array, channels.count)
        groups, _, inputs, taps = weights.shape
        shrunk = 1 / factors.reshape(groups, 1, inputs).astype(np.float32)
        powers = np.einsum("goit,goit->gi", weights, weights) * shrunk[:, 0] ** 2
        total += ((high - low) / 255) ** 2 * float(powers.sum())
        steps = (np.abs(weights).max(3) * shrunk).max(2) / 127
        # Only the variance counts, since the bias makes up for the error in the mean.
        variances = (channels.variances * factors**2).reshape(groups, inputs).sum(1)
        total += taps * float((steps**2).sum(1) @ variances)
    return total
