"""A first look at a model: its layers, and what each output is."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from shohin import ops
from shohin.compiler.bundles import OutputFacts, SampleAxes
from shohin.compiler.samples import any_shapes, listed, lower
from shohin.errors import InputError, ShohinError
from shohin.formats.source import Source
from shohin.ir.dtypes import is_float
from shohin.ir.graphs import Graph
from shohin.ir.shapes import ShapeError
from shohin.ops.endings import class_axis, ending_of
from shohin.specs import Shape
from shohin.transforms.autodiff import layers
from shohin.transforms.autodiff.classifiers import find_classifier
from shohin.transforms.autodiff.modes import respelled
from shohin.transforms.autodiff.rounding import with_soft_integers


def survey(
    source: Source, shapes: Sequence[Shape] | None, axes: SampleAxes
) -> tuple[Graph, list[layers.Layer]]:
    """The graph with a variable for each parameter, at any shapes that work, and its layers."""
    tensors = {n: ops.variable(n, t.shape, t.dtype) for n, t in source.parameter_types.items()}
    failures = []
    for attempt in any_shapes(axes.first_in(source.inputs), shapes):
        try:
            graph = respelled(with_soft_integers(lower(source, attempt, tensors, axes)))
        except ShapeError as error:
            failures.append(f"the model cannot train on {listed(attempt)}: {error}")
        else:
            return graph, layers.find_layers(graph, tensors)
    raise InputError(failures[0] + ("" if shapes else "; pass shapes=, or some data"))


def output_facts(source: Source, axes: SampleAxes) -> tuple[OutputFacts, ...]:
    try:
        graph, found = survey(source, None, axes)
    except ShohinError:
        return (OutputFacts(),) * len(source.outputs)
    facts = []
    for output in graph.outputs:
        if not is_float(output.dtype) or output.rank < 1:
            facts.append(OutputFacts())
            continue
        classes, doubt = None, ""
        with contextlib.suppress(ShohinError):
            classifier = find_classifier(Graph(graph.inputs, (output,)), found)
            classes, doubt = classifier.classes, classifier.doubt
        axis, ending = class_axis(output)[0], ending_of(output)
        is_mask = axis is None and (ending.activation == "sigmoid" or ending.are_probabilities)
        facts.append(OutputFacts(classes, axis, doubt, is_mask and output.size > output.shape[0]))
    return tuple(facts)
