"""Inverses, products by groups of rows, and the rarer conversions between types."""

from __future__ import annotations

from functools import reduce
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.elements import ElementType, element_type
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64, is_float
from shohin.ir.shapes import require
from shohin.ops import matrices

# Giles's polynomials for the inverse error function in float32, highest power first.
_CENTRAL = (2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
            -0.00125372503, -0.00417768164, 0.246640727, 1.50140941)  # fmt: skip
_TAIL = (-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
         -0.0076224613, 0.00943887047, 1.00167406, 2.83297682)  # fmt: skip


@operator("ErfInv", 17)
def inverse_erf(x: Value) -> Value:
    def polynomial(at: Value, coefficients: tuple[float, ...]) -> Value:
        return reduce(lambda total, each: total * at + each, coefficients, ops.zeros_like(at))

    depth = -ops.log((1 - x) * (1 + x))
    tail = polynomial(ops.sqrt(ops.maximum(depth, 5)) - 3, _TAIL)
    factor = ops.where(depth < 5, polynomial(depth - 2.5, _CENTRAL), tail)
    return ops.where(ops.equal(ops.absolute(x), 1), np.inf, factor) * x


@operator("Inverse", 14)
def inverse(x: Value, *, adjoint: bool = False) -> Value:
    y = matrices.inverse(x)
    return ops.move_axis(y, -1, -2) if adjoint else y


@operator("GroupedMatMul", 17, "ww")
def grouped_matmul(x: Value, weights: Value, ends: Value | None = None) -> Value:
    """Each group of rows has its own matrix. `ends` says where the groups end, if x is flat."""
    require(
        weights.rank == 3 and x.rank == (3 if ends is None else 2),
        f"cannot multiply {x.type} by groups of {weights.type}",
    )
    products = ops.matmul(x, ops.move_axis(weights, 1, 2))
    if ends is None:
        return products
    stops = ops.reshape(ops.cast(ends, INT64), (weights.shape[0], 1, 1))
    starts, rows = ops.pad_constant(stops, [(1, -1), (0, 0), (0, 0)]), ops.iota((x.shape[0], 1))
    return ops.reduce_sum(ops.where((rows >= starts) & (rows < stops), products, 0), 0)


@operator("FakeConvert", 13)
def fake_convert(
    x: Value,
    scale: Value,
    shift: Value | None = None,
    *,
    destination_type: Literal["f8e4m3", "f8e5m2"],
) -> Value:
    """Round to an 8-bit float, by way of float16. The gradient passes straight through."""
    largest = 448.0 if destination_type == "f8e4m3" else 57344.0
    scaled = ops.clip(x * scale if shift is None else x * scale - shift, -largest, largest)
    narrow = ops.cast(ops.cast(scaled, np.float16), element_type(destination_type).dtype)
    rounded = scaled + ops.stop_gradient(ops.cast(narrow, x.dtype) - scaled)
    return (rounded if shift is None else rounded + shift) / scale


@operator("ConvertPromoteTypes", 14, "pp")
def promote(
    a: Value,
    b: Value,
    *,
    promote_unsafe: bool = False,
    pytorch_scalar_promotion: bool = False,
    u64_integer_promotion_target: ElementType | None = None,
) -> list[Value]:
    """`promote_unsafe` only decides which files OpenVINO itself refuses."""
    if is_float(a.dtype) != is_float(b.dtype):
        dtype = a.dtype if is_float(a.dtype) else b.dtype
    elif (
        pytorch_scalar_promotion
        and bool(a.rank) != bool(b.rank)
        and "b" not in a.dtype.kind + b.dtype.kind
    ):
        dtype = a.dtype if a.rank else b.dtype
    else:
        dtype = np.promote_types(a.dtype, b.dtype)
        if is_float(dtype) and not is_float(a.dtype):
            dtype = (u64_integer_promotion_target or element_type("f32")).computed
    return [ops.cast(a, dtype), ops.cast(b, dtype)]
