"""The array that a traced function is given: it has a shape and a type, but no numbers yet."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL, FLOAT32, INT64, is_float, is_integer
from shohin.specs import DType

Function = TypeVar("Function", bound=Callable[..., Any])
MEANINGS: dict[str, Callable[..., Any]] = {}  # By the name that NumPy or SciPy gives the call.

# These methods are the function of the same name, with the array as its first argument.
_METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumprod", "cumsum"),
    *("diagonal", "dot", "max", "mean", "min", "prod", "ravel", "repeat", "round", "squeeze"),
    *("std", "sum", "swapaxes", "take", "trace", "var"),
}


def means(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        MEANINGS.update(dict.fromkeys(names, function))
        return function

    return register


def call(name: str, *arguments: Any, **keywords: Any) -> Any:
    if name not in MEANINGS:
        raise UnsupportedError(f"{name} cannot be compiled")
    try:
        inspect.signature(MEANINGS[name]).bind(*arguments, **keywords)
    except TypeError as error:
        raise UnsupportedError(f"{name} cannot be compiled in this form: it {error}") from None
    return MEANINGS[name](*arguments, **keywords)


def working_type(dtype: Any) -> DType:
    """Floats are all float32, so that a stray float64 constant does not slow the step."""
    dtype = np.dtype(dtype)
    if not (dtype == BOOL or is_float(dtype) or is_integer(dtype)):
        raise UnsupportedError(f"arrays of {dtype} cannot be compiled")
    return FLOAT32 if is_float(dtype) else dtype


def settled(value: Value) -> Value:
    return ops.cast(value, working_type(value.dtype))


class Traced(NDArrayOperatorsMixin):
    """With `kept`, it is `x[mask]`: all the rows are there, and only those flagged count."""

    def __init__(self, value: Value, kept: Value | None = None) -> None:
        self._value, self.kept = value, kept
        self._base: tuple[Traced, Callable[[Value], Value]] | None = None
        self._seen = value  # The base's value that `_value` was taken from.

    def view(self, take: Callable[[Value], Value]) -> Traced:
        """An array that shares this one's elements, so that writing to either changes both."""
        made = Traced(take(self.value), self.kept)
        made._base, made._seen = (self, take), self.value
        return made

    @property
    def value(self) -> Value:
        if self._base is not None and self._base[0].value is not self._seen:
            self._seen = self._base[0].value
            self._value = self._base[1](self._seen)
        return self._value

    @value.setter
    def value(self, value: Value) -> None:
        if self._base is None:
            self._value = value
        else:
            self._base[0].write(self._base[1], value)

    def write(self, take: Callable[[Value], Value], contents: Value) -> None:
        """Put `contents` in the places that `take` reads."""
        old = self.value
        places = take(ops.iota(old.shape))
        contents = ops.broadcast(ops.cast(contents, old.dtype), places.shape)
        flat = ops.scatter(ops.reshape(old, [old.size]), places, contents, check=False)
        self.value = ops.reshape(flat, old.shape)

    @property
    def shape(self) -> tuple[Any, ...]:
        if self.kept is None:
            return self.value.shape
        return Traced(ops.reduce_sum(ops.cast(self.kept, INT64))), *self.value.shape[1:]

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return self.value.rank

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def T(self) -> Any:
        return call("transpose", self)

    @property
    def mT(self) -> Any:
        return call("matrix_transpose", self)

    def reshape(self, *shape: Any) -> Any:
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return call("copy", call("ravel", self))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *arguments, **keywords: call(name, self, *arguments, **keywords)
        if name in ("item", "tolist"):
            self._refuse_reading()
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise UnsupportedError(f"an array's {name} cannot be compiled")
        raise AttributeError(f"a NumPy array has no attribute {name!r}")

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return whole(self, "len()").shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: Any) -> Traced:
        from shohin.ops.tracing.indexing import read

        return read(self, index)

    def __setitem__(self, index: Any, contents: Any) -> None:
        from shohin.ops.tracing.indexing import write

        write(self, index, contents)

    def __repr__(self) -> str:
        return f"<traced {self.value.type}>"

    def _refuse_reading(self) -> NoReturn:
        raise UnsupportedError(
            "it needs an array's numbers in Python, but the function is compiled before there "
            "are any. To branch on a value, use np.where; for max or min, np.maximum or np.minimum"
        )

    __bool__ = __float__ = __int__ = __index__ = _refuse_reading

    def __array__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedError(
            "it turns a traced array into a plain one, which cannot be compiled. Leave out "
            "np.array and np.asarray, and join arrays with np.stack. To look labels up in a "
            "table, write np.asarray(table, like=labels)[labels]"
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        (target,) = keywords.pop("out", (None,))
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        result = call(name, *operands, **keywords)
        if target is None:
            return result
        if not isinstance(target, Traced):
            raise UnsupportedError(
                "it writes into a plain array, which cannot be compiled: write a = a + b for "
                "a += b, or make the array with np.zeros_like"
            )
        if not target.ndim:  # NumPy's numbers, unlike its arrays, never change in place.
            return result
        target.value = ops.broadcast(ops.cast(result.value, target.dtype), target.value.shape)
        return target

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], keywords: dict[str, Any]
    ) -> Any:
        return call(function.__name__, *arguments, **keywords)

    def __array_namespace__(self, api_version: str | None = None) -> Any:
        return _Namespace()


class _Namespace:
    """NumPy, with every call that has a meaning here going to it, whatever its arguments."""

    def __getattr__(self, name: str) -> Any:
        if name in MEANINGS:
            return lambda *arguments, **keywords: call(name, *arguments, **keywords)
        return getattr(np, name)


def traced(operand: Any) -> Traced:
    """Any array, number or nested list as a traced array."""
    if isinstance(operand, Traced):
        return operand
    if isinstance(operand, list | tuple) and _holds_traced(operand):
        stacked: Traced = call("stack", operand)
        return stacked
    if operand is None or isinstance(operand, dict):
        raise TypeError(f"expected an array or a number, found {type(operand).__name__}")
    array = np.asarray(operand)
    with np.errstate(over="ignore"):
        return Traced(ops.constant(array.astype(working_type(array.dtype))))


def _holds_traced(items: Sequence[Any]) -> bool:
    nested = (_holds_traced(each) for each in items if isinstance(each, list | tuple))
    return any(isinstance(each, Traced) for each in items) or any(nested)


def whole(operand: Any, use: str) -> Value:
    """The value of an array, for a use that cannot leave rows out."""
    array = traced(operand)
    if array.kept is not None:
        raise UnsupportedError(
            f"{use} what a mask has picked cannot be compiled, since its length depends on the "
            "data: reduce it first, or use np.where(mask, x, 0)"
        )
    return array.value


def promoted(operands: Sequence[Any], at_least: DType = BOOL) -> list[Value]:
    """The operands in their common type. As in NumPy, Python's numbers adapt to the arrays."""
    given = [each if type(each) in (bool, int, float) else traced(each) for each in operands]
    dtype = working_type(np.result_type(at_least, *(getattr(v, "dtype", v) for v in given)))
    return [ops.cast(traced(each).value, dtype) for each in given]


def _is_same(a: Value, b: Value) -> bool:
    """Whether two values were computed alike, as when a mask is written out twice."""
    pending, seen = [(a, b)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if a.array is not None and b.array is not None:
            if not np.array_equal(a.array, b.array):
                return False
        elif a.operation != b.operation or len(a.node.inputs) != len(b.node.inputs):
            return False
        pending += zip(a.node.inputs, b.node.inputs, strict=True)
    return True


def by_rows(result: Value, *operands: Any, axis: int | None = None) -> Traced:
    """The result of work that treats each row alone, or that goes along `axis`."""
    arrays = [each for each in operands if isinstance(each, Traced | np.ndarray)]
    picked = [each for each in arrays if isinstance(each, Traced) and each.kept is not None]
    if not picked:
        return Traced(result)
    kept, rank = picked[0].kept, picked[0].ndim
    assert kept is not None
    if axis is not None and axis % result.rank == 0:
        whole(picked[0], "working along")
    for each in arrays:
        if isinstance(each, Traced) and each.kept is not None:
            fits = each.ndim == rank and _is_same(each.kept, kept)
        else:
            fits = each.ndim < rank or (each.ndim == rank and each.shape[0] == 1)
        if not fits:
            raise UnsupportedError(
                "what a mask has picked can be combined only with what the same mask has "
                "picked, row for row: use np.where(mask, x, 0)"
            )
    return Traced(result, kept)
