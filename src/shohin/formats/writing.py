"""Putting an exported model, and the files that go with it, in place."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from shohin.formats.source import Source
from shohin.replacing import exporting_to


def write_model(source: Source, path: Path, metadata: Mapping[str, str]) -> None:
    with exporting_to(path) as open_file:
        source.destined_for(path).write(open_file, metadata)
