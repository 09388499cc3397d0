"""NumPy's and SciPy's elementwise functions, on traced arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32
from shohin.ops import trigonometry
from shohin.ops.tracing.array import MEANINGS, Traced, by_rows, means, promoted, traced
from shohin.specs import DType


def _log_add(a: Value, b: Value) -> Value:
    peak = ops.stop_gradient(ops.maximum(a, b))
    peak = ops.where(ops.absolute(peak) < math.inf, peak, 0)
    return peak + ops.log(ops.exp(a - peak) + ops.exp(b - peak))


def _angle(y: Value, x: Value) -> Value:
    """arctan2. The longer side divides, so that neither value nor gradient meets a zero."""
    steep = ops.absolute(y) > ops.absolute(x)
    longer = ops.where(steep, y, x)
    turn = ops.atan(ops.where(steep, x, y) / ops.where(ops.equal(longer, 0), 1, longer))
    half_circle = ops.where(y < 0, ops.constant(-math.pi, y.dtype), math.pi)
    return ops.where(steep, half_circle / 2 - turn, ops.where(x < 0, turn + half_circle, turn))


def _truth(x: Value) -> Value:
    return ops.cast(x, BOOL)


_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "divide": Value.__truediv__,
    "reciprocal": lambda x: 1 / x,
    "sqrt": ops.sqrt,
    "cbrt": lambda x: ops.sign(x) * ops.power(ops.absolute(x), 1 / 3),
    "float_power": ops.power,
    "hypot": lambda a, b: ops.sqrt(a * a + b * b),
    "fabs": ops.absolute,
    "copysign": lambda a, b: ops.where(b < 0, -ops.absolute(a), ops.absolute(a)),
    "exp": ops.exp,
    "exp2": lambda x: ops.exp(x * math.log(2)),
    "expm1": ops.expm1,
    "log": ops.log,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "log1p": ops.log1p,
    "logaddexp": _log_add,
    "sin": ops.sin,
    "cos": ops.cos,
    "tan": trigonometry.tan,
    "arcsin": trigonometry.asin,
    "arccos": trigonometry.acos,
    "arctan": ops.atan,
    "arctan2": _angle,
    "sinh": trigonometry.sinh,
    "cosh": trigonometry.cosh,
    "tanh": ops.tanh,
    "arcsinh": trigonometry.asinh,
    "arccosh": trigonometry.acosh,
    "arctanh": trigonometry.atanh,
    **dict.fromkeys(("deg2rad", "radians"), lambda x: x * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x: x * (180 / math.pi)),
    "isnan": ops.is_nan,
    "isinf": lambda x: ops.equal(ops.absolute(x), math.inf),
    "isfinite": lambda x: ops.absolute(x) < math.inf,
    "erf": ops.erf,
    "expit": ops.sigmoid,
    "log_expit": lambda x: -ops.softplus(-x),
    "logit": lambda x: ops.log(x / (1 - x)),
    "xlogy": lambda x, y: x * ops.log(ops.where(ops.equal(x, 0), 1, y)),
}
_ON_ANY_TYPE: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a | b if a.dtype == BOOL else a + b,
    "subtract": Value.__sub__,
    "multiply": lambda a, b: a & b if a.dtype == BOOL else a * b,
    "negative": Value.__neg__,
    "positive": lambda x: x,
    "absolute": ops.absolute,
    "square": lambda x: x * x,
    "power": ops.power,
    "floor_divide": ops.floor_divide,
    "remainder": ops.modulo,
    "fmod": ops.remainder,
    "sign": ops.sign,
    "floor": ops.floor,
    "ceil": ops.ceil,
    "rint": ops.round_even,
    "trunc": ops.truncate,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "fmax": lambda a, b: ops.where(ops.is_nan(a) | (b > a), b, a),
    "fmin": lambda a, b: ops.where(ops.is_nan(a) | (b < a), b, a),
    "equal": ops.equal,
    "not_equal": ops.not_equal,
    "less": Value.__lt__,
    "less_equal": Value.__le__,
    "greater": Value.__gt__,
    "greater_equal": Value.__ge__,
    "invert": Value.__invert__,
    "bitwise_and": Value.__and__,
    "bitwise_or": Value.__or__,
    "bitwise_xor": Value.__xor__,
    "logical_not": lambda x: ~_truth(x),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: _truth(a) ^ _truth(b),
}


def _ufunc(build: Callable[..., Value], at_least: DType) -> Callable[..., Traced]:
    return lambda *operands: by_rows(build(*promoted(operands, at_least)), *operands)


for _table, _dtype in ((_ON_FLOATS, FLOAT32), (_ON_ANY_TYPE, BOOL)):
    MEANINGS.update({name: _ufunc(build, _dtype) for name, build in _table.items()})


@means("where")
def where(condition: Any, x: Any, y: Any) -> Traced:
    return by_rows(ops.where(_truth(traced(condition).value), *promoted([x, y])), condition, x, y)


@means("clip")
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    """As in PyTorch, an element that lies on a bound keeps its gradient."""
    for bound, beyond in ((a_min, np.less), (min, np.less), (a_max, np.greater), (max, np.greater)):
        if bound is not None:
            a = where(beyond(traced(a), bound), bound, a)
    return a


@means("round", "around")
def round_(a: Any, decimals: int = 0) -> Any:
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


@means("nan_to_num")
def nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    largest = float(np.finfo(np.float32).max)
    x = where(x == math.inf, largest if posinf is None else posinf, where(np.isnan(x), nan, x))
    return where(x == -math.inf, -largest if neginf is None else neginf, x)


@means("isclose")
def is_close(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8) -> Any:
    return (a == b) | (abs(a - b) <= atol + rtol * abs(b))


@means("isin")
def is_in(element: Any, test_elements: Any) -> Any:
    return np.any(traced(element)[..., None] == np.ravel(test_elements), -1)
