"""A parsed file. Everything here is immutable, and stored bytes are views of the file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from shohin.errors import InputError
from shohin.ir.shapes import replaced
from shohin.specs import Array, DType, Shape

ABSENT = -1  # The tensor number of an optional input that is left out.
MAXIMUM_OPERATORS = 2**20
PACKED_BITS = {
    np.dtype(ml_dtypes.int4): 4,
    np.dtype(ml_dtypes.uint4): 4,
    np.dtype(ml_dtypes.int2): 2,
}


@dataclass(frozen=True, eq=False)
class Affine:
    """real = (raw - zero_point) * scale: float32 and int64 vectors, of one element or a channel."""

    scale: Array
    zero_point: Array
    axis: int = 0

    @property
    def per_channel(self) -> bool:
        return self.scale.size > 1

    def shaped(self, rank: int) -> tuple[Array, Array]:
        """The scale and the zero point, ready to broadcast against a tensor of this rank."""
        shape = replaced((1,) * rank, self.axis, -1) if self.per_channel else ()
        return self.scale.reshape(shape), self.zero_point.reshape(shape)

    def matches(self, other: Affine | None) -> bool:
        return (
            other is not None
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )


@dataclass(frozen=True)
class Blocking:
    """Each block of this shape has its own scale and zero point, which two other tensors hold."""

    scales: int
    zero_points: int  # ABSENT if they are all zero.
    shape: Shape
    code: int  # The file's number for this kind of quantisation.


@dataclass(frozen=True, eq=False)
class Level:
    """One level of a sparse tensor: `size` cells, or compressed rows if it has `segments`."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


@dataclass(frozen=True, eq=False)
class Sparsity:
    """Levels walk the axes in `order`. Axis rank + n walks inside the blocks of `blocked[n]`."""

    order: Shape
    blocked: Shape
    levels: tuple[Level, ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # Unique in the model: a repeated or empty name gets a suffix.
    number: int  # The file's tensor that this one is written as, or as a copy of.
    shape: Shape
    signature: Shape  # The shape with -1 for each free dimension.
    dtype: DType
    type_name: str
    quantization: Affine | None = None
    stored: Array | None = None  # A constant's bytes.
    sparsity: Sparsity | None = None
    blocking: Blocking | None = None
    is_variable: bool = False
    obstacle: str | None = None  # Why Shohin cannot use this tensor.
    edited: bool = False
    is_new: bool = False  # It has a name of its own, even if it has taken its original's place.
    unrounded: Array | None = None  # The floats that a trained, quantised constant stands for.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_quantized(self) -> bool:
        """Wider integers are left out: they mean real numbers only as a layer's bias."""
        return self.quantization is not None and self.dtype.itemsize <= 2

    @property
    def affine(self) -> Affine:
        assert self.quantization is not None
        return self.quantization

    @property
    def scale(self) -> float:
        return float(self.affine.scale[0])

    @property
    def zero_point(self) -> int:
        return int(self.affine.zero_point[0])


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # The schema's name, or a custom operator's own after "custom ".
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    chosen: frozenset[str] = frozenset()  # The options that are not at their default.
    has_newer_options: bool = False  # The options table has fields beyond the schema we know.
    number: int | None = None  # The file's operator that this one is written as, unless it is new.
    version: int = 0  # The least that an edit needs, where the file's may not be enough.

    @property
    def given(self) -> list[int]:
        return [index for index in self.inputs if index != ABSENT]

    @property
    def subgraphs(self) -> list[int]:
        return [value for name, value in self.options.items() if name.endswith("subgraph_index")]


@dataclass(frozen=True, eq=False)
class Subgraph:
    tensors: tuple[Tensor, ...]
    operators: tuple[Operator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @cached_property
    def makers(self) -> dict[int, Operator]:
        """The operator that writes each tensor."""
        return {index: operator for operator in self.operators for index in operator.outputs}

    def downstream(self, tensors: Iterable[int]) -> set[int]:
        """These tensors, and all that are computed from them."""
        found = set(tensors)
        for operator in self.operators:
            if not found.isdisjoint(operator.inputs):
                found.update(operator.outputs)
        return found


@dataclass(frozen=True, eq=False)
class Signature:
    """A way into the model: a subgraph, and names for its tensors."""

    subgraph: int
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]


@dataclass(frozen=True, eq=False)
class Model:
    contents: memoryview
    subgraphs: tuple[Subgraph, ...]
    metadata: Mapping[str, Array]
    signatures: Mapping[str, Signature]
    chosen: Signature | None = None  # Without one, the first subgraph runs.

    @property
    def identifier(self) -> bytes:
        return bytes(self.contents[4:8])

    @property
    def main_number(self) -> int:
        return self.chosen.subgraph if self.chosen else 0

    @property
    def main(self) -> Subgraph:
        return self.subgraphs[self.main_number]

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple(self.chosen.outputs.values()) if self.chosen else self.main.outputs

    @property
    def other_signatures(self) -> list[str]:
        """Those that are not run."""
        return [n for n, each in self.signatures.items() if each.subgraph != self.main_number]

    def choosing(self, name: str) -> Model:
        if name not in self.signatures:
            known = ", ".join(map(repr, self.signatures))
            others = f", only {known}" if known else ", nor any other"
            raise InputError(f"the model has no signature {name!r}{others}")
        return replace(self, chosen=self.signatures[name])

    @cached_property
    def initializers(self) -> list[int]:
        """The subgraphs that give variables their first values."""

        def operators(roots: Iterable[int], kind: str) -> list[Operator]:
            subgraphs = (self.subgraphs[number] for number in self.reachable(roots))
            return [step for each in subgraphs for step in each.operators if step.kind == kind]

        calls = operators([self.main_number], "CALL_ONCE")
        # Signatures share their variables, and may leave it to another one to fill them.
        if not calls and operators([self.main_number], "VAR_HANDLE"):
            calls = operators(range(len(self.subgraphs)), "CALL_ONCE")
        return list(dict.fromkeys(number for call in calls for number in call.subgraphs))

    def reachable(self, roots: Iterable[int] | None = None) -> list[int]:
        """These subgraphs, then those that they call. By default, all that running needs."""
        roots = (self.main_number, *self.initializers) if roots is None else roots
        found = list(dict.fromkeys(roots))
        seen = set(found)
        for number in found:
            called = {each for step in self.subgraphs[number].operators for each in step.subgraphs}
            found.extend(sorted(called - seen))
            seen |= called
        return found

    def with_subgraph(self, number: int, subgraph: Subgraph) -> Model:
        subgraphs = (*self.subgraphs[:number], subgraph, *self.subgraphs[number + 1 :])
        return replace(self, subgraphs=subgraphs)

    def with_main(self, subgraph: Subgraph) -> Model:
        return self.with_subgraph(self.main_number, subgraph)
