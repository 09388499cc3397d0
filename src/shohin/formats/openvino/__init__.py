"""OpenVINO IR, versions 10 and 11: an .xml of layers and edges, with a .bin of constants."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shohin.formats.files import ModelFile
    from shohin.formats.source import Source


_START = re.compile(r"\s*<(\?xml|!--|!DOCTYPE\s+(?!html)\w|net[\s>/])", re.IGNORECASE)


def recognises(contents: memoryview) -> bool:
    """Whether this starts as XML. No other format is XML, so the reader reports any other fault."""
    head = bytes(contents[:4096])
    return _START.match(head.decode(json.detect_encoding(head), "replace")) is not None


def read(file: ModelFile) -> Source:
    from shohin.formats.openvino.model import read_model

    return read_model(file)
