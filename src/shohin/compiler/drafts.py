"""The graphs of a training job's programs, planned as if nothing were paged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shohin.compiler.bundles import (
    Behaviour,
    Choices,
)
from shohin.compiler.inference import arguments, forward_graph
from shohin.compiler.jobs import Training
from shohin.compiler.pipeline import Planned
from shohin.compiler.toolchain import Toolchain
from shohin.compiler.trainable import Trainable
from shohin.errors import UnsupportedError
from shohin.ir.contraction import Conv, Matmul
from shohin.ir.control import Scan
from shohin.ir.core import Primitive, Value
from shohin.ir.graphs import Graph
from shohin.ir.staging import ValueNeeded
from shohin.losses import Scores
from shohin.runtime.program import Role
from shohin.specs import Shape, TrainingSettings
from shohin.transforms.attention import fuse_attention
from shohin.transforms.autodiff.prefix import split_frozen_prefix
from shohin.transforms.autodiff.step import Objective, reached_by_loss, step_graph
from shohin.transforms.batching import in_parts
from shohin.transforms.lowering import scan_as_while
from shohin.transforms.passes import rewrite


def examine(model: Trainable, job: Training) -> Behaviour:
    assert job.shapes is not None
    loss = job.loss or job.task.loss
    graph, scores, apart = model.forward(loss, job.shapes)
    separable, flowing = apart and not model.task.batch_norm, reached_by_loss(graph)
    halves = split_frozen_prefix(graph) if separable else None
    frozen = halves[0].nodes if halves else []
    return Behaviour(
        scores=tuple(scores),
        separable=separable and loss.by_sample,
        divisible=separable and model.batcher(loss).is_divisible(job.shapes),
        has_prefix=any(isinstance(node.operation, Conv | Matmul) for node in frozen),
        unreached=tuple(name for name, value in model.weights.items() if value not in flowing),
        warnings=(*model.warnings, *(warning for each in scores for warning in each.warnings)),
    )


@dataclass(frozen=True)
class Draft:
    planned: Planned
    ports: list[tuple[Role, str]]


@dataclass(frozen=True)
class Sketch:
    """A draft before it is planned."""

    graphs: list[Graph]  # Just one. Planning takes it out, so that it can be let go.
    ports: list[tuple[Role, str]]
    adjust: Callable[[Graph], Graph] = lambda graph: graph
    scores: Sequence[Scores] = ()  # Of one micro-batch.


def parts_of(shapes: Sequence[Shape], choices: Choices) -> int:
    return shapes[0][0] // choices.micro_batch if choices.micro_batch else 1


def draft(
    model: Trainable, job: Training, name: str, choices: Choices, tools: Toolchain
) -> Draft | None:
    """One of the job's programs. None if it needs a frozen prefix, and none can be split off."""
    if (made := sketch(model, job, name, choices)) is None:
        return None
    return Draft(tools.plan(made.graphs.pop(), choices.winograd, made.adjust), made.ports)


def sketch(model: Trainable, job: Training, name: str, choices: Choices) -> Sketch | None:
    assert job.shapes is not None
    task, parts, loss = job.task, parts_of(job.shapes, choices), job.loss or job.task.loss
    if name == "run":
        return _whole_model(model, job.shapes)
    shapes = [(n[0] // parts, *n[1:]) if parts > 1 else n for n in job.shapes]
    forward, scores, _ = model.forward(loss, shapes)
    forward = fuse_attention(forward, differentiable=True)
    if job.after_prefix:
        if (halves := split_frozen_prefix(forward)) is None:
            return None
        if name == "prefix":
            return Sketch([in_parts(halves[0], parts)], [])
        forward = halves[1]
    own, boosts = model.source.training or TrainingSettings(), dict.fromkeys(model.head, task.boost)
    objective = Objective(
        loss, scores, task.batch_norm, task.seed, task.optimizer, task.clip_norm, own, boosts
    )
    *graphs, ports = step_graph(forward, model.weights, objective, name, parts, choices.segments)
    shares = graphs[0].inputs[ports.index(("share", ""))]
    del forward  # Nothing here may keep a graph that planning has finished with.

    def pack_each_turn(operation: Primitive, inputs: list[Value]) -> list[Value] | None:
        """The loop over the micro-batches is the one that takes their shares."""
        if isinstance(operation, Scan) and shares in inputs:
            return scan_as_while(operation, inputs, hoist=False)
        return None

    def adjust(graph: Graph) -> Graph:
        return graph if choices.hoist else rewrite(graph, [pack_each_turn])

    return Sketch(graphs, ports, adjust, scores)


def _whole_model(model: Trainable, shapes: Sequence[Shape]) -> Sketch:
    source = model.source
    try:
        graph = forward_graph(source, arguments(source, shapes), model.stand_ins())
    except ValueNeeded as needed:
        raise UnsupportedError(f"cannot train: {needed}") from None
    ports: list[tuple[Role, str]] = [("input", spec.name) for spec in source.inputs]
    ports += [("output", spec.name) for spec in source.outputs]
    return Sketch([model.adapted(graph)], ports)
