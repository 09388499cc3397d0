"""Kernels for attention, which never hold more than a block of the scores."""
