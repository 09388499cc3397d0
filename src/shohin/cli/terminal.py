"""Figures and tables as the commands print them."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from shohin.errors import InputError


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    click.echo(printable(text))


def say_json(record: Any) -> None:
    click.echo(json.dumps(_finite(record)))


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def mebibytes(size: float) -> str:
    return f"{size / (1 << 20):.1f} MiB"


def loss_text(loss: float) -> str:
    """A regression's loss may be of any size."""
    return f"{loss:.4f}" if not loss or 1e-3 <= abs(loss) < 1e4 else f"{loss:.3e}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms"


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has "<" or ">" for each column."""
    widths = [max(len(row[column]) for row in rows) for column in range(len(alignment))]
    lines = (
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignment, widths, strict=True)
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


def check_writable(path: Path | None) -> None:
    """Find out before the work, not after it."""
    if path is None:
        return
    import tempfile

    folder = path.absolute().parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if os.path.exists(path) and not os.path.isfile(path) and os.access(path, os.W_OK):
        return  # A pipe, a device or a folder, whose parent does not matter.
    try:
        tempfile.TemporaryFile(dir=folder).close()  # Permissions alone do not tell, least for root.
    except OSError as error:
        raise InputError(f"cannot write {path} in {folder}: {error.strerror}") from None
