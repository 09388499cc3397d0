"""Runs finished programs. It imports nothing of the compiler, so a cached start stays small."""
