"""A model's forward pass as a graph, for the shapes of one call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shohin import ops
from shohin.compiler.bundles import Footprint, InferenceBundle, Paging
from shohin.compiler.jobs import Budget, Contents, Inference
from shohin.compiler.toolchain import Toolchain, code_bytes
from shohin.errors import InputError, MemoryBudgetError
from shohin.formats.source import Source
from shohin.ir.core import Value
from shohin.ir.graphs import Graph
from shohin.ir.shapes import ShapeError
from shohin.ir.staging import ValueNeeded, answering
from shohin.runtime.program import Role
from shohin.sizes import MEBIBYTE, format_size
from shohin.specs import Array, Shape, dtype_named
from shohin.transforms.batching import in_parts, is_same_for_fewer, keeps_samples_apart

_LARGEST_TENSOR = 16 << 20  # Bytes: about half of a large last-level cache.
_HEADROOM = 2 * MEBIBYTE  # Of a budget, so that a slightly larger process can use the same bundle.


def _array(contents: Contents) -> Array:
    shape, dtype, raw = contents
    return np.frombuffer(raw, dtype_named(dtype)).reshape(shape)


def arguments(source: Source, shapes: Sequence[Shape]) -> list[Value]:
    pairs = zip(source.inputs, shapes, strict=True)
    return [ops.argument(shape, spec.dtype, spec.name) for spec, shape in pairs]


def forward_graph(
    source: Source,
    inputs: Sequence[Value],
    tensors: Mapping[str, Value],
    answers: Sequence[Contents] = (),
) -> Graph:
    """Its inputs are those of `inputs` that are not constants. May raise ValueNeeded."""
    state = {name: ops.variable(name, a.shape, a.dtype) for name, a in source.state.items()}
    try:
        with answering(list(map(_array, answers))):
            lowered = source.lower(inputs, {**tensors, **state})
    except ShapeError as error:
        pairs = list(zip(source.inputs, inputs, strict=True))
        if not answers and all(spec.shape == value.shape for spec, value in pairs):
            raise  # The caller chose nothing, so the fault is the file's.
        given = ", ".join(f"{spec.name!r} of shape {list(value.shape)}" for spec, value in pairs)
        raise InputError(f"the model cannot run on {given}: {error}") from None
    free = tuple(value for value in inputs if value.array is None)
    return Graph(free, tuple(lowered.outputs), lowered.updates)


def inference_graph(source: Source, job: Inference) -> tuple[Graph, str]:
    """The graph; and, if it stops short at a value that decides a shape, which value that is."""
    fixed = {name: ops.constant(_array(contents)) for name, contents in job.constants}
    inputs = [
        fixed.pop(spec.name) if spec.name in fixed else value
        for spec, value in zip(source.inputs, arguments(source, job.shapes), strict=True)
    ]
    optional = {n: ops.argument(shape, source.defaults[n].dtype) for n, shape in job.optional}
    given = tuple(value for value in (*inputs, *optional.values()) if value.array is None)
    try:
        graph = forward_graph(source, inputs, optional | fixed, job.answers)
    except ValueNeeded as needed:
        return Graph(given, (needed.value,)), str(needed)
    if job.answers or job.constants or optional or source.state:
        return graph.with_results(given, graph.results), ""
    return _in_micro_batches(source, graph), ""


def inference_bundle(
    source: Source, job: Inference, tools: Toolchain, budget: Budget | None
) -> InferenceBundle:
    graph, asks = inference_graph(source, job)
    planned, paging = tools.plan(graph), Paging.NOTHING

    def footprint() -> Footprint:
        cost, state = planned.cost(), sum(array.nbytes for array in source.state.values())
        return Footprint(
            cost.constants + state, 0, planned.arena.size, code_bytes(cost), cost.constants
        )

    if budget and footprint().total > budget.room and Paging.FROZEN in budget.pageable:
        planned, paging = planned.with_released(), Paging.FROZEN
        planned = planned.with_released(budget.room - footprint().total - _HEADROOM)
    if budget and (missing := footprint().total - budget.room) > 0:
        minimum = -(-(budget.total + missing) // MEBIBYTE) + 1
        raise MemoryBudgetError(
            f"the model does not run in {format_size(budget.total)}: the smallest budget in which "
            f"it does is {minimum}MiB",
            minimum * MEBIBYTE,
        )
    named = [spec for spec in source.inputs if spec.name not in dict(job.constants)]
    ports: list[tuple[Role, str]] = [("input", spec.name) for spec in named]
    ports += [("input", name) for name, _ in job.optional]
    ports += [("output", "")] if asks else [("output", spec.name) for spec in source.outputs]
    program = tools.program(planned).with_ports(ports)
    return InferenceBundle(
        programs={"run": program}, footprint=footprint(), paging=paging, asks=asks
    )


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
