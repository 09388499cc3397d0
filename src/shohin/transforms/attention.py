"""Finds attention that a model spells out, so that it runs on the fused kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shohin import ops
from shohin.ir.attention import attention
from shohin.ir.composites import Dropout, Softmax
from shohin.ir.contraction import Matmul
from shohin.ir.control import with_regions
from shohin.ir.core import Node, Value, Variable, apply_many, without_repeats
from shohin.ir.dtypes import FLOAT32
from shohin.ir.elementwise import Map, Select
from shohin.ir.extents import is_free, nominal, same
from shohin.ir.graphs import Graph, ancestors, copy_node, replay
from shohin.ir.movement import Broadcast, Reshape
from shohin.transforms.passes import enabled

_FEW_SCORES = 1024  # For each head. With fewer, separate kernels are as quick.
_SWAMPING = -1e30  # A score that is added to this, or to less, is lost in rounding.


def _number(value: Value) -> float | None:
    if value.array is None or (compact := without_repeats(value.array)).size != 1:
        return None
    return float(compact.item())


def _scaled(value: Value) -> tuple[Value, float] | None:
    """(x, factor), if the value is x times a positive number."""
    if value.operation not in (Map("multiply"), Map("divide")):
        return None
    inputs, divides = value.node.inputs, value.operation == Map("divide")
    for x, other in [inputs] if divides else [inputs, inputs[::-1]]:
        if same(x.shape, value.shape) and 1e-6 < (number := _number(other) or 0) < 1e6:
            return x, 1 / number if divides else number
    return None


def _unscaled(value: Value) -> tuple[Value, float]:
    return _scaled(value) or (value, 1.0)


def _unrepeated(x: Value) -> Value:
    """Keys or values with each head once, where the model repeats them for a group of queries."""
    if isinstance(x.operation, Reshape) and isinstance(x.node.inputs[0].operation, Broadcast):
        repeated = x.node.inputs[0]
        (source,) = repeated.node.inputs
        if repeated.rank == 5:
            shape = (x.shape[0], repeated.shape[1], *x.shape[2:])
            if source.shape == (*shape[:2], 1, *shape[2:]):
                return ops.reshape(source, shape)
    return x


@dataclass
class _Found:
    product: Node  # Of the queries and the keys.
    scale: float = 1.0
    # What is added, with its factor; and where scores are kept or not, with what replaces them.
    added: list[tuple[Value, float]] = field(default_factory=list)
    chosen: list[tuple[Value, bool, float]] = field(default_factory=list)
    cleared: Value | None = None  # Flags for the rows whose result is zero.
    blind_is_nan: bool = True


class _Finder:
    def __init__(self, graph: Graph, differentiable: bool) -> None:
        self._users, self._results = graph.users, set(graph.results)
        self._differentiable = differentiable

    def _is_private(self, value: Value, users: int = 1) -> bool:
        return len(self._users[value]) == users and value not in self._results

    def shares(self, value: Value) -> _Found | None:
        while isinstance(value.operation, Dropout) and not self._differentiable:
            if not self._is_private(value):
                return None
            value = value.node.inputs[0]
        guarded, cleared = False, None
        if isinstance(value.operation, Select) and self._is_private(value):
            # For rows that see nothing, PyTorch's exporter writes where(isnan(shares), 0, shares),
            # and ONNX's own Attention has a flag for each row.
            (flags, zero, shares), shape = value.node.inputs, value.shape
            guarded = flags.operation == Map("not_equal") and flags.node.inputs == (shares, shares)
            cleared, value = flags if same(flags.shape[-1], 1) else None, shares
            if _number(zero) != 0 or not (guarded or cleared) or not same(shares.shape, shape):
                return None
        if value.operation != Softmax(value.rank - 1) or not self._is_private(value, 1 + guarded):
            return None
        if found := self._scores(value.node.inputs[0], 1.0):
            found.cleared = cleared
            found.blind_is_nan = not (guarded or (cleared and self._differentiable))
        return found

    def _scores(self, value: Value, scale: float, depth: int = 0) -> _Found | None:
        """`scale` is what the value is multiplied by on its way to the softmax."""
        if not self._is_private(value) or depth > 8:
            return None
        if isinstance(value.operation, Matmul):
            return _Found(value.node, scale)
        if scaled := _scaled(value):
            return self._scores(scaled[0], scale * scaled[1], depth + 1)
        inputs = value.node.inputs
        if value.operation == Map("add") and inputs[0] is not inputs[1]:
            for x, mask in (inputs, inputs[::-1]):
                if same(x.shape, value.shape) and (found := self._scores(x, scale, depth + 1)):
                    found.added.append((mask, scale))
                    return None if self._differentiable and _is_trained(mask) else found
        # Adding such a number has the same result, though not the same gradient.
        if isinstance(value.operation, Select) and not self._differentiable:
            for kept, (x, other) in ((True, inputs[1:]), (False, inputs[:0:-1])):
                fill = (_number(other) or 0) * scale
                fits = same(x.shape, value.shape) and fill <= _SWAMPING
                if fits and (found := self._scores(x, scale, depth + 1)):
                    found.chosen.append((inputs[0], kept, fill))
                    return found
        return None


def _is_trained(mask: Value) -> bool:
    """Its gradient would need all the scores, and so nothing would be gained."""
    return any(isinstance(node.operation, Variable) for node in ancestors([mask]))


def _by_head(x: Value, leading: Sequence[int]) -> Value:
    """Any number of leading axes, as batch and heads."""
    if x.rank <= 4:
        return ops.reshape(x, (*x.shape[:-2], *[1] * (4 - x.rank), *x.shape[-2:]))
    x = ops.broadcast(x, (*leading[:-1], *x.shape[-3:]))
    return ops.reshape(x, (math.prod(leading[:-1]), *x.shape[-3:]))


def _fused(found: _Found, node: Node, new: dict[Value, Value]) -> Value | None:
    query, query_scale = _unscaled(new[found.product.inputs[0]])
    key, key_scale = _unscaled(new[found.product.inputs[1]])
    key, later_scale = _unscaled(ops.move_axis(key, -1, -2))
    value, leading = new[node.inputs[1]], node.output.shape[:-2]
    built_in = *leading[1:][-1:], query.shape[-1], value.shape[-1]
    if nominal(query.shape[-2] * key.shape[-2]) < _FEW_SCORES or is_free(*built_in):
        return None
    if not all(same(each.shape[:-2], leading) for each in (query, key, value)):
        return None
    query, key, value = (_by_head(each, leading) for each in (query, key, value))
    if _unrepeated(key).shape[:3] == _unrepeated(value).shape[:3]:
        key, value = _unrepeated(key), _unrepeated(value)
    parts = [new[mask] * factor for mask, factor in found.added]
    mask = sum(parts[1:], parts[0]) if parts else ops.full((), 0, FLOAT32)
    for flags, kept, fill in found.chosen:
        mask = ops.where(new[flags], mask, fill) if kept else ops.where(new[flags], fill, mask)
    result = attention(
        *(query, key, value),
        scale=found.scale * query_scale * key_scale * later_scale,
        mask=_by_head(mask, leading) if mask.rank else None,
        blind_is_nan=found.blind_is_nan,
    )
    result = ops.reshape(result, node.output.shape)
    return result if found.cleared is None else ops.where(new[found.cleared], 0, result)


def fuse_attention(graph: Graph, differentiable: bool = False) -> Graph:
    """softmax(query key' * scale + mask) value -> attention(query, key, value, scale, mask).

    Unless the graph is still to be `differentiable`, only the results are kept as they are.
    """
    finder, new = _Finder(graph, differentiable), {value: value for value in graph.inputs}

    def rebuild(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.operation, Matmul) and node.output.dtype == FLOAT32:
            found = finder.shares(node.inputs[0])
            if found and (result := _fused(found, node, new)):
                return [result]
        operation = with_regions(node.operation, lambda each: fuse_attention(each, differentiable))
        kept = operation is node.operation
        return copy_node(node, inputs) if kept else apply_many(operation, *inputs)

    def may_attend(node: Node) -> bool:
        has_regions = with_regions(node.operation, lambda each: each) is not node.operation
        return has_regions or isinstance(node.operation, Softmax)

    skipped = not enabled(fuse_attention)  # type: ignore[arg-type]
    if skipped or not any(map(may_attend, graph.nodes)):
        return graph
    replay(graph.nodes, new, rebuild)
    return graph.with_results(graph.inputs, [new[value] for value in graph.results])
