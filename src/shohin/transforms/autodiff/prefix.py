"""Splits off the layers before the first trained one, whose results never change."""

from __future__ import annotations

from shohin import ops
from shohin.ir.composites import Dropout
from shohin.ir.core import Value, Variable
from shohin.ir.graphs import Graph, ancestors, replay
from shohin.transforms.batching import keeps_samples_apart


def split_frozen_prefix(forward: Graph) -> tuple[Graph, Graph] | None:
    """The prefix, whose outputs are features [samples, n], and the rest, which takes those."""
    changing: set[Value] = set()
    frozen = set(forward.inputs)
    features: dict[Value, None] = {}
    for node in forward.nodes:
        if isinstance(node.operation, Variable | Dropout) or not changing.isdisjoint(node.inputs):
            changing.update(node.outputs)
            features.update(dict.fromkeys(value for value in node.inputs if value in frozen))
        elif not frozen.isdisjoint(node.inputs):
            frozen.update(node.outputs)
    features.update(dict.fromkeys(value for value in forward.outputs if value in frozen))
    size = forward.inputs[0].shape[0]
    if not features or any(value.size % size or not value.size for value in features):
        return None
    prefix = Graph(forward.inputs, tuple(ops.reshape(value, (size, -1)) for value in features))
    if size > 1 and not keeps_samples_apart(prefix, size):
        return None
    inputs = tuple(ops.argument(value.shape, value.dtype) for value in prefix.outputs)
    mapping = {old: ops.reshape(new, old.shape) for old, new in zip(features, inputs, strict=True)}
    replay(ancestors(forward.outputs, stop=features.__contains__), mapping)
    return prefix, Graph(inputs, tuple(mapping[value] for value in forward.outputs))
