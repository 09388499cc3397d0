"""Exports programs for C: an object, its header, a file of weights and an example."""

from shohin.deploy.collecting import read_weights

__all__ = ["read_weights"]
