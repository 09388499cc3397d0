"""Kernels for matrices that stay compressed."""
