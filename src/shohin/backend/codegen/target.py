"""The processors that code is generated for, as kernel generators see them."""

from __future__ import annotations

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shohin.errors import InputError, UnsupportedError
from shohin.specs import DType, dtype_named


@dataclass(frozen=True)
class Target:
    architecture: str  # "x86_64" or "aarch64".
    cpu: str
    features: frozenset[str]
    vector_bytes: int
    registers: int
    level2_bytes: int = 512 * 1024  # One core's share.

    @property
    def triple(self) -> str:
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def is_x86(self) -> bool:
        return self.architecture == "x86_64"

    @property
    def has_fused_multiply_add(self) -> bool:
        return not self.is_x86 or "fma" in self.features

    @property
    def has_rounding(self) -> bool:
        return not self.is_x86 or "sse4.1" in self.features

    @property
    def has_vnni(self) -> bool:
        return not self.features.isdisjoint({"avxvnni", "avx512vnni"})

    @property
    def byte_products(self) -> DType | None:
        """The bytes that one instruction multiplies by int8 and sums in fours, if there is one."""
        if self.has_vnni:
            return dtype_named("uint8")
        return dtype_named("int8") if "dotprod" in self.features else None

    def products_per_lane(self, dtype: DType) -> int:
        """How many adjacent products one instruction sums into each lane."""
        if dtype.itemsize == 1:
            return 4
        return 2 if self.is_x86 and dtype == "int16" else 1

    def multiplies_and_adds(self, dtype: DType) -> bool:
        """Whether one instruction does both."""
        return self.has_vnni if self.is_x86 and dtype.itemsize < 4 else self.has_fused_multiply_add

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a multiply-add can take one factor from a lane, and so needs no broadcast."""
        return not self.is_x86

    @property
    def tiles(self) -> tuple[tuple[int, int], ...]:
        """Register tiles for contractions, as (most rows, vectors in a row), the best first."""
        if self.multiplies_by_lane:
            return ((5, 4), (6, 3), (8, 2), (8, 1))
        if self.registers >= 32:
            return ((6, 4), (8, 3), (8, 2), (8, 1))
        return ((6, 2), (4, 3), (8, 1))

    def lanes(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.itemsize


_AVX2 = frozenset({"sse2", "ssse3", "sse4.1", "sse4.2", "avx", "avx2", "fma", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

TARGETS = {
    "portable": Target("x86_64", "x86-64", frozenset({"sse2"}), 16, 16),
    "avx2": Target("x86_64", "x86-64-v3", _AVX2, 32, 16),
    "avx512": Target("x86_64", "x86-64-v4", _AVX512, 64, 32, 1024 * 1024),
    "neon": Target("aarch64", "generic", frozenset({"neon"}), 16, 32, 256 * 1024),
}


def _level2_bytes(default: int) -> int:
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            if (folder / "level").read_text().strip() == "2":
                size = int((folder / "size").read_text().strip().removesuffix("K")) * 1024
                sharers = int((folder / "shared_cpu_map").read_text().replace(",", ""), 16)
                # Two threads of one core count as one sharer; a cluster of cores does not.
                return max(size // max(sharers.bit_count() // 2, 1), 128 * 1024)
        except (OSError, ValueError):
            break
    return default


def host_target() -> Target:
    """This processor, or the lesser instruction set that SHOHIN_TARGET names."""
    return _host_target(os.environ.get("SHOHIN_TARGET", ""))


@cache
def _host_target(wanted: str) -> Target:
    from llvmlite import binding

    architecture = platform.machine()
    if architecture not in ("x86_64", "aarch64") or platform.system() != "Linux":
        raise UnsupportedError(
            f"Shohin needs Linux on x86_64 or aarch64, not {platform.system()} on {architecture}"
        )
    try:
        features = frozenset(name for name, on in binding.get_host_cpu_features().items() if on)
    except RuntimeError:
        features = frozenset()
    features |= {"sse2" if architecture == "x86_64" else "neon"}
    usable = {
        name: target
        for name, target in TARGETS.items()
        if target.architecture == architecture and target.features <= features
    }
    if wanted:
        if wanted not in usable:
            raise InputError(f"SHOHIN_TARGET is {wanted!r}; this processor has {', '.join(usable)}")
        return usable[wanted]
    best = max(usable.values(), key=lambda target: target.vector_bytes)
    # Scalable vectors are never generated, and a hypervisor may list them without enabling them.
    features = frozenset(name for name in features if not name.startswith(("sve", "sme")))
    level2 = _level2_bytes(best.level2_bytes)
    return Target(architecture, best.cpu, features, best.vector_bytes, best.registers, level2)
