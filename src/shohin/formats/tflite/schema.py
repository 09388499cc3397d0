"""The FlatBuffers schema: Circle's generated classes, which read TFLite files too."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import circle_schema.v0_10.circle
import flatbuffers
import ml_dtypes
import numpy as np

from shohin.errors import ModelError
from shohin.specs import DType

schema: Any = circle_schema.v0_10.circle
CIRCLE = b"CIR0"


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


OPERATOR_NAMES = _names(schema.BuiltinOperator.BuiltinOperator)
OPTIONS_NAMES = _names(schema.BuiltinOptions.BuiltinOptions)
LATER_OPTIONS_NAMES = _names(schema.BuiltinOptions2.BuiltinOptions2)
TYPE_NAMES = {
    **_names(schema.TensorType.TensorType),
    # Circle has none of these.
    **dict(enumerate(("INT2", "UINT4", "FLOAT8_E4M3FN", "FLOAT8_E5M2"), 19)),
}
DTYPES: dict[str, DType] = {
    **{
        name.upper(): np.dtype(getattr(ml_dtypes, name, name))
        for name in (
            *("bool", "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
            *("int2", "int4", "int8", "int16", "int32", "int64"),
            *("uint4", "uint8", "uint16", "uint32", "uint64"),
        )
    },
    # The graph has no complex type, so a uint64 holds both parts. Reshapes and the like keep it
    # whole.
    "COMPLEX64": np.dtype(np.uint64),
    # A handle is resolved while lowering, so its tensor is only a placeholder.
    "RESOURCE": np.dtype(np.int32),
}


@cache
def option_name(field: str) -> str:
    """The keyword that an operator's function takes for a field of its options table."""
    name = re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), field)
    return "activation" if name == "fused_activation_function" else name


@cache
def slot_count(table_name: str) -> int:
    """How many fields the schema gives a table, deprecated ones included."""
    builder = flatbuffers.Builder(0)
    getattr(schema, table_name).Start(builder)
    return len(builder.current_vtable)


def object_class(table_name: str) -> Any:
    """The generated class that holds a table's fields as attributes."""
    return getattr(getattr(schema, table_name), table_name + "T")


def slot_position(slot: int) -> int:
    return 4 + 2 * slot


def scalar(table: Any, slot: int, kind: str, default: float = 0) -> Any:
    """A field that the generated classes lack. `kind` is a name such as "Int8" or "Float32"."""
    flags = getattr(flatbuffers.number_types, kind + "Flags")
    return table.GetSlot(slot_position(slot), default, flags)


@contextmanager
def decoding(what: str) -> Iterator[None]:
    """Turn the Python errors that a bad offset causes into a ModelError.

    FlatBuffers checks none.
    """
    try:
        yield
    except (struct.error, LookupError, TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{what} is damaged or cut short") from error
