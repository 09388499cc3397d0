"""The table of operators.

A function takes a Layer, then the operator's inputs in order, then its options as keywords. An
input or an option with a default may be absent. It returns one value, or a sequence of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from shohin.formats.tflite.model import ABSENT, Operator
from shohin.ir.core import Value
from shohin.ir.shapes import require

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])

# Options that change no result here. Most repeat what the tensors' shapes and types say.
REDUNDANT_OPTIONS = {
    *("depth_multiplier", "in_data_type", "out_data_type", "out_type", "output_type"),
    *("idx_out_type", "values_count", "num", "num_splits", "quantized_bias_type"),
    # These choose how LiteRT rounds intermediate values, in layers that Shohin computes in float.
    *("asymmetric_quantize_inputs", "pot_scale_int16"),
    # Indices are always checked against their axes, and their order does not matter.
    "validate_indices",
    # They only label a composite, for delegates that have a kernel for it.
    *("name", "version", "composite_attributes", "composite_attributes_format"),
}


class Kind(Enum):
    """How an operator takes quantised inputs. A float result is quantised if its tensor is."""

    REAL = auto()  # It is handed real numbers.
    INTEGER = auto()  # It is handed raw integers if all have 8 bits or fewer, else real numbers.
    MOVING = auto()  # It is handed raw integers, and its output has their scale and zero point.
    RAW = auto()  # It is handed its inputs as they are.


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Value | Sequence[Value]]
    kind: Kind = Kind.REAL
    weights: Sequence[int] = ()  # The inputs that are parameters, if they are constant.
    # The inputs that are parameters if they are constant and have more than one element.
    operands: Sequence[int] = ()
    product: tuple[int, int, int] | None = None  # A layer's input, weights and bias.
    fixed_range: bool = False  # The format prescribes the output's scale and zero point.
    gaps: bool = False  # Whether the inputs that the function takes as *arguments may be absent.

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.function).parameters.values())[1:]

    @cached_property
    def options(self) -> dict[str, bool]:
        """Each option that the function honours, and whether it needs it."""
        keywords = [each for each in self._parameters if each.kind == each.KEYWORD_ONLY]
        return {each.name: each.default is each.empty for each in keywords}

    def check(self, operator: Operator) -> None:
        named = [each for each in self._parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
        if not any(each.kind == each.VAR_POSITIONAL for each in self._parameters):
            found = len(operator.inputs)
            require(found <= len(named), f"expected at most {len(named)} inputs, found {found}")
        for each, index in zip(named, [*operator.inputs, *[ABSENT] * len(named)], strict=False):
            require(index != ABSENT or each.default is None, f"the input {each.name!r} is missing")
        require(self.gaps or ABSENT not in operator.inputs[len(named) :], "an input is missing")
        for name, needed in self.options.items():
            require(name in operator.options or not needed, f"the option {name!r} is missing")


OPERATORS: dict[str, Definition] = {}


def operator(*names: str, **traits: Any) -> Callable[[Function], Function]:
    """Register a function under the schema's names. `traits` are Definition's fields."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, Definition(function, **traits)))
        return function

    return register
