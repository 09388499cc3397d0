"""Figures and tables as the commands print them."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import click


def printable(text: str) -> str:
    """Names come from files, and must not be able to steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """A newline in a name must not start a line that looks like one of ours."""
    return printable(text).replace("\n", "\\n")


def say(line: str = "") -> None:
    click.echo(one_line(line))


def say_lines(text: str) -> None:
    """For text of several lines, whose names have been through `one_line` or `table`."""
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


def loss_text(loss: float) -> str:
    """A regression's loss may be of any size."""
    return f"{loss:.4f}" if not loss or 1e-3 <= abs(loss) < 1e4 else f"{loss:.3e}"


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms"


def table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """`alignment` has "<" or ">" for each column."""
    rows = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(len(row[column]) for row in rows) for column in range(len(alignment))]
    lines = (
        "  ".join(
            f"{cell:{side}{width}}"
            for cell, side, width in zip(row, alignment, widths, strict=True)
        )
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
