"""The vector builder: typed values that write LLVM assembly as Python computes with them.

No optimisation pipeline runs on the result, so generators unroll and hoist for themselves. A
vector may have any number of lanes, and touches exactly those in memory, so only the tail of a
free extent needs a mask. A free extent may stand wherever an index does.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from shohin.ir.extents import Extent
from shohin.specs import DType

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from shohin.backend.codegen.function import Function

BOOL: DType = np.dtype(np.bool_)
INDEX: DType = np.dtype(np.int64)
Index: TypeAlias = "Vector | int"
Number: TypeAlias = "Vector | float"


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    if dtype.kind == "f":
        scalar = {4: "float", 8: "double"}[dtype.itemsize]
    else:
        scalar = "i1" if dtype.kind == "b" else f"i{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _suffix(dtype: DType, lanes: int) -> str:
    """A type, as the names of LLVM's intrinsics spell it."""
    scalar = f"{'f' if dtype.kind == 'f' else 'i'}{dtype.itemsize * 8}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def literal_text(number: float, dtype: DType) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.kind == "b":
        return "true" if number else "false"
    half = 1 << (dtype.itemsize * 8 - 1)
    return str((int(number) + half) % (2 * half) - half)


class Vector:
    """An immutable value of one or more lanes. A number or one lane broadcasts against more.

    Integers wrap. `//` and `%` are for indices, which are never negative.
    """

    __slots__ = ("code", "dtype", "lanes", "literal", "text")

    def __init__(
        self, code: Function, text: str, dtype: DType, lanes: int, literal: float | None = None
    ) -> None:
        self.code = code
        self.text = text
        self.dtype = dtype
        self.lanes = lanes
        self.literal = literal  # The number in every lane, if it is known.

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a generated value has no truth while generating: use `code.when`")

    def like(self, number: Number) -> Vector:
        """A number or a single lane, in this value's type and lanes."""
        if isinstance(number, Vector):
            assert number.dtype == self.dtype, (number.dtype, self.dtype)
            return number.broadcast(self.lanes)
        if isinstance(number, Extent):
            return self.code.index(number).convert(self.dtype).broadcast(self.lanes)
        return self.code.literal(number, self.dtype, self.lanes)

    def matched(self, other: Number) -> tuple[Vector, Vector]:
        if isinstance(other, Vector) and other.lanes > self.lanes:
            return other.like(self), other
        return self, self.like(other)

    def binary(self, instruction: str, other: Number, dtype: DType | None = None) -> Vector:
        left, right = self.matched(other)
        text = f"{instruction} {left}, {right.text}"
        return self.code.value(text, self.dtype if dtype is None else dtype, left.lanes)

    def _is_neutral(self, other: Number, neutral: int) -> bool:
        return not self.is_float and not isinstance(other, Vector) and other == neutral

    def __add__(self, other: Number) -> Vector:
        if self._is_neutral(other, 0):
            return self
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Number) -> Vector:
        if self._is_neutral(other, 0):
            return self
        return self.binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: Number) -> Vector:
        return self.like(other) - self

    def __mul__(self, other: Number) -> Vector:
        if self._is_neutral(other, 1):
            return self
        return self.binary("fmul" if self.is_float else "mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> Vector:
        return self.binary("fdiv", other)

    def __rtruediv__(self, other: Number) -> Vector:
        return self.like(other) / self

    def __floordiv__(self, other: Index) -> Vector:
        if isinstance(other, Extent) and self.lanes == 1:
            return self.code.divide(self, other)
        return self if self._is_neutral(other, 1) else self.binary("udiv", other)

    def __mod__(self, other: Index) -> Vector:
        if isinstance(other, Extent):
            return self - self // other * other
        return self.binary("urem", other)

    def __neg__(self) -> Vector:
        if self.is_float:
            return self.code.value(f"fneg {self}", self.dtype, self.lanes)
        return 0 - self

    def __invert__(self) -> Vector:
        return self ^ -1

    def __and__(self, other: Number) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Number) -> Vector:
        return self.binary("or", other)

    def __xor__(self, other: Number) -> Vector:
        return self.binary("xor", other)

    def __lshift__(self, other: Number) -> Vector:
        """Undefined unless the amount is below the type's width; likewise `>>`."""
        return self.binary("shl", other)

    def __rshift__(self, other: Number) -> Vector:
        return self.binary("ashr" if self.dtype.kind == "i" else "lshr", other)

    def _compare(self, relation: str, other: Number) -> Vector:
        prefix = {"f": "fcmp o", "i": "icmp s"}.get(self.dtype.kind, "icmp u")
        return self.binary(prefix + relation, other, BOOL)

    def __lt__(self, other: Number) -> Vector:
        return self._compare("lt", other)

    def __le__(self, other: Number) -> Vector:
        return self._compare("le", other)

    def __gt__(self, other: Number) -> Vector:
        return self._compare("gt", other)

    def __ge__(self, other: Number) -> Vector:
        return self._compare("ge", other)

    def equals(self, other: Number) -> Vector:
        return self.binary("fcmp oeq" if self.is_float else "icmp eq", other, BOOL)

    def differs(self, other: Number) -> Vector:
        return self.binary("fcmp une" if self.is_float else "icmp ne", other, BOOL)

    def within(self, extent: Index) -> Vector:
        """Whether 0 <= index < extent."""
        return self.binary("icmp ult", extent, BOOL)

    def select(self, chosen: Number, otherwise: Number) -> Vector:
        """Choose by this condition. Two plain numbers are taken as indices."""
        if isinstance(chosen, Vector):
            first, second = chosen.matched(otherwise)
        elif isinstance(otherwise, Vector):
            second, first = otherwise.matched(chosen)
        else:
            first, second = self.code.literal(0, INDEX).like(chosen).matched(otherwise)
        lanes = max(self.lanes, first.lanes)
        text = f"select {self}, {first.broadcast(lanes)}, {second.broadcast(lanes)}"
        return self.code.value(text, first.dtype, lanes)

    def at_least(self, bound: Number) -> Vector:
        """The larger of the two in one instruction. If either is NaN, this value."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Number) -> Vector:
        return (self > bound).select(bound, self)

    def intrinsic(self, name: str, *others: Number) -> Vector:
        """An overloaded LLVM intrinsic whose operands and result have this value's type."""
        suffix = _suffix(self.dtype, self.lanes)
        operands = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{suffix}", operands, self.dtype, self.lanes)

    def multiply_add(self, factor: Number, addend: Number) -> Vector:
        """self * factor + addend, rounded once where the processor can."""
        lanes = max(each.lanes for each in (self, factor, addend) if isinstance(each, Vector))
        if self.is_float and self.code.target.has_fused_multiply_add:
            return self.broadcast(lanes).intrinsic("fma", factor, addend)
        return self * factor + addend

    def convert(self, dtype: DTypeLike) -> Vector:
        """A C cast: undefined for a float outside the range of the integer type."""
        target = np.dtype(dtype)
        kinds = self.dtype.kind + target.kind
        if target == self.dtype:
            return self
        if target == BOOL:
            return self.differs(0)
        if kinds == "ff":
            instruction = "fpext" if target.itemsize > self.dtype.itemsize else "fptrunc"
        elif "f" in kinds:
            instruction = {"fi": "fptosi", "fu": "fptoui", "if": "sitofp"}.get(kinds, "uitofp")
        elif target.itemsize > self.dtype.itemsize or self.dtype == BOOL:
            instruction = "sext" if self.dtype.kind == "i" else "zext"
        elif target.itemsize < self.dtype.itemsize:
            instruction = "trunc"
        else:
            return Vector(self.code, self.text, target, self.lanes)
        text = f"{instruction} {self} to {type_name(target, self.lanes)}"
        return self.code.value(text, target, self.lanes)

    def bitcast(self, dtype: DTypeLike) -> Vector:
        """The same bits in another type, and so perhaps another number of lanes."""
        target = np.dtype(dtype)
        lanes = self.lanes * self.dtype.itemsize // target.itemsize
        return self.code.value(f"bitcast {self} to {type_name(target, lanes)}", target, lanes)

    def broadcast(self, lanes: int) -> Vector:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, (self.lanes, lanes)
        if self.literal is not None:
            return self.code.literal(self.literal, self.dtype, lanes)
        text = f"insertelement {type_name(self.dtype, lanes)} poison, {self}, i32 0"
        return self.code.value(text, self.dtype, lanes).shuffle([0] * lanes)

    def lane(self, number: int) -> Vector:
        if self.lanes == 1:
            return self
        return self.code.value(f"extractelement {self}, i32 {number}", self.dtype, 1)

    def shuffle(self, picks: Sequence[int], other: Vector | None = None) -> Vector:
        """Pick lanes from this value followed by `other`, which has as many."""
        if self.lanes == 1 or len(picks) == 1:
            sources = [self, other if other is not None else self]
            return assemble([sources[pick // self.lanes].lane(pick % self.lanes) for pick in picks])
        mask = ", ".join(f"i32 {pick}" for pick in picks)
        second = "poison" if other is None else other.text
        text = f"shufflevector {self}, {self.type} {second}, <{len(picks)} x i32> <{mask}>"
        return self.code.value(text, self.dtype, len(picks))

    def first(self, lanes: int) -> Vector:
        return self if lanes == self.lanes else self.shuffle(range(lanes))


def assemble(scalars: Sequence[Vector]) -> Vector:
    """A vector of these single lanes."""
    first = scalars[0]
    if len(scalars) == 1:
        return first
    result = Vector(first.code, "poison", first.dtype, len(scalars))
    for number, scalar in enumerate(scalars):
        text = f"insertelement {result}, {scalar}, i32 {number}"
        result = first.code.value(text, first.dtype, len(scalars))
    return result


@dataclass(frozen=True, eq=False)
class Pointer:
    """The address of an element. Adding an index moves it by elements."""

    code: Function
    text: str
    dtype: DType

    @property
    def _stored(self) -> DType:
        return np.dtype(np.uint8) if self.dtype == BOOL else self.dtype

    def __str__(self) -> str:
        return f"ptr {self.text}"

    def __add__(self, index: Index) -> Pointer:
        if isinstance(index, int) and index == 0:
            return self
        text = f"getelementptr {type_name(self._stored)}, {self}, {self.code.index(index)}"
        return Pointer(self.code, self.code.name(text), self.dtype)

    def retyped(self, dtype: DTypeLike) -> Pointer:
        return Pointer(self.code, self.text, np.dtype(dtype))

    def _lane(self, lane: int, stride: int) -> Pointer:
        """Under a mask, the lanes past the end stand on the last one."""
        active = self.code.active_lanes
        return self + (lane if active is None or not lane else (active - 1).at_most(lane)) * stride

    def load(self, lanes: int = 1, stride: int = 1) -> Vector:
        if lanes > 1 and stride == 0:
            return self.load().broadcast(lanes)
        if lanes > 1 and stride != 1:
            return assemble([self._lane(lane, stride).load() for lane in range(lanes)])
        kind = type_name(self._stored, lanes)
        text = f"load {kind}, {self}, align 1"
        if lanes > 1 and self.code.active_lanes is not None:
            mask, name = (
                self.code.mask(lanes),
                f"llvm.masked.load.{_suffix(self._stored, lanes)}.p0",
            )
            self.code.declare(f"declare {kind} @{name}(ptr, i32, {mask.type}, {kind})")
            text = f"call {kind} @{name}({self}, i32 1, {mask}, {kind} zeroinitializer)"
        return self.code.value(text, self._stored, lanes).convert(self.dtype)

    def store(self, value: Number, stride: int = 1) -> None:
        if not isinstance(value, Vector):
            value = self.code.literal(0, self.dtype).like(value)
        assert value.dtype == self.dtype, (value.dtype, self.dtype)
        is_masked = value.lanes > 1 and self.code.active_lanes is not None
        if value.lanes > 1 and stride != 1:
            # Backwards under a mask, so that the last true lane overwrites those that stand on it.
            for lane in range(value.lanes)[:: -1 if is_masked else 1]:
                self._lane(lane, stride).store(value.lane(lane))
        elif is_masked:
            value, mask = value.convert(self._stored), self.code.mask(value.lanes)
            name = f"llvm.masked.store.{_suffix(value.dtype, value.lanes)}.p0"
            self.code.declare(f"declare void @{name}({value.type}, ptr, i32, {mask.type})")
            self.code.write(f"call void @{name}({value}, {self}, i32 1, {mask})")
        else:
            self.code.write(f"store {value.convert(self._stored)}, {self}, align 1")

    def load_pointer(self, dtype: DTypeLike) -> Pointer:
        """Read an address from a table of int64."""
        return Pointer(self.code, self.code.name(f"load ptr, {self}, align 8"), np.dtype(dtype))

    def store_pointer(self, pointer: Pointer) -> None:
        self.code.write(f"store {pointer}, {self}, align 8")

    def if_else(self, condition: Vector, otherwise: Pointer) -> Pointer:
        text = f"select {condition}, {self}, {otherwise}"
        return Pointer(self.code, self.code.name(text), self.dtype)

    def prefetch(self) -> None:
        """Ask for this line in the second-level cache. The address need not be valid."""
        self.code.declare("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.write(f"call void @llvm.prefetch.p0({self}, i32 0, i32 2, i32 1)")
