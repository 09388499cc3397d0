"""Branches, loops and resource variables.

Subgraphs are called on real numbers. The variables that they touch are carried beside them.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.tflite.layer import Layer, raw
from shohin.formats.tflite.registry import Kind, operator
from shohin.formats.tflite.state import resource_name
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, is_float
from shohin.ir.shapes import require
from shohin.ops.counting import counted_loop

MOST_UNROLLED_TURNS = 64


def _holds(condition: Value) -> bool:
    require(condition.dtype == BOOL and condition.size == 1, f"{condition.type} is not a condition")
    return bool(ops.known(condition).item())


def _call(layer: Layer, number: int, names: Sequence[str], *values: Value) -> list[Value]:
    """Call a subgraph without side effects. The named variables lead its arguments and results."""
    run, before = layer.run, layer.run.state
    run.state = {**before, **dict(zip(names, values, strict=False))}
    try:
        results = run.call(number, values[len(names) :], layer.is_trained)
        widened = [ops.widen(each) if is_float(each.dtype) else each for each in results]
        return [*(run.state[name] for name in names), *widened]
    finally:
        run.state = before


def _commit(layer: Layer, names: Sequence[str], results: Sequence[Value]) -> Sequence[Value]:
    layer.run.state.update(zip(names, results, strict=False))
    return results[len(names) :]


@operator("IF")
def branch(
    layer: Layer,
    condition: Value,
    *inputs: Value,
    then_subgraph_index: int,
    else_subgraph_index: int,
) -> Sequence[Value]:
    numbers = (then_subgraph_index, else_subgraph_index)
    names = layer.run.state_touched(numbers)
    arguments = [*(layer.run.state[name] for name in names), *inputs]
    then, otherwise = (partial(_call, layer, number, names, *arguments) for number in numbers)
    try:
        results = ops.branch(condition, then, otherwise)
    except UnsupportedError:
        # The branches' shapes differ, so each gets a program of its own.
        results = then() if _holds(condition) else otherwise()
    return _commit(layer, names, results)


@operator("WHILE")
def loop(
    layer: Layer, *inputs: Value, cond_subgraph_index: int, body_subgraph_index: int
) -> Sequence[Value]:
    names = layer.run.state_touched((cond_subgraph_index, body_subgraph_index))

    def test(*carried: Value) -> list[Value]:
        results = _call(layer, cond_subgraph_index, names, *carried)
        require(len(results) == len(names) + 1, "a loop's condition must have one output")
        return [results[-1], *results[:-1], *carried[len(names) :]]

    def turn(*carried: Value) -> list[Value]:
        return test(*_call(layer, body_subgraph_index, names, *carried))

    condition, *carried = test(*(layer.run.state[name] for name in names), *inputs)
    try:
        return _commit(layer, names, counted_loop(turn, condition, carried))
    except UnsupportedError as obstacle:
        # Shapes change from turn to turn, so the turns are laid out one after another.
        for _ in range(MOST_UNROLLED_TURNS + 1):
            if not _holds(condition):
                return _commit(layer, names, carried)
            condition, *carried = turn(*carried)
        raise UnsupportedError(f"after {MOST_UNROLLED_TURNS} turns, {obstacle}") from None


@operator("STABLEHLO_COMPOSITE")
def composite(layer: Layer, *inputs: Value, decomposition_subgraph_index: int) -> Sequence[Value]:
    return layer.run.call(decomposition_subgraph_index, inputs, layer.is_trained)


@operator("CALL_ONCE", kind=Kind.RAW)
def call_once(layer: Layer, *, init_subgraph_index: int) -> list[Value]:
    """Do nothing: the subgraph ran when the model was read, to initialise the variables."""
    return []


@operator("VAR_HANDLE", kind=Kind.RAW)
def variable_handle(layer: Layer, *, container: str | None, shared_name: str | None) -> Value:
    """The handle is a placeholder: operators that read or assign a variable find it by name."""
    return ops.full((), 0, layer.output.dtype)


@operator("READ_VARIABLE", kind=Kind.RAW)
def read_variable(layer: Layer, handle: Value) -> Value:
    return layer.run.state[resource_name(layer.subgraph, layer.operator.inputs[0])]


@operator("ASSIGN_VARIABLE", kind=Kind.RAW)
def assign_variable(layer: Layer, handle: Value, value: Value) -> list[Value]:
    name = resource_name(layer.subgraph, layer.operator.inputs[0])
    layer.assign(name, raw(value, layer.input(1)))
    return []
