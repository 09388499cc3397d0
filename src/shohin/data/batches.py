"""A batch that the caller made, for one step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shohin.data.augmenting import Variation
from shohin.data.inputs import Feed, as_array, is_picture
from shohin.data.labels import Encoder, Labels, label_for
from shohin.data.records import in_model_order
from shohin.errors import InputError
from shohin.specs import Array, Shape, format_shape


def convert_batch(
    feeds: Sequence[Feed],
    target: Encoder | None,
    loss: str,
    x: Any,
    y: Any,
    vary: Callable[[int], Variation] | None = None,
) -> tuple[list[Array], Labels]:
    """`vary` gives the changes to make to each row."""
    given = in_model_order(x, [feed.spec for feed in feeds])
    pairs = [(feed, _listed(each)) for feed, each in zip(feeds, given, strict=True)]
    if all(isinstance(each, np.ndarray) and _is_single(feed, each) for feed, each in pairs):
        pairs = [(feed, as_array(each)[None]) for feed, each in pairs]
    count = next((len(each) for _, each in pairs if isinstance(each, list) or each.ndim), 1)
    variations = None if vary is None else [vary(row) for row in range(count)]
    inputs = [feed.convert_batch(each, variations) for feed, each in pairs]
    if target is None:
        if y is not None:
            raise InputError(f"the loss {loss!r} takes no y")
        return inputs, None
    if y is None:
        return inputs, target.encode(None)
    rows = [target.encode(row) for row in _rows(y, count)]

    def stacked(parts: Sequence[Any]) -> Array:
        if variations is not None:
            parts = [
                variation.label(part) for variation, part in zip(variations, parts, strict=True)
            ]
        if len({part.shape for part in parts}) > 1:
            raise InputError("the labels differ in shape; pad them")
        return np.stack(parts)

    if isinstance(first := rows[0], dict):
        return inputs, {key: stacked([label_for(row, key) for row in rows]) for key in first}
    return inputs, stacked(rows)


def _rows(y: Any, count: int) -> Sequence[Any]:
    if isinstance(y, Mapping):
        parts = [_rows(part, count) for part in y.values()]
        return [dict(zip(y, row, strict=True)) for row in zip(*parts, strict=True)]
    if isinstance(y, list | tuple) and len(y) == count:
        return y
    rows = as_array(y)
    if count == 1 and rows.shape[:1] != (1,):
        rows = rows[None]
    if rows.shape[:1] != (count,):
        shape = format_shape(rows.shape)
        raise InputError(f"the batch has {count} samples, but y has shape {shape}")
    return list(rows)


def _is_single(feed: Feed, array: Array) -> bool:
    return feed.lacks_batch_axis(array.shape) or (array.ndim == 1 and feed.is_sound(array))


def _listed(given: Any) -> Array | list[Any]:
    """Images go one by one: NumPy would lose their palettes and modes, and needs one size."""
    if is_picture(given):
        return [given]
    if isinstance(given, list | tuple) and any(map(is_picture, given)):
        return list(given)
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
