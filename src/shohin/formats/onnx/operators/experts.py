"""Mixtures of experts: each token goes through the few small networks that score it highest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Literal

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.registry import operator
from shohin.ir.block_formats import linear_matrix, unpacked
from shohin.ir.blocks import block_matmul
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import require
from shohin.ops import rearrange

Activation = Literal["relu", "gelu", "silu", "swiglu", "identity"]
Layer = Callable[[Value, int], Value]  # From rows and the number of an expert.

_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": ops.relu,
    "gelu": partial(ops.gelu, approximate=True),
    "silu": ops.swish,
    "identity": lambda x: x,
}


def _of_expert(x: Value, expert: int) -> Value:
    return ops.reshape(ops.widen(ops.slice_axis(x, 0, expert, expert + 1)), x.shape[1:])


@dataclass(frozen=True)
class _Mixture:
    count: int  # Of experts for each token.
    normalized: int
    activation: Activation
    fusion: int
    alpha: float
    beta: float
    limit: float

    def activated(self, x: Value) -> Value:
        if self.activation != "swiglu":
            return _ACTIVATIONS[self.activation](x)
        if self.fusion != 1:
            raise UnsupportedError("swiglu is supported only with swiglu_fusion=1")
        gate = ops.minimum(ops.slice_axis(x, 1, 0, None, 2), self.limit)
        linear = ops.clip(ops.slice_axis(x, 1, 1, None, 2), -self.limit, self.limit)
        return gate * ops.sigmoid(gate * self.alpha) * (linear + self.beta)

    def __call__(self, x: Value, scores: Value, first: Layer, second: Layer) -> Value:
        """An expert that no token chose is skipped. The others take every token."""
        rows = ops.reshape(ops.widen(x), (math.prod(x.shape[:-1]), x.shape[-1]))
        require(
            scores.rank == 2 and scores.shape[0] == rows.shape[0],
            f"the router {scores.type} needs a row for each token of {x.type}",
        )
        shares, places = rearrange.top_k(ops.softmax(ops.widen(scores)), self.count)
        shares = shares / ops.reduce_sum(shares, 1, keep=True) if self.normalized else shares

        def with_expert(total: Value, expert: int) -> Value:
            share = ops.reduce_sum(ops.where(ops.equal(places, expert), shares, 0), 1, keep=True)

            def added() -> list[Value]:
                y = second(self.activated(first(rows, expert)), expert)
                return [total + ops.where(share > 0, y * share, 0)]

            return ops.branch(ops.reduce_max(share) > 0, added, lambda: [total])[0]

        total = reduce(with_expert, range(scores.shape[1]), ops.zeros_like(rows))
        return ops.cast(ops.reshape(total, x.shape), x.dtype)


def _biased(product: Layer, bias: Value | None) -> Layer:
    return (
        product if bias is None else lambda x, expert: product(x, expert) + _of_expert(bias, expert)
    )


def _dense(weights: Value | None, bias: Value | None) -> Layer:
    require(weights and weights.rank == 3, "it needs a matrix for each expert")
    assert weights is not None
    return _biased(lambda x, n: ops.matmul(x, ops.transpose(_of_expert(weights, n), (1, 0))), bias)


@operator("com.microsoft.MoE")
def mixture(
    x: Value,
    scores: Value,
    first: Value,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: Literal[0, 1] = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
) -> Value:
    settings = activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    mix = _Mixture(k, normalize_routing_weights, *settings)
    return mix(x, scores, _dense(first, first_bias), _dense(second, second_bias))


def _packed(
    name: str, codes: Value | None, scales: Value | None, zeros: Value | None, bits: int
) -> Layer:
    """Rows have one scale, or one for each block."""
    require(codes and scales and codes.rank == 3, "it needs a matrix and scales for each expert")
    assert codes is not None and scales is not None
    packed, factors, points = codes.array, scales.array, zeros and zeros.array
    if packed is None or factors is None or (zeros is not None and points is None):
        raise UnsupportedError("its experts' weights must be constants")
    experts, rows, width = packed.shape
    depth = width * 8 // bits
    require(scales.shape[:2] == (experts, rows), f"scales {scales.type} do not fit {codes.type}")
    # One scale for a row serves as a block of any length that covers it.
    block = depth // scales.shape[2] if scales.rank == 3 else max(1 << (depth - 1).bit_length(), 16)
    require(
        block >= 16 and block.bit_count() == 1, f"a block of {block} is not a power of two from 16"
    )

    def product(x: Value, expert: int) -> Value:
        centres = None
        if isinstance(points, np.ndarray):
            by_row = scales.rank == 3
            centres = unpacked(points[expert].reshape(rows if by_row else 1, -1), bits)
            centres = centres if by_row else centres.reshape(-1, 1)[:rows]
        own = factors[expert].reshape(rows, -1)
        matrix = linear_matrix(
            f"{name}[{expert}]", packed[expert], depth, bits, block, own, centres
        )
        return block_matmul(ops.cast(x, FLOAT32), matrix)

    return product


@operator("com.microsoft.QMoE")
def quantized_mixture(
    x: Value,
    scores: Value,
    first: Value,
    first_scales: Value | None = None,
    first_bias: Value | None = None,
    second: Value | None = None,
    second_scales: Value | None = None,
    second_bias: Value | None = None,
    third: Value | None = None,
    third_scales: Value | None = None,
    third_bias: Value | None = None,
    first_zeros: Value | None = None,
    second_zeros: Value | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1] = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: Literal[0] = 0,
    weights_prepacked: Literal[0] = 0,
    context: Context,
) -> Value:
    """The scales' shapes give `block_size` too. `accuracy_level` only permits less precision."""
    if third or third_scales or third_bias:
        raise UnsupportedError("a third layer is not supported")
    names, bits = context.node.inputs, expert_weight_bits
    inward = _biased(_packed(names[2], first, first_scales, first_zeros, bits), first_bias)
    outward = _biased(_packed(names[5], second, second_scales, second_zeros, bits), second_bias)
    settings = activation_type, swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    # On the CPU, ONNX Runtime's quantised mixture always normalises the chosen experts' shares.
    return _Mixture(k, 1, *settings)(x, scores, inward, outward)
