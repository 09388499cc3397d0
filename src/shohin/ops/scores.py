"""Reads from the graph what a model's output is: its final activation and its axis of classes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shohin import ops
from shohin.ir.composites import Dropout, Softmax
from shohin.ir.core import Primitive, Value
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import ancestors, replay
from shohin.ir.movement import Reshape, Transpose


def _final(output: Value, matches: Callable[[Primitive], bool]) -> Value | None:
    """The value that the output is a mere view of, if `matches` its operation."""
    while isinstance(output.operation, Reshape | Transpose | Cast | Dropout):
        output = output.node.inputs[0]
    return output if matches(output.operation) else None


def final_softmax(output: Value) -> Value | None:
    return _final(output, lambda each: isinstance(each, Softmax) and not each.logarithm)


def final_sigmoid(output: Value) -> Value | None:
    return _final(output, lambda operation: operation == Map("sigmoid"))


def without(activation: Value | None, output: Value) -> Value:
    """The output as it would be if this activation were left out."""
    if activation is None:
        return ops.widen(output)
    mapping = {activation: activation.node.inputs[0]}
    replay(ancestors([output], stop=mapping.__contains__), mapping)
    return ops.widen(mapping[output])


def class_axis(output: Value, classes: int | None) -> int:
    """The axis as long as the model's own softmax or classifier; failing that, the last."""
    softmax = _final(output, lambda operation: isinstance(operation, Softmax))
    if softmax is not None and isinstance(softmax.operation, Softmax):
        classes = softmax.shape[softmax.operation.axis]
        # Where extents tie, see where the views in between take the softmax's own axis.
        marks = ops.along_axis(
            ops.constant(np.arange(classes), softmax.dtype), softmax.operation.axis, softmax.rank
        )
        mapping = {softmax: ops.broadcast(marks, softmax.shape)}
        moved = replay(ancestors([output], stop=mapping.__contains__), mapping)[output].array
        for axis in range(1, output.rank):
            if (
                moved is not None
                and output.shape[axis] == classes
                and np.diff(moved, axis=axis).any()
            ):
                return axis
    long_axes = [axis for axis in range(1, output.rank) if output.shape[axis] > 1]
    # Where two fit, images have their channels first and sequences their features last.
    preferred = long_axes if output.rank > 3 else long_axes[::-1]
    fitting = [axis for axis in preferred if output.shape[axis] == classes]
    return (fitting or long_axes[::-1] or [output.rank - 1])[0]
