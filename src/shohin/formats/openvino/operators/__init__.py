"""The operators, by family. Importing this package registers them."""

from shohin.formats.openvino.operators import (
    arithmetic,
    control,
    detection,
    indexing,
    interpolation,
    normalization,
    products,
    recurrent,
    reductions,
    shapes,
    windows,
)
from shohin.formats.openvino.operators.state import initial_state

__all__ = [
    "arithmetic",
    "control",
    "detection",
    "indexing",
    "initial_state",
    "interpolation",
    "normalization",
    "products",
    "recurrent",
    "reductions",
    "shapes",
    "windows",
]
