"""One step of training or evaluation, as a graph, with a role and a name for each of its ports."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.ir.core import Value, next_serial, origin
from shohin.ir.dtypes import FLOAT32, INT64, UINT32, is_float
from shohin.ir.gradient import dependents, pull_back, reached
from shohin.ir.graphs import Graph, ancestors, inline
from shohin.losses import Loss, Scores
from shohin.ops.random import derive_key
from shohin.runtime.abi import STEPS
from shohin.runtime.program import Role
from shohin.specs import OptimizerSettings, TrainingSettings
from shohin.transforms.autodiff import modes, optimizers, regularization, rounding
from shohin.transforms.recomputation import recomputed


@dataclass(frozen=True)
class Objective:
    loss: Loss
    scores: Sequence[Scores]
    batch_norm: bool
    seed: int
    optimizer: OptimizerSettings
    clip_norm: float | None
    own: TrainingSettings  # The model file's.
    boosts: Mapping[str, float]  # Factors on the rate, for the tensors of a new classifier.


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


def _joined(value: Value) -> Value:
    return ops.reshape(value, (value.shape[0] * value.shape[1], *value.shape[2:]))


class _Step:
    """The batch's loss, and what goes with it. Arguments are [parts, samples, ...]."""

    def __init__(self, forward: Graph, objective: Objective, purpose: str, parts: int) -> None:
        self.forward, self.objective, self.purpose, self.parts = forward, objective, purpose, parts
        loss, samples = objective.loss, (forward.inputs[0].shape or (1,))[0]
        rows = forward.outputs[0].shape[0] if loss.by_sample else samples
        self.inputs = [ops.argument((parts, *each.shape), each.dtype) for each in forward.inputs]
        self.labels = {
            name: ops.argument((parts, rows, *shape[1:]), dtype)
            for name, (shape, dtype) in loss.labels(objective.scores).items()
        }
        self.shares = ops.argument((parts, rows), FLOAT32)
        self.statistics: dict[str, Value] = {}
        self.ranges = list(rounding.watchers(forward).values()) if purpose == "step" else []
        seed = ops.constant(objective.seed % 2**32, UINT32)
        self._key = derive_key(seed, ops.variable(STEPS, (), INT64))

    def _scores(self, inputs: Sequence[Value], part: Value) -> tuple[list[Value], list[Value]]:
        """With the overflow of each of `ranges`."""
        if self.purpose == "evaluate":
            return inline(self.forward, inputs), []
        found = modes.in_training(self.forward, inputs, self._key, part, self.objective.batch_norm)
        self.statistics |= found.statistics
        return found.outputs, [found.overflows[name] / self.parts for name in self.ranges]

    def _loss(self, scores: Sequence[Value], labels: Mapping[str, Value], shares: Value) -> Value:
        loss, own = self.objective.loss, self.objective.own
        with origin("loss"):
            value = loss.graph(scores, labels, shares, self.objective.scores)
            return value * own.loss_factor if loss.name == own.loss else value

    def _over_parts(
        self, one_part: Callable[..., list[Value]], zeros: list[Value], sequences: Sequence[Value]
    ) -> list[Value]:
        """The sums of its first results, which start from `zeros`, and its others stacked."""
        if self.parts == 1:
            items = [ops.reshape(each, each.shape[1:]) for each in sequences]
            results = one_part(ops.constant(0, INT64), *items)
            return [*results[: len(zeros)], *(ops.expand_axis(v, 0) for v in results[len(zeros) :])]

        def accumulate(*carried: Value) -> list[Value]:
            results = one_part(*carried[len(zeros) :])
            with origin("gradient totals"):
                return [*map(Value.__add__, carried[: len(zeros)], results), *results[len(zeros) :]]

        return ops.scan(accumulate, zeros, [ops.iota([self.parts]), *sequences], self.parts)

    def results(
        self, weights: Sequence[Value], segments: int
    ) -> tuple[Value, list[Value], list[Value], list[Value]]:
        """The loss, the gradients, the ranges' overflows, and what the loss's metric needs."""
        loss, count = self.objective.loss, len(self.inputs)
        whole = {name: _joined(each) for name, each in self.labels.items()}
        with origin("loss"):
            totals = loss.totals(whole, _joined(self.shares), self.objective.scores)
        known, given = None, list(self.labels.values())
        if not loss.by_sample and self.parts > 1:
            known, given = self._of_whole_batch(whole)
            if not weights:
                return known, [], [], []

        def one_part(part: Value, shares: Value, *items: Value) -> list[Value]:
            start, (scores, overflows) = next_serial(), self._scores(items[:count], part)
            if known is None:
                labels = dict(zip(self.labels, items[count:], strict=True))
                value, shown = (
                    self._loss(scores, labels | totals, shares),
                    loss.shown(scores, labels),
                )
            else:  # This has the loss's gradient, and that is all it is for.
                pairs = zip(scores, items[count:], strict=True)
                terms = [
                    ops.cast(ops.reduce_sum(a * b), FLOAT32) for a, b in pairs if is_float(a.dtype)
                ]
                value, shown = sum(terms[1:], terms[0]), []
            early = [ops.cast(value, FLOAT32), *overflows, *shown]
            turn, results = next_serial(), early + (_gradients(value, weights) if weights else [])
            if weights and segments > 1:
                results = recomputed(items[:count], results, start, turn, segments)
            summed = 1 + len(overflows)
            return [*results[:summed], *results[len(early) :], *results[summed : len(early)]]

        zeros = [ops.constant(0, FLOAT32), *(ops.full([2], 0, FLOAT32) for _ in self.ranges)]
        zeros += map(ops.zeros_like, weights)
        value, *rest = self._over_parts(one_part, zeros, [self.shares, *self.inputs, *given])
        split, end = len(self.ranges), len(zeros) - 1
        return known or value, rest[split:end], rest[:split], rest[end:]

    def _of_whole_batch(self, labels: Mapping[str, Value]) -> tuple[Value, list[Value]]:
        """A loss that mixes samples, and its gradient for each micro-batch's scores.

        The model then runs again for each micro-batch, to take those gradients back to the weights.
        """
        stacked = self._over_parts(
            lambda part, _, *inputs: self._scores(inputs, part)[0], [], [self.shares, *self.inputs]
        )
        scores = list(map(_joined, stacked))
        value = self._loss(scores, labels, _joined(self.shares))
        slopes = zip(_gradients(value, scores), stacked, strict=True)
        return value, [ops.cast(ops.reshape(a, b.shape), b.dtype) for a, b in slopes]


def reached_by_loss(forward: Graph) -> set[Value]:
    return set().union(*map(reached, forward.outputs))


def step_graph(
    forward: Graph,
    weights: Mapping[str, Value],
    objective: Objective,
    purpose: str,
    parts: int,
    segments: int,
) -> tuple[Graph, list[tuple[Role, str]]]:
    """`forward` gives the loss's scores for each of `parts` micro-batches.

    `purpose` is "step", "gradients" or "evaluate". The ports of a batch are [parts, samples, ...].
    """
    flowing = reached_by_loss(forward)
    if purpose != "evaluate" and flowing.isdisjoint(weights.values()):
        raise UnsupportedError("the loss does not depend on any of the weights to be trained")
    if purpose == "step":  # As in PyTorch, a weight that has no gradient does not even decay.
        weights = {name: value for name, value in weights.items() if value in flowing}
    step = _Step(forward, objective, purpose, parts)
    arguments = (*step.inputs, *step.labels.values(), step.shares)
    ports: list[tuple[Role, str]] = [("input", str(number)) for number in range(len(step.inputs))]
    ports += [("label", name) for name in step.labels]
    ports.append(("share", ""))
    sources = [] if purpose == "evaluate" else list(weights.values())
    loss, gradients, overflows, shown = step.results(sources, segments)
    loss = regularization.with_penalties(loss, weights, objective.own)
    by_name = dict(zip(weights, gradients, strict=False))
    by_name = regularization.regularized(by_name, weights, objective.own)
    measured: list[tuple[Role, str]] = [("loss", "")]
    measured += [("scores", str(number)) for number in range(len(shown))]
    if purpose != "step":
        measured += [("gradient", name) for name in by_name]
        return Graph(arguments, (loss, *shown, *by_name.values())), ports + measured
    rate = ops.argument((), FLOAT32)
    updates, norm = optimizers.updates(
        objective.optimizer, weights, by_name, loss, rate, objective.clip_norm, objective.boosts
    )
    for name, overflow in zip(step.ranges, overflows, strict=True):
        step.statistics[name] = rounding.grown(ops.variable(name, [2], FLOAT32), overflow)
    finite = optimizers.is_finite(loss, norm)
    for name, value in step.statistics.items():
        updates[name] = ops.where(finite, value, ops.variable(name, value.shape, value.dtype))
    ports += [("rate", ""), *measured, ("norm", "")]
    return Graph((*arguments, rate), (loss, *shown, norm), updates), ports
