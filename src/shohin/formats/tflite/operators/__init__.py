"""The operators, by family. Importing a module registers its functions."""

from shohin.formats.tflite.operators import (
    arithmetic,
    blocks,
    control,
    detection,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    spectra,
)
from shohin.formats.tflite.operators.spectra import COMPLEX_OPERATORS

__all__ = [
    "COMPLEX_OPERATORS",
    "arithmetic",
    "blocks",
    "control",
    "detection",
    "indexing",
    "layers",
    "movement",
    "recurrent",
    "reductions",
    "spectra",
]
