"""Values that decide shapes.

Shapes are plain integers, so lowering sometimes needs the contents of a tensor. `known` gives
them at once for a constant. Otherwise lowering stops with ValueNeeded; the compiler makes a
program for that value, and lowers again with the answer. Each answer is part of the signature.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from shohin.errors import UnsupportedError
from shohin.ir.core import Input, Value, Variable, constant
from shohin.ir.graphs import ancestors, replay
from shohin.specs import Array


class ValueNeeded(Exception):
    def __init__(self, value: Value) -> None:
        super().__init__(f"the result of {value.node.origin or 'an input'} decides a shape")
        self.value = value


@dataclass
class _Answers:
    remaining: Iterator[Array]
    given: dict[Value, Value] = field(default_factory=dict)


_answers: ContextVar[_Answers | None] = ContextVar("answers", default=None)


@contextmanager
def answering(answers: Sequence[Array]) -> Iterator[None]:
    """Lower with the answers to the ValueNeeded that earlier attempts raised, in order."""
    token = _answers.set(_Answers(iter(answers)))
    try:
        yield
    finally:
        _answers.reset(token)


def known(value: Value) -> Array:
    """The contents of a value. Ask for as little as will do: each new answer is a new program."""
    if value.array is not None:
        return value.array
    answers = _answers.get() or _Answers(iter(()))
    nodes = ancestors([value], stop=answers.given.__contains__)
    leaves = [node.operation for node in nodes if isinstance(node.operation, Input | Variable)]
    if not leaves:
        derived = replay(nodes, dict(answers.given))[value].array
        if derived is not None:
            return derived
    if any(isinstance(leaf, Input) and leaf.of_region for leaf in leaves):
        raise UnsupportedError("a shape inside a loop depends on the values that the loop computes")
    answer = next(answers.remaining, None)
    if answer is None:
        raise ValueNeeded(value)
    answers.given[value] = constant(answer)
    return answer


def known_integers(value: Value) -> list[int]:
    return [int(each) for each in known(value).reshape(-1)]
