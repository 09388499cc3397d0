"""Small operators that ONNX Runtime has beyond the standard.

Some were written by exporters before the standard had their like. Those with no domain were
ONNX's own experiments, and live on in files that were converted from Caffe and Core ML.
"""

from __future__ import annotations

from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.operators import decoders, fused, indexing, sampling, shapes, windows
from shohin.formats.onnx.operators.common import channels_first, channels_last, known_integer
from shohin.formats.onnx.operators.quantized import dequantize, quantize, quantized_conv
from shohin.formats.onnx.operators.windows import AutoPad, Integers
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.ir.shapes import normal_axis, require
from shohin.ops import matrices, regions, searching

operator("com.microsoft.GatherND")(indexing.gather_nd)
operator("com.microsoft.GridSample")(sampling.sample_grid)
operator("com.microsoft.TransposeMatMul")(fused.matmul)
operator("com.microsoft.Trilu")(shapes.triangle)
operator("DynamicSlice", standard=False)(shapes.slice_)


@operator("Affine", standard=False)
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return x * alpha + beta


@operator("Scale", standard=False)
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    return x * scale


@operator("ImageScaler", standard=False)
def scale_image(x: Value, *, bias: list[float] | None = None, scale: float = 1.0) -> Value:
    return x * scale + ops.along_axis(ops.constant(bias or [0], x.dtype), 1, x.rank)


@operator("ScaledTanh", standard=False)
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.tanh(x * beta) * alpha


@operator("ParametricSoftplus", standard=False)
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return ops.softplus(x * beta) * alpha


@operator("Crop", standard=False)
def crop(x: Value, *, border: list[int], scale: Integers = None) -> Value:
    """`scale` is the size of the result, and overrides the right and bottom borders."""
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    y = ops.slice_axis(ops.slice_axis(x, 2, top, top + height), 3, left, left + width)
    require(min(border) >= 0 and y.shape[2:] == (height, width), f"it does not fit {x.type}")
    return y


@operator("com.microsoft.ExpandDims")
def expand_dimensions(x: Value, axis: Value) -> Value:
    return ops.expand_axis(x, known_integer(axis))


@operator("com.microsoft.Range")
def counted(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return shapes.range_(start, limit, delta or ops.constant(1, start.dtype))


@operator("com.microsoft.Inverse")
def inverse(x: Value) -> Value:
    return ops.cast(matrices.inverse(ops.widen(x)), x.dtype)


@operator("com.microsoft.Unique")
def unique(x: Value) -> tuple[Value, ...]:
    items, _, places, counts = searching.unique(x, None, in_order=False)
    return items, places, counts


@operator("com.microsoft.UnfoldTensor")
def unfold(x: Value, *, size: int, dim: int = -1, step: int = 1) -> Value:
    """PyTorch's Tensor.unfold."""
    axis = normal_axis(dim, x.rank)
    require(step > 0 and 0 < size <= x.shape[axis], f"no windows of {size} fit {x.type}")
    starts = ops.iota(((x.shape[axis] - size) // step + 1, 1)) * step
    return ops.move_axis(ops.gather(x, starts + ops.iota([size]), axis, check=False), axis + 1, -1)


@operator("com.microsoft.CropAndResize")
def crop_and_resize(
    x: Value,
    rois: Value,
    samples: Value,
    size: Value,
    *,
    extrapolation_value: float = 0.0,
    mode: Literal["bilinear", "nearest"] = "bilinear",
) -> Value:
    points = ops.known_integers(size)
    return regions.crop_and_resize(x, rois, samples, points, extrapolation_value, mode == "nearest")


@operator("com.microsoft.ScaledSiLU")
def scaled_swish(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    factor = alpha if scale is None else ops.cast(scale, FLOAT32)
    return ops.swish(ops.cast(ops.cast(x, FLOAT32) * factor, x.dtype))


@operator("com.microsoft.MRotaryEmbedding")
def rotate_by_three_positions(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: list[int],
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each pair of a head turns by the token's time, its row or its column."""
    require(positions.rank == 3 == positions.shape[0] == len(mrope_section), "it needs 3 positions")
    half = sum(mrope_section)
    heads = x if x.rank == 4 else decoders.split_heads(x, num_heads or x.shape[2] // (2 * half))
    require(2 * half == (rotary_embedding_dim or heads.shape[3]), "its sections do not fill a head")
    kinds = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        pairs = np.arange(half)
        kinds = np.where(pairs < 3 * np.array(mrope_section)[pairs % 3], pairs % 3, 0)
    chosen = ops.constant(np.arange(3).reshape(3, 1, 1, 1) == kinds)
    rows = (ops.slice_axis(ops.gather(each, positions), 3, 0, half) for each in (cosines, sines))
    same, other = (ops.reduce_sum(ops.where(chosen, ops.widen(row) * scale, 0), 0) for row in rows)
    y = decoders.rotate(heads, same, other, bool(interleaved))
    return y if x.rank == 4 else decoders.join_heads(y)


@operator("com.microsoft.MatMulInteger16")
def matmul_of_halfwords(a: Value, b: Value) -> Value:
    return ops.matmul(ops.cast(a, INT32), ops.cast(b, INT32))


@operator("com.microsoft.QLinearWhere")
def quantized_where(condition: Value, *factors: Value) -> Value:
    require(len(factors) == 8, "it needs a scale and a zero point for both choices and its result")
    first, second = (quantize(dequantize(*factors[at : at + 3]), *factors[6:]) for at in (0, 3))
    return ops.where(condition, first, second)


@operator("com.microsoft.QLinearConv")
def quantized_conv_in_either_layout(
    x: Value,
    *factors: Value,
    auto_pad: AutoPad = "NOTSET",
    channels_last: int = 0,
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    y = quantized_conv(
        channels_first(x) if channels_last else x,
        *factors,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return ops.move_axis(y, 1, -1) if channels_last else y


@operator("com.microsoft.NhwcMaxPool")
def max_pool_of_pixels(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    planes = channels_first(x)
    window = windows.slide_over(planes, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return ops.max_pool(channels_last(planes), window)
