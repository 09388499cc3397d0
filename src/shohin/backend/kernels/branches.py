"""Kernels that have two methods, for a size that may be known only at each call."""

from __future__ import annotations

from collections.abc import Iterator

from shohin.backend.codegen.function import Function
from shohin.ir.extents import surely


def either(code: Function, size: int, limit: int) -> Iterator[bool]:
    """Yields whether `size <= limit`: once if that is settled, else in a branch for each answer."""
    if surely(size, limit) or surely(limit + 1, size):
        yield surely(size, limit)
        return
    with code.when(code.index(size) <= limit):
        yield True
    with code.when(code.index(size) > limit):
        yield False
