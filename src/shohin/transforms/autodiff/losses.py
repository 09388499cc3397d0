"""Losses. Each gives one value for each sample: the mean over its positions."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shohin import ops
from shohin.ir.composites import Dropout, Softmax
from shohin.ir.core import Primitive, Value
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import ancestors, replay
from shohin.ir.movement import Reshape, Transpose

_LOWEST_LOG = -100  # PyTorch's floor for the logarithm of a probability.


def _final(output: Value, matches: Callable[[Primitive], bool]) -> Value | None:
    """The value that the output is a mere view of, if `matches` its operation."""
    while isinstance(output.operation, Reshape | Transpose | Cast | Dropout):
        output = output.node.inputs[0]
    return output if matches(output.operation) else None


def _is_softmax(operation: Primitive) -> bool:
    return isinstance(operation, Softmax) and not operation.logarithm


def absorbed(loss: str, output: Value) -> Value | None:
    """The model's own final activation, if this loss takes its place."""
    if loss == "cross_entropy":
        return _final(output, _is_softmax)
    return _final(output, lambda operation: operation == Map("sigmoid")) if loss == "bce" else None


def scores_of(loss: str, output: Value) -> Value:
    """The output as it would be without the activation that the loss absorbs."""
    if (activation := absorbed(loss, output)) is None:
        return ops.widen(output)
    mapping = {activation: activation.node.inputs[0]}
    replay(ancestors([output], stop=mapping.__contains__), mapping)
    return ops.widen(mapping[output])


def are_probabilities(loss: str, output: Value) -> bool:
    """Whether binary cross-entropy is given probabilities, having no sigmoid to absorb."""
    return loss == "bce" and _final(output, _is_softmax) is not None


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


def sample_losses(loss: str, output: Value, labels: Value, axis: int) -> Value:
    """`output` is [samples, ...], and `labels` has its shape."""
    scores = scores_of(loss, output)
    labels = ops.cast(labels, scores.dtype)
    if loss == "cross_entropy":
        # A class that is masked to minus infinity must not turn a zero label into NaN.
        terms = ops.where(ops.equal(labels, 0), 0, ops.log_softmax(scores, axis) * labels)
        each = -ops.reduce_sum(terms, axis, keep=True)
    elif loss == "mse":
        each = (scores - labels) * (scores - labels)
    elif are_probabilities(loss, output):
        yes, no = (
            ops.maximum(ops.log(ops.maximum(p, 1e-37)), _LOWEST_LOG) for p in (scores, 1 - scores)
        )
        each = -(labels * yes + (1 - labels) * no)
    else:
        each = ops.softplus(scores) - scores * labels
    return ops.reduce_mean(each, range(1, each.rank))
