"""The operators, by family. Importing this package registers them."""

from shohin.formats.openvino.operators import (  # noqa: F401  (Importing them registers them.)
    arithmetic,
    bags,
    colours,
    control,
    decoding,
    detection,
    indexing,
    interpolation,
    normalization,
    numerical,
    patches,
    products,
    randomness,
    recurrent,
    reductions,
    regions,
    searching,
    shapes,
    spectra,
    windows,
)
from shohin.formats.openvino.operators.state import initial_state

__all__ = ["initial_state"]
