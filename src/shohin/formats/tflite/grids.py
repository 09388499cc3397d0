"""Which scales of a quantised model may change in training, and which must change together."""

from __future__ import annotations

from shohin.formats.tflite.model import Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS, Kind
from shohin.formats.tflite.storage import decode
from shohin.ir.core import Value
from shohin.ir.dtypes import is_float
from shohin.ops.grids import GROWTH, Grid


def grid_of(tensor: Tensor) -> Grid:
    factors = tensor.affine.shaped(len(tensor.shape))
    if tensor.stored is None:
        return Grid.of_type(tensor.dtype, *factors)
    return Grid.of_weights(decode(tensor), *factors)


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


def growing(subgraph: Subgraph) -> dict[str, list[int]]:
    """The activations whose ranges may grow, by the name of the state that they share."""
    if not any(tensor.is_quantized for tensor in subgraph.tensors):
        return {}
    fixed, flowing, found = _fixed(subgraph), subgraph.downstream(subgraph.inputs), {}
    for group in _tied_groups(subgraph):
        first, *others = (subgraph.tensors[index] for index in sorted(group))
        if group <= flowing and group.isdisjoint(fixed) and not first.affine.per_channel:
            alike = all(first.affine.matches(each.affine) for each in others)
            if alike and not grid_of(first).ends_at_six:
                found[first.name + GROWTH] = sorted(group)
    return found


def grown(tensor: Tensor, growth: Value) -> tuple[Value, Value]:
    """The factor on its scale, and its zero point. Those of int16 must stay at zero."""
    return grid_of(tensor).grown(growth, moves_zero=tensor.dtype.itemsize == 1)
