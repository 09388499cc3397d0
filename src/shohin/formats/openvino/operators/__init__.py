"""The operators, by family. Importing this package registers them."""

from shohin.formats.openvino.operators import (
    arithmetic,
    control,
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
