"""Writes an export's four files."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from shohin.deploy.layout import Layout
from shohin.deploy.sources import example_source, header_source
from shohin.deploy.symbols import object_file
from shohin.errors import InputError
from shohin.replacing import Replacement


def check_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise InputError(f"the name is {name!r}; expected a letter, then letters, digits or _")
    if name == "example":
        raise InputError("the name 'example' is taken: example.c would compile to example.o")


def write_export(layout: Layout, folder: Path, name: str) -> list[Path]:
    """No file of an earlier export is replaced until all the new ones are complete."""
    check_name(name)
    contents: dict[Path, Iterable[bytes | memoryview]] = {
        folder / f"{name}.o": [object_file(layout, name)],
        folder / f"{name}.h": [header_source(layout, name).encode()],
        folder / f"{name}.weights": layout.weights(),
        folder / "example.c": [example_source(name).encode()],
    }
    folder.mkdir(parents=True, exist_ok=True)
    with Replacement() as files:
        for path, pieces in contents.items():
            files.open(path).writelines(pieces)
    return list(contents)
