"""Sizes of memory, as people write them."""

from __future__ import annotations

import re

from shohin.errors import InputError

MEBIBYTE = 1 << 20


def parse_size(size: str | int) -> int:
    """Bytes, from a number of them or text such as "128MiB", "0.5 GB" or "200M" (which is MiB)."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib|b|i)?|b)?\s*", str(size).lower())
    if found is None or isinstance(size, bool) or float(found[1]) == 0:
        raise InputError(f'memory must be a size such as "128MiB" or "1.5GB", not {size!r}')
    base = 1000 if found[3] == "b" else 1024
    return int(float(found[1]) * base ** " kmgt".index(found[2] or " "))


def format_size(size: float) -> str:
    if 0 < size < MEBIBYTE:
        return f"{size / 1024:.1f} KiB" if size >= 1024 else f"{size:.0f} bytes"
    return f"{size / MEBIBYTE:,.1f} MiB"
