"""The geometry of a sliding window, shared by convolution and pooling."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from shohin.ir.extents import as_extent, most, surely
from shohin.ir.shapes import require
from shohin.specs import Shape

Padding = Sequence[tuple[int, int]] | Literal["same_upper", "same_lower"] | None


@dataclass(frozen=True)
class Slide:
    """One axis: tap k of output o reads input o * stride + k * dilation - before, if it exists."""

    inputs: int
    outputs: int
    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0

    def __post_init__(self) -> None:
        require(
            min(self.size, self.stride, self.dilation) > 0,
            f"kernel {self.size}, stride {self.stride} and dilation {self.dilation} "
            "must all be positive",
        )

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """How far the last window reaches past the input; negative if it stops short."""
        return (self.outputs - 1) * self.stride + self.span - self.before - self.inputs

    @property
    def is_padded(self) -> bool:
        """Whether a window may reach outside the input."""
        return not (surely(self.before, 0) and surely(self.after, 0))

    def source(self, output: int, tap: int) -> int:
        return output * self.stride + tap * self.dilation - self.before

    def reach(self, tap: int) -> range:
        """The outputs for which this tap falls inside the input."""
        offset = self.source(0, tap)
        first = max(0, -(offset // self.stride))
        return range(first, min(self.outputs, (self.inputs - 1 - offset) // self.stride + 1))


@dataclass(frozen=True)
class Window:
    """A slide for each spatial axis of a channels-last tensor [batch, spatial..., channels]."""

    axes: tuple[Slide, ...]

    @property
    def inputs(self) -> Shape:
        return tuple(axis.inputs for axis in self.axes)

    @property
    def outputs(self) -> Shape:
        return tuple(axis.outputs for axis in self.axes)

    @property
    def size(self) -> Shape:
        return tuple(axis.size for axis in self.axes)

    @property
    def tap_count(self) -> int:
        return math.prod(self.size)

    def taps(self) -> Iterator[tuple[Shape, tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap that touches the input, with the slices of input and output that it joins."""
        for tap in itertools.product(*map(range, self.size)):
            reaches = [axis.reach(each) for axis, each in zip(self.axes, tap, strict=True)]
            if all(reaches):
                sources = [
                    slice(
                        axis.source(reach[0], each), axis.source(reach[-1], each) + 1, axis.stride
                    )
                    for axis, each, reach in zip(self.axes, tap, reaches, strict=True)
                ]
                targets = [slice(reach.start, reach.stop) for reach in reaches]
                yield tap, (slice(None), *sources), (slice(None), *targets)


def window(
    inputs: Sequence[int],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    padding: Padding = None,
    rounding: Literal["floor", "ceil", "ceil_inside"] = "floor",
) -> Window:
    """The usual arithmetic. "ceil_inside" drops a last window that starts in the end padding."""
    rank = len(inputs)
    strides = [1] * rank if strides is None else strides
    dilations = [1] * rank if dilations is None else dilations
    pads = [(0, 0)] * rank if padding is None or isinstance(padding, str) else padding
    require(
        rank > 0 and len(size) == len(strides) == len(dilations) == len(pads) == rank,
        f"kernel {list(size)}, strides {list(strides)}, dilations {list(dilations)} and "
        f"pads {list(pads)} must each have one entry for each of {rank} spatial axes",
    )
    axes = []
    for extent, taps, stride, dilation, (before, after) in zip(
        inputs, size, strides, dilations, pads, strict=True
    ):
        taps, stride, dilation = int(taps), int(stride), int(dilation)
        span = Slide(extent, 0, taps, stride, dilation).span
        if isinstance(padding, str):
            total = most((-(-extent // stride) - 1) * stride + span - extent, 0)
            before = total // 2 if padding == "same_upper" else total - total // 2
            after = total - before
        room = extent + before + after - span
        outputs = (room // stride if rounding == "floor" else -(-room // stride)) + 1
        if rounding == "ceil_inside" and (outputs - 1) * stride >= extent + before:
            outputs -= 1
        require(
            outputs > 0 or extent == 0,
            f"a window spanning {span} does not fit an axis of {extent} padded by {before + after}",
        )
        axes.append(
            Slide(*map(as_extent, (extent, max(outputs, 0), taps, stride, dilation, before)))
        )
    return Window(tuple(axes))
