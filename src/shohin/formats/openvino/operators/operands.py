"""Reading the inputs that hold axes, extents and the like, and typing the indices given back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from shohin import ops
from shohin.formats.openvino.elements import element_type
from shohin.ir.core import Value
from shohin.ir.dtypes import is_integer
from shohin.ir.shapes import require

IndexType = Literal["i64", "i32"]


def as_indices(positions: Value, type: IndexType) -> Value:
    return ops.cast(positions, element_type(type).dtype)


def integers(value: Value) -> list[int]:
    require(is_integer(value.dtype), f"expected integers, found {value.type}")
    return ops.known_extents(value)


def only_integer(value: Value) -> int:
    require(value.size == 1, f"expected one integer, found {value.type}")
    return integers(value)[0]


def only_number(value: Value) -> float:
    require(value.size == 1, f"expected one number, found {value.type}")
    number: float = ops.known(value).item()
    return number


def same_lengths(**lists: Sequence[object]) -> None:
    described = ", ".join(f"{name} {list(each)}" for name, each in lists.items())
    require(len(set(map(len, lists.values()))) == 1, f"{described} must have one length")
