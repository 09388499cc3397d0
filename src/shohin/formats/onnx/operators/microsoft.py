"""The operators that ONNX Runtime's quantisation tools write in their own domain.

Most are a float operator between a DequantizeLinear and a QuantizeLinear.
"""

from __future__ import annotations

from collections.abc import Callable

from shohin import ops
from shohin.errors import ModelError
from shohin.formats.onnx.operators import recurrent, windows
from shohin.formats.onnx.operators.common import channels_first, channels_last
from shohin.formats.onnx.operators.quantized import (
    dequantize,
    dynamic_quantize,
    lone,
    matmul_integer,
    quantize,
    requantized,
)
from shohin.formats.onnx.operators.recurrent import Direction, Floats, Names
from shohin.formats.onnx.operators.windows import AutoPad, Integers
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import require

operator("com.microsoft.QuantizeLinear")(quantize)
operator("com.microsoft.DequantizeLinear")(dequantize)


def _quantized_like(x: Value, real: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantize(real, scale, zero or ops.full((), 0, x.dtype))


def _unary(function: Callable[[Value], Value], x: Value, *factors: Value) -> Value:
    require(len(factors) in (3, 4), "it needs the scales and zero points of its input and output")
    x_scale, x_zero, y_scale, *y_zero = factors
    return _quantized_like(x, function(dequantize(x, x_scale, x_zero)), y_scale, *y_zero)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lower(
        a: Value,
        a_scale: Value,
        a_zero: Value,
        b: Value,
        b_scale: Value,
        b_zero: Value,
        y_scale: Value,
        y_zero: Value | None = None,
    ) -> Value:
        real = function(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _quantized_like(a, real, y_scale, y_zero)

    return lower


operator("com.microsoft.QLinearAdd")(_binary(Value.__add__))
operator("com.microsoft.QLinearMul")(_binary(Value.__mul__))


@operator("com.microsoft.QLinearSigmoid")
def sigmoid(x: Value, *factors: Value) -> Value:
    return _unary(ops.sigmoid, x, *factors)


@operator("com.microsoft.QLinearLeakyRelu")
def leaky_relu(x: Value, *factors: Value, alpha: float = 0.01) -> Value:
    return _unary(lambda real: ops.leaky_relu(real, alpha), x, *factors)


@operator("com.microsoft.QLinearSoftmax")
def softmax(x: Value, *factors: Value, opset: int, axis: int = -1) -> Value:
    rows = x if opset >= 13 else ops.reshape(x, (*x.shape[:axis], -1))
    along = axis if opset >= 13 else -1
    return ops.reshape(_unary(lambda real: ops.softmax(real, along), rows, *factors), x.shape)


def _pooled(pool: Callable[[Value], Value], is_last: int, x: Value, *factors: Value) -> Value:
    y = _unary(pool, channels_first(x) if is_last else x, *factors)
    return channels_last(y) if is_last else y


@operator("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(x: Value, *factors: Value, channels_last: int = 0) -> Value:
    return _pooled(windows.global_average_pool, channels_last, x, *factors)


@operator("com.microsoft.QLinearAveragePool")
def average_pool(
    x: Value,
    *factors: Value,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    def pool(real: Value) -> Value:
        return windows.average_pool(
            real,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _pooled(pool, channels_last, x, *factors)


@operator("com.microsoft.QLinearConcat")
def concat(y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    parts = zip(triples[::3], triples[1::3], triples[2::3], strict=True)
    return ops.concat([quantize(dequantize(*part), y_scale, y_zero) for part in parts], axis)


@operator("com.microsoft.QGemm")
def gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    y_scale: Value | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    left = ops.transpose(a, (1, 0)) if transA else a
    total = matmul_integer(left, ops.transpose(b, (1, 0)) if transB else b, a_zero, b_zero)
    total = total if bias is None else total + bias
    if y_scale is None or y_zero is None:
        return ops.cast(total, FLOAT32) * (lone(a_scale) * alpha * lone(b_scale))
    return requantized(total, lone(a_scale) * alpha, lone(b_scale), y_scale, y_zero)


@operator("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    scale = ops.widen(lone(a_scale)) * ops.widen(lone(b_scale))
    y = ops.cast(matmul_integer(a, b, a_zero, b_zero), scale.dtype) * scale
    return ops.cast(y if bias is None else y + ops.widen(bias), a_scale.dtype)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    steps, a_scale, a_zero = dynamic_quantize(a)
    return matmul_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


def _gate_rows(columns: Value, scale: Value | None, zero: Value | None) -> Value:
    """Quantised [directions, features, gates] as an LSTM's float [directions, gates, features]."""
    if scale is None or zero is None:
        raise ModelError("it needs the scales and zero points of its weights")
    shape = (columns.shape[0], 1, -1)
    steps = ops.cast(columns, FLOAT32) - ops.cast(ops.reshape(zero, shape), FLOAT32)
    return ops.transpose(steps * ops.reshape(scale, shape), (0, 2, 1))


@operator("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    weights_scale: Value | None = None,
    weights_zero: Value | None = None,
    recurrence_scale: Value | None = None,
    recurrence_zero: Value | None = None,
    *,
    activation_alpha: Floats = None,
    activation_beta: Floats = None,
    activations: Names = None,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """The input and the state stay in float32, where ONNX Runtime rounds them to 8 bits."""
    return recurrent.lstm(
        x,
        _gate_rows(weights, weights_scale, weights_zero),
        _gate_rows(recurrence, recurrence_scale, recurrence_zero),
        bias,
        lengths,
        hidden,
        memory,
        peepholes,
        activation_alpha=activation_alpha,
        activation_beta=activation_beta,
        activations=activations,
        clip=clip,
        direction=direction,
        hidden_size=hidden_size,
        input_forget=input_forget,
    )
