"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from shohin import ops
from shohin.formats.onnx.operators.activations import named
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import recurrent
from shohin.ops.recurrent import Activation, reorder_gates

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = list[float] | None
Names = list[str] | None


def _activations(
    names: Names, defaults: list[str], alphas: Floats, betas: Floats, direction: Direction
) -> list[list[Activation]]:
    """The activation functions of each direction."""
    size, count = len(defaults), 2 if direction == "bidirectional" else 1
    names = names or defaults * count
    require(len(names) >= size * count, f"expected {size * count} activations, found {names}")
    unused = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    functions: list[Activation] = []
    for activation in map(named, names):
        # Each activation takes the next alpha and beta from the layer's lists, but only if it uses
        # them.
        taken = {key: unused[key].pop(0) for key in activation.attributes if unused.get(key)}
        functions.append(partial(activation.function, **taken))
    return [functions[turn * size : (turn + 1) * size] for turn in range(count)]


def _layer(
    run: Callable[..., list[Value]],
    x: Value,
    parameters: Sequence[Value | None],
    states: Sequence[Value | None],
    activations: list[list[Activation]],
    direction: Direction,
    layout: int,
    hidden_size: int | None,
) -> tuple[Value, ...]:
    """Call `run` for each direction, with its share of the parameters and states, and join them."""
    if layout:
        x, states = ops.move_axis(x, 0, 1), [each and ops.move_axis(each, 0, 1) for each in states]
    count, results = len(activations), []
    for each in filter(None, (*parameters, *states)):
        require(each.shape[:1] == (count,), f"{each.type} does not have {count} directions")
    for turn, functions in enumerate(activations):
        own = [
            each and ops.reshape(ops.slice_axis(each, 0, turn, turn + 1), each.shape[1:])
            for each in (*parameters, *states)
        ]
        reverse = direction == "reverse" or turn == 1
        results.append(run(x, *own, activations=functions, reverse=reverse))
    outputs, *last = zip(*results, strict=True)
    units = outputs[0].shape[-1]
    require(hidden_size in (None, units), f"hidden_size is {hidden_size}, but it has {units} units")
    y = ops.stack(outputs, 1)
    return ops.move_axis(y, 2, 0) if layout else y, *(ops.stack(each, layout) for each in last)


def _halves(bias: Value | None) -> Sequence[Value | None]:
    """Split the stored bias into the input's and the recurrent one."""
    return (None, None) if bias is None else ops.split(bias, 0, [bias.shape[0] // 2] * 2)


def _joint(bias: Value | None) -> Value | None:
    first, second = _halves(bias)
    return first and second and ops.widen(first) + ops.widen(second)


def _rnn_direction(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    hidden: Value | None,
    activations: list[Activation],
    **options: Any,
) -> list[Value]:
    (activation,) = activations
    return recurrent.rnn(
        x, weights, recurrence, _joint(bias), hidden, activation=activation, **options
    )


@operator("RNN")
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    run = partial(_rnn_direction, clip=clip, lengths=lengths)
    functions = _activations(activations, ["Tanh"], activation_alpha, activation_beta, direction)
    parameters = (weights, recurrence, bias)
    return _layer(run, x, parameters, [hidden], functions, direction, layout, hidden_size)


def _gru_direction(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    hidden: Value | None,
    **options: Any,
) -> list[Value]:
    input_bias, recurrent_bias = _halves(bias)
    return recurrent.gru(
        x, weights, recurrence, input_bias, hidden, recurrent_bias=recurrent_bias, **options
    )


@operator("GRU")
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    run = partial(
        _gru_direction, clip=clip, lengths=lengths, linear_before_reset=bool(linear_before_reset)
    )
    defaults, parameters = ["Sigmoid", "Tanh"], (weights, recurrence, bias)
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    return _layer(run, x, parameters, [hidden], functions, direction, layout, hidden_size)


def _lstm_direction(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    peepholes: Value | None,
    *states: Value | None,
    **options: Any,
) -> list[Value]:
    in_order = partial(reorder_gates, found="iofc", wanted="ifco")
    bias, peepholes = _joint(bias), peepholes and reorder_gates(peepholes, "iof", "ifo")
    parameters = in_order(weights), in_order(recurrence), bias and in_order(bias)
    return recurrent.lstm(x, *parameters, *states, peepholes=peepholes, **options)


@operator("LSTM")
def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Value, ...]:
    run = partial(_lstm_direction, clip=clip, lengths=lengths, input_forget=bool(input_forget))
    defaults, parameters = ["Sigmoid", "Tanh", "Tanh"], (weights, recurrence, bias, peepholes)
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    return _layer(run, x, parameters, [hidden, memory], functions, direction, layout, hidden_size)
