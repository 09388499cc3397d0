"""The elementwise map, and the scalar functions that it applies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.ir.core import (
    Node,
    Operand,
    Pointwise,
    Primitive,
    TensorType,
    Value,
    apply,
    constant,
    without_repeats,
)
from shohin.ir.dtypes import BOOL, INT32, compute_type, is_float, is_integer, is_narrow
from shohin.ir.movement import with_rank
from shohin.ir.shapes import ShapeError, broadcast_shape, require
from shohin.specs import Array, DType, Shape

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


@dataclass(frozen=True)
class ScalarFunction:
    """`kinds` are NumPy's letters for the types it takes.

    `derivatives` has one rule for each operand, called with the cotangent, the result and the
    operands. A missing rule means a gradient of zero.
    """

    kinds: str
    meaning: Callable[..., Any]
    derivatives: Sequence[Callable[..., Value] | None] = ()
    compares: bool = False


def _divide(a: Array, b: Array) -> Any:
    """Integers round towards zero, and give zero when divided by zero."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _power(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return np.power(a, b)
    reciprocal = np.where(np.abs(a) == 1, np.where(b % 2 == 0, a * a, a), 0)
    return np.where(b < 0, reciprocal, np.power(a, np.maximum(b, 0)))


def _shared(g: Value, wins: Value, a: Value, b: Value) -> Value:
    """A tie shares the gradient, as in PyTorch."""
    return where(wins, g, where(elementwise("equal", a, b), g * 0.5, 0))


def _unless_zero(x: Value, gradient: Value) -> Value:
    """Zero where x is, though the slope there be infinite or NaN.

    So the branch that `where` did not choose cannot spoil the gradient.
    """
    return where(elementwise("equal", x, 0), 0, gradient)


def _of_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    steep = elementwise("equal", a, 0) & (b < 1)
    return where(steep, 0, _unless_zero(g * b, g * b * power(a, b - 1)))


def _of(function: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(function, *operands)


exp, log, sqrt, sin, cos, sign = map(_of, ("exp", "log", "sqrt", "sin", "cos", "sign"))

FUNCTIONS: dict[str, ScalarFunction] = {
    "negate": ScalarFunction("fiu", np.negative, [lambda g, y, x: -g]),
    "abs": ScalarFunction("fiu", np.abs, [lambda g, y, x: g * sign(x)]),
    "sign": ScalarFunction("fiu", np.sign),
    "floor": ScalarFunction("f", np.floor),
    "ceil": ScalarFunction("f", np.ceil),
    "round": ScalarFunction("f", np.rint),
    "truncate": ScalarFunction("f", np.trunc),
    # A distance of zero has no gradient, as with PyTorch's norms.
    "sqrt": ScalarFunction("f", np.sqrt, [lambda g, y, x: where(y > 0, g * 0.5 / y, 0)]),
    "exp": ScalarFunction("f", np.exp, [lambda g, y, x: _unless_zero(g, g * y)]),
    "expm1": ScalarFunction("f", np.expm1, [lambda g, y, x: _unless_zero(g, g * (y + 1))]),
    "log": ScalarFunction("f", np.log, [lambda g, y, x: _unless_zero(g, g / x)]),
    "log1p": ScalarFunction("f", np.log1p, [lambda g, y, x: _unless_zero(g, g / (x + 1))]),
    "tanh": ScalarFunction("f", np.tanh, [lambda g, y, x: g * (1 - y * y)]),
    "sigmoid": ScalarFunction(
        "f", lambda x: np.exp(-np.logaddexp(0, -x)), [lambda g, y, x: g * y * (1 - y)]
    ),
    "erf": ScalarFunction(
        "f",
        np.vectorize(math.erf, otypes=[np.float64]),
        [lambda g, y, x: g * exp(-(x * x)) * (2 / math.sqrt(math.pi))],
    ),
    "sin": ScalarFunction("f", np.sin, [lambda g, y, x: g * cos(x)]),
    "cos": ScalarFunction("f", np.cos, [lambda g, y, x: -(g * sin(x))]),
    "atan": ScalarFunction("f", np.arctan, [lambda g, y, x: g / (x * x + 1)]),
    "not": ScalarFunction("biu", np.invert),
    "stop_gradient": ScalarFunction("fbiu", lambda x: x),
    "add": ScalarFunction("fiu", np.add, [lambda g, y, a, b: g, lambda g, y, a, b: g]),
    "subtract": ScalarFunction("fiu", np.subtract, [lambda g, y, a, b: g, lambda g, y, a, b: -g]),
    "multiply": ScalarFunction(
        "fiu", np.multiply, [lambda g, y, a, b: g * b, lambda g, y, a, b: g * a]
    ),
    "divide": ScalarFunction(
        "fiu",
        _divide,
        [
            lambda g, y, a, b: _unless_zero(g, g / b),
            lambda g, y, a, b: _unless_zero(g, -(g * y) / b),
        ],
    ),
    # The sign follows the dividend, as with C's % and fmod.
    "remainder": ScalarFunction(
        "fiu",
        np.fmod,
        [lambda g, y, a, b: g, lambda g, y, a, b: -g * elementwise("truncate", a / b)],
    ),
    "power": ScalarFunction(
        "fiu",
        _power,
        [
            _of_base,
            lambda g, y, a, b: where(elementwise("equal", a, 0), 0, g * y * log(a)),
        ],
    ),
    "maximum": ScalarFunction(
        "fbiu",
        np.maximum,
        [lambda g, y, a, b: _shared(g, a > b, a, b), lambda g, y, a, b: _shared(g, b > a, a, b)],
    ),
    "minimum": ScalarFunction(
        "fbiu",
        np.minimum,
        [lambda g, y, a, b: _shared(g, a < b, a, b), lambda g, y, a, b: _shared(g, b < a, a, b)],
    ),
    # These two read the result, so that the operand need not outlive the forward pass.
    "relu": ScalarFunction("fi", lambda x: np.maximum(x, 0), [lambda g, y, x: where(y > 0, g, 0)]),
    "clip": ScalarFunction(
        "fiu",
        lambda x, low, high: np.minimum(np.maximum(x, low), high),
        [
            lambda g, y, x, low, high: where((y > low) & (y < high), g, 0),
            lambda g, y, x, low, high: where((y <= low) & (y < high), g, 0),
            lambda g, y, x, low, high: where(y >= high, g, 0),
        ],
    ),
    # Fixed-point multiplication of int32: a * b / 2 ** 31, with halves rounded up.
    "high_product": ScalarFunction("i", lambda a, b: (a.astype(np.int64) * b + 2**30) >> 31),
    "and": ScalarFunction("biu", np.bitwise_and),
    "or": ScalarFunction("biu", np.bitwise_or),
    "xor": ScalarFunction("biu", np.bitwise_xor),
    "shift_left": ScalarFunction("iu", np.left_shift),
    "shift_right": ScalarFunction("iu", np.right_shift),
    "equal": ScalarFunction("fbiu", np.equal, compares=True),
    "not_equal": ScalarFunction("fbiu", np.not_equal, compares=True),
    "less": ScalarFunction("fbiu", np.less, compares=True),
    "less_equal": ScalarFunction("fbiu", np.less_equal, compares=True),
}


class Elementwise(Pointwise):
    """Operands have one rank; an axis of one element broadcasts."""

    def result_type(self, *dtypes: DType) -> DType:
        raise NotImplementedError

    def meaning(self, *operands: Any) -> Any:
        raise NotImplementedError

    def infer(self, *operands: TensorType) -> TensorType:
        assert len({len(operand.shape) for operand in operands}) == 1
        return TensorType(
            broadcast_shape(*(operand.shape for operand in operands)),
            self.result_type(*(operand.dtype for operand in operands)),
        )

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.result_type(*(operand.dtype for operand in operands))
        result = np.asarray(self.meaning(*map(without_repeats, operands))).astype(dtype, copy=False)
        shape = broadcast_shape(*(operand.shape for operand in operands))
        return result if result.shape == shape else np.broadcast_to(result, shape)


@dataclass(frozen=True)
class Map(Elementwise):
    function: str

    def result_type(self, *dtypes: DType) -> DType:
        function = FUNCTIONS[self.function]
        if dtypes[0].kind not in function.kinds:
            raise ShapeError(f"{self.function} does not take {dtypes[0]}")
        assert all(dtype == dtypes[0] for dtype in dtypes)
        return BOOL if function.compares else dtypes[0]

    def meaning(self, *operands: Array) -> Any:
        return FUNCTIONS[self.function].meaning(*operands)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value | None:
        rules = FUNCTIONS[self.function].derivatives
        rule = rules[position] if rules else None
        return rule(cotangent, node.output, *node.inputs) if rule else None


@dataclass(frozen=True)
class Select(Elementwise):
    def result_type(self, *dtypes: DType) -> DType:
        if dtypes[0] != BOOL:
            raise ShapeError(f"a condition must be bool, not {dtypes[0]}")
        return dtypes[1]

    def meaning(self, condition: Array, chosen: Array, otherwise: Array) -> Array:
        return np.where(condition, chosen, otherwise)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        branches = (cotangent, 0) if position == 1 else (0, cotangent)
        return where(node.inputs[0], *branches)


@dataclass(frozen=True)
class Cast(Elementwise):
    """Floats round to nearest even, and integers wrap.

    A float becomes an integer by rounding towards zero and saturating, with NaN as zero. Integers
    of under 32 bits are reached through int32, so they wrap as they do in C.
    """

    dtype: DType

    def result_type(self, *dtypes: DType) -> DType:
        return self.dtype

    def meaning(self, x: Array) -> Array:
        x = x.astype(compute_type(x.dtype), copy=False)
        if is_float(x.dtype) and is_integer(self.dtype):
            wide = INT32 if self.dtype.itemsize < 4 else self.dtype
            limits = np.iinfo(wide)
            inside = (x > limits.min) & (x < float(limits.max + 1))
            outside = np.where(x > 0, wide.type(limits.max), wide.type(limits.min))
            x = np.where(inside | np.isnan(x), np.where(inside, x, 0).astype(wide), outside)
        elif is_narrow(self.dtype) and is_float(self.dtype) and not is_float(x.dtype):
            x = x.astype(np.float32)
        return x.astype(self.dtype)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return cast(cotangent, compute_type(node.inputs[0].dtype))


@dataclass(frozen=True)
class Bitcast(Elementwise):
    dtype: DType

    def result_type(self, *dtypes: DType) -> DType:
        require(
            dtypes[0].itemsize == self.dtype.itemsize and BOOL not in (dtypes[0], self.dtype),
            f"cannot read {dtypes[0]} as {self.dtype}",
        )
        return self.dtype

    def meaning(self, x: Array) -> Array:
        return x.view(self.dtype)

    def gradient(self, node: Node, cotangent: Value, position: int) -> None:
        return None


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2, ... in row-major order, as int64. It takes no memory."""

    shape: Shape

    def infer(self) -> TensorType:
        return TensorType(self.shape, np.dtype(np.int64))

    def evaluate(self) -> Array:
        return np.arange(math.prod(self.shape), dtype=np.int64).reshape(self.shape)


def _values(operands: Sequence[Operand], name: str) -> list[Value]:
    """Python numbers take the type of the tensors beside them."""
    dtypes = list(dict.fromkeys(each.dtype for each in operands if isinstance(each, Value)))
    if len(dtypes) != 1:
        raise ShapeError(f"{name} needs one type, but has {' and '.join(map(str, dtypes))}")
    if all(isinstance(each, Value) for each in operands):
        return [each for each in operands if isinstance(each, Value)]
    with np.errstate(over="ignore"):
        return [each if isinstance(each, Value) else constant(each, dtypes[0]) for each in operands]


def _same_rank(values: Sequence[Value]) -> list[Value]:
    rank = max(value.rank for value in values)
    return [with_rank(value, rank) for value in values]


def elementwise(function: str, *operands: Operand) -> Value:
    """Apply one of FUNCTIONS, with NumPy's broadcasting. Narrow types are widened and rounded."""
    dtype = _values([each for each in operands if isinstance(each, Value)], function)[0].dtype
    wide = [widen(each) if isinstance(each, Value) else each for each in operands]
    result = apply(Map(function), *_same_rank(_values(wide, function)))
    return result if FUNCTIONS[function].compares else cast(result, dtype)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return apply(Select(), *_same_rank([condition, *_values([chosen, otherwise], "where")]))


def power(base: Operand, exponent: Operand) -> Value:
    return elementwise("power", base, exponent)


def cast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else apply(Cast(np.dtype(dtype)), x)


def widen(x: Value) -> Value:
    return cast(x, compute_type(x.dtype))


def bitcast(x: Value, dtype: DTypeLike) -> Value:
    return x if x.dtype == dtype else apply(Bitcast(np.dtype(dtype)), x)


def iota(shape: Sequence[int]) -> Value:
    """Element numbers. Prefer `constant(np.arange(...))` where the result should fold."""
    return apply(Iota(tuple(shape)))
