"""Finds softmax and sigmoid where a file spells them out, so that training can see them.

The rules keep the meaning, but for overflow and underflow, which they avoid. Inference has no
need of them.
"""

from __future__ import annotations

from collections.abc import Callable

from shohin import ops
from shohin.ir.composites import Softmax
from shohin.ir.core import Primitive, Value, apply, without_repeats
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import Cast, Map
from shohin.ir.movement import Broadcast, Reshape, Slice, Transpose
from shohin.ir.reduction import Reduce


def _is_all(x: Value, number: float) -> bool:
    return x.array is not None and without_repeats(x.array).size == 1 and x.array.flat[0] == number


def _bare(x: Value) -> Value:
    """x before it was broadcast, or rounded to float16."""
    while isinstance(x.operation, Broadcast | Cast) and is_float(x.node.inputs[0].dtype):
        x = x.node.inputs[0]
    return x


def _operands(x: Value | None, function: str) -> list[Value] | None:
    if x is None or (x := _bare(x)).operation != Map(function):
        return None
    return list(map(_bare, x.node.inputs))


def _operand(x: Value | None, function: str) -> Value | None:
    return operands[0] if (operands := _operands(x, function)) else None


def _beside(x: Value | None, function: str, number: float) -> Value | None:
    """The y of x = function(y, number), in either order."""
    operands = _operands(x, function) or []
    others = [each for each in operands if not _is_all(each, number)]
    return others[0] if len(others) == 1 and len(operands) == 2 else None


def _inverted(x: Value) -> Value | None:
    if (operands := _operands(x, "divide")) and _is_all(operands[0], 1):
        return operands[1]
    if (operands := _operands(x, "power")) and _is_all(operands[1], -1):
        return operands[0]
    return None


def _quotient(operation: Primitive, inputs: list[Value]) -> tuple[Value, Value] | None:
    if operation == Map("divide"):
        return _bare(inputs[0]), _bare(inputs[1])
    if operation == Map("power") and _is_all(inputs[1], -1):
        return ops.constant(1, inputs[0].dtype), _bare(inputs[0])
    if operation == Map("multiply"):
        for above, other in (inputs, inputs[::-1]):
            if (below := _inverted(other)) is not None:
                return _bare(above), below
    return None


def _like(result: Value, inputs: list[Value]) -> Value | None:
    largest = max(inputs, key=lambda each: each.size)
    return result if result.type == largest.type else None


def find_softmax(operation: Primitive, inputs: list[Value]) -> Value | None:
    """exp(x) / sum(exp(x)) and exp(log_softmax(x)) -> softmax(x)."""
    if operation == Map("exp") and isinstance(inner := _bare(inputs[0]).operation, Softmax):
        (x,) = _bare(inputs[0]).node.inputs
        return _like(ops.softmax(x, inner.axis), inputs) if inner.logarithm else None
    if (parts := _quotient(operation, inputs)) is None:
        return None
    powers, total = parts
    summing, exponent = total.operation, _operand(powers, "exp")
    if exponent is None or not isinstance(summing, Reduce) or summing.function != "add":
        return None
    if len(summing.axes) > 1 or _bare(total.node.inputs[0]) is not powers:
        return None
    return _like(ops.softmax(exponent, summing.axes[0]), inputs)


def find_sigmoid(operation: Primitive, inputs: list[Value]) -> Value | None:
    """1 / (1 + exp(-x)) and exp(x) / (1 + exp(x)) -> sigmoid(x)."""
    if (parts := _quotient(operation, inputs)) is None:
        return None
    above, power = parts[0], _beside(parts[1], "add", 1)
    if (exponent := _operand(power, "exp")) is None:
        return None
    if above is power:
        return _like(ops.sigmoid(exponent), inputs)
    if _is_all(above, 1):
        return _like(ops.sigmoid(_operand(exponent, "negate") or -exponent), inputs)
    return None


def _behind_views(x: Value, change: Callable[[Value], Value | None]) -> Value | None:
    if isinstance(x.operation, Cast) and is_float(x.node.inputs[0].dtype):
        return _behind_views(x.node.inputs[0], change)
    if isinstance(x.operation, Reshape | Transpose | Slice):
        inner = _behind_views(x.node.inputs[0], change)
        return inner and apply(x.operation, inner)
    return change(x)


def _logarithm(x: Value) -> Value | None:
    if isinstance(x.operation, Softmax) and not x.operation.logarithm:
        return ops.log_softmax(x.node.inputs[0], x.operation.axis)
    if x.operation == Map("sigmoid"):
        return -ops.softplus(-x.node.inputs[0])
    if x.operation == Map("subtract") and _is_all(x.node.inputs[0], 1):
        return _behind_views(x.node.inputs[1], _logarithm_of_rest)
    return None


def _logarithm_of_rest(x: Value) -> Value | None:
    return -ops.softplus(x.node.inputs[0]) if x.operation == Map("sigmoid") else None


def fuse_logarithms(operation: Primitive, inputs: list[Value]) -> Value | None:
    """log(softmax(x)) -> log_softmax(x); likewise log(sigmoid(x)) and log(1 - sigmoid(x))."""
    found = _behind_views(inputs[0], _logarithm) if operation == Map("log") else None
    return found and _like(found, inputs)


def respelled_node(operation: Primitive, inputs: list[Value]) -> Value | None:
    rules = (find_softmax, find_sigmoid, fuse_logarithms)
    return next(filter(None, (rule(operation, inputs) for rule in rules)), None)
