"""One step of training or evaluation, as a graph, with a role and a name for each of its ports."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value, next_serial, origin
from shohin.ir.dtypes import FLOAT32, INT64, UINT32
from shohin.ir.gradient import dependents, pull_back, reached
from shohin.ir.graphs import Graph, ancestors, inline
from shohin.losses import Loss, Scores
from shohin.ops.random import derive_key
from shohin.ops.scores import without
from shohin.runtime.abi import STEPS
from shohin.runtime.program import Role
from shohin.specs import OptimizerSettings, TrainingSettings
from shohin.transforms.autodiff import modes, optimizers, regularization
from shohin.transforms.recomputation import recomputed


@dataclass(frozen=True)
class Objective:
    loss: Loss
    scores: Scores
    batch_norm: bool
    seed: int
    optimizer: OptimizerSettings
    clip_norm: float | None
    own: TrainingSettings  # The model file's.


def _gradients(loss: Value, weights: Sequence[Value]) -> list[Value]:
    """On failure, this names every operator that blocks training, and not just the last."""
    with contextlib.suppress(UnsupportedError):
        return pull_back([loss], [ops.constant(1, loss.dtype)], weights)
    nodes = ancestors([loss])
    active, blocked = dependents(nodes, weights), []
    for node in nodes:
        if not active.isdisjoint(node.outputs) and node.inputs:
            incoming = [ops.zeros_like(each) if each in active else None for each in node.outputs]
            try:
                node.operation.gradients(node, incoming, [v in active for v in node.inputs])
            except UnsupportedError as error:
                blocked.append(str(error))
    listed = "; ".join(dict.fromkeys(blocked))
    raise UnsupportedError(f"cannot train: {listed}. Train only the layers after these")


def step_graph(
    forward: Graph,
    weights: Mapping[str, Value],
    objective: Objective,
    purpose: str,
    parts: int,
    segments: int,
) -> tuple[Graph, list[tuple[Role, str]]]:
    """`forward` gives one output, [samples, ...], for each of `parts` micro-batches.

    `purpose` is "step", "gradients" or "evaluate". The ports of a batch are [parts, samples, ...].
    """
    (output,) = forward.outputs
    types = [(each.shape, each.dtype) for each in forward.inputs]
    ports: list[tuple[Role, str]] = [("input", str(number)) for number in range(len(types))]
    if objective.loss.takes_labels:
        types.append((output.shape, ops.widen(output).dtype))
        ports.append(("label", "labels"))
    types.append((output.shape[:1], FLOAT32))
    ports.append(("share", ""))
    arguments = [ops.argument((parts, *shape), dtype) for shape, dtype in types]
    flowing = reached(output)
    if purpose != "evaluate" and flowing.isdisjoint(weights.values()):
        raise UnsupportedError("the loss does not depend on any of the weights to be trained")
    if purpose == "step":  # As in PyTorch, a weight that has no gradient does not even decay.
        weights = {name: value for name, value in weights.items() if value in flowing}
    sources = [] if purpose == "evaluate" else list(weights.values())
    key = derive_key(ops.constant(objective.seed % 2**32, UINT32), ops.variable(STEPS, (), INT64))
    statistics: dict[str, Value] = {}

    def one_part(part: Value, *items: Value) -> tuple[list[Value], Value]:
        """The loss and the gradients; and the scores."""
        start, inputs = next_serial(), items[: len(forward.inputs)]
        if purpose == "evaluate":
            (result,) = inline(forward, inputs)
        else:
            (result,), seen = modes.in_training(forward, inputs, key, part, objective.batch_norm)
            statistics.update(seen)
        with origin("loss"):
            *labels, shares = items[len(forward.inputs) :]
            each = scores = without(objective.loss.absorbs(result), result)
            if labels:
                given = ops.cast(labels[0], scores.dtype)
                each = objective.loss.graph(scores, given, objective.scores)
            each = ops.reduce_mean(each, range(1, each.rank))
            loss = ops.reduce_sum(each * ops.cast(shares, each.dtype))
            if objective.loss.name == objective.own.loss and objective.own.loss_factor != 1:
                loss = loss * objective.own.loss_factor
            results = [scores, ops.cast(loss, FLOAT32)]
        if sources:
            turn = next_serial()
            results += _gradients(loss, sources)
            if segments > 1:
                results = recomputed(inputs, results, start, turn, segments)
        return results[1:], results[0]

    def accumulate(*carried: Value) -> list[Value]:
        sums, scores = one_part(*carried[1 + len(sources) :])
        with origin("gradient totals"):
            return [*map(Value.__add__, carried, sums), scores]

    if parts == 1:
        items = [ops.reshape(each, each.shape[1:]) for each in arguments]
        (loss, *gradients), scores = one_part(ops.constant(0, INT64), *items)
    else:
        zeros = [ops.constant(0, FLOAT32), *map(ops.zeros_like, sources)]
        loss, *gradients, scores = ops.scan(
            accumulate, zeros, [ops.iota([parts]), *arguments], parts
        )
    loss = regularization.with_penalties(loss, weights, objective.own)
    by_name = dict(zip(weights, gradients, strict=False))
    by_name = regularization.regularized(by_name, weights, objective.own)
    if purpose != "step":
        ports += [("loss", ""), ("scores", "")]
        ports += [("gradient", name) for name in by_name]
        return Graph(tuple(arguments), (loss, scores, *by_name.values())), ports
    rate = ops.argument((), FLOAT32)
    updates, norm = optimizers.updates(
        objective.optimizer, weights, by_name, loss, rate, objective.clip_norm
    )
    finite = optimizers.is_finite(loss, norm)
    for name, value in statistics.items():
        updates[name] = ops.where(finite, value, ops.variable(name, value.shape, value.dtype))
    ports += [("rate", ""), ("loss", ""), ("scores", ""), ("norm", "")]
    return Graph((*arguments, rate), (loss, scores, norm), updates), ports
