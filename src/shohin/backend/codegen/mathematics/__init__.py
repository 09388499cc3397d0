"""Elementary functions on vectors of float32 and float64, with no call to a library.

They take any number of lanes and need neither fused multiply-add nor a rounding instruction. Each
is within about four units in the last place, subnormals included, and treats NaN, the infinities
and signed zeros as C does. `sin`, `cos`, `remainder` and the integer `power` write branches.
"""

from shohin.backend.codegen.mathematics.exponential import erf, exp, expm1, sigmoid, tanh
from shohin.backend.codegen.mathematics.logarithm import log, log1p
from shohin.backend.codegen.mathematics.powers import power, remainder
from shohin.backend.codegen.mathematics.trigonometric import atan, cos, sin

__all__ = [
    "atan",
    "cos",
    "erf",
    "exp",
    "expm1",
    "log",
    "log1p",
    "power",
    "remainder",
    "sigmoid",
    "sin",
    "tanh",
]
