"""Rules that keep the meaning and the gradient, and make the graph cheaper."""

from __future__ import annotations

from dataclasses import replace

from shohin import ops
from shohin.ir.contraction import Conv
from shohin.ir.core import Primitive, Value, apply, without_repeats
from shohin.ir.elementwise import Elementwise, Map, Select
from shohin.ir.extents import nominal
from shohin.ir.graphs import Graph
from shohin.ir.indexing import Gather
from shohin.ir.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Transpose,
    inverse_order,
)
from shohin.ir.shapes import broadcast_shape
from shohin.ir.window import Window
from shohin.transforms.passes import enabled, rewrite


def uniform_number(value: Value) -> float | None:
    """The number that a constant holds everywhere, if it is stored as just one."""
    if value.array is None or (compact := without_repeats(value.array)).size != 1:
        return None
    number: float = compact.item()
    return number


def merge_views(operation: Primitive, inputs: list[Value]) -> Value | None:
    """transpose(transpose(x)) -> transpose(x) or x; likewise reshape."""
    if isinstance(operation, Transpose):
        return ops.transpose(inputs[0], operation.order)
    if isinstance(operation, Reshape):
        return ops.reshape(inputs[0], operation.shape)
    return None


def sink_transposes(operation: Primitive, inputs: list[Value]) -> Value | None:
    """f(transpose(x), y) -> transpose(f(x, untranspose(y))).

    A reader wraps each channels-first layer in transposes. Sunk, they meet and cancel.
    """
    data = inputs[:1] if isinstance(operation, Gather) else inputs
    transposed = [value for value in data if isinstance(value.operation, Transpose)]
    if not transposed:
        return None
    leader = max(transposed, key=lambda value: nominal(value.size))
    assert isinstance(leader.operation, Transpose)
    order = leader.operation.order
    inner = operation.in_order(order)
    if inner is None:
        return None
    largest = max(nominal(value.size) for value in data)
    if not isinstance(operation, Concat) and nominal(leader.size) < largest:
        return None
    operands = [ops.transpose(value, inverse_order(order)) for value in data]
    return ops.transpose(apply(inner, *operands, *inputs[len(data) :]), order)


def sink_broadcasts(operation: Primitive, inputs: list[Value]) -> Value | None:
    """f(broadcast(x), y) -> broadcast(f(x, y)), which computes no element twice."""
    if not isinstance(operation, Elementwise):
        return None
    if not any(isinstance(value.operation, Broadcast) for value in inputs):
        return None
    small = [
        each.node.inputs[0] if isinstance(each.operation, Broadcast) else each for each in inputs
    ]
    return ops.broadcast(
        apply(operation, *small), broadcast_shape(*(each.shape for each in inputs))
    )


def drop_neutral_operands(operation: Primitive, inputs: list[Value]) -> Value | None:
    """x + 0, x - 0, x * 1, x / 1 and where(true, x, y) -> x."""
    kept = None
    if isinstance(operation, Select) and (flag := uniform_number(inputs[0])) is not None:
        kept = inputs[1 if flag else 2]
    elif isinstance(operation, Map) and len(inputs) == 2:
        neutral = {"add": 0, "subtract": 0, "multiply": 1, "divide": 1}.get(operation.function)
        if neutral is None:
            return None
        if uniform_number(inputs[1]) == neutral:
            kept = inputs[0]
        elif operation.function in ("add", "multiply") and uniform_number(inputs[0]) == neutral:
            kept = inputs[1]
    return kept and ops.broadcast(kept, broadcast_shape(*(value.shape for value in inputs)))


def expand_small_powers(operation: Primitive, inputs: list[Value]) -> Value | None:
    """x ** 2 -> x * x, and likewise for 1 and 3."""
    if operation != Map("power") or (exponent := uniform_number(inputs[1])) not in (1, 2, 3):
        return None
    result = inputs[0]
    for _ in range(int(exponent) - 1):
        result = result * inputs[0]
    return ops.broadcast(result, broadcast_shape(*(value.shape for value in inputs)))


def absorb_padding(operation: Primitive, inputs: list[Value]) -> Value | None:
    """conv(pad(x, zeros)) -> conv(x), with the zeros as its own padding."""
    if not isinstance(operation, Conv) or not isinstance(pad := inputs[0].operation, Pad):
        return None
    (x,) = inputs[0].node.inputs
    if pad.fill != 0 or set(pad.steps) != {1} or any(x.shape[i] != pad.shape[i] for i in (0, -1)):
        return None
    axes = [
        replace(axis, inputs=extent, before=axis.before + start)
        for axis, extent, start in zip(
            operation.window.axes, x.shape[1:], pad.starts[1:], strict=False
        )
    ]
    return ops.conv(x, inputs[1], Window(tuple(axes)), operation.groups)


def simplify(graph: Graph) -> Graph:
    rules = enabled(
        merge_views,
        drop_neutral_operands,
        expand_small_powers,
        sink_transposes,
        sink_broadcasts,
        absorb_padding,
    )
    return rewrite(graph, rules)
