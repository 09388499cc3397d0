"""Floats of 16 bits, which the builder holds as uint16, and Arm's products of small matrices."""

from __future__ import annotations

import numpy as np

from shohin.backend.codegen.narrowing import joined, pieces
from shohin.backend.codegen.vector import Vector, type_name
from shohin.ir.dtypes import FLOAT32, INT32, UINT32
from shohin.specs import DType

_BITS = np.dtype(np.uint16)


def from_float16(bits: Vector) -> Vector:
    code = bits.code
    if code.target.converts_float16:
        half = "half" if bits.lanes == 1 else f"<{bits.lanes} x half>"
        halves = code.name(f"bitcast {bits} to {half}")
        text = f"fpext {half} {halves} to {type_name(FLOAT32, bits.lanes)}"
        return code.value(text, FLOAT32, bits.lanes)
    words = bits.convert(INT32)
    size = (words & 0x7FFF) << 13
    finite = (size.bitcast(FLOAT32) * 2.0**112).bitcast(INT32)
    unsigned = (size < 0x7C00 << 13).select(finite, size | 0x7F800000)
    return (unsigned | words >> 15 << 31).bitcast(FLOAT32)


def to_float16(x: Vector) -> Vector:
    """The nearest, with halves to even, on a target that `converts_float16`."""
    half = "half" if x.lanes == 1 else f"<{x.lanes} x half>"
    halves = x.code.name(f"fptrunc {x} to {half}")
    return x.code.value(f"bitcast {half} {halves} to {type_name(_BITS, x.lanes)}", _BITS, x.lanes)


def widened(x: Vector, stored: DType, dtype: DType) -> Vector:
    """Weights of the type that they are `stored` in, as `dtype`."""
    if stored.name == "bfloat16":
        return (x.convert(UINT32) << 16).bitcast(FLOAT32)
    return from_float16(x) if stored == np.float16 else x.convert(dtype)


def to_bfloat16(x: Vector) -> Vector:
    """The nearest, with halves to even, on a target that has bfloat16. x86 flushes subnormals."""
    code, lanes = x.code, x.code.target.lanes(FLOAT32)
    kind, parts = f"<{lanes} x bfloat>", []
    for piece in pieces(x, lanes):
        text = f"fptrunc {piece} to {kind}"
        if code.target.is_x86:  # LLVM aborts if it can fold that to a constant.
            name = f"llvm.x86.avx512bf16.cvtneps2bf16.{lanes * 32}"
            code.declare(f"declare {kind} @{name}({piece.type})")
            text = f"call {kind} @{name}({piece})"
        rounded = code.name(text)
        parts.append(code.value(f"bitcast {kind} {rounded} to <{lanes} x i16>", _BITS, lanes))
    return joined(parts, x.lanes)


def _call_on_bfloat16(name: str, total: Vector, a: Vector, b: Vector) -> Vector:
    code, kind = total.code, f"<{2 * total.lanes} x bfloat>"
    left, right = (code.name(f"bitcast {each} to {kind}") for each in (a, b))
    code.declare(f"declare {total.type} @llvm.{name}({total.type}, {kind}, {kind})")
    text = f"call {total.type} @llvm.{name}({total}, {kind} {left}, {kind} {right})"
    return code.value(text, total.dtype, total.lanes)


def add_bfloat16_products(total: Vector, a: Vector, b: Vector) -> Vector:
    """total + the two products in each lane."""
    if total.code.target.is_x86:
        return _call_on_bfloat16(f"x86.avx512bf16.dpbf16ps.{total.lanes * 32}", total, a, b)
    return _call_on_bfloat16("aarch64.neon.bfdot.v4f32.v8bf16", total, a, b)


def add_matrix_products(total: Vector, rows: Vector, columns: Vector) -> Vector:
    """A 2 x 2 total + two rows times two columns, each of eight bytes: int8 or bfloat16."""
    if total.is_float:
        return _call_on_bfloat16("aarch64.neon.bfmmla", total, rows, columns)
    operands = [total, rows.bitcast(np.int8), columns.bitcast(np.int8)]
    return total.code.call("llvm.aarch64.neon.smmla.v4i32.v16i8", operands, INT32, 4)
