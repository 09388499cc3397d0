"""Connectionist temporal classification: how likely a sequence is, over all its alignments."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64

BLANK = 0
_NEVER = -1e30  # The logarithm of zero. Minus infinity would make NaN of differences.


def _log_sum(*terms: Value) -> Value:
    peak = terms[0]
    for term in terms[1:]:
        peak = ops.maximum(peak, term)
    peak = ops.stop_gradient(peak)
    first, *others = (ops.exp(term - peak) for term in terms)
    return peak + ops.log(sum(others, first))


def _moved_on(states: Value, count: int, fill: float) -> Value:
    return ops.pad_constant(states, [(0, 0), (count, -count)], fill)


def ctc_losses(logarithms: Value, labels: Value) -> Value:
    """Each sample's negative log likelihood, or infinity if its labels cannot fit the time.

    `logarithms` are log probabilities, as [samples, time, classes]. `labels` are
    [samples, length], with negative numbers after the end of each.
    """
    samples, time, _ = logarithms.shape
    labels = ops.cast(labels, INT64)
    # The states are the labels, with a blank before, between and after them.
    pairs = ops.stack([ops.full(labels.shape, BLANK, INT64), ops.maximum(labels, BLANK)], 2)
    states = ops.pad_constant(ops.reshape(pairs, (samples, -1)), [(0, 0), (0, 1)], BLANK)
    count = states.shape[1]
    may_skip = ops.not_equal(states, BLANK) & ops.not_equal(states, _moved_on(states, 2, BLANK))
    each_time = ops.broadcast(ops.expand_axis(states, 1), (samples, time, count))
    emitted = ops.maximum(ops.gather_elements(logarithms, each_time, 2), _NEVER)

    def advance(reached: Value, emission: Value) -> list[Value]:
        skipping = ops.where(may_skip, _moved_on(reached, 2, _NEVER), _NEVER)
        arriving = _log_sum(reached, _moved_on(reached, 1, _NEVER), skipping)
        return [ops.maximum(arriving + emission, _NEVER)]

    numbers = np.arange(count, dtype=np.int64)
    start = ops.constant(np.where(numbers == 0, 0, _NEVER), logarithms.dtype)
    (reached,) = ops.scan(
        advance, [ops.broadcast(start, states.shape)], [ops.move_axis(emitted, 1, 0)], time
    )
    end = ops.reduce_sum(ops.cast(labels >= 0, INT64), 1, keep=True) * 2
    on_blank, on_label = (
        ops.reduce_max(ops.where(ops.equal(ops.constant(numbers), last), reached, _NEVER), 1)
        for last in (end, end - 1)
    )
    total = _log_sum(on_blank, on_label)
    return ops.where(total < _NEVER / 2, np.inf, -total)
