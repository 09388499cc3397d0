"""The primitives, each with its type rule, NumPy meaning and gradient. `core` has the values."""
