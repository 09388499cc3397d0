"""The options of custom operators, which most keep in a FlexBuffer map of scalars."""

from __future__ import annotations

from typing import Any

from flatbuffers import flexbuffers

from shohin.errors import UnsupportedError
from shohin.formats.tflite.schema import decoding
from shohin.ir.shapes import require


def _scalars(packed: bytes) -> dict[str, float]:
    root = flexbuffers.GetRoot(packed)
    require(root.IsMap and len(root.AsMap) <= len(packed), "its options are not a FlexBuffer map")
    entries = {key.AsKey: root.AsMap[n] for n, key in enumerate(root.AsMap.Keys)}
    require(
        all(each.IsNumeric or each.IsBool for each in entries.values()), "an option is not a number"
    )
    return {name: entry.Value for name, entry in entries.items()}


def flexible_options(packed: bytes, **defaults: Any) -> dict[str, Any]:
    """Read the options that `defaults` names, as its types. Any other option is refused."""
    with decoding("the table of options"):
        found = _scalars(packed) if packed else {}
        if unknown := sorted(found.keys() - defaults.keys()):
            raise UnsupportedError(f"the options {unknown} are not supported")
        return {name: type(value)(found.get(name, value)) for name, value in defaults.items()}
