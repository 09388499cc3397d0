"""Convolution and pooling. The file's tensors are channels-first, and the builder's are not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import (
    IndexType,
    as_indices,
    integers,
    same_lengths,
)
from shohin.formats.openvino.registry import Integers, operator
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ir.shapes import normal_axis, require
from shohin.ir.window import Slide, Window
from shohin.ops import resize
from shohin.specs import Array

AutoPad = Literal["explicit", "valid", "same_upper", "same_lower", "notset", "auto"]
Rounding = Literal["floor", "ceil"]
TorchRounding = Literal["floor", "ceil", "ceil_torch"]
Pads = list[tuple[int, int]]


def _channels_last(x: Value) -> Value:
    require(3 <= x.rank <= 5, f"expected a tensor of rank 3, 4 or 5, found {list(x.shape)}")
    return ops.move_axis(x, 1, -1)


def _channels_first(y: Value) -> Value:
    return ops.move_axis(y, -1, 1)


def _pads(
    inputs: Sequence[int],
    spans: Sequence[int],
    strides: Integers,
    begins: Integers,
    ends: Integers,
    auto_pad: AutoPad,
) -> Pads:
    if auto_pad in ("explicit", "notset"):
        begins, ends = (each or (0,) * len(inputs) for each in (begins, ends))
        same_lengths(spatial_axes=inputs, pads_begin=begins, pads_end=ends)
        return list(zip(begins, ends, strict=True))
    if auto_pad == "valid":
        return [(0, 0)] * len(inputs)
    totals = [
        max((-(-extent // stride) - 1) * stride + span - extent, 0)
        for extent, span, stride in zip(inputs, spans, strides, strict=True)
    ]
    halves = [(total // 2, total - total // 2) for total in totals]
    return [(late, early) for early, late in halves] if auto_pad == "same_lower" else halves


def _spans(
    inputs: Sequence[int], kernel: Sequence[int], strides: Integers, dilations: Integers
) -> list[int]:
    same_lengths(spatial_axes=inputs, kernel=kernel, strides=strides, dilations=dilations)
    return [Slide(0, 0, *each).span for each in zip(kernel, strides, dilations, strict=True)]


def _window(
    x: Value,
    kernel: Sequence[int],
    strides: Integers,
    dilations: Integers,
    padding: tuple[Integers, Integers, AutoPad],
    rounding: TorchRounding = "floor",
) -> tuple[Window, Pads]:
    """The window over a channels-last tensor, and its pads. Empty lists have their defaults."""
    inputs = x.shape[1:-1]
    strides, dilations = (each or (1,) * len(inputs) for each in (strides, dilations))
    spans = _spans(inputs, kernel, strides, dilations)
    pads = _pads(inputs, spans, strides, *padding)
    for extent, span, pair in zip(inputs, spans, pads, strict=True):
        require(
            span <= extent + sum(pair) < 2**31,
            f"a window spanning {span} does not fit an axis of {extent} padded by {sum(pair)}",
        )
    inside: Literal["floor", "ceil", "ceil_inside"]
    inside = "ceil_inside" if rounding == "ceil_torch" else rounding
    return ops.window(inputs, kernel, strides, dilations, pads, inside), pads


def _filters(weights: Value, x: Value, grouped: bool) -> tuple[Value, int]:
    """[groups, a, b, kernel...] or [a, b, kernel...] as [kernel..., b, groups * a]; and groups."""
    require(
        weights.rank == x.rank + grouped and weights.size,
        f"filters {list(weights.shape)} do not go with an input of rank {x.rank}",
    )
    merged = ops.reshape(weights, (-1, *weights.shape[2:])) if grouped else weights
    order = [*range(2, merged.rank), 1, 0]
    return ops.transpose(merged, order), weights.shape[0] if grouped else 1


def _convolutions(prefix: str, grouped: bool) -> None:
    @operator(f"{prefix}Convolution", roles="dw")
    def convolution(
        x: Value,
        weights: Value,
        *,
        strides: Integers,
        dilations: Integers,
        pads_begin: Integers = (),
        pads_end: Integers = (),
        auto_pad: AutoPad = "explicit",
    ) -> Value:
        x = _channels_last(x)
        filters, groups = _filters(weights, x, grouped)
        padding = pads_begin, pads_end, auto_pad
        window, _ = _window(x, filters.shape[:-2], strides, dilations, padding)
        return _channels_first(ops.cast(ops.conv(x, filters, window, groups), x.dtype))

    @operator(f"{prefix}ConvolutionBackpropData", roles="dw")
    def transposed_convolution(
        y: Value,
        weights: Value,
        output_shape: Value | None = None,
        *,
        strides: Integers,
        dilations: Integers,
        pads_begin: Integers = (),
        pads_end: Integers = (),
        auto_pad: AutoPad = "explicit",
        output_padding: Integers = (),
    ) -> Value:
        y = _channels_last(y)
        filters, groups = _filters(weights, y, grouped)
        inputs, kernel = y.shape[1:-1], filters.shape[:-2]
        spans = _spans(inputs, kernel, strides, dilations)
        extras = output_padding or (0,) * len(inputs)
        stated = [None] * len(inputs) if output_shape is None else integers(output_shape)
        same_lengths(spatial_axes=inputs, output_padding=extras, output_shape=stated)
        automatic = auto_pad in ("same_upper", "same_lower", "auto")
        pads = _pads(
            inputs, spans, strides, pads_begin, pads_end, "valid" if automatic else auto_pad
        )
        slides = []
        for axis, (extent, (before, after)) in enumerate(zip(stated, pads, strict=True)):
            whole = (inputs[axis] - 1) * strides[axis] + spans[axis] + extras[axis]
            if extent is None:
                extent = whole - before - after
            elif automatic:
                total = max(whole - extent, 0)
                before = total // 2 if auto_pad == "same_lower" else total - total // 2
            require(extent > 0, f"the output cannot have an axis of {extent}")
            slides.append(
                Slide(extent, inputs[axis], kernel[axis], strides[axis], dilations[axis], before)
            )
        x = ops.conv_transpose(y, filters, Window(tuple(slides)), groups)
        return _channels_first(ops.cast(x, y.dtype))


_convolutions("", grouped=False)
_convolutions("Group", grouped=True)


def _pooled_window(
    x: Value,
    kernel: Integers,
    strides: Integers,
    dilations: Integers,
    padding: tuple[Integers, Integers, AutoPad],
    rounding: TorchRounding,
) -> tuple[Window, Pads]:
    require(min((0, *padding[0], *padding[1])) == 0, "a pool's pads cannot be negative")
    return _window(x, kernel, strides, dilations, padding, rounding)


def _flat_indices(x: Value, window: Window, found: Value, axis: int) -> Value:
    """The winners' places in the channels-first input, numbered afresh from `axis` inwards.

    A window in which nothing was `found` points at the first cell of its plane.
    """
    batch, *spatial, channels = x.shape
    cells = ops.full((), 0, np.int64)
    for extent, position in zip(spatial, ops.max_pool_positions(x, window), strict=True):
        cells = cells * extent + position
    planes = np.arange(batch * channels, dtype=np.int64) * math.prod(spatial)
    starts = ops.constant(planes.reshape(batch, *[1] * len(spatial), channels))
    period = math.prod((batch, channels, *spatial)[normal_axis(axis, x.rank) :])
    return ops.remainder(ops.where(found, cells, 0) + starts, max(period, 1))


@operator("MaxPool", 14)
def max_pool(
    x: Value,
    *,
    kernel: Integers,
    strides: Integers,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    dilations: Integers = (),
    rounding_type: TorchRounding = "floor",
    auto_pad: AutoPad = "explicit",
    index_element_type: IndexType = "i64",
    axis: int = 0,
) -> list[Value]:
    """The search starts from the lowest finite number, which padding, NaN and -inf never beat."""
    x = _channels_last(x)
    padding = pads_begin, pads_end, auto_pad
    window, _ = _pooled_window(x, kernel, strides, dilations, padding, rounding_type)
    best = ops.max_pool(x, window)
    lowest = float(np.finfo(x.dtype).min) if is_float(x.dtype) else int(np.iinfo(x.dtype).min)
    found = best > lowest
    indices = as_indices(_flat_indices(x, window, found, axis), index_element_type)
    return [_channels_first(each) for each in (ops.where(found, best, lowest), indices)]


@operator("MaxPool", 8)
def max_pool_8(
    x: Value,
    *,
    kernel: Integers,
    strides: Integers,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    dilations: Integers = (),
    rounding_type: Rounding = "floor",
    auto_pad: AutoPad = "explicit",
    index_element_type: IndexType = "i64",
    axis: int = 0,
) -> list[Value]:
    return max_pool(
        x,
        kernel=kernel,
        strides=strides,
        pads_begin=pads_begin,
        pads_end=pads_end,
        dilations=dilations,
        rounding_type=rounding_type,
        auto_pad=auto_pad,
        index_element_type=index_element_type,
        axis=axis,
    )


@operator("MaxPool", 1)
def max_pool_1(
    x: Value,
    *,
    kernel: Integers,
    strides: Integers,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    rounding_type: Rounding = "floor",
    auto_pad: AutoPad = "explicit",
) -> Value:
    return max_pool(
        x,
        kernel=kernel,
        strides=strides,
        pads_begin=pads_begin,
        pads_end=pads_end,
        rounding_type=rounding_type,
        auto_pad=auto_pad,
    )[0]


@operator("AvgPool")
def average_pool(
    x: Value,
    *,
    kernel: Integers,
    strides: Integers,
    exclude_pad: bool,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    dilations: Integers = (),
    rounding_type: TorchRounding = "floor",
    auto_pad: AutoPad = "explicit",
) -> Value:
    x = _channels_last(x)
    padding = pads_begin, pads_end, auto_pad
    window, pads = _pooled_window(x, kernel, strides, dilations, padding, rounding_type)
    # Where padding counts and there is any, so do the cells that rounding up adds after it.
    counted = [(axis.before, max(axis.after, 0)) for axis in window.axes]
    padded = not exclude_pad and any(map(any, pads))
    return _channels_first(ops.average_pool(x, window, counted if padded else None))


def _bins(x: Value, output_shape: Value) -> list[tuple[Array, Array]]:
    """On each spatial axis, where each output's cells start and stop. Neighbours may overlap."""
    sizes, inputs = integers(output_shape), _channels_last(x).shape[1:-1]
    same_lengths(spatial_axes=inputs, output_shape=sizes)
    require(
        min(*sizes, *inputs) > 0 and math.prod(sizes) * math.prod(inputs) < 2**32,
        f"cannot pool {list(inputs)} to {sizes}",
    )
    edges = [np.arange(size + 1) * whole / size for size, whole in zip(sizes, inputs, strict=True)]
    return [(np.floor(each[:-1]).astype(int), np.ceil(each[1:]).astype(int)) for each in edges]


@operator("AdaptiveAvgPool", 8)
def adaptive_average_pool(x: Value, output_shape: Value) -> Value:
    bins = _bins(x, output_shape)
    if all(np.array_equal(starts[1:], stops[:-1]) for starts, stops in bins):
        kernel = tuple(int(stops[0]) for _, stops in bins)
        return average_pool(x, kernel=kernel, strides=kernel, exclude_pad=True)
    for axis, (starts, stops) in enumerate(bins, 2):
        cells = np.arange(x.shape[axis])[:, None]
        shares = ops.constant(((cells >= starts) & (cells < stops)) / (stops - starts), x.dtype)
        x = ops.move_axis(ops.matmul(ops.move_axis(x, axis, -1), shares), -1, axis)
    return x


@operator("AdaptiveMaxPool", 8)
def adaptive_max_pool(
    x: Value, output_shape: Value, *, index_element_type: IndexType = "i64"
) -> list[Value]:
    """The maxima, and their places in their planes."""
    bins = _bins(x, output_shape)
    table = np.zeros((1, 1), np.int64)  # Each output's cells; a small bin repeats its last ones.
    for extent, (starts, stops) in zip(x.shape[2:], bins, strict=True):
        cells = np.minimum(starts[:, None] + np.arange((stops - starts).max()), stops[:, None] - 1)
        table = table[:, None, :, None] * extent + cells[:, None, :]
        table = table.reshape(len(table) * len(cells), -1)
    planes = ops.reshape(x, (*x.shape[:2], math.prod(x.shape[2:])))
    windows = ops.reshape(resize.pick(planes, 2, table.ravel()), (*x.shape[:2], *table.shape))
    winners = ops.arg_extreme("maximum", windows, 3) + ops.iota([len(table)]) * table.shape[1]
    places = as_indices(ops.gather(ops.constant(table.ravel()), winners), index_element_type)
    shape = (*x.shape[:2], *(len(starts) for starts, _ in bins))
    return [ops.reshape(each, shape) for each in (ops.reduce_max(windows, 3), places)]
