"""Operations that keep their identity until training has had its say, and then decompose."""

from __future__ import annotations

from dataclasses import dataclass

from shohin.ir.core import AlongAxis, Node, Pointwise, Primitive, TensorType, Value, apply, constant
from shohin.ir.dtypes import is_float
from shohin.ir.elementwise import cast, exp, sqrt, where, widen
from shohin.ir.logarithms import log_total
from shohin.ir.movement import along_axis
from shohin.ir.reduction import reduce_max, reduce_sum
from shohin.ir.shapes import normal_axis, require
from shohin.specs import Array


class Composite(Primitive):
    """Has its first input's type, and means what its decomposition does."""

    def decompose(self, *inputs: Value) -> Value:
        raise NotImplementedError

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        require(is_float(x.dtype), f"expected floats, found {x.dtype}")
        return x

    def evaluate(self, *inputs: Array) -> Array:
        result = self.decompose(*map(constant, inputs)).array
        assert result is not None
        return result


@dataclass(frozen=True)
class Softmax(Composite, AlongAxis):
    logarithm: bool = False

    def decompose(self, *inputs: Value) -> Value:
        shifted = inputs[0] - reduce_max(inputs[0], self.axis, keep=True)
        if self.logarithm:
            return shifted - log_total(shifted, self.axis)
        powers = exp(shifted)
        return powers * (1 / reduce_sum(powers, self.axis, keep=True))

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        y = exp(node.output) if self.logarithm else node.output
        y = where(y >= 0, y, 0)  # A row that is all masked is NaN, which the model then drops.
        if self.logarithm:
            return cotangent - y * reduce_sum(cotangent, self.axis, keep=True)
        return y * (cotangent - reduce_sum(cotangent * y, self.axis, keep=True))


@dataclass(frozen=True)
class BatchNorm(Composite, AlongAxis):
    """Takes x, scale, shift, mean and variance, the last four shaped to broadcast along `axis`.

    It uses the stored statistics. A trainer may swap in the batch's, and then keeps `momentum`
    of the stored ones at each step.
    """

    epsilon: float
    momentum: float
    unbiased: bool = True  # Whether the variance that is stored divides by one sample fewer.

    def decompose(self, *inputs: Value) -> Value:
        x, scale, shift, mean, variance = inputs
        factor = scale / sqrt(variance + self.epsilon)
        return x * factor + (shift - mean * factor)

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value | None:
        x, scale, _, mean, variance = node.inputs
        inverse = 1 / sqrt(variance + self.epsilon)
        if position == 0:
            return cotangent * (scale * inverse)
        if position == 2:
            return cotangent
        others = [axis for axis in range(x.rank) if axis != self.axis]
        if position == 3:
            return -reduce_sum(cotangent, others, keep=True) * (scale * inverse)
        of_scale = reduce_sum(cotangent * (x - mean), others, keep=True) * inverse
        return of_scale if position == 1 else of_scale * scale * inverse * inverse * -0.5


@dataclass(frozen=True, eq=False)
class Dropout(Composite, Pointwise):
    """The identity, until a trainer makes it drop. Two of them never count as the same."""

    rate: float

    def decompose(self, *inputs: Value) -> Value:
        return inputs[0]

    def gradient(self, node: Node, cotangent: Value, position: int) -> Value:
        return cotangent


def softmax(x: Value, axis: int = -1) -> Value:
    return cast(apply(Softmax(normal_axis(axis, x.rank)), widen(x)), x.dtype)


def log_softmax(x: Value, axis: int = -1) -> Value:
    return cast(apply(Softmax(normal_axis(axis, x.rank), logarithm=True), widen(x)), x.dtype)


def batch_norm(
    x: Value,
    scale: Value,
    shift: Value,
    mean: Value,
    variance: Value,
    axis: int,
    epsilon: float,
    momentum: float = 0.9,
    unbiased: bool = True,
) -> Value:
    wide, axis = widen(x), normal_axis(axis, x.rank)
    vectors = []
    for vector in (scale, shift, mean, variance):
        require(
            vector.size == x.shape[axis],
            f"expected {x.shape[axis]} values, one for each channel, found {vector.size}",
        )
        vectors.append(along_axis(cast(vector, wide.dtype), axis, x.rank))
    return cast(apply(BatchNorm(axis, epsilon, momentum, unbiased), wide, *vectors), x.dtype)


def dropout(x: Value, rate: float) -> Value:
    require(0 <= rate < 1, f"a dropout rate must be at least 0 and below 1, not {rate}")
    return apply(Dropout(rate), x) if rate else x
