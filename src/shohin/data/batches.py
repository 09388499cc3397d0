"""A batch that the caller made, for one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shohin.data.inputs import Feed, as_array, is_picture
from shohin.data.labels import Target
from shohin.data.records import in_model_order
from shohin.errors import InputError
from shohin.specs import Array, Shape, format_shape


def convert_batch(
    feeds: Sequence[Feed], target: Target | None, loss: str, x: Any, y: Any
) -> tuple[list[Array], Array | None]:
    given = in_model_order(x, [feed.spec for feed in feeds])
    pairs = [(feed, _stacked(feed, each)) for feed, each in zip(feeds, given, strict=True)]
    single = all(feed.lacks_batch_axis(array.shape) for feed, array in pairs)
    inputs = [feed.convert_batch(array[None] if single else array) for feed, array in pairs]
    if target is None:
        if y is not None:
            raise InputError(f"the loss {loss!r} is the model's own and takes no y")
        return inputs, None
    if y is None:
        raise InputError(f"the loss {loss!r} needs labels, y")
    count, rows = next((len(array) for array in inputs if array.ndim), 1), as_array(y)
    if count == 1 and rows.shape[:1] != (1,):
        rows = rows[None]
    if rows.shape[:1] != (count,):
        shape = format_shape(rows.shape)
        raise InputError(f"the batch has {count} samples, but y has shape {shape}")
    return inputs, np.stack([target.encode(row) for row in rows])


def _stacked(feed: Feed, given: Any) -> Array:
    """Images go one by one: NumPy would lose their palettes and modes, and needs one size."""
    if is_picture(given):
        return feed.convert_each([given])
    if isinstance(given, list | tuple) and any(map(is_picture, given)):
        return feed.convert_each(given)
    return as_array(given)


def batch_shapes(
    feeds: Sequence[Feed], inputs: Sequence[Array], batch_size: int, own_loss: bool
) -> list[Shape]:
    """The shapes to compile for: a full batch, which serves short ones too, where that can be."""
    shapes = [array.shape for array in inputs]
    counts = {shape[0] for shape in shapes if shape}
    # A file that fixes its first axis may mean something other than a batch by it.
    fixed = any(
        shape and feed.spec.shape and feed.spec.shape[0] == shape[0] and (own_loss or shape[0] > 1)
        for feed, shape in zip(feeds, shapes, strict=True)
    )
    if fixed or len(counts) != 1 or counts.pop() > batch_size:
        return shapes
    return [shape and (batch_size, *shape[1:]) for shape in shapes]
