"""Finds, among a model's programs, the one that is for a call.

The programs of one job have conditions that exclude one another, so which one a call gets does
not depend on the order in which they were compiled.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self

from shohin.compiler.bundles import Bundle, Choices, Fixing, InferenceBundle, Paging
from shohin.compiler.client import compile
from shohin.compiler.identity import ModelHandle
from shohin.compiler.jobs import Budget, Inference, Job, Layouts, Outline, Task
from shohin.losses import Loss, Scores
from shohin.runtime.sheet import LARGEST, Conditions, Sheet
from shohin.specs import Shape, TensorSpec

KEPT_JOBS = 32  # Those used last; the others are in the cache folder.
_MOST_ATTEMPTS = 256  # Two programs could round one size differently, and send a call to and fro.


def outline(spec: TensorSpec, shape: Shape) -> Outline:
    """The shape with None for each dimension that becomes a symbol. An empty one does not."""
    stated = (None,) * len(shape) if spec.shape is None else spec.shape
    return tuple(
        None if not isinstance(given, int) and 0 < extent < LARGEST else extent
        for given, extent in zip(stated, shape, strict=True)
    )


def free_extents(outlines: Sequence[Outline], shapes: Sequence[Shape]) -> tuple[int, ...]:
    return tuple(
        extent
        for pair in zip(outlines, shapes, strict=True)
        for given, extent in zip(*pair, strict=True)
        if given is None
    )


def fixed(job: Inference, fixing: Fixing) -> Inference:
    """The job with some of its symbols built in. Its questions then start afresh."""
    values, kept = iter(enumerate(job.symbols)), []

    def filled(outline: Outline) -> Outline:
        extents = list(outline)
        for axis in (axis for axis, extent in enumerate(outline) if extent is None):
            number, value = next(values)
            if number in fixing.symbols:
                extents[axis] = value
            else:
                kept.append(value)
        return tuple(extents)

    shapes = tuple(map(filled, job.shapes))
    optional = tuple((name, filled(each)) for name, each in job.optional)
    exact = job.exact or fixing.computed
    return replace(
        job, shapes=shapes, optional=optional, answers=(), symbols=tuple(kept), exact=exact
    )


def continued(job: Inference, found: tuple[int, ...], attempt: int) -> Inference:
    """The job, once a program has found these values for its symbols."""
    if abs(found[-1]) >= LARGEST or attempt > _MOST_ATTEMPTS:
        return fixed(job, Fixing(frozenset(), computed=True))
    return replace(job, symbols=found)


@dataclass(frozen=True, kw_only=True)
class AnyLengthBundle(Bundle):
    """It has a program, or else the `reason` why the lengths that meet its conditions have none."""

    conditions: Conditions
    reason: str = ""
    paged: frozenset[str] = frozenset()
    scores: tuple[Scores, ...] = ()  # Their extents are cells of `sheet`.
    sheet: Sheet = field(default_factory=lambda: Sheet((), ()))


@dataclass(frozen=True)
class AnyLength(Job[AnyLengthBundle]):
    """One of a training job's programs, for batches of these outlines."""

    task: Task
    outlines: tuple[Outline, ...]
    program: str
    loss: Loss | None
    choices: Choices
    layouts: Layouts
    paging: Paging
    paged: tuple[str, ...]
    shapes: tuple[Shape, ...] = field(repr=False)  # Of the batch at hand.
    symbols: tuple[int, ...] = field(repr=False)

    @property
    def needs_code(self) -> bool:
        return True

    def accepts(self, earlier: Self, answer: AnyLengthBundle) -> bool:
        return answer.conditions.hold(self.symbols)


class Variants:
    def __init__(self, handle: ModelHandle, budget: Budget | None) -> None:
        self._handle, self._budget = handle, budget
        self._known = lru_cache(KEPT_JOBS)(lambda job: list[InferenceBundle]())
        self._defeats: dict[str, Inference | None] = {}  # The first job for each, until it is told.

    def find(self, job: Inference) -> tuple[Inference, InferenceBundle]:
        """A bundle with a program, and the job that it answers, which may have fewer symbols."""
        reason = ""
        while True:
            known = self._known(replace(job, symbols=()))
            bundle = next((each for each in known if job.accepts(job, each)), None)
            if bundle is None:
                bundle = compile(self._handle, job, None, self._budget)
                known.insert(len(known) if bundle.is_unfinished else 0, bundle)
                if reason and bundle.fixing is None and not bundle.asks:
                    self._tell(reason, job)
            if bundle.fixing is None:
                return job, bundle
            job, reason = fixed(job, bundle.fixing), bundle.fixing.reason or reason

    def _tell(self, reason: str, job: Inference) -> None:
        """A program that always sends one shape loses nothing, so wait for a second."""
        if self._defeats.setdefault(reason, job) not in (job, None):
            self._defeats[reason] = None
            logging.getLogger("shohin").warning("each new shape compiles again: %s", reason)
