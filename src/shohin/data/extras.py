"""Libraries that only some jobs need, and that may not be installed."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from shohin.errors import UnsupportedError


def extra(module: str, job: str) -> Any:
    try:
        return import_module(module)
    except (ImportError, OSError) as error:  # OSError: the C library behind it is missing.
        raise UnsupportedError(
            f"reading {job} needs {module} ({error}): pip install 'shohin[{job}]'"
        ) from None
