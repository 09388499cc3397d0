"""Convolution and pooling."""

from __future__ import annotations

from shohin import ops
from shohin.formats.nntrainer.document import Section
from shohin.formats.nntrainer.registry import WEIGHT_KEYS, Layer, dimensions, layer_type
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ir.window import Padding, Window

MOST_TAPS = 2**24  # Outputs times window size along one axis; real models stay below 2**18.
_CONVOLUTION_KEYS = ("filters", "kernel_size", "stride", "dilation", "padding", *WEIGHT_KEYS)
_CHANNELS_LAST = (0, 2, 3, 1)
_CHANNELS_FIRST = (0, 3, 1, 2)


def _padding(keys: Section, rank: int) -> Padding:
    """For height and width. A one-dimensional layer pads only its width."""
    word = keys.text("padding", "valid").lower()
    if word == "valid":
        return None
    if word == "same" or (word == "causal" and rank == 1):
        return "same_upper"
    numbers = keys.integers("padding", least=0) if word[0].isdigit() else []
    if len(numbers) not in (1, rank, 2 * rank):
        others = "causal, or 1 or 2 numbers" if rank == 1 else "or 1, 2 or 4 numbers"
        raise keys.wrong("padding", f"valid, same, {others}")
    sides = [number for number in numbers for _ in range(2 * rank // len(numbers))]
    top, bottom, left, right = [0, 0, *sides][-4:]
    return [(top, bottom), (left, right)]


def _window(keys: Section, x: Value, size_key: str, rank: int) -> Window:
    size = keys.per_axis(size_key, rank)
    strides, dilations = keys.per_axis("stride", rank, 1), keys.per_axis("dilation", rank, 1)
    size, strides, dilations = ([1, *each][-2:] for each in (size, strides, dilations))
    window = ops.window(x.shape[2:], size, strides, dilations, _padding(keys, rank))
    if keys.text("padding", "").lower() == "causal":  # As much as "same" adds, all on the left.
        total = window.axes[1].before + max(window.axes[1].after, 0)
        window = ops.window(x.shape[2:], size, strides, dilations, [(0, 0), (total, 0)])
    require(
        all(axis.outputs * axis.size <= MOST_TAPS for axis in window.axes),
        f"a window of {size} at {list(window.outputs)} positions is too large",
    )
    return window


def _convolution(layer: Layer, x: Value, rank: int) -> Value:
    window, count = _window(layer.keys, x, "kernel_size", rank), layer.keys.integer("filters")
    filters = layer.weight("filter", (count, x.shape[1], *window.size))
    y = ops.conv(ops.transpose(x, _CHANNELS_LAST), ops.transpose(filters, (2, 3, 1, 0)), window)
    bias = layer.bias("bias", count)
    return ops.transpose(y if bias is None else y + bias, _CHANNELS_FIRST)


@layer_type("conv2d", *_CONVOLUTION_KEYS, size_key="filters")
def conv2d(layer: Layer, x: Value) -> Value:
    return _convolution(layer, x, 2)


@layer_type("conv1d", *_CONVOLUTION_KEYS, size_key="filters")
def conv1d(layer: Layer, x: Value) -> Value:
    require(x.shape[2] == 1, f"expected an input of channels:1:length, found {dimensions(x)}")
    return _convolution(layer, x, 1)


@layer_type("pooling2d", "pooling", "pool_size", "stride", "padding")
def pooling2d(layer: Layer, x: Value) -> Value:
    keys, pixels = layer.keys, ops.transpose(x, _CHANNELS_LAST)
    kind = keys.choice("pooling", ("max", "average", "global_max", "global_average"))
    if kind.startswith("global_"):
        window = ops.window(x.shape[2:], x.shape[2:])
        if "pool_size" not in keys:
            keys = keys.with_value("pool_size", ",".join(map(str, window.size)))
        require(
            _window(keys, x, "pool_size", 2) == window,
            f"{kind} covers the whole image, so it takes no pool_size, stride or padding",
        )
    else:
        window = _window(keys, x, "pool_size", 2)
    if kind == "global_average":
        return ops.transpose(ops.reduce_mean(pixels, (1, 2), keep=True), _CHANNELS_FIRST)
    pooled = ops.average_pool(pixels, window) if kind == "average" else ops.max_pool(pixels, window)
    return ops.transpose(pooled, _CHANNELS_FIRST)
