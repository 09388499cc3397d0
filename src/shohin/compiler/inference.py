"""A model's forward pass as a graph, and the program that runs it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from shohin import ops
from shohin.backend.plan.sheets import conditions_for
from shohin.compiler import free
from shohin.compiler.assembly import assemble
from shohin.compiler.bundles import Fixing, Footprint, InferenceBundle, Paging
from shohin.compiler.jobs import Budget, Contents, Inference
from shohin.compiler.pipeline import Planned
from shohin.compiler.toolchain import Toolchain, code_bytes
from shohin.compiler.variants import free_extents
from shohin.errors import InputError, MemoryBudgetError, ShohinError
from shohin.formats.source import Source
from shohin.ir.assumptions import Assumptions
from shohin.ir.core import Value
from shohin.ir.extents import Defeated, judged_by
from shohin.ir.graphs import Graph
from shohin.ir.shapes import ShapeError
from shohin.ir.staging import Settling, SymbolsNeeded, ValueNeeded, answering
from shohin.runtime.program import Program, Role
from shohin.sizes import MEBIBYTE, format_size
from shohin.specs import Array, Shape, dtype_named
from shohin.transforms.batching import in_parts, is_same_for_fewer, keeps_samples_apart
from shohin.transforms.stored import activation_bytes

_TRIED_SIZES = (2, 224), (1, 224), (2, 32), (1, 16000)  # Of a first axis, and of the others.
_MOST_COMPUTED = 256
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
    settling: Settling | None = None,
) -> Graph:
    """Its inputs are those of `inputs` that are not constants. May raise ValueNeeded."""
    state = {name: ops.variable(name, a.shape, a.dtype) for name, a in source.state.items()}
    try:
        with answering(list(map(_array, answers)), settling):
            lowered = source.lower(inputs, {**tensors, **state})
    except ShapeError as error:
        pairs = list(zip(source.inputs, inputs, strict=True))
        if not answers and all(spec.shape == value.shape for spec, value in pairs):
            raise  # The caller chose nothing, so the fault is the file's.
        given = ", ".join(f"{spec.name!r} of shape {list(value.shape)}" for spec, value in pairs)
        raise InputError(f"the model cannot run on {given}: {error}") from None
    arguments = tuple(value for value in inputs if value.array is None)
    return Graph(arguments, tuple(lowered.outputs), lowered.updates)


def _lowered(
    source: Source, job: Inference, shapes: Sequence[Shape], settling: Settling | None
) -> tuple[Graph, str]:
    """The graph; and, if it stops short at a value that decides a shape, which value that is.

    The state that changes its shape comes in with the optional inputs, and goes out last.
    """
    fixed = {name: ops.constant(_array(contents)) for name, contents in job.constants}
    count = len(source.inputs)
    inputs = [
        fixed.pop(spec.name) if spec.name in fixed else value
        for spec, value in zip(source.inputs, arguments(source, shapes[:count]), strict=True)
    ]
    dtypes = {name: array.dtype for name, array in source.defaults.items()} | dict(source.growing)
    optional = {
        name: ops.argument(shape, dtypes[name])
        for (name, _), shape in zip(job.optional, shapes[count:], strict=True)
    }
    given = tuple(value for value in (*inputs, *optional.values()) if value.array is None)
    try:
        graph = forward_graph(source, inputs, optional | fixed, job.answers, settling)
    except ValueNeeded as needed:
        return Graph(given, (needed.value,)), str(needed)
    except SymbolsNeeded:
        return Graph(given, ()), ""
    updates = dict(graph.updates)
    grown = [updates.pop(name) for name in source.growing]
    return Graph(given, (*graph.outputs, *grown), updates), ""


def _named(program: Program, source: Source, job: Inference, stops_short: bool) -> Program:
    """Any further outputs are for the program's own use, and are dropped."""
    named = [spec for spec in source.inputs if spec.name not in dict(job.constants)]
    ports: list[tuple[Role, str]] = [("input", spec.name) for spec in named]
    ports += [("input", name) for name, _ in job.optional]
    results: list[tuple[Role, str]] = [("output", spec.name) for spec in source.outputs]
    results += [("state", name) for name in source.growing]
    results = [("output", "")] if stops_short else results
    return replace(program, outputs=program.outputs[: len(results)]).with_ports(ports + results)


def _settles(source: Source, job: Inference) -> bool:
    """A call that finds its program unsuited starts again, so it must not have changed state."""
    return not job.exact and not source.state


def _free_plan(
    source: Source, job: Inference, tools: Toolchain, assumptions: Assumptions
) -> tuple[free.FreeGraph, Planned] | Fixing:
    try:
        lower = partial(_lowered, source, job)
        built = free.free_graph(lower, job, assumptions, _settles(source, job))
        with judged_by(assumptions):
            return built, tools.plan(built.graph)
    except Exception as error:  # Code that needs an integer fails in ways of its own.
        return free.fixing_for(error, source, job, assumptions)


def _free_bundle(source: Source, job: Inference, tools: Toolchain) -> InferenceBundle:
    # Sizes that the data decide tend to be alike, so the rest are guessed from the last one found.
    # A wrong guess only makes a program that this call finds unsuited, and that another may suit.
    guesses = job.symbols[job.free_count :][-1:] * _MOST_COMPUTED
    for values in dict.fromkeys([(*job.symbols, *guesses), job.symbols]):
        assumptions = Assumptions(values)
        if not isinstance(found := _free_plan(source, job, tools, assumptions), Fixing):
            break
    if not isinstance(found, Fixing):
        built, planned = found
        symbols = job.free_count + built.settled
        try:
            program = assemble(planned, tools.save, tools.generate, symbols, assumptions.conditions)
        except Defeated as error:
            found = free.fixing_for(error, source, job, assumptions)
    conditions = conditions_for(assumptions.conditions)
    if isinstance(found, Fixing):
        return InferenceBundle(programs={}, conditions=conditions, fixing=found)
    stops_short = built.is_unfinished or bool(built.asks)
    is_plain = not (stops_short or built.settled or job.answers or job.optional or source.growing)
    return InferenceBundle(
        programs={"run": _named(program, source, job, stops_short)},
        asks=built.asks,
        conditions=conditions,
        is_unfinished=built.is_unfinished,
        most_samples=free.most_samples(built.graph) if is_plain else 0,
    )


def obstacle(source: Source, tools: Toolchain) -> str:
    """See `jobs.Freedom`. A model that takes none of the sizes tried is not blamed."""
    if any(spec.shape is None for spec in source.inputs):
        return ""
    outlines = tuple(
        tuple(each if isinstance(each, int) else None for each in spec.shape or ())
        for spec in source.inputs
    )
    for batch, side in _TRIED_SIZES:
        shapes = [
            tuple((side if axis else batch) if n is None else n for axis, n in enumerate(each))
            for each in outlines
        ]
        if not (symbols := free_extents(outlines, shapes)):
            break
        job = Inference(outlines, exact=False, symbols=(*symbols, *[side] * _MOST_COMPUTED))
        if not isinstance(
            found := _free_plan(source, job, tools, Assumptions(job.symbols)), Fixing
        ):
            break
        with suppress(ShohinError):
            _lowered(source, job, shapes, None)
            if found.reason:
                return found.reason
    return ""


def inference_bundle(
    source: Source, job: Inference, tools: Toolchain, budget: Budget | None
) -> InferenceBundle:
    if job.symbols:
        assert budget is None
        return _free_bundle(source, job, tools)
    settling = Settling(0, 0) if _settles(source, job) else None
    graph, asks = _lowered(source, job, free.with_symbols(job.outlines), settling)
    if settling and settling.values:
        return _free_bundle(source, job, tools)
    if not (asks or job.answers or job.constants or job.optional or source.state or source.growing):
        graph = _in_micro_batches(source, graph)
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
    program = _named(tools.program(planned), source, job, bool(asks))
    return InferenceBundle(
        programs={"run": program}, footprint=footprint(), paging=paging, asks=asks
    )


def _in_micro_batches(source: Source, graph: Graph) -> Graph:
    """A large batch runs in parts whose tensors stay in the cache, if that changes nothing."""
    size = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].shape else 1
    largest = max(activation_bytes(graph), default=0)
    fitting = max(size * free.LARGEST_TENSOR // max(largest, 1), 1)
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
