"""Putting other weights into a model, and following a change in the number of classes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

import numpy as np

from shohin import ops
from shohin.errors import InputError, UnsupportedError
from shohin.formats.tflite.calibration import grow_ranges, settle_biases, with_reals
from shohin.formats.tflite.draft import Draft
from shohin.formats.tflite.grids import bound_scales, growing
from shohin.formats.tflite.lowering import Frame, Lowering
from shohin.formats.tflite.model import Model, Subgraph, Tensor
from shohin.formats.tflite.parameters import parameter_tensors, parameter_uses
from shohin.formats.tflite.state import zero_state
from shohin.formats.tflite.storage import decode, real_contents, with_contents
from shohin.ir.dtypes import FLOAT32
from shohin.ir.shapes import ShapeError, replaced
from shohin.ir.staging import ValueNeeded
from shohin.specs import Array, Shape

# A file states 1 for a free height or length, which a window does not fit. These usually do.
FREE_EXTENTS = (64, 224, 512)


def with_parameters(model: Model, arrays: Mapping[str, Array]) -> Model:
    """`arrays` may also hold the growth of activations' ranges."""
    parameters = parameter_tensors(model, scalars=True)
    if unknown := sorted(arrays.keys() - parameters.keys() - growing(model.main).keys()):
        raise InputError(f"the model has no parameter {unknown[0]!r}")
    resized = {
        name: (parameters[name].shape, array.shape)
        for name, array in arrays.items()
        if name in parameters and array.shape != parameters[name].shape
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
        grow_ranges(draft, arrays)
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
    model = model.with_main(_with_new_reshapes(model.main, changed, extents))
    main, draft = model.main, Draft(model.main)
    frame, free_extent = _lowered_at_some_size(model)
    for index in main.downstream(changed) - set(changed):
        tensor, shape = main.tensors[index], frame.value(index).shape
        signature = shape
        if len(shape) == len(tensor.shape):
            signature = _where_free(tensor, [-1] * len(shape), shape)
            # What follows from a size that we chose is not for the file.
            shape = shape if free_extent is None else _where_free(tensor, tensor.shape, shape)
        if shape != tensor.shape:
            draft.edit(index, shape=shape, signature=signature)
    return model.with_main(draft.finished())


def _where_free(tensor: Tensor, free: Sequence[int], fixed: Sequence[int]) -> Shape:
    return tuple((free if n < 0 else fixed)[axis] for axis, n in enumerate(tensor.signature))


def _lowered_at_some_size(model: Model) -> tuple[Frame, int | None]:
    """The main subgraph's values, and the extent of its free axes, unless that is the file's."""
    # Stand-ins keep the weights from being unpacked and folded only to learn their shapes.
    stand_ins = {
        name: ops.argument(tensor.shape, FLOAT32)
        for name, tensor in parameter_tensors(model).items()
    }
    state = {name: ops.constant(array) for name, array in zero_state(model).items()}
    failures = []
    for extent in (None, *FREE_EXTENTS):
        inputs = []
        for tensor in (model.main.tensors[index] for index in model.main.inputs):
            guess = [*tensor.shape[:1], *(extent or own for own in tensor.shape[1:])]
            inputs.append(ops.argument(_where_free(tensor, guess, tensor.shape), tensor.dtype))
        try:
            return Frame(Lowering(model, stand_ins, state), model.main, inputs), extent
        except (ValueNeeded, ShapeError) as error:
            failures.append(error)
    raise UnsupportedError(f"cannot change the number of classes: {failures[-1]}")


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
