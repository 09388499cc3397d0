"""A model's forward pass for every shape at once or, failing that, which symbols must be fixed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from shohin.compiler.bundles import Fixing
from shohin.compiler.jobs import Inference, Outline
from shohin.errors import MemoryBudgetError, ShohinError
from shohin.formats.source import Source
from shohin.ir import extents
from shohin.ir.assumptions import Assumptions
from shohin.ir.control import regions
from shohin.ir.core import Measured, Node, Value
from shohin.ir.elementwise import Elementwise, Iota
from shohin.ir.extents import Defeated, Symbol
from shohin.ir.graphs import Graph
from shohin.ir.staging import Settling
from shohin.specs import Shape
from shohin.transforms.batching import keeps_samples_apart
from shohin.transforms.stored import activation_bytes

LARGEST_TENSOR = 16 << 20  # Bytes: about half of a large last-level cache.
_LARGE_WEIGHT = 4096  # Elements. With a smaller one, the kernel for one row gains nothing.

# Lowers the model for shapes of the inputs, optional ones last. The text is what it asks.
Lower: TypeAlias = Callable[[Sequence[Shape], Settling | None], tuple[Graph, str]]


class _OneRow(Defeated):
    """Not a failure: a single row has a faster kernel, so it gets a program of its own."""


@dataclass(frozen=True)
class FreeGraph:
    graph: Graph  # Its last outputs settle the symbols that the data decide.
    asks: str
    settled: int  # How many those are.
    is_unfinished: bool  # It stops there, since lowering needs their values to go on.


def _typical(rank: int, axis: int) -> int:
    """The size that algorithms are chosen for: a small batch of sequences, or of pictures."""
    if rank == 1:
        return 1024
    return 2 if axis == 0 else 128 if rank < 4 else 256


def with_symbols(outlines: Sequence[Outline]) -> list[Shape]:
    numbers = itertools.count()
    return [
        tuple(
            extents.symbol(next(numbers), _typical(len(each), axis)) if extent is None else extent
            for axis, extent in enumerate(each)
        )
        for each in outlines
    ]


def free_graph(lower: Lower, job: Inference, assumptions: Assumptions, settles: bool) -> FreeGraph:
    """With `settles`, sizes that the data decide become symbols too."""
    questions: set[tuple[str, ...]] = set()

    def build() -> FreeGraph:
        settling = Settling(job.free_count, len(assumptions.values)) if settles else None
        graph, asks = lower(with_symbols(job.outlines), settling)
        values = settling.values if settling else []
        # The values at hand were found for the first pass's questions.
        questions.add(tuple(value.node.origin for value in values))
        if len(questions) > 1:
            raise Defeated(extents.symbol(job.free_count, 1, stage=1))
        whole = Graph(graph.inputs, (*graph.outputs, *values), graph.updates)
        is_unfinished = job.free_count + len(values) > len(assumptions.values)
        return FreeGraph(whole, asks, len(values), is_unfinished)

    built = assumptions.settled(build)
    with extents.judged_by(assumptions):
        for rows in _rows_of_layers(built.graph) if job.fixes_one_row else ():
            if rows <= 1:
                raise _OneRow(rows)
    return built


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in regions(node.operation):
            yield from _all_nodes(region)


def _rows_of_layers(graph: Graph) -> Iterator[int]:
    """The free numbers of rows that meet large weights, where one row means that all are 1."""
    for node in _all_nodes(graph):
        weighs = any(_is_large_weight(each) for each in node.inputs[1:])
        if weighs and not isinstance(node.operation, Elementwise):
            rows = math.prod(node.inputs[0].shape[:-1])
            (atoms, factor), *others = extents.terms_of(rows) or (((), 0),)
            plain = all(isinstance(atom, Symbol) and not atom.stage for atom in atoms)
            if atoms and plain and factor == 1 and not others:
                yield rows


def _is_large_weight(value: Value) -> bool:
    return not extents.is_free(value.size) and value.size >= _LARGE_WEIGHT


def most_samples(graph: Graph) -> int:
    """How many samples to run at a time, so that tensors stay in the cache; 0 for all of them."""
    batch = graph.inputs[0].shape[0] if graph.inputs and graph.inputs[0].rank else 1
    if not isinstance(extents.only_atom(batch), Symbol) or graph.updates:
        return 0
    if any(isinstance(node.operation, Measured | Iota) for node in _all_nodes(graph)):
        return 0  # The size of the batch, or a place in it, may be used as a number.
    sizes = activation_bytes(graph)
    shares = [extents.exactly(size, batch) for size in sizes if extents.is_free(size)]
    plain = [share for share in shares if share is not None and not extents.is_free(share)]
    try:
        if not plain or len(plain) < len(shares) or not keeps_samples_apart(graph, batch):
            return 0
    except Defeated:
        return 0
    return max(LARGEST_TENSOR // max(plain), 1)


def is_the_machines(error: Exception) -> bool:
    """Whether it says nothing of the symbols, and so must not be remembered as their defeat."""
    return isinstance(error, MemoryError | MemoryBudgetError | RecursionError | OSError)


def fixing_for(
    error: Exception, source: Source, job: Inference, assumptions: Assumptions
) -> Fixing:
    """What to build in, so that lowering gets past this. A real error then recurs, in numbers."""
    if is_the_machines(error):
        raise error
    defeat = assumptions.defeat or error
    symbols = defeat.symbols if isinstance(defeat, Defeated) else frozenset()
    numbers = frozenset(each.number for each in symbols) or frozenset(range(len(job.symbols)))
    if isinstance(defeat, _OneRow):
        return Fixing(numbers)
    computed = not job.exact and (not numbers or max(numbers) >= job.free_count)
    names = [*(spec.name for spec in source.inputs), *(name for name, _ in job.optional)]
    dimensions = [
        f"dimension {axis} of {name!r}"
        for name, outline in zip(names, job.outlines, strict=True)
        for axis, extent in enumerate(outline)
        if extent is None
    ]
    needed = "a size that the data decide"
    if not computed:
        needed = " and ".join(dimensions[number] for number in sorted(numbers))
    if isinstance(defeat, Defeated):
        reason = f"{defeat.origin or 'the model'} needs to know {needed}"
    else:
        cause = defeat if isinstance(defeat, ShohinError) else repr(defeat)
        reason = f"the model does not lower without knowing {needed} ({cause})"
    return Fixing(frozenset() if computed else numbers, computed, reason)
