"""3 x 3 convolution of stride 1 by Winograd's F(2x2, 3x3) or F(4x4, 3x3), in one kernel.

The result is cut into square cells of `order` pixels. A band of cells has its patches of x
transformed into scratch; for each of the (order + 2)^2 points, the register tile multiplies them by
the transformed filters; and the products are transformed back into the epilogue. So nothing but x,
the filters and the result leaves the cache.

x has any strides but contiguous channels. The filters are packed as [panel][point][depth][width].
Pixels past the edge are read as zeros and not stored. The epilogue may work in place. A task is a
band against a range of panels.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shohin.backend.codegen.function import Function, dot, smaller, unravel
from shohin.backend.codegen.vector import INDEX, Index, Pointer, Vector
from shohin.backend.kernels.formula import Epilogue, Formula
from shohin.backend.kernels.kernel import Kernel, divide_up, even_size, round_up, share
from shohin.backend.kernels.tile import Ahead, Tile, odd_lines, tile_rows
from shohin.ir.dtypes import FLOAT32
from shohin.ir.extents import bounds, is_free, least, most
from shohin.ir.window import Window
from shohin.specs import Array, DType

_GROUP_COLUMNS = 32  # Of the products that are held before they are transformed back.
# F(4x4) interpolates at 0, infinity and plus and minus these. With 1 and 2, it errs thrice as much.
_NEAR, _FAR = math.sqrt(0.5), math.sqrt(2)


def filter_matrix(order: int) -> Array:
    """Takes a filter's 9 taps to its points."""
    if order == 2:
        middle = [[0.5, 0.5, 0.5], [0.5, -0.5, 0.5]]
    else:
        points = [(_NEAR, -1.5), (-_NEAR, -1.5), (_FAR, 6), (-_FAR, 6)]
        middle = [[point**power / divisor for power in range(3)] for point, divisor in points]
    one_axis = np.array([[1, 0, 0], *middle, [0, 0, 1]])
    return np.asarray(np.kron(one_axis, one_axis), np.float32)


def _to_points(d: Sequence[Vector]) -> list[Vector]:
    if len(d) == 4:
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]]
    middle = []
    for point, other_squared in ((_NEAR, 2), (_FAR, 0.5)):
        even, odd = d[2].multiply_add(-other_squared, d[4]), d[1].multiply_add(-other_squared, d[3])
        middle += [odd.multiply_add(point, even), odd.multiply_add(-point, even)]
    return [d[2].multiply_add(-2.5, d[0] + d[4]), *middle, d[3].multiply_add(-2.5, d[1] + d[5])]


def _from_points(m: Sequence[Vector]) -> list[Vector]:
    even, odd = m[1] + m[2], m[1] - m[2]
    if len(m) == 4:
        return [m[0] + even, odd + m[3]]
    far_even, far_odd = m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        far_odd.multiply_add(2, odd) * _NEAR,
        even.multiply_add(0.5, far_even + far_even),
        far_odd.multiply_add(8, odd).multiply_add(_NEAR**3, m[5]),
    ]


@dataclass(frozen=True)
class WinogradKernel(Kernel):
    """Pointers: x, the packed filters, a row of zeros, then the epilogue's."""

    takes_extents = True

    order: int
    images: int
    window: Window
    strides: tuple[int, ...]
    depth: int
    columns: int
    width: int
    epilogue: Formula

    @property
    def dtypes(self) -> list[DType]:
        return [FLOAT32, FLOAT32, FLOAT32, *self.epilogue.dtypes]

    @property
    def operations(self) -> int:
        """Those of the direct convolution, so that profiles compare like with like."""
        return 18 * self.images * math.prod(self.window.outputs) * self.depth * self.columns

    @property
    def _side(self) -> int:
        return self.order + 2

    @cached_property
    def _grid(self) -> list[int]:
        return [self.images, *(divide_up(extent, self.order) for extent in self.window.outputs)]

    @cached_property
    def _band(self) -> tuple[int, int]:
        """The cells of a band, and the height of the tile."""
        cells, target = math.prod(self._grid), self.machine.target
        fitting = target.level2_bytes // 2 // (self._side**2 * self.depth * 4)
        # Each band reads all the filters, which takes longer than multiplying under some 24 cells.
        longest = min(max(fitting, 32), 48)
        if is_free(cells):
            height = tile_rows(target, FLOAT32, 48, self.width)
            longest = round_up(longest, height)
            bands = divide_up(cells, longest)
            bands = most(bands, least(round_up(bands, self.machine.threads), cells // 24))
            return least(round_up(divide_up(cells, bands), height), longest), height
        bands = divide_up(cells, longest)
        if bands > 1:
            bands = (
                round_up(bands, self.machine.threads) if cells >= 24 * self.machine.threads else 1
            )
        height = tile_rows(target, FLOAT32, divide_up(cells, bands), self.width)
        return round_up(divide_up(cells, bands), height), height

    @property
    def _room(self) -> int:
        """The most cells that a band may have."""
        return bounds(self._band[0])[1]

    @property
    def _panels(self) -> int:
        return divide_up(self.columns, self.width)

    @property
    def _group(self) -> int:
        return even_size(self._panels, _GROUP_COLUMNS // self.width)

    @property
    def _items(self) -> list[int]:
        """Bands, and ranges of panels. Each range transforms the band again, so they are few."""
        bands = divide_up(math.prod(self._grid), self._band[0])
        parts = divide_up(self.machine.threads, bands)
        return [bands, least(parts, divide_up(self._panels, self._group))]

    @property
    def tasks(self) -> int:
        return math.prod(self._items) if self.machine.threads > 1 else 1

    @property
    def _point_strides(self) -> tuple[int, int]:
        """Between the points of the patches, and of the products."""
        band = self._room
        return odd_lines(band * self._cell_stride), odd_lines(band * self._group * self.width)

    @property
    def _cell_stride(self) -> int:
        return self.depth + (16 if self.depth % 256 == 0 else 0)

    @property
    def scratch_bytes(self) -> int:
        return self._side**2 * sum(self._point_strides) * 4

    def emit(self, code: Function, pointers: list[Pointer], task: Vector) -> None:
        patches = pointers[-1].retyped(FLOAT32)
        products = patches + self._side**2 * self._point_strides[0]
        pixels, cells = self.images * math.prod(self.window.outputs), math.prod(self._grid)
        epilogue = Epilogue(code, self.epilogue, pointers[3:-1], pixels, self.columns)
        groups, (size, height) = divide_up(self._panels, self._group), self._band
        for item in code.loop(*share(task, self.tasks, math.prod(self._items))):
            band, part = unravel(item, self._items)
            count = smaller(cells - band * size, size)
            for slot in code.loop(0, (count + (height - 1)) // height * height):
                cell = smaller(band * size + slot, cells - 1)
                self._transform_patch(code, pointers, cell, patches + slot * self._cell_stride)
            for group in code.loop(*share(code.index(part), self._items[1], groups)):
                self._multiply(code, patches, pointers[1], products, group, count)
                for first, columns in code.chunk(group, self.columns, self._group * self.width):
                    for slot in code.loop(0, count):
                        source = products + slot * (self._group * self.width)
                        self._finish(code, epilogue, source, band * size + slot, first, columns)

    def _transform_patch(
        self, code: Function, pointers: list[Pointer], cell: Index, destination: Pointer
    ) -> None:
        side, lanes = self._side, code.target.lanes(FLOAT32)
        image, *corner = unravel(cell, self._grid)
        top, left = (
            at * self.order - a.before for at, a in zip(corner, self.window.axes, strict=True)
        )
        addresses, halfway = (
            code.local(INDEX, side * side),
            code.local(FLOAT32, side * side * lanes),
        )
        for row in code.loop(0, side):
            line = pointers[0] + dot([image, top + row, left], self.strides)
            row_inside = code.index(top + row).within(self.window.inputs[0])
            for column in range(side):
                inside = row_inside & code.index(left + column).within(self.window.inputs[1])
                address = (line + column * self.strides[2]).if_else(inside, pointers[2])
                (addresses + row * side + column).store_pointer(address)
        for channel, width in code.strips(self.depth, lanes):
            for row in code.loop(0, side):
                listed = addresses + row * side
                values = [
                    ((listed + n).load_pointer(FLOAT32) + channel).load(width) for n in range(side)
                ]
                for column, value in enumerate(_to_points(values)):
                    (halfway + row * lanes + column * side * lanes).store(value)
            for across in code.loop(0, side):
                values = [
                    (halfway + across * (side * lanes) + n * lanes).load(width) for n in range(side)
                ]
                first = destination + channel + across * self._point_strides[0]
                for down, value in enumerate(_to_points(values)):
                    (first + down * side * self._point_strides[0]).store(value)

    def _multiply(
        self,
        code: Function,
        patches: Pointer,
        filters: Pointer,
        products: Pointer,
        group: Index,
        count: Index,
    ) -> None:
        size, height, points = self._room, self._band[1], self._side**2
        piece, stride = self.depth * self.width, self._group * self.width
        pace = divide_up(self.width * 4, size // height)
        first = group * self._group
        for point in code.loop(0, points):
            for panel in code.loop(0, smaller(self._panels - first, self._group)):
                weights = filters + ((first + panel) * points + point) * piece
                # The panel's next point, or after its last the next group's first.
                skip = (
                    code.index(point)
                    .equals(points - 1)
                    .select((self._group - 1) * points * piece, 0)
                )
                following = (weights + piece + skip).retyped(np.uint8)
                for row in code.loop(0, count, height):
                    tile = Tile(code, FLOAT32, height, self.width, self.width)
                    start = patches + point * self._point_strides[0] + row * self._cell_stride
                    addresses = [start + each * self._cell_stride for each in range(height)]
                    ahead = Ahead(following + row // height * (self.depth * pace), pace)
                    tile.accumulate(addresses, 1, weights, self.depth, ahead)
                    corner = products + point * self._point_strides[1] + row * stride
                    tile.store(corner + panel * self.width, stride)

    def _finish(
        self,
        code: Function,
        epilogue: Epilogue,
        products: Pointer,
        cell: Index,
        first_column: Index,
        columns: int,
    ) -> None:
        side, order, lanes = self._side, self.order, code.target.lanes(FLOAT32)
        (height, width), stride = self.window.outputs, self._point_strides[1]
        image, top, left = unravel(cell, self._grid)
        top, left = top * order, left * order
        halfway = code.local(FLOAT32, order * side * lanes)
        for column, count in code.strips(columns, lanes):
            for across in code.loop(0, side):
                first = products + column + across * stride
                values = [(first + down * side * stride).load(count) for down in range(side)]
                for row, value in enumerate(_from_points(values)):
                    (halfway + across * lanes + row * side * lanes).store(value)
            for down in code.loop(0, smaller(height - top, order)):
                values = [
                    (halfway + down * (side * lanes) + n * lanes).load(count) for n in range(side)
                ]
                pixel = (image * height + top + down) * width + left
                rows = epilogue.along(pixel, first_column + column, order)
                certain = 1 if is_free(width % order) else width % order or order
                for step, value in enumerate(_from_points(values)):
                    with code.when(step < certain or left + step < width):
                        epilogue.finish(rows[step], value)
