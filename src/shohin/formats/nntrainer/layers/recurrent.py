"""Recurrent layers, on inputs of 1:time:features."""

from __future__ import annotations

from collections.abc import Callable

from shohin import ops
from shohin.formats.nntrainer.registry import WEIGHT_KEYS, Layer, dimensions, layer_type
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import recurrent

_KEYS = (
    *("unit", "return_sequences", "integrate_bias", "hidden_state_activation", "dropout_rate"),
    "max_timestep",  # NNTrainer saves the length of the input, which it sizes its buffers by.
    *WEIGHT_KEYS,
)


def _sequence(x: Value) -> Value:
    require(x.shape[1] == 1, f"expected an input of 1:time:features, found {dimensions(x)}")
    return ops.transpose(ops.reshape(x, (x.shape[0], *x.shape[2:])), (1, 0, 2))


def _weights(
    layer: Layer, x: Value, gates: int, prefix: str = ""
) -> tuple[Value, Value, Value | None, Value | None]:
    """The input's weights, the state's, and a bias for each."""
    units = layer.keys.integer("unit")
    inward, recurring = (
        ops.transpose(layer.weight(prefix + name, (rows, gates * units)), (1, 0))
        for name, rows in (("weight_ih", x.shape[3]), ("weight_hh", units))
    )
    if layer.keys.flag("integrate_bias"):
        return inward, recurring, layer.bias(f"{prefix}bias_h", gates * units), None
    first, second = (layer.bias(prefix + name, gates * units) for name in ("bias_ih", "bias_hh"))
    return inward, recurring, first, second


def _total(first: Value | None, second: Value | None) -> Value | None:
    return first if first is None or second is None else first + second


def _activations(layer: Layer) -> tuple[Callable[[Value], Value], Callable[[Value], Value]]:
    return (
        layer.activation("recurrent_activation", "sigmoid"),
        layer.activation("hidden_state_activation", "tanh"),
    )


def _result(layer: Layer, outputs: Value) -> Value:
    """Without return_sequences, keep the last step in time, even for the reversed direction."""
    if not layer.keys.flag("return_sequences"):
        outputs = ops.slice_axis(outputs, 0, -1, None)
    return ops.expand_axis(ops.transpose(outputs, (1, 0, 2)), 1)


@layer_type("rnn", *_KEYS)
def rnn(layer: Layer, x: Value) -> Value:
    inward, recurring, *biases = _weights(layer, x, 1)
    outputs, _ = recurrent.rnn(
        _sequence(x), inward, recurring, _total(*biases), activation=_activations(layer)[1]
    )
    return _result(layer, outputs)


@layer_type("gru", *_KEYS, "recurrent_activation", "reset_after")
def gru(layer: Layer, x: Value) -> Value:
    inward, recurring, bias, recurrent_bias = _weights(layer, x, 3)
    outputs, _ = recurrent.gru(
        _sequence(x),
        inward,
        recurring,
        bias,
        recurrent_bias=recurrent_bias,
        linear_before_reset=layer.keys.flag("reset_after", True),
        activations=_activations(layer),
    )
    return _result(layer, outputs)


@layer_type("lstm", *_KEYS, "recurrent_activation", "bidirectional")
def lstm(layer: Layer, x: Value) -> Value:
    gate, squash = _activations(layer)
    directions = []
    for prefix in ("", "reverse_") if layer.keys.flag("bidirectional") else ("",):
        inward, recurring, *biases = _weights(layer, x, 4, prefix)
        outputs, *_ = recurrent.lstm(
            _sequence(x),
            inward,
            recurring,
            _total(*biases),
            activations=(gate, squash, squash),
            reverse=bool(prefix),
        )
        directions.append(outputs)
    return _result(layer, ops.concat(directions, 2))
