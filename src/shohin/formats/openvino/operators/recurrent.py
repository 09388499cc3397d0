"""Recurrent cells and sequences. Tensors are batch-first, and an LSTM's gates lie as "fico"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from shohin import ops
from shohin.formats.openvino.registry import Floats, operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import recurrent

Activations = tuple[Literal["relu", "sigmoid", "tanh"], ...]
Direction = Literal["forward", "reverse", "bidirectional"]
# Takes a sequence, W, R, B and the states, then `activations`, `clip`, `lengths` and `reverse`.
Layer = Callable[..., list[Value]]

FUNCTIONS = {"relu": ops.relu, "sigmoid": ops.sigmoid, "tanh": ops.tanh}


def _lstm(x: Value, *tensors: Value, **options: object) -> list[Value]:
    weights, recurrence, bias = (recurrent.reorder_gates(t, "fico", "ifco") for t in tensors[:3])
    layer: Layer = recurrent.lstm
    return layer(x, weights, recurrence, bias, *tensors[3:], **options)


def _gru(x: Value, *tensors: Value, linear_before_reset: bool, **options: object) -> list[Value]:
    """With `linear_before_reset`, a fourth bias is the candidate's, inside the reset gate."""
    weights, recurrence, bias, hidden = tensors
    inner = None
    if linear_before_reset:
        units = bias.size // 4
        bias, last = ops.split(bias, 0, [3 * units, units])
        inner = ops.pad_constant(last, [(2 * units, 0)])
    layer: Layer = partial(recurrent.gru, linear_before_reset=linear_before_reset)
    return layer(x, weights, recurrence, bias, hidden, recurrent_bias=inner, **options)


def _rnn(*tensors: Value, activations: Sequence[object], **options: object) -> list[Value]:
    layer: Layer = recurrent.rnn
    return layer(*tensors, activation=activations[0], **options)


def _register(prefix: str, since: int, layer: Layer, defaults: Activations, states: int) -> None:
    """Register a layer's Cell and Sequence forms. Their activations use neither alpha nor beta."""

    def configured(
        state: Value, size: int, names: Activations, clip: float, linear_before_reset: bool
    ) -> Layer:
        require(state.shape[-1:] == (size,), f"{state.type} is not a state of {size} units")
        require(len(names) >= len(defaults), f"expected {len(defaults)} activations")
        require(layer is _gru or not linear_before_reset, "only a GRU has a reset gate")
        extra = {"linear_before_reset": linear_before_reset} if layer is _gru else {}
        functions = [FUNCTIONS[name] for name in names[: len(defaults)]]
        return partial(layer, activations=functions, clip=clip or None, **extra)

    @operator(f"{prefix}Cell", since, "d" * (1 + states) + "www")
    def cell(
        x: Value,
        *tensors: Value,
        hidden_size: int,
        activations: Activations = defaults,
        activations_alpha: Floats = (),
        activations_beta: Floats = (),
        clip: float = 0.0,
        linear_before_reset: bool = False,
    ) -> list[Value]:
        require(len(tensors) == states + 3, f"expected {states + 4} inputs")
        run = configured(tensors[0], hidden_size, activations, clip, linear_before_reset)
        return run(ops.expand_axis(x, 0), *tensors[states:], *tensors[:states])[1:]

    @operator(f"{prefix}Sequence", 5, "d" * (1 + states) + "-www")
    def sequence(
        x: Value,
        *tensors: Value,
        hidden_size: int,
        direction: Direction,
        activations: Activations = defaults,
        activations_alpha: Floats = (),
        activations_beta: Floats = (),
        clip: float = 0.0,
        linear_before_reset: bool = False,
    ) -> list[Value]:
        require(len(tensors) == states + 4, f"expected {states + 5} inputs")
        run = configured(tensors[0], hidden_size, activations, clip, linear_before_reset)
        reversals = [False, True] if direction == "bidirectional" else [direction == "reverse"]
        by_direction = [*tensors[states + 1 :], *(ops.move_axis(s, 1, 0) for s in tensors[:states])]
        for each in by_direction:
            require(
                each.shape[:1] == (len(reversals),),
                f"{each.type} does not have an entry for each direction of {direction!r}",
            )
        results = []
        for number, reverse in enumerate(reversals):
            own = [ops.gather(each, ops.constant(number)) for each in by_direction]
            outputs, *last = run(
                ops.move_axis(x, 1, 0), *own, lengths=tensors[states], reverse=reverse
            )
            results.append([ops.move_axis(outputs, 0, 1), *last])
        return [ops.stack(parts, 1) for parts in zip(*results, strict=True)]


_register("LSTM", 4, _lstm, ("sigmoid", "tanh", "tanh"), states=2)
_register("GRU", 1, _gru, ("sigmoid", "tanh"), states=1)
_register("RNN", 1, _rnn, ("tanh",), states=1)
