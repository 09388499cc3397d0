"""ONNX. Importing this package is cheap: the `onnx` library is loaded only to read a model."""

from __future__ import annotations

from shohin.errors import ModelError
from shohin.formats.files import ModelFile
from shohin.formats.onnx import wire
from shohin.formats.source import Source

_IR_VERSION = 1
_NUMBERS = (_IR_VERSION, 5)  # ModelProto's integer fields. All its others have a length.
_HIGHEST_FIELD = 31


def recognises(contents: memoryview) -> bool:
    """Whether this starts as a ModelProto does. A file cut short counts, so `read` can say so."""
    versioned = False
    try:
        for _, field in zip(range(16), wire.fields(contents), strict=False):
            if field.number > _HIGHEST_FIELD or (field.kind == wire.VARINT) != (
                field.number in _NUMBERS
            ):
                return False
            if field.number == _IR_VERSION:
                versioned = len(field.payload) == 1 and field.payload[0] > 0
    except ModelError:
        pass
    return versioned


def read(file: ModelFile) -> Source:
    from shohin.formats.onnx.document import Document
    from shohin.formats.onnx.model import OnnxModel

    return OnnxModel(Document.read(file))
