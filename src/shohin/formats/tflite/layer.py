"""What an operator's function is handed, and how it reads its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.tflite.model import Operator, Subgraph, Tensor
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float, is_integer, is_narrow
from shohin.ir.shapes import require
from shohin.ops import quantization
from shohin.specs import DType

LONGEST_TABLE = 2**26  # For axes that are worked out element by element while lowering.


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
    """The contents of a tensor that decides a shape. Some may be free."""
    require(is_integer(value.dtype), f"expected integers, found {value.dtype}")
    require(count in (None, value.size), f"expected {count} integers, found {value.size}")
    require(value.size <= 2**16, f"{value.size} integers are too many for a shape")
    return ops.known_extents(value)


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
