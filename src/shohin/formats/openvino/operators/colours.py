"""RGB from the YUV that cameras and video decoders give, by BT.601.

Images are channels-last. Each 2 x 2 block of pixels shares its U and V. NV12 stores those in
pairs, and I420 in two planes. Either may come as one tensor, with them below the rows of Y.
"""

from __future__ import annotations

from collections.abc import Sequence

from shohin import ops
from shohin.formats.openvino.registry import operator
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, is_float
from shohin.ir.shapes import require


def _levels(x: Value, like: Value) -> Value:
    x = ops.clip(x, 0, 255)
    return ops.cast(x if is_float(like.dtype) else ops.round_away(x), like.dtype)


def _planes(given: Sequence[Value], paired: bool) -> list[Value]:
    """Y as [images, rows / 2, 2, columns / 2, 2], and U and V shaped to broadcast against it."""
    first, *rest = given
    require(len(rest) in (0, 1 if paired else 2), f"an image cannot have {len(given)} planes")
    require(first.rank == 4 and first.shape[3] == 1, f"{first.type} is not a plane of Y")
    batch, height, width, _ = first.shape
    require(
        height % (2 if rest else 3) == width % 2 == 0,
        f"{first.type} does not hold an image of even height and width",
    )
    rows, columns = height // (2 if rest else 3), width // 2
    if not rest:
        first, below = ops.split(first, 1, [2 * rows, rows])
        rest = [below] if paired else ops.split(ops.reshape(below, (batch, 2, -1)), 1, [1, 1])
    if paired:
        rest = ops.split(ops.reshape(rest[0], (batch, rows, columns, 2)), 3, [1, 1])
    shared = (ops.reshape(each, (batch, rows, 1, columns, 1)) for each in rest)
    return [ops.reshape(first, (batch, rows, 2, columns, 2)), *shared]


def _register(colours: str, order: slice) -> None:
    def decoded(given: Sequence[Value], paired: bool) -> Value:
        y, u, v = (ops.cast(each, FLOAT32) for each in _planes(given, paired))
        light, u, v = (y - 16) * 1.164, u - 128, v - 128
        channels = [light + v * 1.596, light - u * 0.391 - v * 0.813, light + u * 2.018]
        pixels = ops.stack([_levels(each, given[0]) for each in channels[order]], -1)
        return ops.reshape(pixels, (y.shape[0], 2 * y.shape[1], 2 * y.shape[3], 3))

    @operator(f"NV12to{colours}", 8, "d*")
    def from_nv12(first: Value, *rest: Value) -> Value:
        return decoded([first, *rest], paired=True)

    @operator(f"I420to{colours}", 8, "d*")
    def from_i420(first: Value, *rest: Value) -> Value:
        return decoded([first, *rest], paired=False)


_register("RGB", slice(None))
_register("BGR", slice(None, None, -1))
