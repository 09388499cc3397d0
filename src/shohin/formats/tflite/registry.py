"""The table of operators, and what an operator's function is handed.

A function takes a Layer, then the operator's inputs in order, then its options as keywords. An
input or an option with a default may be absent. It returns one value, or a sequence of them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any, Protocol, TypeVar

from shohin.errors import UnsupportedError
from shohin.formats.tflite.model import ABSENT, Operator, Subgraph, Tensor
from shohin.graph import ops, quantization
from shohin.graph.core import Value, require
from shohin.graph.dtypes import is_float, is_integer, is_narrow
from shohin.specs import DType

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])

LONGEST_TABLE = 2**26  # For axes that are worked out element by element while lowering.

# Options that change no result here. Most repeat what the tensors' shapes and types say.
REDUNDANT_OPTIONS = {
    *("depth_multiplier", "in_data_type", "out_data_type", "out_type", "output_type"),
    *("idx_out_type", "values_count", "num", "num_splits", "quantized_bias_type"),
    # How LiteRT rounds on the way, in layers that Shohin computes in float.
    *("asymmetric_quantize_inputs", "pot_scale_int16"),
    # Indices are always checked against their axes, and their order does not matter.
    "validate_indices",
    # They only label a composite, for delegates that have a kernel for it.
    *("name", "version", "composite_attributes", "composite_attributes_format"),
}


class Kind(Enum):
    """How an operator meets quantised tensors. Float results are quantised where that is due."""

    REAL = auto()  # It is handed real numbers.
    INTEGER = auto()  # It is handed raw integers if all have 8 bits or fewer, else real numbers.
    MOVING = auto()  # It is handed raw integers, and its output has their scale and zero point.
    RAW = auto()  # It is handed its inputs as they are.


@dataclass(frozen=True)
class Definition:
    function: Callable[..., Value | Sequence[Value]]
    kind: Kind = Kind.REAL
    weights: Sequence[int] = ()  # The inputs that are parameters, if they are constant.
    operands: Sequence[int] = ()  # Likewise, if they also have more than one element.
    product: tuple[int, int, int] | None = None  # A layer's input, weights and bias.
    fixed_range: bool = False  # The format prescribes the output's scale and zero point.
    rectifiable: bool = False  # A converter may have left its ReLU to the output's range.
    gaps: bool = False  # Inputs that go to *arguments may be absent.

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


def real(value: Value, tensor: Tensor) -> Value:
    """The real numbers that a tensor's value stands for."""
    if tensor.quantization is None or is_float(value.dtype):
        return value
    _require_channels(value, tensor)
    return quantization.dequantize(value, *tensor.affine.shaped(value.rank))


def raw(value: Value, tensor: Tensor) -> Value:
    """A tensor's value in the type that the file gives it."""
    if not (tensor.is_quantized and is_float(value.dtype)):
        return value
    _require_channels(value, tensor)
    if is_narrow(tensor.dtype):
        raise UnsupportedError(f"{tensor.dtype} is supported for constants only")
    return quantization.quantize(value, *tensor.affine.shaped(value.rank), tensor.dtype)


def _require_channels(value: Value, tensor: Tensor) -> None:
    affine = tensor.affine
    require(
        not affine.per_channel or value.shape[affine.axis : affine.axis + 1] == affine.scale.shape,
        f"the {affine.scale.size} scales of {tensor.name!r} do not fit {list(value.shape)}",
    )


def integers(value: Value, count: int | None = None) -> list[int]:
    """The contents of a tensor that decides a shape."""
    require(is_integer(value.dtype), f"expected integers, found {value.dtype}")
    require(count in (None, value.size), f"expected {count} integers, found {value.size}")
    require(value.size <= 2**16, f"{value.size} integers are too many for a shape")
    return ops.known_integers(value)


def integer(value: Value) -> int:
    return integers(value, 1)[0]


def pairs(value: Value) -> list[tuple[int, int]]:
    require(value.shape[1:] == (2,), f"expected pairs of integers, found {list(value.shape)}")
    numbers = integers(value)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def ranked(value: Value, *ranks: int) -> Value:
    expected = " or ".join(map(str, ranks))
    require(value.rank in ranks, f"expected rank {expected}, found {list(value.shape)}")
    return value


class Run(Protocol):
    """The lowering that an operator is part of."""

    state: dict[str, Value]

    def call(self, number: int, arguments: Sequence[Value], trained: bool) -> list[Value]: ...

    def state_touched(self, subgraphs: Sequence[int]) -> list[str]: ...


@dataclass(frozen=True)
class Layer:
    """One operator, as it is being lowered."""

    run: Run
    subgraph: Subgraph
    operator: Operator
    is_integer: bool  # The inputs are raw integers, and so must the result be.
    is_trained: bool  # It depends on a weight being trained, so it stays in float.

    def input(self, position: int) -> Tensor:
        return self.subgraph.tensors[self.operator.inputs[position]]

    @property
    def outputs(self) -> list[Tensor]:
        return [self.subgraph.tensors[index] for index in self.operator.outputs]

    @property
    def output(self) -> Tensor:
        require(self.operator.outputs, "the operator has no output")
        return self.outputs[0]

    @property
    def zero(self) -> int:
        """What stands for zero in the operands."""
        return self.output.zero_point if self.is_integer else 0

    def centred(self, position: int, value: Value, *dtype: DType) -> Value:
        """An input less its zero point, if it is raw."""
        if not self.is_integer:
            return value
        tensor = self.input(position)
        _require_channels(value, tensor)
        return quantization.centre(value, tensor.affine.shaped(value.rank)[1], *dtype)

    def keep(self, position: int, value: Value) -> None:
        """Make this the next contents of an input that is a variable tensor."""
        tensor = self.input(position)
        if tensor.is_variable:
            self.assign(tensor.name, raw(ops.reshape(value, tensor.shape), tensor))

    def assign(self, name: str, value: Value) -> None:
        expected = self.run.state[name].type
        require(value.type == expected, f"{name!r} holds {expected}, but is given {value.type}")
        self.run.state[name] = value
