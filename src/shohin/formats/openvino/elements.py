"""Element types, and constants as the .bin stores them.

Narrow floats only store values. As on OpenVINO's own CPU device, they are computed in float32.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from shohin.errors import UnsupportedError
from shohin.ir.dtypes import BOOL, FLOAT32, compute_type
from shohin.ops.codebooks import NORMAL_FLOATS
from shohin.specs import Array, DType, Shape, dtype_named


@dataclass(frozen=True)
class ElementType:
    name: str  # As attributes spell it.
    precision: str  # As ports spell it.
    dtype: DType  # Of one element, once it is unpacked.
    bits: int

    @property
    def computed(self) -> DType:
        return compute_type(self.dtype)

    @property
    def is_trainable(self) -> bool:
        return self.name in ("f16", "bf16", "f32", "f64")

    @property
    def is_half(self) -> bool:
        return self.name in ("f16", "bf16")

    def whole(self) -> DType:
        """The NumPy type for a computed tensor.

        Only constants may have types narrower than a byte.
        """
        if self.bits < 8:
            raise UnsupportedError(f"only constants can have the type {self.name}")
        return self.dtype

    def bytes_for(self, shape: Shape) -> int:
        return -(-math.prod(shape) * self.bits // 8)


TYPES = [
    ElementType(name, precision, dtype_named(dtype), bits)
    for name, precision, dtype, bits in [
        ("f32", "FP32", "float32", 32),
        ("f64", "FP64", "float64", 64),
        ("f16", "FP16", "float16", 16),
        ("bf16", "BF16", "bfloat16", 16),
        ("f8e4m3", "F8E4M3", "float8_e4m3fn", 8),
        ("f8e5m2", "F8E5M2", "float8_e5m2", 8),
        ("f8e8m0", "F8E8M0", "float8_e8m0fnu", 8),
        ("boolean", "BOOL", "bool", 8),
        *((f"i{bits}", f"I{bits}", f"int{bits}", bits) for bits in (8, 16, 32, 64)),
        *((f"u{bits}", f"U{bits}", f"uint{bits}", bits) for bits in (8, 16, 32, 64)),
        ("f4e2m1", "F4E2M1", "float4_e2m1fn", 4),
        ("nf4", "NF4", "float32", 4),
        ("i4", "I4", "int8", 4),
        ("u4", "U4", "uint8", 4),
        ("u2", "U2", "uint8", 2),
        ("u1", "BIN", "uint8", 1),
    ]
]
BY_SPELLING = {name.lower(): each for each in TYPES for name in (each.name, each.precision)}


def element_type(spelling: str) -> ElementType:
    found = BY_SPELLING.get(spelling.strip().lower())
    if found is None:
        raise UnsupportedError(f"the element type {spelling!r} is not supported")
    return found


def _unpacked(raw: Array, type: ElementType) -> Array:
    """Unpack narrow elements. Single bits start at a byte's high end, others at its low end."""
    if type.bits == 1:
        return np.unpackbits(raw)
    shifts = np.arange(0, 8, type.bits, dtype=np.uint8)
    codes: Array = (raw[:, None] >> shifts).ravel() & (2**type.bits - 1)
    if type.name == "nf4":
        return np.array(NORMAL_FLOATS, FLOAT32).take(codes)
    return (codes ^ 8).view(np.int8) - 8 if type.name == "i4" else codes.view(type.dtype)


def decode(stored: memoryview, type: ElementType, shape: Shape) -> Array:
    """A constant in the type that it is computed in.

    It is a view of `stored` where the two agree.
    """
    raw = np.frombuffer(stored, np.uint8)
    if type.bits < 8:
        flat = _unpacked(raw, type)[: math.prod(shape)]
    else:
        flat = raw != 0 if type.dtype == BOOL else raw.view(type.dtype)
    return flat.astype(type.computed, copy=False).reshape(shape)
