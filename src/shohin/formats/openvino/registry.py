"""The table of operators.

An operator is a function over the builder. Its positional parameters are the layer's inputs, and
its keyword-only ones are the attributes, which are parsed as their annotations say. An attribute
that it does not name refuses the model. One named `scope` is given the `Scope` instead.
"""

from __future__ import annotations

import difflib
import inspect
import math
import re
import types
import typing
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.openvino.document import Layer, Network, integer, items
from shohin.formats.openvino.elements import ElementType, element_type
from shohin.ir.core import Value
from shohin.ops import random

NEWEST_OPSET = 17  # A later one may hold a new form of any operator.

# Attributes that converters wrote, which are no part of the operator: OpenVINO never reads them.
LEFTOVERS = {
    "convolution": {"output_padding"},
    "groupconvolution": {"output_padding"},
    "maxpool": {"exclude_pad"},
    "mvn": {"reduction_axes"},
    "priorboxclustered": {"flip"},
    "detectionoutput": {"eta", "pad_mode", "resize_mode", "visualize"},
}

Integers = tuple[int, ...]
Floats = tuple[float, ...]
Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


@dataclass(frozen=True)
class Scope:
    """What a layer with bodies or state needs besides its inputs."""

    layer: Layer
    run: Callable[[Network, Mapping[Layer, Value]], dict[Layer, Value]]  # Parameters to Results.
    tensors: Mapping[str, Value]
    updates: dict[str, Value]
    key: Value = field(default_factory=random.call_key)  # For random numbers.
    entropy: Value = field(default_factory=random.entropy)  # For those that have no seed.


@dataclass(frozen=True)
class Operator:
    """`roles` says what a float constant would be on each input, by a letter.

    w: a weight. s: a stored statistic. o: an operand, which is a weight unless it is one number.
    d: data, which does not train, though weights may go into computing it.
    p: whatever it would be in place of the layer's output. -: nothing that trains, and nor does
    anything that computes it. A final * repeats the last letter; otherwise the rest are -.
    """

    function: Callable[..., Value | Sequence[Value]]
    roles: str

    @cached_property
    def _parameters(self) -> Sequence[inspect.Parameter]:
        return list(inspect.signature(self.function, eval_str=True).parameters.values())

    @cached_property
    def keywords(self) -> dict[str, inspect.Parameter]:
        return {each.name: each for each in self._parameters if each.kind == each.KEYWORD_ONLY}

    @cached_property
    def arity(self) -> tuple[int, float]:
        inputs = [each for each in self._parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        endless = any(each.kind == each.VAR_POSITIONAL for each in self._parameters)
        least = sum(each.default is each.empty for each in inputs)
        return least, math.inf if endless else len(inputs)

    def role(self, position: int) -> str:
        if self.roles.endswith("*"):
            return self.roles[min(position, len(self.roles) - 2)]
        return self.roles[position : position + 1] or "-"

    def arguments(self, layer: Layer) -> dict[str, Any]:
        """The layer's attributes, parsed."""
        least, most = self.arity
        if not least <= len(layer.inputs) <= most:
            counted = str(least) if least == most else f"{least} to {most}"
            raise ModelError(f"expected {counted} inputs, found {len(layer.inputs)}")
        parsed = {}
        for attribute, text in layer.attributes.items():
            name = attribute.replace("-", "_")
            if name in LEFTOVERS.get(layer.kind, ()):
                continue
            if name not in self.keywords or name == "scope":
                known = self.keywords.keys() - {"scope"}
                close = difflib.get_close_matches(name[:100], known, 1, 0.7)
                advice = f" (did you mean {close[0]!r}?)" if close else ""
                raise UnsupportedError(f"the attribute {attribute!r} is not supported{advice}")
            parsed[name] = _parse(text, self.keywords[name].annotation, attribute)
        for name, keyword in self.keywords.items():
            if name not in parsed and keyword.default is keyword.empty and name != "scope":
                raise ModelError(f"the attribute {name!r} is missing")
        return parsed


def _parse(text: str, annotation: Any, attribute: str) -> Any:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    word = text.strip().lower()
    if origin in (typing.Union, types.UnionType):
        return _parse(text, options[0], attribute)
    if origin is tuple:
        return tuple(_parse(each, options[0], attribute) for each in items(text))
    if origin is Literal:
        if word not in options:
            raise ModelError(f"{attribute} must be one of {', '.join(options)}, not {text!r}")
        return word
    if annotation is int:
        return integer(text, attribute)
    if annotation is ElementType:
        return element_type(text)
    try:
        if annotation is bool:
            return {"true": True, "1": True, "false": False, "0": False}[word]
        return annotation(text)
    except (KeyError, ValueError):
        raise ModelError(f"{attribute} must be a {annotation.__name__}, not {text!r}") from None


_FORMS: defaultdict[str, dict[int, Operator]] = defaultdict(dict)


def operator(type: str, since: int = 1, roles: str = "p") -> Callable[[Function], Function]:
    """Register the form of an operator that opset `since` and later ones have."""

    def register(function: Function) -> Function:
        _FORMS[type.lower()][since] = Operator(function, roles)
        return function

    return register


def find(layer: Layer) -> Operator | None:
    """The newest form of the layer's operator in the opset that it names."""
    named = re.fullmatch(r"opset([0-9]{1,3})", layer.version)
    if named is None or int(named[1]) > NEWEST_OPSET:
        return None
    forms = _FORMS.get(layer.kind, {})
    since = max((each for each in forms if each <= int(named[1])), default=None)
    return None if since is None else forms[since]
