"""Running a graph that was made for one sample on many, and proving that one keeps them apart."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shohin import ops
from shohin.ir.contraction import Conv, ConvTranspose, Matmul
from shohin.ir.control import Scan
from shohin.ir.core import Node, Value, apply, apply_many, origin, without_repeats
from shohin.ir.graphs import Graph, copy_node, inline
from shohin.ir.indexing import Gather
from shohin.ir.movement import Concat, Reshape
from shohin.ir.pooling import Pool
from shohin.specs import Shape
from shohin.transforms.simplify import uniform_number

_FEW_NUMBERS = 64  # A larger constant is a weight, which does not depend on the batch.


def _spread(value: Value, size: int) -> Value:
    return ops.broadcast(ops.expand_axis(value, 0), (size, *value.shape))


def _batch_node(node: Node, inputs: list[Value], flags: list[bool], size: int) -> Sequence[Value]:
    operation = node.operation
    pairs = list(zip(inputs, flags, strict=True))
    if leading := operation.stacked(size):
        count = size if isinstance(operation, Concat) else 1
        return [apply(leading, *(each if flag else _spread(each, count) for each, flag in pairs))]
    match operation:
        case Matmul():
            return [ops.matmul(*inputs)]
        case Conv() | ConvTranspose() | Pool() if not any(flags[1:]):
            images = ops.reshape(inputs[0], (-1, *inputs[0].shape[2:]))
            return [ops.reshape(apply(operation, images, *inputs[1:]), (size, *node.output.shape))]
        case Gather(axis) if not flags[1]:
            return [apply(Gather(axis + 1), *inputs)]
        case Gather(axis) if not flags[0]:
            return [ops.move_axis(ops.gather(inputs[0], inputs[1], axis, check=False), axis, 0)]
        case Scan(body, carried, sequences, length):
            end = carried + sequences
            own = [each if flag else _spread(each, size) for each, flag in pairs[:end]]

            def turn(*arguments: Value) -> list[Value]:
                return batched(body, [*arguments, *inputs[end:]], size, [True] * end + flags[end:])

            items = [ops.move_axis(each, 1, 0) for each in own[carried:]]
            results = ops.scan(turn, own[:carried], items, length)
            return [*results[:carried], *(ops.move_axis(each, 0, 1) for each in results[carried:])]

    def one_sample(*items: Value) -> Sequence[Value]:
        remaining = iter(items)
        return apply_many(operation, *(next(remaining) if flag else each for each, flag in pairs))

    return ops.scan(one_sample, [], [each for each, flag in pairs if flag], size)


def batched(
    graph: Graph, arguments: Sequence[Value], size: int, flags: Sequence[bool] | None = None
) -> list[Value]:
    """The graph's results for `size` samples, stacked. The flagged arguments are stacked so too."""
    mapping = dict(zip(graph.inputs, arguments, strict=True))
    stacked = {each for n, each in enumerate(graph.inputs) if flags is None or flags[n]}
    for node in graph.nodes:
        if node.outputs[0] in mapping:
            continue
        inputs = [mapping[value] for value in node.inputs]
        marks = [value in stacked for value in node.inputs]
        with origin(node.origin):
            results = (
                _batch_node(node, inputs, marks, size) if any(marks) else copy_node(node, inputs)
            )
        mapping.update(zip(node.outputs, results, strict=True))
        stacked.update(node.outputs if any(marks) else ())
    return [mapping[v] if v in stacked else _spread(mapping[v], size) for v in graph.results]


class _Mixes(Exception):
    pass


def _axis_of(value: Value, below: int, size: int) -> tuple[int, int]:
    """The axis that holds the samples, and how many of its positions lie between two of them."""
    for axis, extent in enumerate(value.shape):
        stride = math.prod(value.shape[axis + 1 :])
        if stride and below % stride == 0 and extent % (below // stride * size) == 0:
            return axis, below // stride
    raise _Mixes


def _is_alike(value: Value, axis: int) -> bool:
    """Whether it is the same all along the axis, as a constant length for each sample is."""
    if value.shape[axis] == 1 or (value.array is not None and not value.array.strides[axis]):
        return True
    is_small = value.array is not None and value.size <= _FEW_NUMBERS * value.shape[axis]
    return is_small and bool(np.all(value.array == np.take(np.asarray(value.array), [0], axis)))


def _follow(node: Node, known: dict[Value, int], size: int) -> list[int]:
    """How many elements lie between two samples in each output. Raises if the node mixes them."""
    operation, inputs = node.operation, node.inputs
    if isinstance(operation, Reshape):
        return [known[inputs[0]]]
    places = {
        n: _axis_of(each, known[each], size) for n, each in enumerate(inputs) if each in known
    }
    if isinstance(operation, Scan):
        return _follow_scan(node, operation, known, size)
    found = {(operation.result_axis(node, n, axis), step) for n, (axis, step) in places.items()}
    target, step = found.pop()
    if found or target is None:
        raise _Mixes
    for position, value in enumerate(inputs):
        for axis in range(0 if value in known else value.rank):
            # Another operand that differs along the axis tells samples apart.
            if operation.result_axis(node, position, axis) == target and not _is_alike(value, axis):
                raise _Mixes
    return [step * math.prod(value.shape[target + 1 :]) for value in node.outputs]


def _follow_scan(node: Node, scan: Scan, known: dict[Value, int], size: int) -> list[int]:
    body = scan.body
    inner = {b: known[a] for a, b in zip(node.inputs, body.inputs, strict=True) if a in known}
    if any(value.size < below * size for value, below in inner.items()):
        raise _Mixes  # The loop runs over the samples.
    for outer, value in zip(node.inputs, body.inputs[: scan.carried], strict=False):
        # A state that starts alike for all samples: guess its axis, which the loop below checks.
        if value not in inner and uniform_number(outer) is not None and size in value.shape:
            inner[value] = math.prod(value.shape[value.shape.index(size) + 1 :])
    for _ in range(scan.carried + 1):
        found = _track(body, dict(inner), size)
        carried = zip(body.inputs, body.outputs[: scan.carried], strict=False)
        following = {a: found[b] for a, b in carried if b in found}
        if following.items() <= inner.items():
            break
        inner |= following
    if not following.items() <= inner.items() or not all(each in found for each in body.outputs):
        raise _Mixes
    return [found[each] for each in body.outputs]


def _track(graph: Graph, known: dict[Value, int], size: int) -> dict[Value, int]:
    for node in graph.nodes:
        if any(value in known for value in node.inputs):
            known.update(zip(node.outputs, _follow(node, known, size), strict=True))
    return known


def keeps_samples_apart(graph: Graph, size: int) -> bool:
    """Whether row i of each output depends on row i of the inputs alone. In doubt, False."""
    if not all(value.shape[:1] == (size,) for value in (*graph.inputs, *graph.outputs)):
        return False
    try:
        known = _track(graph, {value: value.size // size for value in graph.inputs}, size)
    except _Mixes:
        return False
    return all(known.get(value) == value.size // size for value in graph.outputs)


def sample_axes(graph: Graph, size: int) -> tuple[int, ...] | None:
    """Where the samples of the inputs' first axis lie in each output. None if they are mixed."""
    try:
        known = _track(graph, {value: value.size // size for value in graph.inputs}, size)
        return tuple(_axis_of(v, known[v], size)[0] if v in known else 0 for v in graph.outputs)
    except _Mixes:
        return None


def is_same_for_fewer(whole: Graph, part: Graph) -> bool:
    """Whether two lowerings of a model, for different batches, treat each sample alike.

    They may not: a file can use the size of the batch as a number, or fix it in a reshape.
    """

    def outline(graph: Graph) -> list[object]:
        arrays = [node.output.array for node in graph.nodes if not node.inputs]
        numbers = [without_repeats(each) for each in arrays if each is not None]
        small = {each.tobytes() for each in numbers if each.size <= _FEW_NUMBERS}
        return [small, [value.shape[1:] for value in graph.outputs]]

    size = part.inputs[0].shape[0]
    rows = all(value.shape[:1] == (size,) for value in part.outputs)
    return (
        rows and outline(whole) == outline(part) and (size == 1 or keeps_samples_apart(part, size))
    )


def in_parts(graph: Graph, parts: int) -> Graph:
    """The graph, looped over a batch that is `parts` times as large as its own."""

    def joined(value: Value) -> Shape:
        return (parts * value.shape[0], *value.shape[1:])

    inputs = tuple(ops.argument(joined(value), value.dtype) for value in graph.inputs)
    items = [ops.reshape(a, (parts, *b.shape)) for a, b in zip(inputs, graph.inputs, strict=True)]
    stacked = ops.scan(lambda *each: inline(graph, each), [], items, parts)
    return Graph(inputs, tuple(map(ops.reshape, stacked, map(joined, graph.outputs))))
