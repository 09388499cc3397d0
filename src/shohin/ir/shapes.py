"""Arithmetic on shapes, and the error for those that do not fit."""

from __future__ import annotations

import itertools

from shohin.errors import ModelError
from shohin.ir.extents import same
from shohin.specs import Shape

MAXIMUM_ELEMENTS = 2**40  # Far above any real tensor, and far below where offsets overflow.


class ShapeError(ModelError):
    """A type rule was broken: by the file, or by the shapes that its free dimensions were given."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ShapeError(message)


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of rank {rank}")
    return int(axis) % rank


def broadcast_shape(*shapes: Shape) -> Shape:
    if all(same(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    result = []
    for extents in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        longest = 1
        for extent in extents:
            # In this order, a free extent is compared with 1 only where that decides.
            if same(longest, 1) or same(extent, 1):
                longest *= extent
            elif longest != extent != 1:
                if longest != 1:
                    listed = " and ".join(str(list(shape)) for shape in shapes)
                    raise ShapeError(f"shapes {listed} do not broadcast")
                longest = extent
        result.append(longest)
    return tuple(reversed(result))


def replaced(shape: Shape, axis: int, *extents: int) -> Shape:
    """The shape with one axis replaced by any number of others."""
    return (*shape[:axis], *extents, *shape[axis + 1 :])
