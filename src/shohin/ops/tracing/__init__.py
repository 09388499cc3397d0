"""Turns a function that is written in NumPy into graph values, by calling it on stand-ins.

`array` is the stand-in, which NumPy's protocols hand every call. `ufuncs`, `reductions` and
`functions` say what each call means, and `indexing` what square brackets do.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shohin.errors import InputError, UnsupportedError
from shohin.ir.core import Value, origin
from shohin.ops.tracing import functions, reductions, ufuncs  # noqa: F401 (They fill the table.)
from shohin.ops.tracing.array import Traced, settled, whole

_LIBRARIES = (Path(np.__file__).parent, Path(__file__).parents[2])


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, Mapping):
        return {name: _stand_in(each) for name, each in argument.items()}
    return Traced(settled(argument)) if isinstance(argument, Value) else argument


def _users_line(error: BaseException) -> str:
    """Where the caller's own code was when this was raised."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        and "site-packages" not in Path(frame.filename).parts
    ] or traceback.extract_tb(error.__traceback__)[1:2]
    if not frames:
        return ""
    line = f" (`{frames[-1].line}`)" if frames[-1].line else ""
    return f", at {frames[-1].filename}, line {frames[-1].lineno}{line}"


def trace(function: Callable[..., Any], *arguments: Any) -> Value:
    """What `function` returns for these values, or dicts of them. Errors name the user's line."""
    name = f"the loss {getattr(function, '__name__', type(function).__name__)}"
    try:
        with origin("loss"):
            result = function(*map(_stand_in, arguments))
            if isinstance(result, Traced):
                return whole(result, "returning")
    except UnsupportedError as error:
        raise UnsupportedError(f"{name}{_users_line(error)}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{name}{_users_line(error)}: {cause}") from error
    found = type(result).__name__
    raise InputError(f"{name} must return a number that it computes from the outputs, not {found}")
