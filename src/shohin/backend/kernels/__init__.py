"""Kernel generators, one module for each family. `contract` says what a kernel is."""
