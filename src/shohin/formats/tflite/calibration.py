"""Making a fine-tuned model integer again: scales for its weights, activations and biases.

Each tensor keeps its scheme: its type, per tensor or per channel, symmetric or not. The scales
are those that `lowering` rounded with while training.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shohin import ops
from shohin.errors import InputError
from shohin.formats.tflite.draft import Draft
from shohin.formats.tflite.grids import grid_of, growing, grown
from shohin.formats.tflite.model import ABSENT, Affine, Tensor
from shohin.formats.tflite.registry import OPERATORS
from shohin.formats.tflite.storage import integer_range, real_contents, with_contents
from shohin.ops.grids import BIAS_LIMIT, worked_out
from shohin.specs import Array, DType

SMALLEST_RANGE = 1e-6  # A tensor of zeros still needs a scale, and products of two must be normal.


def _covering(low: Array, high: Array, dtype: DType, symmetric: bool, axis: int = 0) -> Affine:
    """The finest grid that covers low to high and has zero on it."""
    least, most = integer_range(dtype)
    low, high = np.minimum(low, 0).astype(np.float64), np.maximum(high, 0).astype(np.float64)
    if symmetric:
        scale = np.maximum(np.maximum(-low, high), SMALLEST_RANGE) / most
        return Affine(scale.astype(np.float32), np.zeros(scale.shape, np.int64), axis)
    scale = np.maximum(high - low, SMALLEST_RANGE) / (most - least)
    zero_point = np.clip(np.rint(least - low / scale), least, most).astype(np.int64)
    return Affine(scale.astype(np.float32), zero_point, axis)


def _rounded(
    tensor: Tensor, reals: Array, affine: Affine, limits: tuple[int, int] | None = None
) -> Tensor:
    scale, zero_point = affine.shaped(reals.ndim)
    least, most = limits or integer_range(tensor.dtype)
    # float32 cannot count to a bias's size, and would double the memory of large weights.
    exact = np.float32 if tensor.is_quantized else np.float64
    steps = np.asarray(reals / np.where(scale > 0, scale, 1).astype(exact))
    np.rint(steps, out=steps)
    steps += zero_point.astype(exact)
    np.clip(steps, max(least, -(2**62)), min(most, 2**62), out=steps)
    rounded = with_contents(tensor, steps.astype(tensor.dtype))
    return replace(rounded, quantization=affine, unrounded=reals)


def _is_symmetric(tensor: Tensor) -> bool:
    return integer_range(tensor.dtype)[0] < 0 and not tensor.affine.zero_point.any()


def with_reals(tensor: Tensor, reals: Array, keep_scale: bool = False) -> Tensor:
    """The constant that stands for these floats."""
    if tensor.quantization is None:
        return with_contents(tensor, reals)
    reals, old = np.asarray(reals, np.float32), tensor.quantization
    if not np.isfinite(reals).all():
        raise InputError(f"{tensor.name!r} cannot be quantised: it holds NaN or infinity")
    if old.per_channel and reals.shape != tensor.shape:
        others = tuple(axis for axis in range(reals.ndim) if axis != old.axis)
        low, high = (extreme(reals, others, initial=0) for extreme in (np.min, np.max))
        affine = _covering(low, high, tensor.dtype, _is_symmetric(tensor), old.axis)
        return _rounded(tensor, reals, affine)
    if not tensor.is_quantized:  # A bias's scale is not its own: `settle_biases` gives it one.
        return _rounded(tensor, reals, old)
    grid = grid_of(tensor)
    factor = None if keep_scale else grid.stretch_to_hold(ops.constant(reals))
    scale = worked_out(grid.stretched(factor)).reshape(-1)
    return _rounded(tensor, reals, replace(old, scale=scale), (grid.low, grid.high))


def _with_room_for(bias: Array, weights: Tensor, input_scale: float) -> Tensor:
    """The weights, on a coarser grid if the bias would overflow int32 on theirs."""
    old = weights.affine
    least = np.abs(bias).reshape(old.scale.size, -1).max(1) / input_scale / BIAS_LIMIT
    if np.all(old.scale >= least):
        return weights
    scale = np.maximum(old.scale, least).astype(np.float32)
    return _rounded(weights, real_contents(weights), replace(old, scale=scale))


def settle_biases(draft: Draft) -> None:
    """An integer layer's bias must have the product of the input's and the weights' scales."""
    for position, operator in enumerate(draft.original.operators):
        slots = OPERATORS[operator.kind].product
        if slots is None or operator.inputs[slots[2] : slots[2] + 1] in ((), (ABSENT,)):
            continue
        x, weights, bias = (draft.tensors[operator.inputs[slot]] for slot in slots)
        if not (x.is_quantized and weights.is_quantized and bias.quantization):
            continue
        if bias.stored is None or not (x.edited or weights.edited or bias.edited):
            continue
        reals = real_contents(bias)
        if weights.affine.per_channel and weights.affine.scale.size != reals.size:
            raise InputError(f"{bias.name!r} needs one value for each output of {weights.name!r}")
        if bias.dtype.itemsize == 4 and weights.stored is not None:
            roomy = _with_room_for(reals, weights, x.scale)
            if roomy is not weights:
                draft.replace_input(position, slots[1], weights := roomy)
        scale = weights.affine.scale * np.float32(x.scale)
        affine = Affine(scale, np.zeros(scale.shape, np.int64), max(reals.ndim - 1, 0))
        draft.replace_input(position, slots[2], _rounded(bias, reals, affine))


def grow_ranges(draft: Draft, arrays: Mapping[str, Array]) -> None:
    for name, group in growing(draft.original).items():
        if name in arrays and arrays[name].any():
            if not np.isfinite(arrays[name]).all():
                raise InputError(f"{name!r} cannot be a range: it holds NaN or infinity")
            grid = grid_of(draft.tensors[group[0]])
            factor, zero = grown(draft.tensors[group[0]], ops.constant(arrays[name], np.float32))
            scale, zero_point = (worked_out(v).reshape(1) for v in (grid.stretched(factor), zero))
            for index in group:
                draft.edit(index, quantization=Affine(scale, zero_point.astype(np.int64)))
