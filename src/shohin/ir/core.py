"""Values, and the nodes that make them.

Values form an immutable directed acyclic graph. Building is functional: `apply` makes a node, or
folds it at once when all its inputs are constants.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from shohin.errors import UnsupportedError
from shohin.ir import extents
from shohin.ir.extents import is_free, same
from shohin.ir.shapes import MAXIMUM_ELEMENTS, ShapeError
from shohin.runtime import limits, sheet
from shohin.specs import Array, DType, Shape

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Operand: TypeAlias = "Value | float"


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


class Primitive:
    """An operation. Subclasses are frozen dataclasses whose fields are its attributes."""

    def infer(self, *inputs: Any) -> TensorType | Sequence[TensorType]:
        """The type rule, from the inputs' `TensorType`s. Raises ShapeError."""
        raise NotImplementedError

    def evaluate(self, *inputs: Any) -> Array | Sequence[Array]:
        """The NumPy meaning."""
        raise NotImplementedError

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value | None:
        """The gradient for one input, or None for zero. It may be left in a broadcast shape."""
        raise UnsupportedError(f"{node.origin or type(self).__name__} has no gradient")

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> Sequence[Value | None]:
        """The gradients for all inputs. Primitives with several outputs override this."""
        (cotangent,) = cotangents
        assert cotangent is not None
        # Weights first: a layer's input is then free to be overwritten by its own gradient.
        return [
            self.gradient(node, cotangent, position) if wanted[position] else None
            for position in reversed(range(len(wanted)))
        ][::-1]

    # The rules for axes. None is always a safe answer, and costs only speed.

    def stacked(self, size: int) -> Primitive | None:
        """The operation for `size` sets of inputs at once, stacked along a new first axis."""
        return None

    def in_order(self, order: tuple[int, ...]) -> Primitive | None:
        """What does to x that which this does to transpose(x, order)."""
        return None

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        """The result's axis that an input's axis becomes, if its positions are never mixed."""
        return None


class Pointwise(Primitive):
    """Each element of the result comes from the elements at the same place."""

    def stacked(self, size: int) -> Primitive:
        return self

    def in_order(self, order: tuple[int, ...]) -> Primitive:
        return self

    def result_axis(self, node: Node, position: int, axis: int) -> int:
        return axis


@dataclass(frozen=True)
class AlongAxis(Primitive):
    """Works along one axis, and leaves the others as they are."""

    axis: int

    def stacked(self, size: int) -> Primitive | None:
        return replace(self, axis=self.axis + 1)

    def in_order(self, order: tuple[int, ...]) -> Primitive | None:
        return replace(self, axis=order[self.axis])

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True, eq=False)
class Leaf(Primitive):
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Input(Leaf):
    """An argument of a graph or of a region."""

    name: str = ""
    of_region: bool = False


@dataclass(frozen=True, eq=False)
class Variable(Leaf):
    """A named tensor in the store, as it is when the call starts. `Graph.updates` writes it."""

    name: str


@dataclass(frozen=True, eq=False)
class Constant(Leaf):
    array: Array

    def evaluate(self) -> Array:
        return self.array


@dataclass(frozen=True, eq=False)
class Measured(Primitive):
    """A small tensor of extents, such as a shape, of which some are free.

    It is no Leaf, since it must keep its place after the nodes that settle its symbols.
    """

    type: TensorType
    numbers: tuple[int, ...]

    def infer(self) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False)
class Settle(Primitive):
    """Gives an int64 scalar's value to a symbol. Every node that uses the symbol is made later."""

    symbol: int  # Its number.

    def infer(self, x: TensorType) -> TensorType:
        return x


_serials = itertools.count()
current_origin: ContextVar[str] = ContextVar("origin", default="")


def next_serial() -> int:
    return next(_serials)


@contextmanager
def origin(description: str) -> Iterator[None]:
    """Credit the nodes made inside to a node of the model file, such as "Conv 'stem'"."""
    token = current_origin.set(description)
    try:
        yield
    finally:
        current_origin.reset(token)


def _require_possible(shape: Sequence[int]) -> None:
    """A free extent is never zero: where it would be, a program for zero is compiled."""
    size = math.prod(shape)
    if not is_free(*shape):
        is_possible = min(shape, default=0) >= 0 and size <= MAXIMUM_ELEMENTS
    else:
        is_possible = all(extent > 0 or extent == 0 for extent in shape)
        if is_possible and size >= sheet.LARGEST:
            raise extents.Defeated(size)
    if not is_possible:
        raise ShapeError(f"a tensor of shape {list(shape)} cannot exist")


class Node:
    __slots__ = ("inputs", "operation", "origin", "outputs", "serial")

    def __init__(
        self, operation: Primitive, inputs: Sequence[Value], like: Node | None = None
    ) -> None:
        """`like` is a node with the same types, which saves inferring them again."""
        self.operation = operation
        self.inputs = tuple(inputs)
        self.origin = current_origin.get()
        self.serial = next(_serials)
        if like is not None:
            self.outputs: tuple[Value, ...] = tuple([Value(self, v.type) for v in like.outputs])
            return
        inferred = operation.infer(*(value.type for value in inputs))
        types = (inferred,) if isinstance(inferred, TensorType) else inferred
        for each in types:
            if not inputs or each.shape is not inputs[0].shape:
                _require_possible(each.shape)
        self.outputs = tuple(Value(self, each) for each in types)

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only


def _map(function: str, *operands: Operand) -> Value:
    from shohin.ir.elementwise import elementwise

    return elementwise(function, *operands)


class Value:
    """One tensor. Operators broadcast as NumPy's do; `==` is identity, so use `ops.equal`."""

    __slots__ = ("dtype", "node", "shape", "type")
    __array_ufunc__ = None  # Makes `numpy_scalar * value` come here.

    def __init__(self, node: Node, type: TensorType) -> None:
        self.node = node
        self.type = type
        self.shape = type.shape
        self.dtype = type.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def operation(self) -> Primitive:
        return self.node.operation

    @property
    def array(self) -> Array | None:
        """The contents, if this is a constant."""
        operation = self.node.operation
        return operation.array if isinstance(operation, Constant) else None

    def __repr__(self) -> str:
        return f"%{self.node.serial}:{type(self.operation).__name__}:{self.type}"

    def __neg__(self) -> Value:
        return _map("negate", self)

    def __invert__(self) -> Value:
        return _map("not", self)

    def __add__(self, other: Operand) -> Value:
        return _map("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return _map("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return _map("subtract", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return _map("subtract", other, self)

    def __mul__(self, other: Operand) -> Value:
        return _map("multiply", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return _map("multiply", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return _map("divide", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return _map("divide", other, self)

    def __and__(self, other: Operand) -> Value:
        return _map("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return _map("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return _map("xor", self, other)

    def __lshift__(self, other: Operand) -> Value:
        return _map("shift_left", self, other)

    def __rshift__(self, other: Operand) -> Value:
        return _map("shift_right", self, other)

    def __lt__(self, other: Operand) -> Value:
        return _map("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return _map("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return _map("less", other, self)

    def __ge__(self, other: Operand) -> Value:
        return _map("less_equal", other, self)


def constant(contents: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """A constant. The array is not copied, so it may be a view of a mapped file.

    The contents may hold free extents, and the result then has no `array`.
    """
    if extents.current_judge.get() is not None and not hasattr(contents, "dtype"):
        objects = np.array(contents, object)
        contents = objects if is_free(*objects.flat) else contents
    if isinstance(contents, np.ndarray) and contents.dtype == object and is_free(*contents.flat):
        type = TensorType(contents.shape, np.dtype(dtype or np.int64))
        return Node(Measured(type, tuple(map(extents.as_extent, contents.flat))), ()).output
    array = np.asarray(contents, dtype=dtype)
    return Node(Constant(TensorType(array.shape, array.dtype), array), ()).output


def full(shape: Sequence[int], fill: ArrayLike, dtype: DTypeLike) -> Value:
    """A constant of one repeated element, which takes no room."""
    _require_possible(shape)
    if is_free(fill, *shape):
        from shohin.ir.movement import broadcast

        one = constant(fill, dtype) if is_free(fill) else full((), fill, dtype)
        return broadcast(one, shape)
    return constant(np.broadcast_to(np.asarray(fill).astype(dtype), tuple(shape)))


def zeros_like(value: Value) -> Value:
    return full(value.shape, 0, value.dtype)


def argument(shape: Sequence[int], dtype: DTypeLike, name: str = "") -> Value:
    return Node(Input(TensorType(tuple(shape), np.dtype(dtype)), name), ()).output


def variable(name: str, shape: Sequence[int], dtype: DTypeLike) -> Value:
    return Node(Variable(TensorType(tuple(shape), np.dtype(dtype)), name), ()).output


def without_repeats(array: Array) -> Array:
    """The array with each broadcast axis cut to one element."""
    if 0 not in array.strides:
        return array
    return array[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in array.strides)]


def evaluate_node(node: Node, inputs: Sequence[Array]) -> list[Array]:
    with np.errstate(all="ignore"):
        result = node.operation.evaluate(*inputs)
    arrays = [np.asarray(each) for each in (result if isinstance(result, list) else [result])]
    for array, value in zip(arrays, node.outputs, strict=True):
        assert (array.shape, array.dtype) == (value.shape, value.dtype), (node.operation, value)
    return arrays


def _has_extents(operation: Primitive) -> bool:
    return extents.current_judge.get() is not None and extents.holds_extents(operation)


def apply_many(operation: Primitive, *inputs: Value) -> tuple[Value, ...]:
    node = Node(operation, inputs)
    if all(same(value.size, 0) for value in node.outputs):
        if any(is_free(*value.shape) for value in node.outputs):
            return tuple(Node(Measured(value.type, ()), ()).output for value in node.outputs)
        return tuple(constant(np.empty(value.shape, value.dtype)) for value in node.outputs)
    arrays = [array for value in inputs if (array := value.array) is not None]
    measured = sum(isinstance(value.operation, Measured) for value in inputs)
    if len(arrays) + measured == len(inputs) and (measured or _has_extents(operation)):
        from shohin.ir.measuring import folded

        return node.outputs if not inputs or (leaf := folded(node)) is None else (leaf,)
    if inputs and len(arrays) == len(inputs):
        # A few bytes of a file can describe a constant of any size.
        largest = max(value.type.bytes for value in (*inputs, *node.outputs))
        if largest > max(without_repeats(array).nbytes for array in arrays):
            limits.require(largest, f"a constant of {node.origin or 'the model'}")
        return tuple(constant(array) for array in evaluate_node(node, arrays))
    return node.outputs


def apply(operation: Primitive, *inputs: Value) -> Value:
    (result,) = apply_many(operation, *inputs)
    return result
