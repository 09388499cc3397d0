"""Weights that nothing has folded: bringing them to their layers, and folding what is left."""

from __future__ import annotations

from shohin import ops
from shohin.ir.control import If, Scan, While, with_regions
from shohin.ir.core import Primitive, Value, apply_many
from shohin.ir.graphs import Graph, ancestors, inline, replay
from shohin.ir.quantized import Stored
from shohin.transforms.passes import rewrite

_LONGEST_DECODING = 10  # Operations.


def unstored(x: Value) -> Value:
    return ops.constant(x.operation.array) if isinstance(x.operation, Stored) else x


def is_decoded(x: Value, depth: int = _LONGEST_DECODING) -> bool:
    """Whether x follows from stored weights and constants alone."""
    varying = [each for each in x.node.inputs if each.array is None]
    if len(varying) != 1 or not depth:
        return isinstance(x.operation, Stored)
    return is_decoded(varying[0], depth - 1)


def activation_bytes(graph: Graph) -> list[int]:
    """The size of each computed tensor, but for decoded weights, which are never written."""
    values = (node.outputs[0] for node in graph.nodes if node.inputs)
    return [value.type.bytes for value in values if not is_decoded(value)]


def decode_inside(operation: Primitive, inputs: list[Value]) -> tuple[Value, ...] | None:
    """A branch or loop that captured such weights decodes them itself, beside their layers."""
    if not isinstance(operation, If | While | Scan):
        return None
    own = 1 if isinstance(operation, If) else len(operation.body.outputs)
    own = operation.carried + operation.sequences if isinstance(operation, Scan) else own
    captured = inputs[own:]
    decoded = list(filter(is_decoded, captured))
    if not decoded:
        return None

    def substitute(region: Graph) -> Graph:
        first, copies = len(region.inputs) - len(captured), replay(ancestors(decoded), {})
        pairs = zip(region.inputs[first:], captured, strict=True)
        arguments = [*region.inputs[:first], *(copies[b] if b in decoded else a for a, b in pairs)]
        kept = [a for a in arguments if a in region.inputs]
        return rewrite(region.with_results(kept, inline(region, arguments)), [decode_inside])

    others = [each for each in captured if each not in decoded]
    return apply_many(with_regions(operation, substitute), *inputs[:own], *others)


def fold_stored(operation: Primitive, inputs: list[Value]) -> tuple[Value, ...] | None:
    """f(stored weights) -> a constant, where no kernel took them as they are."""
    if not any(isinstance(each.operation, Stored) for each in inputs):
        return None
    return apply_many(operation, *map(unstored, inputs))
