"""What behaves differently while training: dropout, quantised ranges, and batch normalisation."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shohin import ops
from shohin.ir.composites import BatchNorm, Dropout
from shohin.ir.core import Node, Value, Variable, apply
from shohin.ir.dtypes import UINT32
from shohin.ir.graphs import Graph, ancestors, copy_node, inline
from shohin.ir.quantized import Quantize
from shohin.ops.random import derive_key, uniform
from shohin.ops.spellings import respelled_node
from shohin.runtime.abi import CALL_COUNTER
from shohin.transforms.autodiff import rounding
from shohin.transforms.passes import rewrite
from shohin.transforms.simplify import simplify


def respelled(graph: Graph) -> Graph:
    """Simplified, with each softmax and sigmoid that the file spells out as one operation."""
    return rewrite(simplify(graph), [respelled_node])


def _stored(value: Value) -> Value | None:
    leaves = [node for node in ancestors([value]) if isinstance(node.operation, Variable)]
    return leaves[0].output if len(leaves) == 1 and leaves[0].output.size == value.size else None


def _with_batch_statistics(
    norm: BatchNorm, inputs: list[Value], updates: dict[str, Value]
) -> Value:
    x, scale, shift = inputs[:3]
    others = [axis for axis in range(x.rank) if axis != norm.axis]
    mean = ops.reduce_mean(x, others, keep=True)
    variance = ops.reduce_mean((x - mean) * (x - mean), others, keep=True)
    count = x.size // mean.size
    correction = count / max(count - 1, 1) if norm.unbiased else 1
    for operand, seen in zip(inputs[3:], (mean, variance * correction), strict=True):
        if (stored := _stored(operand)) is not None:
            assert isinstance(stored.operation, Variable)
            latest = ops.cast(ops.reshape(seen, stored.shape), stored.dtype)
            old = updates.get(stored.operation.name, stored)
            updates[stored.operation.name] = old * norm.momentum + latest * (1 - norm.momentum)
    return apply(norm, x, scale, shift, mean, variance)


class InTraining(NamedTuple):
    outputs: list[Value]
    statistics: dict[str, Value]  # The next contents of those that batch normalisation stores.
    overflows: dict[str, Value]  # See `rounding.overflow`.


def in_training(
    graph: Graph, arguments: Sequence[Value], key: Value, part: Value, batch_norm: bool
) -> InTraining:
    """`part` numbers the micro-batch, so that a sample is dropped alike however a batch is cut."""
    updates: dict[str, Value] = {}
    overflows: dict[str, Value] = {}
    streams, watched = itertools.count(), rounding.watchers(graph)

    def rebuild(node: Node, inputs: list[Value]) -> Sequence[Value]:
        operation = node.operation
        if isinstance(operation, Variable) and operation.name == CALL_COUNTER:
            return [derive_key(key, part)]
        if isinstance(operation, Dropout):
            (x,) = inputs
            first = ops.cast(part * x.size, UINT32)
            chances = uniform(derive_key(derive_key(key, -1), next(streams)), x.shape, first)
            return [ops.where(chances < operation.rate, 0, x * (1 / (1 - operation.rate)))]
        if batch_norm and isinstance(operation, BatchNorm):
            return [_with_batch_statistics(operation, inputs, updates)]
        if node in watched and isinstance(operation, Quantize):
            overflows[watched[node]] = rounding.overflow(operation, *inputs)
        return copy_node(node, inputs)

    return InTraining(inline(graph, arguments, rebuild), updates, overflows)
