"""NNTrainer: an INI file of layers and training settings, with its weights in a .bin."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shohin.formats.files import ModelFile
    from shohin.formats.source import Source

_HEAD = 2**16
_BINARY = re.compile(r"[\0-\x08]")
_HEADING = re.compile(r"(^|\r)[^\S\r\n]*\[[^\]\r\n]{1,200}\][^\S\r\n]*([#;\r]|$)", re.MULTILINE)


def recognises(contents: memoryview) -> bool:
    """Whether this is text with a [section] heading, and with keys or NNTrainer's own heading."""
    # Headings are ASCII, so this need not know the encoding. UTF-16 and UTF-32 only add zeros.
    start = bytes(contents[:_HEAD])
    head = start.replace(b"\0", b"").decode("ascii", "ignore")
    likely = "=" in head or "[model]" in head.lower()
    return likely and not _BINARY.search(head[:256]) and _HEADING.search(head) is not None


def read(file: ModelFile, load: Callable[[ModelFile], Source]) -> Source:
    """`load` reads a backbone that is not an INI file."""
    from shohin.formats.nntrainer.source import read_model

    return read_model(file, load)
