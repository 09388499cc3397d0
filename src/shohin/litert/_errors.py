"""LiteRT raises ValueError and RuntimeError. These are Shohin's errors too."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from shohin.errors import InputError, ModelError, UnsupportedError


class BadValue(InputError, ValueError):
    """An argument is not what the model takes."""


class BadModel(ModelError, ValueError):
    """The file is missing or malformed."""


class CannotRun(InputError, RuntimeError):
    """The interpreter is not ready, or the model cannot run on these inputs."""


class Unsupported(UnsupportedError, RuntimeError, ValueError):
    """The model or an option needs something that Shohin lacks."""


@contextmanager
def as_litert_raises() -> Iterator[None]:
    kinds = {InputError: CannotRun, ModelError: BadModel, UnsupportedError: Unsupported}
    try:
        yield
    except (InputError, ModelError, UnsupportedError) as error:
        for ours, theirs in kinds.items():
            if isinstance(error, ours) and not isinstance(error, ValueError | RuntimeError):
                raise theirs(*error.args) from None
        raise
