"""Values that decide shapes.

Lowering sometimes needs the contents of a tensor. Constants and shapes give them at once. A size
that depends on the data is asked for with `known_extents`, and becomes a symbol that the program
settles as it runs. For anything else `known` stops the lowering with ValueNeeded; the compiler
makes a program for that value, and lowers again with the answer, which joins the signature.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from shohin.errors import UnsupportedError
from shohin.ir import extents
from shohin.ir.core import Input, Measured, Node, Settle, Value, Variable, apply, constant
from shohin.ir.dtypes import INT32, INT64
from shohin.ir.elementwise import Cast, Map, cast
from shohin.ir.graphs import ancestors, replay
from shohin.ir.movement import Concat, Reshape, Slice, reshape, slice_axis
from shohin.specs import Array

_MOST_SETTLED = 8  # Elements of one tensor: a longer one is no shape.
_TYPICAL = 128  # For a size that the data decide.
_PLAIN_ARITHMETIC = {Map(name) for name in ("add", "subtract", "multiply", "negate")}


class ValueNeeded(Exception):
    def __init__(self, value: Value) -> None:
        super().__init__(f"the result of {value.node.origin or 'an input'} decides a shape")
        self.value = value


class SymbolsNeeded(Exception):
    """The call at hand has not yet found the values of the last symbols that were made."""


@dataclass
class Settling:
    """The symbols that one lowering makes for sizes that the data decide."""

    first: int  # The first one's number.
    found: int  # How many symbols have values, those of the inputs included.
    values: list[Value] = field(default_factory=list)  # Each settles the next symbol.


@dataclass
class _Answers:
    remaining: Iterator[Array]
    settling: Settling | None = None
    given: dict[Value, Value] = field(default_factory=dict)
    settled: dict[Value, Value] = field(default_factory=dict)


_answers: ContextVar[_Answers | None] = ContextVar("answers", default=None)


@contextmanager
def answering(answers: Sequence[Array], settling: Settling | None = None) -> Iterator[None]:
    """Lower with the answers to the ValueNeeded that earlier attempts raised, in order.

    Without `settling`, sizes that depend on the data are among those questions.
    """
    token = _answers.set(_Answers(iter(answers), settling))
    try:
        yield
    finally:
        _answers.reset(token)


def _derived(value: Value, answers: _Answers) -> Value:
    """The value as constants and extents, if it follows from such and from earlier answers."""
    if value.array is not None or isinstance(value.operation, Measured):
        return value
    nodes = ancestors([value], stop=answers.given.__contains__)
    leaves = [node.operation for node in nodes if isinstance(node.operation, Input | Variable)]
    if any(isinstance(leaf, Input) and leaf.of_region for leaf in leaves):
        raise UnsupportedError("a shape inside a loop depends on the values that the loop computes")
    derived = value if leaves else replay(nodes, dict(answers.given))[value]
    return value if derived.node.inputs else derived


def known(value: Value) -> Array:
    """The contents of a value. Ask for as little as will do: each new answer is a new program."""
    answers = _answers.get() or _Answers(iter(()))
    derived = _derived(value, answers)
    if derived.array is not None:
        return derived.array
    if isinstance(derived.operation, Measured):
        raise extents.Defeated(*derived.operation.numbers, *derived.shape)
    if extents.is_free(*value.shape):
        raise extents.Defeated(*value.shape)
    answer = next(answers.remaining, None)
    if answer is None:
        raise ValueNeeded(value)
    answers.given[value] = constant(answer)
    return answer


def known_integers(value: Value) -> list[int]:
    return [int(each) for each in known(value).reshape(-1)]


def known_extents(value: Value) -> list[int]:
    """As `known_integers`, for sizes and positions: any of them may be a free extent."""
    answers = _answers.get() or _Answers(iter(()))
    derived = _derived(value, answers)
    if answers.settling is not None and _is_short(derived):
        derived = _in_symbols(derived, answers, answers.settling)
    if isinstance(derived.operation, Measured):
        return list(derived.operation.numbers)
    return known_integers(derived)


def _is_short(value: Value) -> bool:
    return value.dtype in (INT32, INT64) and extents.surely(value.size, _MOST_SETTLED)


def _in_symbols(value: Value, answers: _Answers, settling: Settling) -> Value:
    """Symbols go to the numbers that a shape is put together from, so constants stay constants."""
    if value.array is not None or isinstance(value.operation, Measured):
        return value
    if value in answers.given or value in answers.settled:
        return answers.given.get(value) or answers.settled[value]
    operation, inputs = value.operation, value.node.inputs
    plain = isinstance(operation, Concat | Reshape | Slice | Cast) or operation in _PLAIN_ARITHMETIC
    result = value
    if plain and all(map(_is_short, inputs)):
        result = apply(operation, *(_in_symbols(each, answers, settling) for each in inputs))
    if result.array is None and not isinstance(result.operation, Measured):
        flat, symbols = reshape(cast(value, INT64), [value.size]), []
        for place in range(value.size):
            number, element = (
                settling.first + len(settling.values),
                slice_axis(flat, 0, place, place + 1),
            )
            settling.values.append(Node(Settle(number), [reshape(element, ())]).output)
            symbols.append(extents.symbol(number, _TYPICAL, len(settling.values)))
        if settling.first + len(settling.values) > settling.found:
            raise SymbolsNeeded
        result = constant(np.array(symbols, object).reshape(value.shape), value.dtype)
    answers.settled[value] = result
    return result
