"""Convolutions, matrix products and pooling.

Integer layers follow LiteRT's reference kernels, which do not all round alike.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from shohin import ops
from shohin.formats.tflite.layer import LONGEST_TABLE, Layer, integers, ranked
from shohin.formats.tflite.operators.activations import (
    activate,
    activate_moved,
    finish,
    is_rectified,
)
from shohin.formats.tflite.operators.custom import flexible_options
from shohin.formats.tflite.registry import Kind, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import INT32
from shohin.ir.extents import is_free
from shohin.ir.shapes import require
from shohin.ir.window import Slide, Window
from shohin.ops import quantization
from shohin.ops.quantization import Multiplier
from shohin.specs import Array

SAME, VALID = range(2)
LAYER = {"kind": Kind.INTEGER, "weights": (1, 2), "product": (0, 1, 2)}
TRANSPOSED = {**LAYER, "weights": (1, 3), "product": (2, 1, 3)}


def _window(
    inputs: Sequence[int],
    size: Sequence[int],
    padding: int,
    strides: Sequence[int],
    dilations: Sequence[int] | None = None,
) -> Window:
    require(padding in (SAME, VALID), f"padding {padding} is neither SAME nor VALID")
    require(
        all(extent <= LONGEST_TABLE for extent in inputs), f"an image cannot measure {list(inputs)}"
    )
    return ops.window(inputs, size, strides, dilations, "same_upper" if padding == SAME else None)


def _biased(product: Value, bias: Value | None) -> Value:
    if bias is None:
        return product
    channels = product.shape[-1]
    require(bias.size == channels, f"expected {channels} biases, found {bias.size}")
    bias = ops.cast(bias, INT32) if product.dtype == INT32 else bias
    return product + ops.reshape(bias, [channels])


def _factors(layer: Layer, x: int, weights: int, axis: int) -> Array:
    """From steps of the product to steps of the output, for each output channel."""
    affine = layer.input(weights).affine
    require(
        not affine.per_channel or affine.axis == axis,
        f"the weights have a scale along axis {affine.axis}, but their outputs lie along {axis}",
    )
    return layer.input(x).scale * affine.scale.astype(np.float64) / layer.output.scale


def _convolved(
    layer: Layer, product: Value, bias: Value | None, activation: int, x: int = 0, axis: int = 0
) -> Value:
    """The bias, the rescaling and the activation that follow a convolution."""
    y = _biased(product, bias)
    if layer.is_integer:
        factors = _factors(layer, x, 1, axis)
        if layer.output.dtype == np.uint8 and layer.operator.kind != "TRANSPOSE_CONV":
            # The older uint8 kernels multiply the two scales in float32.
            product_scale = np.float32(layer.input(x).scale) * layer.input(1).affine.scale
            factors = product_scale.astype(np.float64) / layer.output.scale
        multiplier = Multiplier.nearest(factors)
        y = quantization.rescale(y, multiplier, is_rectified(layer, activation))
    return finish(layer, y, activation)


@operator("CONV_2D", **LAYER)
def conv_2d(
    layer: Layer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: int,
) -> Value:
    filters = ops.move_axis(layer.centred(1, ranked(weights, 4)), 0, 3)
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window = _window(ranked(x, 4).shape[1:3], filters.shape[:2], padding, strides, dilations)
    groups = max(x.shape[3] // max(filters.shape[2], 1), 1)
    product = ops.conv(layer.centred(0, x), filters, window, groups)
    return _convolved(layer, product, bias, activation)


@operator("DEPTHWISE_CONV_2D", **LAYER)
def depthwise_conv_2d(
    layer: Layer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: int,
) -> Value:
    _, height, width, outputs = ranked(weights, 4).shape
    filters = ops.reshape(layer.centred(1, weights), (height, width, 1, outputs))
    strides, dilations = (stride_h, stride_w), (dilation_h_factor, dilation_w_factor)
    window = _window(ranked(x, 4).shape[1:3], (height, width), padding, strides, dilations)
    product = ops.conv(layer.centred(0, x), filters, window, groups=x.shape[3])
    return _convolved(layer, product, bias, activation, axis=3)


@operator("CONV_3D", weights=(1, 2))
def conv_3d(
    layer: Layer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: int,
) -> Value:
    strides = (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    inputs, size = ranked(x, 5).shape[1:4], ranked(weights, 5).shape[:3]
    product = ops.conv(x, weights, _window(inputs, size, padding, strides, dilations))
    return activate(_biased(product, bias), activation)


@operator("TRANSPOSE_CONV", **TRANSPOSED)
def transpose_conv(
    layer: Layer,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    activation: int,
) -> Value:
    filters = ops.move_axis(layer.centred(1, ranked(weights, 4)), 0, 2)
    window = _window(integers(shape, 4)[1:3], filters.shape[:2], padding, (stride_h, stride_w))
    # The input need not be the size that the forward convolution would give.
    axes = [
        Slide(axis.inputs, extent, axis.size, axis.stride, 1, axis.before)
        for axis, extent in zip(window.axes, ranked(x, 4).shape[1:3], strict=True)
    ]
    product = ops.conv_transpose(layer.centred(2, x), filters, Window(tuple(axes)))
    return _convolved(layer, product, bias, activation, x=2)


@operator("CONV_3D_TRANSPOSE", weights=(1, 3))
def conv_3d_transpose(
    layer: Layer,
    shape: Value,
    weights: Value,
    x: Value,
    bias: Value | None = None,
    *,
    padding: int,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    dilation_d_factor: int,
    dilation_h_factor: int,
    dilation_w_factor: int,
    activation: int,
) -> Value:
    strides = (stride_d, stride_h, stride_w)
    dilations = (dilation_d_factor, dilation_h_factor, dilation_w_factor)
    outputs, size = integers(shape, 5)[1:4], ranked(weights, 5).shape[:3]
    window = _window(outputs, size, padding, strides, dilations)
    return activate(_biased(ops.conv_transpose(ranked(x, 5), weights, window), bias), activation)


@operator("custom Convolution2DTransposeBias", weights=(1, 2))
def mediapipe_transpose_conv(
    layer: Layer, x: Value, weights: Value, bias: Value, *, packed: bytes
) -> Value:
    """Its options are a C struct: padding (1 for SAME, 2 for VALID), then the strides."""
    require(len(packed) == 12, f"expected 12 bytes of options, found {len(packed)}")
    padding, stride_w, stride_h = struct.unpack("<3i", packed)
    require(padding in (1, 2) and min(stride_h, stride_w) > 0, "the options are out of range")
    filters, axes = ops.move_axis(ranked(weights, 4), 0, 2), []
    for extent, size, stride in zip(
        ranked(x, 4).shape[1:3], filters.shape[:2], (stride_h, stride_w), strict=True
    ):
        cut = max(size - (extent - 1) % stride - 1, 0) if padding == 1 else 0
        axes.append(Slide(stride * (extent - 1) + size - cut, extent, size, stride, 1, cut // 2))
    return _biased(ops.conv_transpose(x, filters, Window(tuple(axes))), bias)


@operator("FULLY_CONNECTED", **LAYER)
def fully_connected(
    layer: Layer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    activation: int = 0,
    keep_num_dims: bool = False,
) -> Value:
    rows = x if keep_num_dims and x.rank else ops.reshape(x, (-1, ranked(weights, 2).shape[1]))
    product = ops.matmul(layer.centred(0, rows), ops.transpose(layer.centred(1, weights), (1, 0)))
    y = _biased(product, bias)
    if layer.is_integer:
        y = quantization.rescale_in_float64(y, _factors(layer, 0, 1, axis=0))
    return finish(layer, y, activation)


@operator("BATCH_MATMUL", kind=Kind.INTEGER, operands=(0, 1))
def batch_matmul(
    layer: Layer, a: Value, b: Value, *, adjoint_lhs: bool = False, adjoint_rhs: bool = False
) -> Value:
    require(min(a.rank, b.rank) >= 2, f"{a.type} and {b.type} are not both matrices")
    a, b = layer.centred(0, a), layer.centred(1, b)
    y = ops.matmul(
        ops.move_axis(a, -1, -2) if adjoint_lhs else a,
        ops.move_axis(b, -1, -2) if adjoint_rhs else b,
    )
    if layer.is_integer:
        y = quantization.rescale(y, Multiplier.nearest(_factors(layer, 0, 1, 0)))
    return finish(layer, y)


@operator("custom BatchMatMulV2", operands=(0, 1))
def tensorflow_batch_matmul(layer: Layer, a: Value, b: Value, *, packed: bytes) -> Value:
    options = flexible_options(packed, adj_x=False, adj_y=False, T=0)
    return batch_matmul(layer, a, b, adjoint_lhs=options["adj_x"], adjoint_rhs=options["adj_y"])


def _average(layer: Layer, x: Value, window: Window) -> Value:
    if not layer.is_integer:
        return ops.average_pool(x, window)
    sums = ops.sum_pool(ops.cast(x, INT32), window)
    counts = np.maximum(ops.window_counts(window), 1)
    return ops.cast(quantization.divide_to_nearest(sums, counts, 8 * x.dtype.itemsize), x.dtype)


@operator("L2_POOL_2D")
@operator("AVERAGE_POOL_2D", "MAX_POOL_2D", kind=Kind.MOVING)
def pool_2d(
    layer: Layer,
    x: Value,
    *,
    padding: int,
    stride_h: int,
    stride_w: int,
    filter_height: int,
    filter_width: int,
    activation: int,
) -> Value:
    inputs = ranked(x, 4).shape[1:3]
    # A stride longer than the input changes nothing, nor does a SAME window far larger than it.
    limits = [LONGEST_TABLE if is_free(extent) else max(extent, 1) for extent in inputs]
    strides = list(map(min, (stride_h, stride_w), limits))
    size = [filter_height, filter_width]
    if padding == SAME:
        size = [min(taps, 4 * limit) for taps, limit in zip(size, limits, strict=True)]
    window = _window(inputs, size, padding, strides)
    match layer.operator.kind:
        case "MAX_POOL_2D":
            y = ops.max_pool(x, window)
        case "AVERAGE_POOL_2D":
            y = _average(layer, x, window)
        case _:
            y = ops.sqrt(ops.average_pool(x * x, window))
    return activate_moved(layer, y, activation)
