"""RNN, GRU and LSTM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from shohin.errors import UnsupportedError
from shohin.formats.onnx import registry
from shohin.formats.onnx.registry import operator
from shohin.graph import ops, recurrent
from shohin.graph.core import Value, require
from shohin.graph.recurrent import Activation, reorder_gates

Direction = Literal["forward", "reverse", "bidirectional"]
Floats = list[float] | None
Names = list[str] | None

# Each activation, with whether it takes an alpha and a beta from the layer's lists.
_ACTIVATIONS = {
    "Affine": (True, True),
    "Elu": (True, False),
    "HardSigmoid": (True, True),
    "LeakyRelu": (True, False),
    "Relu": (False, False),
    "ScaledTanh": (True, True),
    "Sigmoid": (False, False),
    "Softplus": (False, False),
    "Softsign": (False, False),
    "Tanh": (False, False),
    "ThresholdedRelu": (True, False),
}
_WITHOUT_OPERATOR: dict[str, Callable[..., Value]] = {
    "Affine": lambda x, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, alpha=1.0, beta=1.0: ops.tanh(x * beta) * alpha,
}


def _activations(
    names: Names, defaults: list[str], alphas: Floats, betas: Floats, direction: Direction
) -> list[list[Activation]]:
    """Those of each direction."""
    size, count = len(defaults), 2 if direction == "bidirectional" else 1
    names = names or defaults * count
    require(len(names) >= size * count, f"expected {size * count} activations, found {names}")
    spellings = {name.lower(): name for name in _ACTIVATIONS}
    unused = {"alpha": list(alphas or ()), "beta": list(betas or ())}
    functions: list[Activation] = []
    for given in names:
        if (name := spellings.get(given.lower())) is None:
            raise UnsupportedError(f"the activation {given!r} is not supported")
        takes = zip(unused.items(), _ACTIVATIONS[name], strict=True)
        keywords = {key: left.pop(0) for (key, left), wanted in takes if wanted and left}
        function = _WITHOUT_OPERATOR.get(name) or registry.OPERATORS[name][0].function
        functions.append(partial(function, **keywords))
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
    """Call `run(x, *parameters, *states, functions, reverse)` for each direction, and join them."""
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
        results.append(run(x, *own, functions, direction == "reverse" or turn == 1))
    outputs, *last = zip(*results, strict=True)
    units = outputs[0].shape[-1]
    require(hidden_size in (None, units), f"hidden_size is {hidden_size}, but it has {units} units")
    y = ops.stack(outputs, 1)
    return ops.move_axis(y, 2, 0) if layout else y, *(ops.stack(each, layout) for each in last)


def _halves(bias: Value | None) -> Sequence[Value | None]:
    """The input's bias and the recurrent one."""
    return (None, None) if bias is None else ops.split(bias, 0, [bias.shape[0] // 2] * 2)


def _joint(bias: Value | None) -> Value | None:
    first, second = _halves(bias)
    return first and second and ops.widen(first) + ops.widen(second)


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
    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None,
        h: Value | None,
        f: list[Activation],
        back: bool,
    ) -> list[Value]:
        return recurrent.rnn(
            x, w, r, _joint(b), h, activation=f[0], clip=clip, lengths=lengths, reverse=back
        )

    functions = _activations(activations, ["Tanh"], activation_alpha, activation_beta, direction)
    parameters = (weights, recurrence, bias)
    return _layer(run, x, parameters, [hidden], functions, direction, layout, hidden_size)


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
    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None,
        h: Value | None,
        f: list[Activation],
        back: bool,
    ) -> list[Value]:
        input_bias, recurrent_bias = _halves(b)
        return recurrent.gru(
            x,
            w,
            r,
            input_bias,
            h,
            recurrent_bias=recurrent_bias,
            linear_before_reset=bool(linear_before_reset),
            activations=f,
            clip=clip,
            lengths=lengths,
            reverse=back,
        )

    defaults, parameters = ["Sigmoid", "Tanh"], (weights, recurrence, bias)
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    return _layer(run, x, parameters, [hidden], functions, direction, layout, hidden_size)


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
    def run(
        x: Value,
        w: Value,
        r: Value,
        b: Value | None,
        p: Value | None,
        h: Value | None,
        c: Value | None,
        f: list[Activation],
        back: bool,
    ) -> list[Value]:
        b = _joint(b)
        return recurrent.lstm(
            x,
            reorder_gates(w, "iofc", "ifco"),
            reorder_gates(r, "iofc", "ifco"),
            b and reorder_gates(b, "iofc", "ifco"),
            h,
            c,
            peepholes=p and reorder_gates(p, "iof", "ifo"),
            input_forget=bool(input_forget),
            activations=f,
            clip=clip,
            lengths=lengths,
            reverse=back,
        )

    defaults, parameters = ["Sigmoid", "Tanh", "Tanh"], (weights, recurrence, bias, peepholes)
    functions = _activations(activations, defaults, activation_alpha, activation_beta, direction)
    return _layer(run, x, parameters, [hidden, memory], functions, direction, layout, hidden_size)
