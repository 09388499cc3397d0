"""Cutting images into patches, putting patches together, and convolving with moved taps."""

from __future__ import annotations

import itertools
import math

import numpy as np

from shohin import ops
from shohin.formats.openvino.operators.operands import integers
from shohin.formats.openvino.operators.windows import AutoPad
from shohin.formats.openvino.registry import Integers, operator
from shohin.ir.core import Value
from shohin.ir.shapes import require
from shohin.ir.window import Padding
from shohin.ops import regions
from shohin.runtime import limits


def _padding(auto_pad: AutoPad, begins: Integers, ends: Integers) -> Padding:
    if auto_pad == "same_upper" or auto_pad == "same_lower":
        return auto_pad
    pairs = list(itertools.zip_longest(begins, ends, fillvalue=0))
    return pairs if pairs and auto_pad != "valid" else None


@operator("ExtractImagePatches", 3, "d")
def extract_patches(
    x: Value, *, sizes: Integers, strides: Integers, rates: Integers, auto_pad: AutoPad
) -> Value:
    """Each tap's channels follow those of the tap before."""
    require(x.rank == 4, f"expected a batch of images, found {x.type}")
    window = ops.window(x.shape[2:], sizes, strides, rates, _padding(auto_pad, (), ()))
    y = ops.pad_constant(x, [(0, 0), (0, 0), *((each.before, each.after) for each in window.axes)])
    for axis, slide in zip((2, 4), window.axes, strict=True):
        taps = ops.iota((slide.size, 1)) * slide.dilation
        y = ops.gather(y, taps + ops.iota((1, slide.outputs)) * slide.stride, axis, check=False)
    return ops.reshape(ops.transpose(y, (0, 2, 4, 1, 3, 5)), (x.shape[0], -1, *window.outputs))


@operator("Col2Im", 15, "d")
def columns_to_image(
    x: Value,
    image_shape: Value,
    block_shape: Value,
    *,
    strides: Integers = (1, 1),
    dilations: Integers = (1, 1),
    pads_begin: Integers = (0, 0),
    pads_end: Integers = (0, 0),
) -> Value:
    """A transposed convolution, whose filter sends each of a block's cells to its own place."""
    spatial, block = integers(image_shape), integers(block_shape)
    pads = _padding("explicit", pads_begin, pads_end)
    window = ops.window(spatial, block, strides, dilations, pads)
    taps = window.tap_count
    require(
        x.rank in (2, 3) and x.shape[-2] % taps == 0 and x.shape[-1] == math.prod(window.outputs),
        f"{x.type} does not hold the blocks {block} of an image {spatial}",
    )
    limits.require(taps * taps * x.dtype.itemsize, "the table of a block's cells")
    cells = ops.constant(np.eye(taps, dtype=x.dtype).reshape(*block, 1, taps))
    planes = ops.move_axis(ops.reshape(x, (-1, taps, *window.outputs)), 1, -1)
    y = ops.conv_transpose(planes, cells, window)
    return ops.reshape(y, (*x.shape[:-2], x.shape[-2] // taps, *spatial))


@operator("DeformableConvolution", roles="ddwd")
def deformable_convolution(
    x: Value,
    offsets: Value,
    weights: Value,
    mask: Value | None = None,
    *,
    strides: Integers,
    dilations: Integers,
    pads_begin: Integers = (),
    pads_end: Integers = (),
    auto_pad: AutoPad = "explicit",
    group: int = 1,
    deformable_group: int = 1,
    bilinear_interpolation_pad: bool = False,
) -> Value:
    require(x.rank == weights.rank == 4, f"filters {weights.type} do not go with {x.type}")
    require(min(group, deformable_group) > 0, "the numbers of groups must be positive")
    padding = _padding(auto_pad, pads_begin, pads_end)
    window = ops.window(x.shape[2:], weights.shape[2:], strides, dilations, padding)
    return regions.deformed_conv(
        x, weights, offsets, mask, window, group, deformable_group, bilinear_interpolation_pad
    )
