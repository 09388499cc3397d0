"""The operators of ONNX's default domain, by family. `registry` says how one is written."""

from shohin.formats.onnx.operators import (
    activations,
    arithmetic,
    layers,
    reductions,
    shapes,
    windows,
)

__all__ = ["activations", "arithmetic", "layers", "reductions", "shapes", "windows"]
