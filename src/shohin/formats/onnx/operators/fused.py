"""The float operators that ONNX Runtime's optimisers write in place of several standard ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from shohin import ops
from shohin.formats.onnx.operators import activations, linear, norms, windows
from shohin.formats.onnx.operators.common import widened
from shohin.formats.onnx.operators.windows import AutoPad, Integers
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ops import normalization

operator("SimplifiedLayerNormalization", standard=False)(norms.rms_normalization)


@operator("com.microsoft.Gelu")
def gelu(x: Value) -> Value:
    return ops.gelu(x)


@operator("com.microsoft.BiasGelu")
@widened
def biased_gelu(x: Value, bias: Value) -> Value:
    return ops.gelu(x + ops.widen(bias))


@operator("com.microsoft.FastGelu")
@widened
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return ops.gelu(x if bias is None else x + ops.widen(bias), approximate=True)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return activations.swish(x, alpha=alpha)


def _activated(x: Value, name: str, settings: Sequence[float]) -> Value:
    if name == "Clip":
        return ops.clip(x, *settings)
    activation = activations.named(name)
    y: Value = activation.function(x, **dict(zip(activation.attributes, settings, strict=True)))
    return y


@operator("com.microsoft.FusedConv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: Literal["", "Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"] = "",
    activation_params: list[float] | None = None,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    kernel = windows.kernel_of(x, weights, kernel_shape)
    window = windows.slide_over(x, kernel, auto_pad, pads, strides, dilations)
    y = windows.convolve(ops.widen(x), ops.widen(weights), bias, window, group)
    y = y if addend is None else y + ops.widen(addend)
    y = _activated(y, activation, activation_params or ()) if activation else y
    return ops.cast(y, x.dtype)


@operator("com.microsoft.FusedGemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    settings = {name: number for name, number in given.items() if number is not None}
    return activations.named(activation).function(y, **settings) if activation else y


def _operand(x: Value, transposed: int, batch_transposed: int) -> Value:
    x = ops.move_axis(x, 0, -2) if batch_transposed else x
    return ops.widen(ops.move_axis(x, -1, -2) if transposed and x.rank > 1 else x)


@operator("com.microsoft.FusedMatMul")
def matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    y = ops.matmul(_operand(a, transA, transBatchA), _operand(b, transB, transBatchB))
    return ops.cast(y if alpha == 1 else y * alpha, a.dtype)


def _skip_sum(x: Value, skip: Value, bias: Value | None) -> Value:
    biased = ops.widen(x) if bias is None else ops.widen(x) + ops.widen(bias)
    total = biased + ops.widen(skip)
    require(total.shape == x.shape, f"the skip {skip.type} does not broadcast to {x.type}")
    return total


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    y, mean, inverse = normalization.layer_norm_with_statistics(total, -1, epsilon, scale, shift)
    return ops.cast(y, x.dtype), mean, inverse, ops.cast(total, x.dtype)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = _skip_sum(x, skip, bias)
    inverse = ops.rsqrt(ops.reduce_mean(total * total, -1, keep=True) + epsilon)
    y = total * inverse * ops.widen(scale)
    return ops.cast(y, x.dtype), ops.zeros_like(inverse), inverse, ops.cast(total, x.dtype)
