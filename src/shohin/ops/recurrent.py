"""One direction of a recurrent layer.

Sequences are [time, batch, features] and states are [batch, units]. Weights have a row for each
unit, gate after gate: `weights` is [gates * units, features], `recurrence` is [gates * units,
units] and `bias` is [gates * units]. `reorder_gates` converts from a file's order of gates.

Each layer gives its outputs [time, batch, units], then its last states. `lengths` has a number
of steps for each sample: later outputs are zero, and later steps leave the state alone. `clip`
bounds what goes into each gate's activation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.extents import is_free
from shohin.ir.shapes import normal_axis, require

Activation = Callable[[Value], Value]
Cell = Callable[..., Sequence[Value]]


def reorder_gates(x: Value, found: str, wanted: str, axis: int = 0) -> Value:
    """Reorder equal blocks that letters name: reorder_gates(weights, "iofc", "ifco")."""
    extent = x.shape[normal_axis(axis, x.rank)]
    blocks = dict(zip(found, ops.split(x, axis, [extent // len(found)] * len(found)), strict=True))
    return x if found == wanted else ops.concat([blocks[gate] for gate in wanted], axis)


def _units(x: Value, weights: Value, recurrence: Value, gates: int) -> int:
    require(
        x.rank == 3
        and weights.rank == recurrence.rank == 2
        and weights.shape == (recurrence.shape[0], x.shape[2])
        and recurrence.shape[0] % gates == 0,
        f"weights {list(weights.shape)} and {list(recurrence.shape)} do not make {gates} gates "
        f"for a sequence {list(x.shape)}",
    )
    return recurrence.shape[0] // gates


def _dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    product = ops.matmul(ops.widen(x), ops.transpose(ops.widen(weights), (1, 0)))
    if bias is None:
        return product
    require(bias.shape == weights.shape[:1], f"{bias.type} is no bias for {weights.type}")
    return product + ops.widen(bias)


def _state(given: Value | None, x: Value, units: int) -> Value:
    shape = (x.shape[1], units)
    if given is None:
        return ops.widen(ops.full(shape, 0, x.dtype))
    require(given.shape == shape, f"expected a state of {list(shape)}, found {list(given.shape)}")
    return ops.widen(given)


def _clipped(x: Value, bound: float | None) -> Value:
    return x if bound is None else ops.clip(x, -bound, bound)


def _unroll(
    cell: Cell,
    x: Value,
    projected: Value,
    states: Sequence[Value],
    lengths: Value | None,
    reverse: bool,
) -> list[Value]:
    """Run `cell(projected item, *states)`, whose first new state is also the step's output."""
    time, batch, _ = x.shape
    count, sequences = len(states), [projected]
    if lengths is not None:
        require(lengths.shape == (batch,), f"{lengths.type} is no length for each of {batch}")
        if lengths.array is None or is_free(time) or np.any(lengths.array < time):
            steps = ops.reshape(ops.arange(time), (time, 1, 1))
            sequences.append(steps < ops.reshape(ops.cast(lengths, INT64), (batch, 1)))

    def step(*arguments: Value) -> list[Value]:
        old, (item, *running) = arguments[:count], arguments[count:]
        new = list(cell(item, *old))
        if not running:
            return [*new, new[0]]
        kept = [ops.where(running[0], a, b) for a, b in zip(new, old, strict=True)]
        return [*kept, ops.where(running[0], new[0], 0)]

    *last, outputs = ops.scan(step, states, sequences, time, reverse)
    return [ops.cast(each, x.dtype) for each in (outputs, *last)]


def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    *,
    activation: Activation = ops.tanh,
    clip: float | None = None,
    lengths: Value | None = None,
    reverse: bool = False,
) -> list[Value]:
    """h = activation(x W' + h R' + bias). Gives the outputs and the last h."""

    def cell(item: Value, h: Value) -> list[Value]:
        return [activation(_clipped(item + _dense(h, recurrence), clip))]

    states = [_state(hidden, x, _units(x, weights, recurrence, 1))]
    return _unroll(cell, x, _dense(x, weights, bias), states, lengths, reverse)


def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    *,
    recurrent_bias: Value | None = None,
    linear_before_reset: bool = False,
    activations: Sequence[Activation] = (ops.sigmoid, ops.tanh),
    clip: float | None = None,
    lengths: Value | None = None,
    reverse: bool = False,
) -> list[Value]:
    """Gates "zrh": update, reset, candidate. Gives the outputs and the last h.

    With `linear_before_reset`, the reset gate scales h R' + recurrent_bias; otherwise it scales h.
    """
    units = _units(x, weights, recurrence, 3)
    gate, squash = activations
    sizes = [2 * units, units]
    gate_weights, candidate_weights = ops.split(recurrence, 0, sizes)
    gate_bias, candidate_bias = (
        (None, None) if recurrent_bias is None else ops.split(recurrent_bias, 0, sizes)
    )

    def cell(item: Value, h: Value) -> list[Value]:
        for_gates, for_candidate = ops.split(item, 1, sizes)
        if linear_before_reset:
            gates, recalled = ops.split(_dense(h, recurrence, recurrent_bias), 1, sizes)
        else:
            gates = _dense(h, gate_weights, gate_bias)
        update, reset = (
            gate(_clipped(each, clip)) for each in ops.split(for_gates + gates, 1, [units, units])
        )
        if linear_before_reset:
            recalled = reset * recalled
        else:
            recalled = _dense(reset * h, candidate_weights, candidate_bias)
        candidate = squash(_clipped(for_candidate + recalled, clip))
        return [(1 - update) * candidate + update * h]

    return _unroll(cell, x, _dense(x, weights, bias), [_state(hidden, x, units)], lengths, reverse)


def lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    *,
    peepholes: Value | None = None,
    input_forget: bool = False,
    activations: Sequence[Activation] = (ops.sigmoid, ops.tanh, ops.tanh),
    clip: float | None = None,
    memory_clip: float | None = None,
    projection: Activation | None = None,
    lengths: Value | None = None,
    reverse: bool = False,
) -> list[Value]:
    """Gates "ifco": input, forget, candidate, output. Gives the outputs, the last h and last c.

    `peepholes` is [3 * units], in the order "ifo". With `input_forget`, the forget gate is one
    minus the input gate. `activations` are the gates', the candidate's and the output's.
    `memory_clip` bounds c. `projection` maps each h to the width that `recurrence` takes.
    """
    units = _units(x, weights, recurrence, 4)
    gate, squash, finish = activations
    peeks = [] if peepholes is None else ops.split(ops.widen(peepholes), 0, [units] * 3)

    def opened(total: Value, c: Value, number: int) -> Value:
        return gate(_clipped(total + c * peeks[number] if peeks else total, clip))

    def cell(item: Value, h: Value, c: Value) -> list[Value]:
        i, f, candidate, o = ops.split(item + _dense(h, recurrence), 1, [units] * 4)
        admitted = opened(i, c, 0)
        retained = 1 - admitted if input_forget else opened(f, c, 1)
        c = _clipped(retained * c + admitted * squash(_clipped(candidate, clip)), memory_clip)
        h = opened(o, c, 2) * finish(c)
        return [h if projection is None else projection(h), c]

    states = [_state(hidden, x, recurrence.shape[1]), _state(memory, x, units)]
    return _unroll(cell, x, _dense(x, weights, bias), states, lengths, reverse)
