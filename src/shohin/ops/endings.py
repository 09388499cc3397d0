"""What an output means, read from what follows the last layers: the tail of the graph.

A loss must know whether the output is scores or probabilities, and which axis has the classes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.errors import InputError
from shohin.ir.composites import Dropout, Softmax
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.control import If, Scan, While
from shohin.ir.core import AlongAxis, Input, Node, Value, Variable, apply, without_repeats
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import Cast, Elementwise, Map
from shohin.ir.graphs import Graph, ancestors, interpret, replay
from shohin.ir.indexing import Gather
from shohin.ir.movement import Broadcast, Concat, Pad, Reshape, Slice, Transpose
from shohin.ir.pooling import Pool
from shohin.ir.quantized import Quantize
from shohin.ops.grids import GROWTH
from shohin.specs import Array

_SQUASHING = {Map(name) for name in ("sigmoid", "exp", "tanh", "clip", "minimum", "erf")}
_LEEWAY = 0.01  # More than a byte's rounding, or the epsilon that guards a logarithm.


def is_layer(node: Node) -> bool:
    """Whether it contracts with weights. Resizing and averaging do so with positive constants."""
    if isinstance(node.operation, Matmul | Conv | ConvTranspose):
        arrays = [each.array for each in node.inputs if each.array is not None]
        return not arrays or bool(arrays[0].min() < 0)
    return isinstance(node.operation, If | Scan | While)


def _is_growth(node: Node) -> bool:
    return isinstance(node.operation, Variable) and node.operation.name.endswith(GROWTH)


def flowing_values(nodes: list[Node]) -> set[Value]:
    """The values that depend on an input."""
    found: set[Value] = set()
    for node in nodes:
        if isinstance(node.operation, Input) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def _tried(output: Value, given: Mapping[Value, Array]) -> Array:
    """The output's NumPy meaning, with these contents for values on the way to it."""
    mapping = {value: ops.argument(value.shape, value.dtype) for value in given}
    inputs = tuple(mapping.values())
    graph = Graph(inputs, (replay(ancestors([output], given.__contains__), mapping)[output],))
    variables = {
        # Ranges start with no growth. Any other state could hold anything.
        node.operation.name: np.full(node.output.shape, 3 * (not _is_growth(node)), value.dtype)
        for node in graph.nodes
        if isinstance(node.operation, Variable) and (value := node.output)
    }
    return interpret(graph, list(given.values()), variables)[0]


def _is_activation(x: Value) -> bool:
    plain_softmax = isinstance(x.operation, Softmax) and not x.operation.logarithm
    return plain_softmax or x.operation == Map("sigmoid")


def _picked(x: Value, flowing: set[Value], found: dict[Value, Value]) -> Value | None:
    """x with nothing but the moves between it and its activations, which go into `found`."""
    moves, operation = [], x.operation
    while not _is_activation(x) and not isinstance(operation, Concat):
        data = [each for each in x.node.inputs if each in flowing]
        if len(data) != 1:
            return None
        if isinstance(operation, Reshape | Transpose | Slice | Broadcast | Gather):
            if data[0] is not x.node.inputs[0]:
                return None
            moves.append(x.node)
        elif not isinstance(operation, Elementwise | Dropout) or data[0].shape != x.shape:
            return None
        x, operation = data[0], data[0].operation
    if isinstance(operation, Concat):
        parts = [_picked(each, flowing, found) for each in x.node.inputs]
        if None in parts:
            return None
        x = ops.concat([each for each in parts if each], operation.axis)
    else:
        found[x] = x.node.inputs[0]
    for node in reversed(moves):
        x = apply(node.operation, x, *node.inputs[1:])
    return x


def _changes_numbers(output: Value, activations: Mapping[Value, Value]) -> bool:
    operations = [node.operation for node in ancestors([output], activations.__contains__)]
    return any(isinstance(each, Map | Quantize) or _is_rounding(each) for each in operations)


def _is_rounding(operation: object) -> bool:
    return isinstance(operation, Cast) and not is_float(operation.dtype)


@dataclass(frozen=True)
class Ending:
    activation: str  # The "softmax" or "sigmoid" that `scores` leave out, or "".
    scores: Value
    are_probabilities: bool  # Whether `scores` are, because no one activation made them so.


def ending_of(output: Value) -> Ending:
    nodes, random = ancestors([output]), np.random.default_rng(0)
    flowing = flowing_values(nodes)
    found: dict[Value, Value] = {}
    picked = _picked(output, flowing, found)
    kinds = {"softmax" if isinstance(each.operation, Softmax) else "sigmoid" for each in found}
    if picked is not None and len(kinds) == 1:
        # Rounding to bytes, or clipping short of 0 and 1, leaves them the same probabilities.
        same = not _changes_numbers(output, found)
        if not same:
            given = {each: _probe(each, random.random(97)) for each in found}
            same = np.allclose(_tried(output, given), _tried(picked, given), 0, _LEEWAY)
        if same:
            scores = replay(ancestors([picked], found.__contains__), dict(found))[picked]
            return Ending(kinds.pop(), scores, False)
    return Ending("", ops.widen(output), _stays_in_unit_range(output, flowing, random))


def _may_squash(node: Node, flowing: set[Value]) -> bool:
    if node.operation == Map("divide"):
        return node.inputs[1] in flowing
    return isinstance(node.operation, Softmax) or node.operation in _SQUASHING


def _probe(like: Value, pool: Array) -> Array:
    """A view of a few numbers, which takes no room. If they are several, every axis varies."""
    pool = np.resize(pool, sum(like.shape) + 1 if pool.size > 1 else 1).astype(like.dtype)
    step = pool.itemsize * (pool.size > 1)
    return np.lib.stride_tricks.as_strided(pool, like.shape, (step,) * like.rank)


def _squashed_values(output: Value, flowing: set[Value]) -> list[Value] | None:
    """What the output is squashed from. None if a layer reaches it with nothing to bound it."""
    found, pending, seen = {}, [(output, False)], set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        value, squashed = state
        data = [each for each in dict.fromkeys(value.node.inputs) if each in flowing]
        if is_layer(value.node) and not squashed:
            return None
        if is_layer(value.node) or not data or (squashed and len(data) > 1):
            found[value] = squashed
        else:
            pending += [(each, squashed or _may_squash(value.node, flowing)) for each in data]
    return list(found) if any(found.values()) else None


def _stays_in_unit_range(output: Value, flowing: set[Value], random: np.random.Generator) -> bool:
    """Whether the tail gives numbers from 0 to 1, whatever the last layers give it."""
    if (starts := _squashed_values(output, flowing)) is None:
        return False
    # One number throughout costs no memory, and shows most tails up. A small output could be
    # lucky with varied ones, so it is tried again and again.
    trials = [
        (1000.0, 0.0),
        (-1000.0, 0.0),
        *[(0.0, 8.0), (0.0, 1000.0)] * max(32 // output.size, 1),
    ]
    for mean, spread in trials:
        given = {
            each: _probe(each, random.normal(mean, spread, 97 if spread else 1))
            if each.node.inputs
            else _probe(each, np.ones(1))  # The model's own input, such as a mask.
            for each in starts
        }
        try:
            result = without_repeats(_tried(output, given)).astype(np.float32)
        except InputError:  # An index that came from the data.
            return False
        if np.any((result < -_LEEWAY) | (result > 1 + _LEEWAY)):
            return False
    return True


def _after_reshape(x: Value, axis: int, shape: tuple[int, ...]) -> int | None:
    """The axis that holds this one, or its fastest part."""
    stride, count = math.prod(x.shape[axis + 1 :]), x.shape[axis]
    fitting = [
        place
        for place, extent in enumerate(shape)
        if math.prod(shape[place + 1 :]) == stride
        and (extent == count or (extent > 1 and count % extent == 0))
    ]
    return fitting[0 if count > 1 else -1] if fitting else None


def followed(start: Value, axis: int, end: Value) -> tuple[int | None, bool]:
    """Where an axis of `start` lies in `end`, if anywhere; and whether no reshape split it."""
    places = {start: (axis, True)}
    for node in ancestors([end], lambda value: value.node.serial <= start.node.serial):
        operation = node.operation
        for position, value in enumerate(node.inputs):
            if value not in places or node.outputs[0] in places:
                continue
            axis, whole = places[value]
            target = operation.result_axis(node, position, axis)
            if isinstance(operation, Reshape):
                target = _after_reshape(value, axis, operation.shape)
                whole = (
                    whole and target is not None and operation.shape[target] == value.shape[axis]
                )
            elif (
                isinstance(operation, AlongAxis)
                or (position == 0 and isinstance(operation, Slice | Pad | Gather | Pool))
                or (isinstance(operation, Conv | ConvTranspose) and not is_layer(node))
            ):
                target = axis
            if target is not None:
                places[node.outputs[0]] = target, whole
    return places.get(end, (None, True))


def channel_axis(layer: Node, flowing: set[Value]) -> int:
    """The axis of a contraction's result that its weights make."""
    on_left = isinstance(layer.operation, Matmul) and layer.inputs[0] not in flowing
    return layer.output.rank - 1 - on_left


def class_axis(output: Value) -> tuple[int | None, bool]:
    """The axis of the classes in [samples, ...], and whether that is sure. None for one channel.

    It is the axis of the last softmax, or else the one that the last layer's channels go to.
    """
    flowing = flowing_values(ancestors([output]))
    tail = ancestors([output], lambda value: value not in flowing or is_layer(value.node))
    starts = [(n.output, n.operation.axis) for n in tail if isinstance(n.operation, Softmax)][-1:]
    layers = {value.node for node in tail for value in node.inputs if value in flowing}
    for layer in sorted({output.node, *layers}, key=lambda node: -node.serial):
        if is_layer(layer) and isinstance(layer.operation, Matmul | Conv | ConvTranspose):
            starts.append((layer.output, channel_axis(layer, flowing)))
    long_axes = [axis for axis in range(1, output.rank) if output.shape[axis] > 1]
    for start, along in starts:
        axis, whole = followed(start, along, output)
        if axis and output.shape[axis] > 1:
            return axis, whole or len(long_axes) == 1
        # With no axis left for the channel, one long axis may be places to choose between.
        if (axis or start.shape[along] == 1) and (len(long_axes) != 1 or output.rank > 2):
            return None, True
    if not long_axes or (output.rank == 3 and output.shape[-1] == 1):  # A score for each anchor.
        return None, True
    return long_axes[-1], len(long_axes) == 1
