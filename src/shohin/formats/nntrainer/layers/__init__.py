"""The layer types. Importing a module registers its functions."""

from shohin.formats.nntrainer.layers import dense, normalization, plain, recurrent, windows

__all__ = ["dense", "normalization", "plain", "recurrent", "windows"]
