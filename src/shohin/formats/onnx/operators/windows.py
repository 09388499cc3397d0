"""Convolution and pooling. ONNX is channels-first and the graph is channels-last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.onnx.lowering import Context
from shohin.formats.onnx.operators.common import (
    channels_first,
    channels_last,
    powers,
    root,
    widened,
)
from shohin.formats.onnx.registry import operator
from shohin.ir.core import Value
from shohin.ir.extents import most
from shohin.ir.quantized import widen_weights
from shohin.ir.shapes import require
from shohin.ir.window import Padding, Slide, Window
from shohin.runtime import limits

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]
Integers = list[int] | None


def pad_pairs(pads: Sequence[int] | None, rank: int) -> list[tuple[int, int]]:
    pads = pads or [0] * (2 * rank)
    require(len(pads) == 2 * rank, f"expected {2 * rank} pads, found {list(pads)}")
    return list(zip(pads[:rank], pads[rank:], strict=True))


def slide_over(
    x: Value,
    size: Sequence[int],
    auto_pad: AutoPad,
    pads: Integers,
    strides: Integers,
    dilations: Integers,
    ceil_mode: int = 0,
) -> Window:
    """The window over a channels-first tensor."""
    require(min(pads or [0]) >= 0, f"pads cannot be negative, but are {pads}")
    padding: Padding = pad_pairs(None if auto_pad == "VALID" else pads, x.rank - 2)
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        padding, ceil_mode = "same_upper" if auto_pad == "SAME_UPPER" else "same_lower", 0
    rounding: Literal["floor", "ceil_inside"] = "ceil_inside" if ceil_mode else "floor"
    return ops.window(x.shape[2:], size, strides or None, dilations or None, padding, rounding)


def kernel_of(x: Value, weights: Value, kernel_shape: Integers) -> tuple[int, ...]:
    require(weights.rank == x.rank > 2, f"filters {weights.type} do not go with {x.type}")
    size = weights.shape[2:]
    require(
        not kernel_shape or tuple(kernel_shape) == size,
        f"kernel_shape is {kernel_shape}, but the filters are {list(size)}",
    )
    return size


def _filters(weights: Value) -> Value:
    return ops.transpose(weights, (*range(2, weights.rank), 1, 0))


def _biased(y: Value, bias: Value | None) -> Value:
    if bias is None:
        return channels_first(y)
    require(bias.shape == y.shape[-1:], f"expected {y.shape[-1]} biases, found {bias.type}")
    return channels_first(y + ops.widen(bias))


def convolve(x: Value, weights: Value, bias: Value | None, window: Window, groups: int) -> Value:
    return _biased(ops.conv(channels_last(x), _filters(weights), window, groups), bias)


@operator("Conv")
def conv(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    window = slide_over(x, kernel_of(x, weights, kernel_shape), auto_pad, pads, strides, dilations)
    return ops.cast(convolve(ops.widen(x), widen_weights(weights), bias, window, group), x.dtype)


@operator("ConvTranspose")
@widened
def conv_transpose(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Integers = None,
    group: int = 1,
    kernel_shape: Integers = None,
    output_padding: Integers = None,
    output_shape: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    size, rank = kernel_of(x, weights, kernel_shape), x.rank - 2
    axes = []
    for extent, taps, stride, dilation, extra, (before, after), wanted in zip(
        x.shape[2:],
        size,
        strides or [1] * rank,
        dilations or [1] * rank,
        output_padding or [0] * rank,
        pad_pairs(None if auto_pad == "VALID" else pads, rank),
        output_shape[-rank:] if output_shape else [None] * rank,
        strict=True,
    ):
        whole = (extent - 1) * stride + (taps - 1) * dilation + 1 + extra
        if wanted is None and auto_pad.startswith("SAME"):
            wanted = min(extent * stride, whole)
        if wanted is None:
            wanted = whole - before - after
        else:
            excess = max(whole - wanted, 0)
            before = excess // 2 if auto_pad == "SAME_UPPER" else excess - excess // 2
        require(wanted > 0, f"the padding leaves an axis of {wanted}")
        axes.append(Slide(wanted, extent, taps, stride, dilation, before))
    filters = ops.widen(_filters(weights))
    return _biased(ops.conv_transpose(channels_last(x), filters, Window(tuple(axes)), group), bias)


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    storage_order: Literal[0, 1] = 0,
    strides: Integers = None,
    context: Context,
) -> tuple[Value, ...]:
    image = channels_last(x)
    window = slide_over(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    y = channels_first(ops.max_pool(image, window))
    if not context.wants(1):
        return (y,)
    spatial = x.shape[2:]
    planes = ops.arange(x.shape[0] * x.shape[1]) * math.prod(spatial)
    indices = ops.reshape(planes, (x.shape[0], *[1] * len(spatial), x.shape[1]))
    for axis, position in enumerate(ops.max_pool_positions(image, window)):
        step = math.prod(spatial[:axis] if storage_order else spatial[axis + 1 :])
        indices = indices + position * step
    return y, channels_first(indices)


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    rank = x.rank - 2
    axes = zip(x.shape[2:], kernel_shape, strides or [1] * rank, pad_pairs(pads, rank), strict=True)
    shape = (*x.shape[:2], *((n - 1) * step + taps - sum(pair) for n, taps, step, pair in axes))
    if output_shape is not None:
        shape = tuple(ops.known_extents(output_shape))
    return ops.reshape(ops.scatter(ops.full([math.prod(shape)], 0, x.dtype), indices, x), shape)


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    image = channels_last(x)
    window = slide_over(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    counted = None
    if count_include_pad and auto_pad.startswith("SAME"):
        counted = [(axis.before, most(axis.after, 0)) for axis in window.axes]
    elif count_include_pad and auto_pad != "VALID":
        counted = pad_pairs(pads, x.rank - 2)
    return channels_first(ops.average_pool(image, window, counted))


@operator("LpPool")
@widened
def lp_pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Integers = None,
    p: int = 2,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    image = channels_last(x)
    window = slide_over(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    return channels_first(root(ops.sum_pool(powers(image, p), window), p))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return channels_first(ops.reduce_mean(channels_last(x), range(1, x.rank - 1), keep=True))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return channels_first(ops.reduce_max(channels_last(x), range(1, x.rank - 1), keep=True))


@operator("GlobalLpPool")
@widened
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    total = ops.reduce_sum(powers(channels_last(x), p), range(1, x.rank - 1), keep=True)
    return channels_first(root(total, p))


@operator("Col2Im")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    dilations: Integers = None,
    pads: Integers = None,
    strides: Integers = None,
) -> Value:
    spatial, block = ops.known_integers(image_shape), ops.known_integers(block_shape)
    padding = pad_pairs(pads, len(spatial))
    window = ops.window(spatial, block, strides or None, dilations or None, padding)
    require(
        x.rank == 3
        and x.shape[1] % window.tap_count == 0
        and x.shape[2] == math.prod(window.outputs),
        f"{x.type} does not hold the blocks {block} of an image {spatial}",
    )
    cells = math.prod(spatial)
    limits.require((cells + window.tap_count * x.shape[2]) * 8, "the table of an image's cells")
    numbers = np.arange(cells).reshape(1, *spatial)
    targets = np.full((*block, 1, *window.outputs), cells)  # Padding goes to one spare cell.
    for tap, source, target in window.taps():
        targets[tap][target] = numbers[source]
    planes = (x.shape[0], x.shape[1] // window.tap_count)
    image = ops.full((*planes, cells + 1), 0, x.dtype)
    updates = ops.reshape(x, (*planes, targets.size))
    image = ops.scatter(image, ops.constant(targets.reshape(-1)), updates, 2, "add", check=False)
    return ops.reshape(ops.slice_axis(image, 2, 0, cells), (*planes, *spatial))
