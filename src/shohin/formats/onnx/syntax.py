"""A model after parsing: plain objects that lowering can walk quickly, as often as it likes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from onnx import TensorProto

from shohin.ir.core import Value, constant
from shohin.specs import Array


@dataclass(eq=False)
class Stored:
    """An initializer, or the value of a Constant node."""

    name: str  # Unique in the model, although two subgraphs may use one name.
    array: Array
    proto: TensorProto | None  # None where the file has no dense tensor to write back to.
    is_initializer: bool
    holds_strings: bool = False  # If so, `array` has their numbers.

    @cached_property
    def value(self) -> Value:
        return constant(self.array)


@dataclass(eq=False)
class Node:
    operator: str
    # For messages. Empty inside a standard operator's body, so that errors name that operator.
    description: str
    number: int
    opset: int
    inputs: tuple[str, ...]  # An input or output that is left out has an empty name.
    outputs: tuple[str, ...]
    function: Callable[..., Any]
    keywords: Mapping[str, Any]
    is_call: bool = False  # Whether it calls one of the model's own functions.
    wants_context: bool = False
    takes_containers: bool = False
    string_attributes: frozenset[str] = frozenset()  # Those whose strings have become numbers.
    reads_strings: bool = False  # For the operators that map either from strings or to them.

    @property
    def bodies(self) -> list[Body]:
        return [each for each in self.keywords.values() if isinstance(each, Body)]

    @property
    def reads(self) -> Iterator[str]:
        yield from filter(None, self.inputs)
        for body in self.bodies:
            yield from body.captured


@dataclass(eq=False)
class Body:
    """A graph, a subgraph or a function's body, with its nodes in running order."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stored: dict[str, Stored]
    nodes: list[Node]
    captured: tuple[str, ...] = ()  # The names that it takes from outer graphs.

    def all_stored(self) -> Iterator[Stored]:
        yield from self.stored.values()
        for node in self.nodes:
            for body in node.bodies:
                yield from body.all_stored()
