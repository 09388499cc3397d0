"""What products on compressed weights need from an instruction set.

Everything here takes and gives vectors of 32-bit words, whatever a word holds.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shohin.backend.codegen.halves import to_bfloat16
from shohin.backend.codegen.instructions import INT32, add_products, interleave
from shohin.backend.codegen.target import Target
from shohin.backend.codegen.vector import Vector

_BYTE, _SHORT = np.dtype(np.int8), np.dtype(np.int16)
_X86_WIDTHS = {128: ("ssse3", "ssse3", ".128"), 256: ("avx2", "avx2", "")}
_X86_WIDTHS[512] = ("avx512bw", "avx512", ".512")


def _x86_name(words: Vector, short: str, long: str) -> str | None:
    """The intrinsic for vectors this wide, if the target has it. AVX-512 spells some its way."""
    feature, family, suffix = _X86_WIDTHS.get(words.lanes * 32, ("none", "", ""))
    if feature not in words.code.target.features:
        return None
    return f"llvm.x86.{family}.{long if family == 'avx512' else short}{suffix}"


def bfloat16_pairs(first: Vector, second: Vector) -> Vector:
    """Words of two floats each, as bfloat16."""
    code, lanes = first.code, first.lanes
    if not code.target.is_x86:
        return interleave([to_bfloat16(first), to_bfloat16(second)]).bitcast(INT32)
    kind, name = f"<{2 * lanes} x bfloat>", f"llvm.x86.avx512bf16.cvtne2ps2bf16.{lanes * 32}"
    code.declare(f"declare {kind} @{name}({first.type}, {first.type})")
    both = code.name(f"call {kind} @{name}({second}, {first})")
    halves = code.value(f"bitcast {kind} {both} to <{2 * lanes} x i16>", _SHORT, 2 * lanes)
    return halves.shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)]).bitcast(INT32)


def look_up(table: Sequence[int], codes: Vector) -> Vector:
    """Each byte of `codes`, which is below 16, replaced by its entry."""
    code, indices = codes.code, codes.bitcast(_BYTE)
    name = _x86_name(codes, "pshuf.b", "pshuf.b")
    if not code.target.is_x86 and indices.lanes == 16:
        name = "llvm.aarch64.neon.tbl1.v16i8"
    if name:
        entries = code.literals([*table] * (indices.lanes // 16), _BYTE)
        return code.call(name, [entries, indices], _BYTE, indices.lanes).bitcast(INT32)
    found = indices.like(table[0])
    for number, entry in enumerate(table[1:], 1):
        found = indices.equals(number).select(entry, found)
    return found.bitcast(INT32)


def takes_unsigned_bytes(target: Target) -> bool:
    """Whether `ByteSum` takes weights of eight bits as unsigned. Narrower ones always are."""
    return target.has_vnni


class ByteSum:
    """An exact sum of weights of `bits` times activations within +-127, four to a word.

    Without a dot product, as many as cannot overflow are first summed in 16 bits.
    """

    def __init__(self, initial: Vector, bits: int) -> None:
        code, self._bits = initial.code, bits
        self._total = code.mutable(initial)
        products = 2 if code.target.is_x86 else 1  # That `add` puts in each 16 bits.
        self._zero = code.literal(0, _SHORT, initial.lanes * 4 // products)
        self._partial = code.mutable(self._zero)
        # How many times, of up to 8, `add` may be called before `carry` must be.
        fitting = 32767 // (products * 127 * min(2**bits - 1, 128))
        self.room = min(fitting, 8) if code.target.byte_products is None else 8

    def add(self, weights: Vector, activations: Vector) -> None:
        code, target = weights.code, weights.code.target
        w, a = weights.bitcast(_BYTE), activations.bitcast(_BYTE)
        if target.has_vnni:
            self._total.value = add_products(self._total.value, w.convert(np.uint8), a)
        elif target.byte_products is not None:  # In this order, Arm takes `a` from a lane.
            self._total.value = add_products(self._total.value, a, w)
        elif name := _x86_name(weights, "pmadd.ub.sw", "pmaddubs.w"):
            if self._bits == 8:  # It wants unsigned weights, so their signs change sides.
                sign = None if weights.lanes == 16 else _x86_name(weights, "psign.b", "")
                a = code.call(sign, [a, w], _BYTE, a.lanes) if sign else (w < 0).select(-a, a)
                w = (w < 0).select(-w, w)
            self._add_short(code.call(name, [w, a], _SHORT, a.lanes // 2))
        elif target.is_x86:
            w, a = weights.bitcast(_SHORT), activations.bitcast(_SHORT)
            self._add_short((w << 8 >> 8) * (a << 8 >> 8) + (w >> 8) * (a >> 8))
        else:
            self._add_short(w.convert(_SHORT) * a.convert(_SHORT))

    def _add_short(self, sums: Vector) -> None:
        self._partial.value = (
            sums if self._partial.value is self._zero else self._partial.value + sums
        )

    def carry(self) -> Vector:
        """Move the 16-bit sums into the total, and give that."""
        partial, total = self._partial.value, self._total.value
        if partial is not self._zero and total.code.target.is_x86:
            total = add_products(total, partial, partial.like(1))
        elif partial is not self._zero:
            halves = [partial.shuffle(range(start, start + 8)) for start in (0, 8)]
            call, neon = total.code.call, "llvm.aarch64.neon."
            pairs = [call(neon + "saddlp.v4i32.v8i16", [each], INT32, 4) for each in halves]
            total = total + call(neon + "addp.v4i32", pairs, INT32, 4)
        self._partial.value, self._total.value = self._zero, total
        return total
