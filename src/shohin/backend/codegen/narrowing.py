"""Vectors of bytes: rounding floats to them, and looking them up in tables.

Both are quickest on four registers of floats at once, which make one register of bytes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shohin.backend.codegen.vector import Vector
from shohin.ir.dtypes import INT16, INT32
from shohin.specs import DType

_UINT8 = np.dtype(np.uint8)
_X86_FAMILIES = {16: ("sse2", ".128"), 32: ("avx2", ""), 64: ("avx512", ".512")}


def pieces(x: Vector, lanes: int) -> list[Vector]:
    """x as vectors of so many lanes. The last one's spare lanes hold anything."""
    if x.lanes == lanes:
        return [x]
    if x.lanes == 1:
        return [x.broadcast(lanes)]
    starts = range(0, x.lanes, lanes)
    return [x.shuffle([(start + lane) % x.lanes for lane in range(lanes)]) for start in starts]


def joined(parts: Sequence[Vector], lanes: int) -> Vector:
    """The first `lanes` of equally long vectors, one after another."""
    parts = list(parts)
    while len(parts) > 1:
        parts += parts[-1:] * (len(parts) % 2)
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return parts[0].first(lanes)


def register_lanes(x: Vector) -> int:
    """The lanes of the smallest register that holds x, or else of the largest."""
    size = max(1 << (x.lanes * x.dtype.itemsize - 1).bit_length(), 16)
    return min(size, x.code.target.vector_bytes) // x.dtype.itemsize


def _nearest(x: Vector) -> Vector:
    """One register of float32 as int32, with halves to even."""
    code, operands = x.code, [x]
    name = {4: "x86.sse2.cvtps2dq", 8: "x86.avx.cvt.ps2dq.256"}.get(x.lanes)
    if not code.target.is_x86:
        name = "aarch64.neon.fcvtns.v4i32.v4f32"
    elif name is None:
        name = "x86.avx512.mask.cvtps2dq.512"
        operands += [code.literal(0, INT32, 16), code.literal(-1, INT16), code.literal(4, INT32)]
    return code.call(f"llvm.{name}", operands, INT32, x.lanes)


def _packed(parts: list[Vector], dtype: DType) -> list[Vector]:
    """Pairs of registers, saturated to half their size. x86 pairs them 16 bytes at a time."""
    code, lanes = parts[0].code, parts[0].lanes * 2
    pairs = zip(parts[::2], [*parts[1::2], parts[-1]], strict=False)
    if code.target.is_x86:
        family, suffix = _X86_FAMILIES[lanes * dtype.itemsize]
        kind = {"int16": "ssdw", "int8": "sswb", "uint8": "uswb"}[dtype.name]
        return [code.call(f"llvm.x86.{family}.pack{kind}{suffix}", p, dtype, lanes) for p in pairs]
    name = f"llvm.aarch64.neon.sqxt{'un' if dtype.kind == 'u' else 'n'}"
    name += f".v{lanes // 2}i{dtype.itemsize * 8}"
    return [joined([code.call(name, [x], dtype, lanes // 2) for x in p], lanes) for p in pairs]


def nearest_bytes(steps: Vector, zero: Vector, dtype: DType) -> Vector:
    """round(steps) + zero, saturated. The steps must be well inside int32's range."""
    lanes = register_lanes(steps)
    whole = [_nearest(each) for each in pieces(steps, lanes)]
    if zero.literal is None:
        whole = [a + _nearest(b) for a, b in zip(whole, pieces(zero, lanes), strict=True)]
    words = _packed(whole, INT16)
    if zero.literal:
        words = [each.intrinsic("sadd.sat", zero.literal) for each in words]
    order = [4 * block + part for part in range(4) for block in range(lanes // 4)]
    raw = [each.bitcast(INT32).shuffle(order).bitcast(dtype) for each in _packed(words, dtype)]
    return joined(raw, steps.lanes)


def _zipped(a: Vector, b: Vector, dtype: DType) -> list[Vector]:
    """The low and the high halves of each 16 bytes of a and b, element by element."""
    a, b = a.bitcast(dtype), b.bitcast(dtype)
    half = 8 // dtype.itemsize
    picks = [lane for lane in range(a.lanes) if lane % (2 * half) < half]
    return [
        a.shuffle([lane + shift + side for lane in picks for side in (0, a.lanes)], b)
        for shift in (0, half)
    ]


def interleaved_words(rows: Sequence[Vector], dtype: DType) -> Vector:
    """Rows of bytes as int32 that each hold a lane of all: four as they are, or two as int16.

    The last row stands in for missing ones. The result is padded to whole registers.
    """
    count, lanes = 4 // dtype.itemsize, rows[0].lanes
    if count == 2:
        rows = [row.convert(INT16) for row in rows]
    size = register_lanes(rows[0])
    blocks = size * dtype.itemsize // 16
    # Zipping stays within 16 bytes, so first deal each block the lanes that it must end with.
    order = [part * blocks + block for block in range(blocks) for part in range(count)]
    unit = INT32 if count == 4 else np.dtype(np.int64)
    words = []
    for parts in zip(*(pieces(row, size) for row in rows), strict=True):
        dealt = [each.bitcast(unit).shuffle(order) for each in parts]
        dealt += dealt[-1:] * (count - len(dealt))
        if count == 4:
            upper, lower = (_zipped(dealt[n], dealt[n + 1], _UINT8) for n in (0, 2))
            pairs = list(zip(upper, lower, strict=True))
        else:
            pairs = [(dealt[0], dealt[1])]
        words += [each.bitcast(INT32) for pair in pairs for each in _zipped(*pair, INT16)]
    return joined(words, min(-(-lanes // words[0].lanes), len(words)) * words[0].lanes)


def look_up(x: Vector, table: bytes) -> Vector:
    """The table's uint8 entry at each byte's bits. `Target.lookup_cost` must be finite."""
    x, target = x.convert(_UINT8), x.code.target
    if target.lookup_cost == 1:
        lanes, method = 64, _permuted
    else:
        lanes, method = register_lanes(x), _shuffled if target.is_x86 else _from_registers
    return joined([method(each, list(table)) for each in pieces(x, lanes)], x.lanes)


def _permuted(x: Vector, table: list[int]) -> Vector:
    rows = [x.code.literals(table[start : start + 64], _UINT8) for start in range(0, 256, 64)]
    low, high = (
        x.code.call("llvm.x86.avx512.vpermi2var.qi.512", [first, x, second], _UINT8, 64)
        for first, second in (rows[:2], rows[2:])
    )
    return (x.convert(np.int8) < 0).select(high, low)


def _shuffled(x: Vector, table: list[int]) -> Vector:
    """pshufb gives zero for a negative index, so as the index falls by 16, rows drop out.

    Each row holds its difference from the one before, and those that stay in add up to the entry.
    """
    name = {16: "ssse3.pshuf.b.128", 32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[x.lanes]
    signed, result = x.convert(np.int8), x.like(0)
    for half, index in zip(np.reshape(table, (2, 8, 16)), (signed, signed ^ -128), strict=True):
        for row in np.diff(half, axis=0, prepend=0):
            entries = x.code.literals(row.tolist() * (x.lanes // 16), _UINT8)
            result += x.code.call(f"llvm.x86.{name}", [entries, index], _UINT8, x.lanes)
            index = index.intrinsic("ssub.sat", 16)
    return result


def _from_registers(x: Vector, table: list[int]) -> Vector:
    """tbx leaves alone the lanes whose index is beyond its four registers."""
    result = x.like(0)
    for start in range(0, 256, 64):
        rows = [x.code.literals(table[at : at + 16], _UINT8) for at in range(start, start + 64, 16)]
        operands = [result, *rows, x - start]
        result = x.code.call("llvm.aarch64.neon.tbx4.v16i8", operands, _UINT8, 16)
    return result
