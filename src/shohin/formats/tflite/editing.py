"""Putting other weights into a model, and following a change in the number of classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from shohin.errors import InputError, UnsupportedError
from shohin.formats.tflite.calibration import bound_scales, settle_biases, with_reals
from shohin.formats.tflite.draft import Draft
from shohin.formats.tflite.lowering import Frame, Lowering
from shohin.formats.tflite.model import Model, Subgraph
from shohin.formats.tflite.parameters import parameter_tensors, parameter_uses
from shohin.formats.tflite.state import zero_state
from shohin.formats.tflite.storage import decode, real_contents, with_contents
from shohin.graph import ops
from shohin.graph.core import ShapeError, replaced
from shohin.graph.dtypes import FLOAT32
from shohin.graph.staging import ValueNeeded
from shohin.specs import Array, Shape


def with_parameters(model: Model, arrays: Mapping[str, Array]) -> Model:
    """Quantised weights are rounded at once, so the model stays whole before it is calibrated."""
    parameters = parameter_tensors(model)
    if unknown := [name for name in arrays if name not in parameters]:
        raise InputError(f"the model has no parameter {unknown[0]!r}")
    resized = {
        name: (parameters[name].shape, array.shape)
        for name, array in arrays.items()
        if array.shape != parameters[name].shape
    }
    for name, (old, new) in resized.items():
        if len(old) != len(new) or parameters[name] not in model.main.tensors:
            raise InputError(f"{name!r} has the shape {list(old)}, which cannot become {list(new)}")
    _require_unshared(model.main, resized.keys())
    for number in model.reachable():
        subgraph = model.subgraphs[number]
        draft, bound = Draft(subgraph), bound_scales(subgraph)
        for index, tensor in enumerate(subgraph.tensors):
            array = arrays.get(tensor.name)
            # Weights that did not change keep their bytes: rounding again could move them.
            if array is not None and not np.array_equal(array, real_contents(tensor)):
                draft.tensors[index] = with_reals(tensor, array, index in bound)
        settle_biases(draft)
        model = model.with_subgraph(number, draft.finished())
    return _follow_shapes(model, resized) if resized else model


def _require_unshared(main: Subgraph, resized: Set[str]) -> None:
    """The converter merges equal constants, such as the biases of zeros that CONV_2D must have."""
    if not resized:
        return
    users = Counter(tensor.name for tensor in parameter_uses(main, main.operators))
    if shared := [name for name in resized if users[name] > 1]:
        raise UnsupportedError(
            f"cannot change the number of classes: {users[shared[0]]} layers share {shared[0]!r}"
        )


def _follow_shapes(model: Model, resized: Mapping[str, tuple[Shape, Shape]]) -> Model:
    extents = {
        a: b for old, new in resized.values() for a, b in zip(old, new, strict=True) if a != b
    }
    changed = [index for index, each in enumerate(model.main.tensors) if each.name in resized]
    model = model.with_subgraph(0, _with_new_reshapes(model.main, changed, extents))
    main = model.main
    # Stand-ins keep the weights from being unpacked and folded only to learn their shapes.
    stand_ins = {
        name: ops.argument(tensor.shape, FLOAT32)
        for name, tensor in parameter_tensors(model).items()
    }
    state = {name: ops.constant(array) for name, array in zero_state(model).items()}
    inputs = [ops.argument(main.tensors[n].shape, main.tensors[n].dtype) for n in main.inputs]
    try:
        frame = Frame(Lowering(model, stand_ins, state), main, inputs)
    except (ValueNeeded, ShapeError) as error:
        raise UnsupportedError(f"cannot change the number of classes: {error}") from None
    draft = Draft(main)
    for index in main.downstream(changed) - set(changed):
        tensor, shape = main.tensors[index], frame.value(index).shape
        if shape != tensor.shape:
            free = tensor.signature if len(shape) == len(tensor.shape) else shape
            signature = tuple(-1 if old < 0 else new for old, new in zip(free, shape, strict=True))
            draft.edit(index, shape=shape, signature=signature)
    return model.with_subgraph(0, draft.finished())


def _with_new_extent(shape: Shape, extents: Mapping[int, int]) -> Shape:
    """The last extent that equals the old number of classes is taken to be it."""
    axes = [axis for axis, extent in enumerate(shape) if extent in extents]
    return replaced(shape, axes[-1], extents[shape[axes[-1]]]) if axes else shape


def _with_new_reshapes(main: Subgraph, changed: list[int], extents: Mapping[int, int]) -> Subgraph:
    draft, affected = Draft(main), main.downstream(changed)
    # With a free batch, a shape is joined at run time from the batch and constants.
    joined = {
        index: [(position, slot) for slot in range(len(operator.inputs))]
        for position, operator in enumerate(main.operators)
        if operator.kind in ("PACK", "CONCATENATION")
        for index in operator.outputs
    }
    for position, operator in enumerate(main.operators):
        if operator.kind != "RESHAPE" or operator.inputs[0] not in affected:
            continue
        if stated := operator.options.get("new_shape"):
            options = {**operator.options, "new_shape": _with_new_extent(stated, extents)}
            draft.operators[position] = replace(operator, options=options)
        for shape in operator.inputs[1:]:
            _change_last_extent(draft, joined.get(shape, [(position, 1)]), extents)
    return draft.finished()


def _change_last_extent(
    draft: Draft, parts: Sequence[tuple[int, int]], extents: Mapping[int, int]
) -> None:
    """`parts` are the inputs that make up a shape: an operator's position, and a slot."""
    for position, slot in reversed(parts):
        tensor = draft.original.tensors[draft.original.operators[position].inputs[slot]]
        old = () if tensor.stored is None else tuple(decode(tensor).reshape(-1).tolist())
        if (new := _with_new_extent(old, extents)) != old:
            contents = np.reshape(new, tensor.shape)
            draft.replace_input(position, slot, with_contents(tensor, contents))
            return
