"""A model with its trained tensors chosen: their names, stored layouts and first contents."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shohin import ops
from shohin.checking import fits_shape
from shohin.compiler.inference import arguments
from shohin.compiler.jobs import Layouts, Task
from shohin.errors import InputError, ModelError, ShohinError, UnsupportedError
from shohin.formats.source import Source
from shohin.ir.composites import BatchNorm
from shohin.ir.core import Value
from shohin.ir.dtypes import compute_type, is_float
from shohin.ir.graphs import Graph
from shohin.ir.movement import Transpose, inverse_order
from shohin.ir.shapes import ShapeError
from shohin.ir.staging import ValueNeeded
from shohin.runtime.abi import WEIGHTS
from shohin.specs import Array, Shape
from shohin.transforms.autodiff import layers, lora
from shohin.transforms.batching import batched, is_same_for_fewer, keeps_samples_apart
from shohin.transforms.simplify import simplify

_GUESSES = (64, 224, 1)  # For free dimensions, which the layers and their layouts don't depend on.


def lower(source: Source, shapes: Sequence[Shape], tensors: Mapping[str, Value]) -> Graph:
    inputs = arguments(source, shapes)
    state = {name: ops.constant(array) for name, array in source.state.items()}
    try:
        return Graph(tuple(inputs), tuple(source.lower(inputs, {**state, **tensors}).outputs))
    except ValueNeeded as needed:
        raise UnsupportedError(f"cannot train: {needed}") from None


def any_shapes(source: Source, given: Sequence[Shape] | None) -> list[tuple[Shape, ...]]:
    """Shapes that the model may take, the likeliest first: its own, with free extents filled."""
    specs = source.inputs
    if given is not None:
        pairs = zip(specs, given, strict=True)
        filled = tuple(_filled(spec.shape, shape) if spec.shape else shape for spec, shape in pairs)
        return list(dict.fromkeys([filled, _for_one_sample(filled)]))
    if unknown := [spec.name for spec in specs if spec.shape is None]:
        raise InputError(f"input {unknown[0]!r} has no stated shape: pass shapes=, or some data")
    guesses = [tuple(_filled(each.shape or (), (1, *[n] * 64)) for each in specs) for n in _GUESSES]
    return list(dict.fromkeys(guesses))


def _for_one_sample(shapes: Sequence[Shape]) -> tuple[Shape, ...]:
    return tuple(shape and (1, *shape[1:]) for shape in shapes)


def _filled(stated: Sequence[int | str | None], free: Shape) -> Shape:
    return tuple(n if isinstance(n, int) else free[axis] for axis, n in enumerate(stated))


def survey(source: Source, shapes: Sequence[Shape] | None) -> tuple[Graph, list[layers.Layer]]:
    """The graph with a variable for each parameter, at any shapes that work, and its layers."""
    tensors = {n: ops.variable(n, t.shape, t.dtype) for n, t in source.parameter_types.items()}
    failures = []
    for attempt in any_shapes(source, shapes):
        try:
            graph = simplify(lower(source, attempt, tensors))
        except ShapeError as error:
            failures.append(f"the model cannot train on {_listed(attempt)}: {error}")
        else:
            return graph, layers.find_layers(graph, tensors)
    raise InputError(failures[0] + ("" if shapes else "; pass shapes=, or some data"))


@dataclass(frozen=True)
class Stored:
    """A trained tensor. The store holds the file's array transposed by `order`."""

    array: Array
    order: Shape
    is_statistic: bool = False

    @property
    def contents(self) -> Array:
        return self.array.transpose(self.order).astype(compute_type(self.array.dtype), copy=False)

    def variable(self, name: str) -> Value:
        shape = [self.array.shape[axis] for axis in self.order]
        return ops.variable(WEIGHTS + name, shape, compute_type(self.array.dtype))


class Trainable:
    def __init__(
        self, source: Source, task: Task, shapes: Sequence[Shape] | None, layouts: Layouts | None
    ) -> None:
        self.task = task
        self.output = task.loss.output(source.outputs)
        # A stored state decides what trains, in case this release would choose otherwise.
        fixed = dict(layouts or {})
        named = {*fixed, *map(lora.adapted_name, fixed)} or set(layers.patterns_of(task.train))
        source = source.initialized(task.seed, task.from_scratch).training_also(named)
        random = np.random.default_rng(task.seed)
        graph, found = survey(source, shapes)
        head: list[str] = []
        if task.classes is not None:
            classifier = layers.find_classifier(graph, found)
            source = _with_classes(source, classifier, task.classes, random).training_also(named)
            graph, found = survey(source, shapes)
            head = [classifier.weight, *classifier.vectors]
        self.source, self._graph, self._layers = source, graph, found
        self.shapes = [value.shape for value in graph.inputs]  # Some that the model takes.
        picked = set(fixed) or {*layers.select(task.train, graph, found, source.parameters), *head}
        variables = layers.variables_of(graph)
        self.tensors: dict[str, Stored] = {}
        for name in (name for name in source.parameters if name in picked):
            array = source.parameters[name]
            users = graph.users[variables[name]] if name in variables else []
            uses = {node.operation for node in users}
            use = uses.pop() if len(uses) == 1 else None
            order = use.order if isinstance(use, Transpose) else tuple(range(array.ndim))
            self.tensors[name] = Stored(array, fixed.get(name, order))
        rank = layers.lora_rank(task.train)
        adapters = lora.find_adapters(graph, found) if rank else {}
        self.adapters = {
            name: adapter
            for name, adapter in adapters.items()
            if name not in picked and (not fixed or name in named)
        }
        for name, adapter in self.adapters.items():
            factors = lora.initial_factors(adapter, rank, random)
            self.tensors |= zip(
                lora.adapter_names(name), (Stored(a, (0, 1)) for a in factors), strict=True
            )
        if not self.tensors:
            raise InputError(f"train={task.train!r} leaves no weights of this model to train")
        if task.batch_norm:
            if not any(isinstance(node.operation, BatchNorm) for node in graph.nodes):
                raise InputError(
                    'batch_norm="train" needs batch normalisation layers, and this model has none: '
                    "its exporter may have folded them into the convolutions"
                )
            for name, array in source.statistics.items():
                self.tensors[name] = Stored(array, tuple(range(array.ndim)), is_statistic=True)
        self.variables = {name: stored.variable(name) for name, stored in self.tensors.items()}

    @property
    def weights(self) -> dict[str, Value]:
        return {n: value for n, value in self.variables.items() if not self.tensors[n].is_statistic}

    @cached_property
    def classes(self) -> int | None:
        return classes_of(self._graph, self._layers)

    def stand_ins(self) -> dict[str, Value]:
        """What the reader is given in place of the file's tensors."""
        source, found = self.source, {}
        for name, stored in self.tensors.items():
            if name in source.parameters or name in source.statistics:
                in_file_layout = ops.transpose(self.variables[name], inverse_order(stored.order))
                found[name] = ops.cast(in_file_layout, stored.array.dtype)
        return found | {name: adapter.weight for name, adapter in self.adapters.items()}

    def adapted(self, graph: Graph) -> Graph:
        graph = simplify(graph)
        if not self.adapters:
            return graph
        factors = {
            n: [self.variables[each] for each in lora.adapter_names(n)] for n in self.adapters
        }
        return lora.with_adapters(graph, factors, self.source.parameters)

    def _lowered(self, shapes: Sequence[Shape]) -> Graph:
        graph = lower(self.source, shapes, self.stand_ins())
        output = graph.outputs[self.output]
        if not is_float(output.dtype):
            name = self.source.outputs[self.output].name
            raise UnsupportedError(
                f"cannot train on output {name!r}: it is {output.dtype}, not float"
            )
        return self.adapted(Graph(graph.inputs, (output,)))

    def forward(self, shapes: Sequence[Shape]) -> tuple[Graph, bool]:
        """The graph of the loss's output as [samples, ...], and whether it keeps samples apart."""
        specs = self.source.inputs
        size = shapes[0][0] if shapes and shapes[0] else 1
        alike = all(shape[:1] == (size,) for shape in shapes)
        stated = all(map(fits_shape, specs, shapes))
        if shapes and alike and all(spec.shape and spec.shape[0] == 1 for spec in specs):
            return self._one_at_a_time(shapes), True
        try:
            graph = self._lowered(shapes)
        except ModelError as error:
            # Some files state a free batch, and yet have a batch of one written into them.
            with contextlib.suppress(ModelError):
                if alike and size > 1:
                    return self._one_at_a_time(shapes), True
            raise InputError(f"the model cannot train on {_listed(shapes)}: {error}") from None
        apart = alike and size > 1 and keeps_samples_apart(graph, size)
        if not stated and not apart and size > 1:
            raise InputError(
                f"the model cannot train on {_listed(shapes)}: it mixes the samples of a batch, so "
                f"it takes only {', '.join(map(str, specs))}"
            )
        (output,) = graph.outputs
        if output.rank < 2:
            output = ops.reshape(output, (size, 1) if output.shape == (size,) else (1, -1))
        return Graph(graph.inputs, (output,)), apart

    def is_divisible(self, shapes: Sequence[Shape]) -> bool:
        """Whether micro-batches give what a whole batch of samples that are kept apart does."""
        if all(spec.shape and spec.shape[0] == 1 for spec in self.source.inputs):
            return True
        try:
            single = self._lowered(_for_one_sample(shapes))
        except ModelError:
            return False
        try:
            return is_same_for_fewer(self._lowered(shapes), single)
        except ModelError:
            return True  # So `forward` batches the graph for one sample.

    def _one_at_a_time(self, shapes: Sequence[Shape]) -> Graph:
        """The graph for one sample, batched."""
        single, size = self._lowered(_for_one_sample(shapes)), shapes[0][0]
        inputs, output = single.inputs, ops.expand_axis(single.outputs[0], 0)
        if size > 1:
            inputs = tuple(ops.argument((size, *each.shape[1:]), each.dtype) for each in inputs)
            (output,) = batched(single, [ops.expand_axis(each, 1) for each in inputs], size)
        rest = output.shape[2:] if output.shape[1:2] == (1,) else output.shape[1:]
        return simplify(Graph(inputs, (ops.reshape(output, (size, *(rest or (1,)))),)))

    def with_contents(self, contents: Mapping[str, Array]) -> Source:
        """The model with these trained tensors, which are laid out as the store has them."""
        arrays = {
            name: contents[name]
            .transpose(inverse_order(stored.order))
            .astype(stored.array.dtype, copy=False)
            for name, stored in self.tensors.items()
        }
        for name, adapter in self.adapters.items():
            factors = [arrays.pop(each) for each in lora.adapter_names(name)]
            arrays[name] = adapter.merged(self.source.parameters[name], *factors)
        return self.source.with_tensors(arrays)


def _listed(shapes: Sequence[Shape]) -> str:
    return "inputs of shape " + ", ".join(str(list(shape)) for shape in shapes)


def classes_of(graph: Graph, found: Sequence[layers.Layer]) -> int | None:
    try:
        return layers.find_classifier(graph, found).classes
    except ShohinError:
        return None


def _with_classes(
    source: Source, classifier: layers.Classifier, classes: int, random: np.random.Generator
) -> Source:
    """A new classifier, drawn as PyTorch draws a linear layer's weights."""
    old = source.parameters[classifier.weight]
    shape = [classes if axis == classifier.axis else n for axis, n in enumerate(old.shape)]
    bound = 1 / math.sqrt(old.size // classifier.classes)
    fresh = {classifier.weight: random.uniform(-bound, bound, shape).astype(old.dtype)}
    for name in classifier.vectors:
        vector = source.parameters[name]
        long_axis = vector.shape.index(classifier.classes) if vector.ndim else 0
        shape = [classes if axis == long_axis else n for axis, n in enumerate(vector.shape or (1,))]
        fresh[name] = np.full(shape, name not in classifier.biases, vector.dtype)
    return source.with_tensors(fresh)
