"""Making a fine-tuned model integer again: scales for its weights, activations and biases.

Each tensor keeps its scheme: its type, per tensor or per channel, symmetric or not.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from shohin.errors import InputError
from shohin.formats.tflite.draft import Draft
from shohin.formats.tflite.lowering import Frame
from shohin.formats.tflite.model import ABSENT, Affine, Model, Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS, Kind
from shohin.formats.tflite.storage import integer_range, real_contents, with_contents
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.specs import Array, DType

SMALLEST_RANGE = 1e-6  # A tensor of zeros still needs a scale, and products of two must be normal.
BIAS_ROOM = 2**30  # Half of int32, which leaves the other half for the sum of products.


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


def _rounded(tensor: Tensor, reals: Array, affine: Affine) -> Tensor:
    scale, zero_point = affine.shaped(reals.ndim)
    least, most = integer_range(tensor.dtype)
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
    fits = reals.shape == tensor.shape or not old.per_channel
    # A bias's scale is not its own: `settle_biases` gives it the layer's.
    if fits and (keep_scale or not tensor.is_quantized):
        return _rounded(tensor, reals, old)
    others = tuple(n for n in range(reals.ndim) if not (old.per_channel and n == old.axis))
    low, high = (extreme(reals, others, initial=0).reshape(-1) for extreme in (np.min, np.max))
    affine = _covering(low, high, tensor.dtype, _is_symmetric(tensor), old.axis)
    return _rounded(tensor, reals, affine)


def _with_room_for(bias: Array, weights: Tensor, input_scale: float) -> Tensor:
    """The weights, on a coarser grid if the bias would overflow int32 on theirs."""
    old = weights.affine
    least = np.abs(bias).reshape(old.scale.size, -1).max(1) / input_scale / BIAS_ROOM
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


def _tied_groups(subgraph: Subgraph) -> list[set[int]]:
    """The quantised tensors, in sets that must share one scale and zero point."""
    tensors = subgraph.tensors
    groups = {index: {index} for index, tensor in enumerate(tensors) if tensor.is_quantized}
    for operator in subgraph.operators:
        outputs = [index for index in operator.outputs if index in groups]
        if OPERATORS[operator.kind].kind != Kind.MOVING or not outputs:
            continue
        for index in (*operator.given, *outputs):
            if index in groups and groups[index] is not groups[outputs[0]]:
                smaller, larger = sorted((groups[index], groups[outputs[0]]), key=len)
                larger |= smaller
                groups.update(dict.fromkeys(smaller, larger))
    return list({id(group): group for group in groups.values()}.values())


def _fixed(subgraph: Subgraph) -> set[int]:
    """The tensors whose scales something outside the calibration relies on."""
    fixed = set(subgraph.inputs)
    for operator in subgraph.operators:
        definition = OPERATORS[operator.kind]
        touched = [*operator.given, *operator.outputs]
        has_state = any(subgraph.tensors[index].is_variable for index in touched)
        is_hybrid = any(is_float(subgraph.tensors[index].dtype) for index in operator.outputs)
        if operator.subgraphs or operator.kind == "CAST":
            fixed.update(touched)
        elif definition.kind == Kind.RAW or has_state:
            fixed.update([] if is_hybrid else touched)
        elif definition.fixed_range or (operator.kind == "QUANTIZE" and touched[0] in fixed):
            fixed.update(operator.outputs)
    return fixed


def bound_scales(subgraph: Subgraph) -> set[int]:
    """The tensors that cannot choose a scale for themselves."""
    return _fixed(subgraph).union(*(group for group in _tied_groups(subgraph) if len(group) > 1))


def values_to_measure(frame: Frame) -> dict[str, Value]:
    fixed = _fixed(frame.subgraph)
    return {
        frame.tensors[index].name: value
        for group in _tied_groups(frame.subgraph)
        if group.isdisjoint(fixed)
        for index in sorted(group)
        if frame.tensors[index].stored is None
        and index in frame.trained
        and is_float((value := frame.value(index)).dtype)
        and value.size
    }


def _calibrate(
    draft: Draft, group: set[int], ranges: Mapping[str, tuple[float, float]], are_weights: bool
) -> None:
    members = {index: draft.tensors[index] for index in sorted(group)}
    computed = [each for each in members.values() if each.stored is None]
    # A group with a tensor of the frozen layers keeps the scale that they need.
    if not computed or any(t.name not in ranges or t.affine.per_channel for t in computed):
        return
    constants = {n: real_contents(each) for n, each in members.items() if each.stored is not None}
    seen = [ranges[each.name] for each in computed]
    seen += [(each.min(initial=0), each.max(initial=0)) for each in constants.values()]
    symmetric = _is_symmetric(computed[0]) and (are_weights or computed[0].dtype.itemsize == 2)
    affine = _covering(
        np.array([np.min(seen)]), np.array([np.max(seen)]), computed[0].dtype, symmetric
    )
    for index, tensor in members.items():
        if index in constants:
            draft.tensors[index] = _rounded(tensor, constants[index], affine)
        else:
            draft.edit(index, quantization=affine)


def with_ranges(model: Model, ranges: Mapping[str, tuple[float, float]]) -> Model:
    for name, extremes in ranges.items():
        if not np.isfinite(extremes).all():
            raise InputError(f"{name!r} cannot be quantised: it holds NaN or infinity")
    draft, fixed = Draft(model.main), _fixed(model.main)
    weights = {
        index
        for operator in model.main.operators
        for slot, index in enumerate(operator.inputs)
        if slot in OPERATORS[operator.kind].weights
    }
    for group in _tied_groups(model.main):
        if group.isdisjoint(fixed):
            _calibrate(draft, group, ranges, are_weights=not group.isdisjoint(weights))
    settle_biases(draft)
    return model.with_main(draft.finished())
