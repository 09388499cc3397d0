"""OpenVINO IR, versions 10 and 11: an .xml of layers and edges, with a .bin of constants."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shohin.formats.source import ModelFile, Source

_PROLOGUE = re.compile(r"<\?.*?\?>|<!--.*?-->", re.DOTALL)
_ROOT = re.compile(r"\s*<(!DOCTYPE\s+)?net[\s>\[/]", re.IGNORECASE)


def recognises(contents: memoryview) -> bool:
    """Whether this starts as an XML document whose root is <net>."""
    head = bytes(contents[:4096])
    encoding = "utf-16" if head[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return _ROOT.match(_PROLOGUE.sub("", head.decode(encoding, "replace"))) is not None


def read(file: ModelFile) -> Source:
    from shohin.formats.openvino.model import read_model

    return read_model(file)
