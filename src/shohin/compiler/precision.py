"""The precisions that a caller may ask for."""

from __future__ import annotations

import logging

from shohin.backend.codegen.target import host_target
from shohin.errors import InputError

PRECISIONS = ("float32", "bfloat16")


def checked_precision(precision: str) -> str:
    """Refuse an unknown one, and say so if this processor will not use it."""
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(f"precision is {precision!r}; expected 'float32' or 'bfloat16'")
    if precision == "bfloat16" and not host_target().has_bfloat16:
        logging.getLogger("shohin").warning(
            "this processor has no bfloat16 instructions, so products use float32"
        )
    return precision
