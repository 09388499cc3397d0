"""Scaled dot-product attention, which has kernels of its own.

Tensors are [batch, heads, positions, size]. Keys and values may have fewer heads than queries:
each then serves a group of neighbouring heads. A query that may see no key gives zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shohin.ir.contraction import matmul
from shohin.ir.core import Node, Primitive, TensorType, Value, apply_many, constant, full, variable
from shohin.ir.dtypes import BOOL, FLOAT32, INT64, is_float
from shohin.ir.elementwise import cast, elementwise, exp, iota, where, widen
from shohin.ir.graphs import Graph, interpret
from shohin.ir.indexing import scatter
from shohin.ir.movement import broadcast, concat, move_axis, reshape, split, with_rank
from shohin.ir.reduction import reduce_max, reduce_sum
from shohin.ir.shapes import require
from shohin.specs import Array

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Scoring:
    """How a query and a key make a score. Query i stands at position `offset + i`."""

    scale: float
    causal: bool = False  # It sees no later key...
    window: int = 0  # ...and, unless this is 0, only so many, its own included.
    cap: float = 0  # Unless it is 0, products are squashed to within it.
    blind_is_nan: bool = False  # Whether a query that sees nothing gives NaN, as a softmax does.

    def scores(self, query: Value, key: Value, bounds: Value, *mask: Value) -> Value:
        """[batch, heads, queries, keys], with minus infinity for what may not be seen."""
        shape = (*query.shape[:3], key.shape[2])
        product = matmul(_by_group(query, key), move_axis(widen(key), -1, -2))
        scores = reshape(product, shape) * self.scale
        scores = elementwise("tanh", scores / self.cap) * self.cap if self.cap else scores
        scores = scores + mask[0] if mask else scores
        if not self.causal:
            return scores
        offset, count = split(reshape(bounds, (shape[0], 1, 1, 2)), 3, [1, 1])
        keys = iota((1, 1, 1, shape[3]))
        distance = offset + iota((1, 1, shape[2], 1)) - keys
        seen = (distance >= 0) & (keys < count)
        seen = seen & (distance < self.window) if self.window else seen
        return where(seen, scores, -np.inf)


def _by_group(x: Value, key: Value) -> Value:
    """The heads that share a key's head, as one longer run of rows."""
    return reshape(x, (*key.shape[:2], x.shape[1] // key.shape[1] * x.shape[2], x.shape[3]))


@dataclass(frozen=True)
class _Scored(Primitive):
    scoring: Scoring

    def evaluate(self, *inputs: Array) -> list[Array]:
        return interpret(Graph((), tuple(self.decompose(*map(constant, inputs)))), [])

    def decompose(self, *inputs: Value) -> list[Value]:
        """Its meaning, in other primitives."""
        raise NotImplementedError

    def result_axis(self, node: Node, position: int, axis: int) -> int | None:
        return None if axis else 0


@dataclass(frozen=True)
class Attention(_Scored):
    """Takes queries, keys, values, each sample's offset and count of keys, and perhaps a mask.

    Gives the result, and for each query its top score and the inverse of its sum of powers. One
    logarithm would not do for both, since a mask may add a number that swamps it.
    """

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        return [TensorType((*x.shape[:3], size), x.dtype) for size in (others[1].shape[3], 2)]

    def decompose(self, *inputs: Value) -> list[Value]:
        query, key, value, *rest = inputs
        scores = self.scoring.scores(query, key, *rest)
        top = reduce_max(scores, 3, keep=True)
        blind = elementwise("equal", top, -np.inf)
        top = where(blind, 0, top)
        powers = exp(scores - top)
        inverse = where(blind, 0, 1 / (reduce_sum(powers, 3, keep=True) + cast(blind, top.dtype)))
        mixed = matmul(_by_group(powers, key), widen(value))
        result = reshape(mixed, (*query.shape[:3], value.shape[3])) * inverse
        result = where(blind, np.nan, result) if self.scoring.blind_is_nan else result
        return [result, concat([top, inverse], 3)]

    def gradients(
        self, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
    ) -> list[Value | None]:
        (result, statistics), cotangent = node.outputs, cotangents[0]
        assert cotangent is not None and cotangents[1] is None
        operands = cotangent, statistics, reduce_sum(cotangent * result, 3, keep=True), *node.inputs
        backward = AttentionGradient(self.scoring)
        parts = apply_many(backward, *operands)
        found: list[Value | None] = [
            cast(a, b.dtype) for a, b in zip(parts, node.inputs, strict=False)
        ]
        # A mask that is trained needs all the scores' gradients, which the kernel never holds.
        of_mask = [backward.of_scores(*operands)[1] if flag else None for flag in wanted[4:]]
        return [*found, None, *of_mask]


@dataclass(frozen=True)
class AttentionGradient(_Scored):
    """The gradients of the queries, keys and values, with the scores computed again.

    Takes the cotangent, Attention's second result, each query's sum of cotangent times result,
    and then Attention's inputs.
    """

    def infer(self, x: TensorType, *others: TensorType) -> list[TensorType]:
        return [TensorType(each.shape, x.dtype) for each in others[2:5]]

    def of_scores(self, *inputs: Value) -> tuple[Value, Value]:
        """The softmax of the scores, and their gradient."""
        cotangent, statistics, expected, query, key, value, *rest = inputs
        top, inverse = split(statistics, 3, [1, 1])
        shares = exp(self.scoring.scores(query, key, *rest) - top) * inverse
        of_shares = matmul(_by_group(cotangent, key), move_axis(widen(value), -1, -2))
        return shares, shares * (reshape(of_shares, shares.shape) - expected)

    def decompose(self, *inputs: Value) -> list[Value]:
        cotangent, _, _, query, key = inputs[:5]
        shares, of_scores = (_by_group(each, key) for each in self.of_scores(*inputs))
        of_products = of_scores * self.scoring.scale
        return [
            reshape(matmul(of_products, widen(key)), query.shape),
            matmul(move_axis(of_products, -1, -2), _by_group(query, key)),
            matmul(move_axis(shares, -1, -2), _by_group(cotangent, key)),
        ]


def attention(
    query: Value,
    key: Value,
    value: Value,
    scale: float | None = None,
    mask: Value | None = None,
    causal: bool = False,
    offset: Value | None = None,
    window: int = 0,
    cap: float = 0,
    sinks: Value | None = None,
    count: Value | None = None,
    blind_is_nan: bool = False,
) -> Value:
    """softmax(scale * query key' + mask) value. The scale defaults to 1 / sqrt(size).

    `mask` broadcasts to [batch, heads, queries, keys]: floats to add, or whether a key is seen.
    With `causal`, query i sees the keys up to `offset + i`, of the first `count`, and later ones
    are never read. Each is one integer or one for each sample. `sinks` are one more score for each
    head, of a key whose value is zero.
    """
    require(
        query.rank == key.rank == value.rank == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
        and is_float(query.dtype),
        f"queries {query.type}, keys {key.type} and values {value.type} do not go together",
    )
    wide, batch = widen(query), query.shape[0]
    # A cache of float16 is read as it lies.
    if not (key.dtype == value.dtype == np.float16 and wide.dtype == FLOAT32):
        key, value = cast(key, wide.dtype), cast(value, wide.dtype)
    given = offset or constant(0, INT64), count or constant(key.shape[2], INT64)
    # Bounds that all samples share stay one row, which shows that a batch may be cut into parts.
    rows = batch if any(x.rank for x in given) else 1
    bounds = [broadcast(reshape(cast(x, INT64), (x.size, 1)), (rows, 1)) for x in given]
    operands = [wide, key, value, broadcast(concat(bounds, 1), (batch, 2))]
    if mask is not None:
        mask = where(mask, constant(0, wide.dtype), -np.inf) if mask.dtype == BOOL else mask
        shape = (*query.shape[:3], key.shape[2])
        require(
            mask.rank <= 4
            and all(a in (b, 1) for a, b in zip(mask.shape[::-1], shape[::-1], strict=False)),
            f"a mask of {list(mask.shape)} does not fit scores of {list(shape)}",
        )
        operands.append(with_rank(cast(mask, wide.dtype), 4))
    scoring = Scoring(
        query.shape[3] ** -0.5 if scale is None else scale, causal, window, cap, blind_is_nan
    )
    if not key.size or not value.size:
        return full((*query.shape[:3], value.shape[3]), 0, query.dtype)
    operation = Attention(scoring)
    # The kernels know only float32, and neither of these rare ways to score.
    if wide.dtype == FLOAT32 and not cap and sinks is None:
        return cast(apply_many(operation, *operands)[0], query.dtype)
    result, statistics = operation.decompose(*operands)
    if sinks is not None:
        top, inverse = split(statistics, 3, [1, 1])
        share = exp(reshape(cast(sinks, wide.dtype), (query.shape[1], 1, 1)) - top) * inverse
        result = result / (1 + share)
    return cast(result, query.dtype)


def cached_attention(
    name: str,
    query: Value,
    key: Value,
    value: Value,
    length: Value,
    capacity: int,
    scale: float | None = None,
    dtype: DTypeLike = np.float16,
) -> tuple[Value, dict[str, Value]]:
    """Causal attention of new positions, which follow the `length` that a cache already holds.

    Gives the result and the updates of the cache's two variables. Going past the capacity fails
    the call.
    """
    places = reshape(cast(length, INT64), ()) + iota((key.shape[2],))
    updates = {}
    for part, new in (("keys", key), ("values", value)):
        cache = variable(f"{name}.{part}", (*new.shape[:2], capacity, new.shape[3]), dtype)
        updates[f"{name}.{part}"] = scatter(cache, places, cast(new, dtype), 2)
    keys, values = updates.values()
    return attention(query, keys, values, scale, causal=True, offset=length), updates
