"""Rules that replace what no kernel implements by what one does. They come after autodiff."""

from __future__ import annotations

from shohin import ops
from shohin.ir.composites import Composite
from shohin.ir.control import Scan
from shohin.ir.core import Node, Primitive, Value
from shohin.ir.dtypes import INT64, is_narrow
from shohin.ir.elementwise import Cast, Map
from shohin.ir.graphs import replay
from shohin.ir.movement import Barrier, Broadcast


def decompose(operation: Primitive, inputs: list[Value]) -> Value | None:
    """softmax(x) -> its exponentials and sums, and so on for every composite."""
    if operation == Map("stop_gradient"):
        return inputs[0]
    return operation.decompose(*inputs) if isinstance(operation, Composite) else None


def expand_narrow_casts(operation: Primitive, inputs: list[Value]) -> Value | None:
    """cast(x, float16) -> integer arithmetic on its bits."""
    if isinstance(operation, Cast) and (is_narrow(operation.dtype) or is_narrow(inputs[0].dtype)):
        from shohin.transforms.narrow import expand_narrow_cast

        return expand_narrow_cast(inputs[0], operation.dtype)
    return None


def scan_as_while(operation: Scan, inputs: list[Value], hoist: bool) -> list[Value]:
    """A counted loop that gathers its items and scatters its outputs, in place.

    With `hoist`, what does not change from turn to turn is computed once, and kept meanwhile.
    """
    body, count = operation.body, operation.carried
    end = count + operation.sequences
    outside = dict(zip(body.inputs[end:], inputs[end:], strict=True))

    def is_invariant(node: Node) -> bool:
        fixed = all(value in outside or value.array is not None for value in node.inputs)
        return bool(node.inputs) and fixed and not isinstance(node.operation, Broadcast | Barrier)

    for node in body.nodes if hoist else ():
        if is_invariant(node):
            replay([node], outside)

    def turn(index: Value, *carried: Value) -> list[Value]:
        items = [ops.gather(each, index, check=False) for each in inputs[count:end]]
        mapping = outside | dict(zip(body.inputs, [*carried[:count], *items], strict=False))
        replay(body.nodes, mapping)
        results = [mapping[value] for value in body.outputs]
        rows = zip(carried[count:], results[count:], strict=True)
        stacked = [ops.scatter(whole, index, row, check=False) for whole, row in rows]
        following = index + 1
        return [following < operation.length, following, *results[:count], *stacked]

    empty = [
        ops.full((operation.length, *each.shape), 0, each.dtype) for each in body.outputs[count:]
    ]
    initial = [ops.constant(0, INT64), *inputs[:count], *empty]
    return ops.while_loop(turn, ops.constant(True), initial)[1:]


def expand_scans(operation: Primitive, inputs: list[Value]) -> list[Value] | None:
    """scan -> while."""
    return scan_as_while(operation, inputs, hoist=True) if isinstance(operation, Scan) else None
