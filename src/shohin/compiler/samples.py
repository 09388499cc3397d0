"""A model's graph for a batch of any size, with the samples along the first axis.

A file may state a batch of one or of two, have it written into its reshapes, or put time first.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shohin import ops
from shohin.checking import fits_shape
from shohin.compiler.bundles import SampleAxes
from shohin.compiler.inference import arguments
from shohin.errors import InputError, ModelError, ShohinError
from shohin.formats.source import Source
from shohin.ir.control import Scan
from shohin.ir.core import Value
from shohin.ir.graphs import Graph
from shohin.ir.staging import ValueNeeded
from shohin.specs import Shape, TensorSpec, filled
from shohin.transforms.batching import batched, is_same_for_fewer, keeps_samples_apart, sample_axes
from shohin.transforms.padding import at_capacity
from shohin.transforms.simplify import simplify

_GUESSES = (64, 224, 1)  # For free dimensions, which the layers and their layouts don't depend on.
_BAKED_SIZES = (1, 2, 4, 8, 16, 32, 3)  # The batches that people export with.
_BATCH_NAMES = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)
_TRIAL_BATCH = 3


def lower(
    source: Source, shapes: Sequence[Shape], tensors: Mapping[str, Value], axes: SampleAxes
) -> Graph:
    """The shapes, the inputs and the outputs all have their samples first."""
    inputs = arguments(source, shapes)
    state = {name: ops.constant(array) for name, array in source.state.items()}
    given = [ops.move_axis(x, 0, n) if (n := axes.of_input(k)) else x for k, x in enumerate(inputs)]

    def build() -> Sequence[Value]:
        return source.lower(given, {**state, **tensors}).outputs

    try:
        made = build()
    except ValueNeeded as needed:
        made = at_capacity(build, str(needed))
    outputs = [
        ops.move_axis(y, n, 0) if (n := axes.of_output(k)) else y for k, y in enumerate(made)
    ]
    return Graph(tuple(inputs), tuple(outputs))


def any_shapes(
    specs: Sequence[TensorSpec], given: Sequence[Shape] | None
) -> list[tuple[Shape, ...]]:
    """Shapes that the model may take, the likeliest first: its own, with free extents filled."""
    if given is not None:
        pairs = zip(specs, given, strict=True)
        found = [tuple(filled(spec.shape, shape) if spec.shape else shape for spec, shape in pairs)]
    elif unknown := [spec.name for spec in specs if spec.shape is None]:
        raise InputError(f"input {unknown[0]!r} has no stated shape: pass shapes=, or some data")
    else:
        found = [tuple(filled(s.shape or (), (1, *[n] * 64)) for s in specs) for n in _GUESSES]
    baked = [_resized(shapes, size) for size in _BAKED_SIZES for shapes in found[:1]]
    return list(dict.fromkeys(found + baked))


def _resized(shapes: Sequence[Shape], size: int) -> tuple[Shape, ...]:
    return tuple(shape and (size, *shape[1:]) for shape in shapes)


def listed(shapes: Sequence[Shape]) -> str:
    return "inputs of shape " + ", ".join(str(list(shape)) for shape in shapes)


def _candidates(specs: Sequence[TensorSpec]) -> Iterator[tuple[int, ...]]:
    """The first input's first or second axis, and the same dimension in each other input."""
    shapes = [spec.shape or () for spec in specs]
    for axis, dimension in enumerate(shapes[0][:2]):
        if axis and len(shapes[0]) > 3:
            return
        places = [[n for n, each in enumerate(shape[:2]) if each == dimension] for shape in shapes]
        yield tuple(axis if axis in found else (found or [0])[0] for found in places)


def find_sample_axes(source: Source) -> SampleAxes:
    """The axes along which the graph keeps its inputs apart, as far as its outputs."""
    specs = source.inputs
    if not specs or not all(spec.shape for spec in specs):
        return SampleAxes()
    firsts = {spec.shape[0] for spec in (*specs, *source.outputs) if spec.shape}
    first = firsts.pop()
    if not firsts and (first == 1 or _BATCH_NAMES.fullmatch(str(first))):
        return SampleAxes()
    tensors = {n: ops.variable(n, t.shape, t.dtype) for n, t in source.parameter_types.items()}
    likely = SampleAxes()
    for inputs in _candidates(specs):
        moved = SampleAxes(inputs).first_in(specs)
        stated = any_shapes(moved, None)[0]
        is_one = (moved[0].shape or ())[0] == 1
        sizes = [stated[0][0]] if stated[0][0] > 1 else [_TRIAL_BATCH, *[1] * is_one]
        for size in sizes:
            with contextlib.suppress(ShohinError):
                graph = simplify(lower(source, _resized(stated, size), tensors, SampleAxes(inputs)))
                if size == 1:  # One sample shows nothing, but a loop over the other axis does.
                    loops = {
                        n.operation.length for n in graph.nodes if isinstance(n.operation, Scan)
                    }
                    if inputs[0] == 0 or loops & set(stated[0][1:2]):
                        timed = ((*stated[0][1:2], 1) == y.shape[:2] for y in graph.outputs)
                        return SampleAxes(inputs, tuple(int(inputs[0] and each) for each in timed))
                elif (outputs := sample_axes(graph, size)) is not None:
                    return SampleAxes(inputs, outputs)
                elif inputs[0] == 0:  # If nothing can be proved, the shapes have their say.
                    seconds = (y.shape[:1] != (size,) == y.shape[1:2] for y in graph.outputs)
                    likely = SampleAxes(inputs, tuple(map(int, seconds)))
                break
    return likely


@dataclass(frozen=True)
class Batcher:
    specs: Sequence[TensorSpec]  # Of the inputs, with their samples first.
    lowered: Callable[[Sequence[Shape]], Graph]

    @property
    def _stated_size(self) -> int | None:
        sizes = {spec.shape[0] if spec.shape else None for spec in self.specs}
        size = sizes.pop() if len(sizes) == 1 else None
        return size if isinstance(size, int) else None

    def forward(self, shapes: Sequence[Shape]) -> tuple[Graph, bool]:
        """The graph, and whether it keeps samples apart."""
        size = shapes[0][0] if shapes and shapes[0] else 1
        alike = bool(shapes) and all(shape[:1] == (size,) for shape in shapes)
        if alike and self._stated_size == 1:
            return self._in_groups(shapes, 1), True
        stated = all(map(fits_shape, self.specs, shapes))
        graph, complaint = None, ""
        try:
            graph = self.lowered(shapes)
        except ModelError as error:
            complaint = str(error)
        if graph is not None:
            apart = alike and size > 1 and keeps_samples_apart(graph, size)
            rows = all(value.shape[:1] == (size,) for value in graph.outputs)
            # A model that gives its own mean loss does so for a short batch too.
            single = all(value.size == 1 for value in graph.outputs)
            if apart or single or (size == 1 and rows) or (stated and (rows or self._stated_size)):
                return graph, apart
            takes = ", ".join(map(str, self.specs))
            complaint = f"it mixes the samples of a batch, so it takes only {takes}"
        # Some files state a free batch, and yet have the one of their export written into them.
        for group in (self._stated_size,) if self._stated_size else _BAKED_SIZES:
            with contextlib.suppress(ModelError):
                if alike and group != size and (graph is None or not stated or group > 1):
                    return self._in_groups(shapes, group), True
        if graph is not None and stated:
            return graph, False
        raise InputError(f"the model cannot train on {listed(shapes)}: {complaint}")

    def is_divisible(self, shapes: Sequence[Shape]) -> bool:
        """Whether micro-batches give what a whole batch of samples that are kept apart does."""
        if self._stated_size == 1:
            return True
        with contextlib.suppress(ModelError):
            whole = self.lowered(shapes)
            if keeps_samples_apart(whole, shapes[0][0]):
                with contextlib.suppress(ModelError):
                    return is_same_for_fewer(whole, self.lowered(_resized(shapes, 1)))
                return False
        return True  # So `forward` makes it of groups, as it will the micro-batches.

    def _in_groups(self, shapes: Sequence[Shape], group: int) -> Graph:
        """The graph for one group of samples, batched. The last group repeats its last sample."""
        one, size = self.lowered(_resized(shapes, group)), shapes[0][0]
        if group > 1 and not keeps_samples_apart(one, group):
            raise ModelError("it mixes the samples of a batch")
        count = -(-size // group)
        inputs = tuple(ops.argument((size, *each.shape[1:]), each.dtype) for each in one.inputs)
        rows = ops.constant(np.minimum(np.arange(count * group), size - 1))
        whole = [ops.gather(each, rows) if size % group else each for each in inputs]
        grouped = [ops.reshape(each, (count, group, *each.shape[1:])) for each in whole]
        outputs = []
        for output in batched(one, grouped, count):
            rest = output.shape[2:] if output.shape[1:2] == (group,) else output.shape[1:]
            outputs.append(ops.slice_axis(ops.reshape(output, (count * group, *rest)), 0, 0, size))
        return simplify(Graph(inputs, tuple(outputs)))
