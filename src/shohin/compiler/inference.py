"""A model's forward pass as a graph, for the shapes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shohin import ops
from shohin.compiler.requests import Infer
from shohin.errors import InputError
from shohin.formats.source import Source
from shohin.ir.core import Value
from shohin.ir.graphs import Graph
from shohin.ir.shapes import ShapeError
from shohin.ir.staging import ValueNeeded, answering
from shohin.specs import Shape, dtype_named
from shohin.transforms.batching import in_parts, is_same_for_fewer, keeps_samples_apart

_LARGEST_TENSOR = 16 << 20  # Bytes: about half of a large last-level cache.


def arguments(source: Source, shapes: Sequence[Shape]) -> list[Value]:
    pairs = zip(source.inputs, shapes, strict=True)
    return [ops.argument(shape, spec.dtype, spec.name) for spec, shape in pairs]


def forward_graph(
    source: Source,
    inputs: Sequence[Value],
    tensors: Mapping[str, Value],
    answers: Sequence[tuple[Shape, str, bytes]] = (),
) -> Graph:
    """Its inputs are those of `inputs` that are not constants. May raise ValueNeeded."""
    state = {name: ops.variable(name, a.shape, a.dtype) for name, a in source.state.items()}
    known = [np.frombuffer(raw, dtype_named(dtype)).reshape(shape) for shape, dtype, raw in answers]
    try:
        with answering(known):
            lowered = source.lower(inputs, {**tensors, **state})
    except ShapeError as error:
        pairs = list(zip(source.inputs, inputs, strict=True))
        if not answers and all(spec.shape == value.shape for spec, value in pairs):
            raise  # The caller chose nothing, so the fault is the file's.
        given = ", ".join(f"{spec.name!r} of shape {list(value.shape)}" for spec, value in pairs)
        raise InputError(f"the model cannot run on {given}: {error}") from None
    free = tuple(value for value in inputs if value.array is None)
    return Graph(free, tuple(lowered.outputs), lowered.updates)


def inference_graph(source: Source, request: Infer) -> tuple[Graph, bool]:
    """The graph, and whether it stops short, at a value that decides a shape."""
    inputs = arguments(source, request.shapes)
    optional = {n: ops.argument(shape, source.defaults[n].dtype) for n, shape in request.optional}
    given = (*inputs, *optional.values())
    try:
        graph = forward_graph(source, inputs, optional, request.answers)
    except ValueNeeded as needed:
        return Graph(given, (needed.value,)), True
    if request.answers or optional or source.state:
        return graph.with_results(given, graph.results), False
    return _in_micro_batches(source, graph), False


def _in_micro_batches(source: Source, graph: Graph) -> Graph:
    """A large batch runs in parts whose tensors stay in the cache, if that changes nothing."""
    size = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else 1
    largest = max((node.outputs[0].type.bytes for node in graph.nodes if node.inputs), default=0)
    fitting = max(size * _LARGEST_TENSOR // max(largest, 1), 1)
    if fitting >= size or not keeps_samples_apart(graph, size):
        return graph
    micro = max(each for each in range(1, fitting + 1) if size % each == 0)
    inputs = arguments(source, [(micro, *each.shape[1:]) for each in graph.inputs])
    try:
        part = Graph(tuple(inputs), tuple(source.lower(inputs, {}).outputs))
    except (ShapeError, ValueNeeded):
        return graph
    # Very small parts of a batch of many rows would waste the kernels' tiles.
    usable = 4 * micro > fitting and is_same_for_fewer(graph, part)
    return in_parts(part, size // micro) if usable else graph
