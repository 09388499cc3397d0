"""The table of operators.

An operator is a function over the graph builder. Its positional parameters are the node's inputs,
and its keyword parameters are the attributes that it honours: any other attribute refuses the
model, as does a string outside a `Literal` annotation. An attribute that later versions turned
into an input goes to the positional parameter of its name, as a constant. A keyword parameter
named `context` is given the `Context`.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypeVar

from shohin.errors import ModelError, UnsupportedError

OLDEST_OPSET, NEWEST_OPSET = 7, 29

# Attributes whose strings are data, such as labels. The operator is given each string's number.
String = Annotated[int, "string"]
Strings = Annotated[list[int] | None, "strings"]

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    since: int = 1
    takes_containers: bool = False  # Whether an input may be a sequence or an empty optional.

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function, eval_str=True).parameters

    @cached_property
    def positional(self) -> list[inspect.Parameter]:
        return [each for each in self.parameters.values() if each.kind < each.KEYWORD_ONLY]

    @cached_property
    def attributes(self) -> list[str]:
        keywords = (each for each in self.parameters.values() if each.kind == each.KEYWORD_ONLY)
        return [each.name for each in keywords if each.name != "context"]

    def check_attribute(self, name: str, value: object) -> None:
        parameter = self.parameters.get(name)
        if parameter is None or name == "context":
            raise UnsupportedError(f"the attribute {name!r} is not supported")
        if typing.get_origin(parameter.annotation) is Literal:
            choices = typing.get_args(parameter.annotation)
            if value not in choices:
                listed = ", ".join(map(str, choices))
                raise UnsupportedError(f"{name}={value!r} is not supported, only {listed}")

    def check_inputs(self, inputs: tuple[str, ...], attributes: Mapping[str, object]) -> None:
        for position, parameter in enumerate(self.positional):
            if parameter.kind == parameter.VAR_POSITIONAL:
                if not all(inputs[position:]):
                    raise ModelError("one of its inputs has no name")
                return
            given = any(inputs[position : position + 1]) or parameter.name in attributes
            if not given and parameter.default is parameter.empty:
                raise ModelError(f"input {position} ({parameter.name}) is missing")
        if len(inputs) > len(self.positional):
            raise UnsupportedError(f"at most {len(self.positional)} inputs are supported")


OPERATORS: dict[str, list[Operator]] = {}

# The operators that are built from the function bodies that the standard defines them by.
EXPANDED: set[str] = set()

# The operators that the standard does not have, and so has no schema for.
EXTENSIONS: set[str] = set()


def operator(
    name: str, since: int = 1, takes_containers: bool = False, standard: bool = True
) -> Callable[[Function], Function]:
    """Register the meaning of an operator from opset `since` until its next registration.

    One that is not in the default domain is named with its own, as "com.microsoft.QGemm".
    `standard=False` is for those that ONNX Runtime has added to the default domain.
    """
    if "." in name or not standard:
        EXTENSIONS.add(name)

    def register(function: Function) -> Function:
        versions = OPERATORS.setdefault(name, [])
        versions.append(Operator(function, since, takes_containers))
        versions.sort(key=lambda each: -each.since)
        return function

    return register


def find(name: str, opset: int) -> Operator:
    versions = OPERATORS[name]
    return next((each for each in versions if each.since <= opset), versions[-1])
