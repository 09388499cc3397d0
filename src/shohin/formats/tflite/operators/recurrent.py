"""Recurrent layers. Their states are variable tensors, which they update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.tflite.layer import Layer, ranked, raw, real
from shohin.formats.tflite.operators.activations import activate_recurrent
from shohin.formats.tflite.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import normalization, recurrent

# An LSTM direction has 17 weights: for the gates "ifco", 4 on the input and 4 on the output;
# 3 peepholes; 4 biases; a projection and its bias. Four more may scale a layer normalisation.
DIRECTION = 17
NORMALIZATION_EPSILON = 1e-8


def _require_float(layer: Layer) -> None:
    if layer.input(0).is_quantized:
        raise UnsupportedError("integer activations are not supported in this layer")


def _time_first(x: Value, time_major: bool) -> Value:
    """Put the time axis first. Applying this again restores the original order."""
    return ranked(x, 3) if time_major else ops.transpose(x, (1, 0, 2))


def _over_steps(x: Value, time_major: bool, run: Callable[[Value], Value]) -> Value:
    """Run a layer that takes [steps, batch, features] on a sequence, or on a single step."""
    if x.rank == 2:
        outputs = run(ops.expand_axis(x, 0))
        return ops.reshape(outputs, outputs.shape[1:])
    return _time_first(run(_time_first(x, time_major)), time_major)


def _given(value: Value | None) -> Value:
    if value is None:
        raise ModelError("an input that the layer needs is missing")
    return value


def _dense(x: Value, weights: Value | None) -> Value:
    return ops.matmul(x, ops.transpose(_given(weights), (1, 0)))


def _bounded(x: Value, bound: float) -> Value:
    return ops.clip(x, -bound, bound) if bound > 0 else x


@dataclass(frozen=True)
class _Lstm:
    """One direction of an LSTM. Unlike `recurrent.lstm`, it can normalise each gate."""

    layer: Layer
    inputs: Sequence[Value | None]
    activation: int
    cell_clip: float
    projection_clip: float

    def _gate(
        self, total: Value, peeked: Value | None, bias: Value | None, scale: Value | None
    ) -> Value:
        total = total if peeked is None else total + peeked
        if scale is not None:
            total = normalization.layer_norm(total, -1, NORMALIZATION_EPSILON, scale)
        return total + _given(bias)

    def _as_stored(self, position: int, state: Value) -> Value:
        """An integer layer computes in float here, but rounds its states at every step."""
        tensor = self.layer.input(position)
        return state if self.layer.is_trained else real(raw(state, tensor), tensor)

    def run(
        self,
        x: Value,
        first: int,
        states: int,
        scales: Sequence[Value | None] = (None,) * 4,
        reverse: bool = False,
    ) -> Value:
        """`first` and `states` are where its weights and its two states lie among the inputs."""
        weights = self.inputs[first : first + DIRECTION]
        projection, projection_bias = weights[15:]
        peepholes = [*weights[8:10], None, weights[10]]
        # Without weights of its own, the input gate is 1 minus the forget gate.
        gates = range(1 if weights[0] is None else 0, 4)
        forward, backward = (ops.concat([_given(weights[n + k]) for n in gates], 0) for k in (0, 4))
        units = _given(weights[3]).shape[0]
        squash = partial(activate_recurrent, activation=self.activation)

        def step(h: Value, c: Value, item: Value) -> list[Value]:
            totals = ops.split(item + _dense(h, backward), 1, [units] * len(gates))

            def gate(n: int, memory: Value) -> Value:
                peephole = peepholes[n]
                peeked = None if peephole is None else memory * peephole
                return self._gate(totals[n - gates.start], peeked, weights[11 + n], scales[n])

            retained = ops.sigmoid(gate(1, c))
            admitted = 1 - retained if gates.start else ops.sigmoid(gate(0, c))
            c = _bounded(retained * c + admitted * squash(gate(2, c)), self.cell_clip)
            c = self._as_stored(states + 1, c)
            h = ops.sigmoid(gate(3, c)) * squash(c)
            if projection is not None:
                h = _dense(h, projection)
                h = h if projection_bias is None else h + projection_bias
                h = _bounded(h, self.projection_clip)
            h = self._as_stored(states, h)
            return [h, c, h]

        initial = [ops.reshape(_given(self.inputs[states + n]), (x.shape[1], -1)) for n in (0, 1)]
        h, c, outputs = ops.scan(step, initial, [_dense(x, forward)], x.shape[0], reverse)
        self.layer.keep(states, h)
        self.layer.keep(states + 1, c)
        return outputs


def _padded(x: Value, others: Sequence[Value | None], count: int) -> list[Value | None]:
    require(len(others) < count, f"expected at most {count} inputs, found {len(others) + 1}")
    return [x, *others, *[None] * (count - 1 - len(others))]


@operator(
    "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", weights=(*range(1, 18), *range(20, 24)), gaps=True
)
def lstm(
    layer: Layer,
    x: Value,
    *others: Value | None,
    activation: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool = True,
) -> Value:
    inputs = _padded(x, others, 24)
    cell = _Lstm(layer, inputs, activation, cell_clip, proj_clip)
    return _over_steps(x, time_major, partial(cell.run, first=1, states=18, scales=inputs[20:]))


def _both_ways(outputs: Sequence[Value], time_major: bool, merge: bool) -> list[Value]:
    arranged = [_time_first(each, time_major) for each in outputs]
    return [ops.concat(arranged, 2)] if merge else arranged


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", weights=range(1, 1 + 2 * DIRECTION), gaps=True)
def bidirectional_lstm(
    layer: Layer,
    x: Value,
    *others: Value | None,
    activation: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
) -> list[Value]:
    _require_float(layer)
    inputs, sequence = _padded(x, others, 48), _time_first(x, time_major)
    if any(each is not None and each.size for each in inputs[39:]):
        raise UnsupportedError("an auxiliary input is not supported")
    cell = _Lstm(layer, inputs, activation, cell_clip, proj_clip)
    outputs = [cell.run(sequence, 1, 35), cell.run(sequence, 1 + DIRECTION, 37, reverse=True)]
    return _both_ways(outputs, time_major, merge_outputs)


def _rnn(
    layer: Layer,
    x: Value,
    inputs: Sequence[Value],
    state: int,
    activation: int,
    reverse: bool = False,
) -> Value:
    _require_float(layer)
    squash = partial(activate_recurrent, activation=activation)
    outputs, last = recurrent.rnn(x, *inputs, activation=squash, reverse=reverse)
    layer.keep(state, last)
    return outputs


@operator("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", weights=(1, 2, 3))
def rnn(
    layer: Layer,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    state: Value,
    *,
    activation: int,
    time_major: bool = True,
) -> Value:
    inputs = (weights, recurrence, bias, state)
    return _over_steps(x, time_major, lambda steps: _rnn(layer, steps, inputs, 4, activation))


@operator("BIDIRECTIONAL_SEQUENCE_RNN", weights=(1, 2, 3, 5, 6, 7))
def bidirectional_rnn(
    layer: Layer, x: Value, *others: Value, activation: int, time_major: bool, merge_outputs: bool
) -> list[Value]:
    require(len(others) >= 8, f"expected 9 inputs, found {len(others) + 1}")
    if any(each.size for each in others[8:]):
        raise UnsupportedError("an auxiliary input is not supported")
    sequence = _time_first(x, time_major)
    outputs = [
        _rnn(layer, sequence, others[:4], 4, activation),
        _rnn(layer, sequence, others[4:8], 8, activation, reverse=True),
    ]
    return _both_ways(outputs, time_major, merge_outputs)


@operator("SVDF", weights=(1, 2, 3))
def svdf(
    layer: Layer,
    x: Value,
    features: Value,
    timing: Value,
    bias: Value | None = None,
    state: Value | None = None,
    *,
    rank: int,
    activation: int,
) -> Value:
    """Each filter keeps its recent outputs.

    A unit is a weighted sum over `rank` filters' outputs.
    """
    _require_float(layer)
    batch, (filters, memory) = ranked(x, 2).shape[0], ranked(timing, 2).shape
    require(rank > 0, f"the rank must be positive, not {rank}")
    older = ops.slice_axis(ops.reshape(_given(state), (batch, filters, memory)), 2, 1, None)
    history = ops.concat([older, ops.expand_axis(_dense(x, features), 2)], 2)
    layer.keep(4, history)
    y = ops.reduce_sum(ops.reshape(history * timing, (batch, filters // rank, rank * memory)), 2)
    return activate_recurrent(y if bias is None else y + bias, activation)
