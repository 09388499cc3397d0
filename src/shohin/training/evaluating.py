"""The loss and the metrics over a data set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from shohin.data.examples import BatchBuffers, Examples
from shohin.losses.language import NextToken
from shohin.specs import Array
from shohin.training.results import Evaluation
from shohin.training.session import Session
from shohin.training.tally import Tally, classes_of, has_masks


def evaluate(
    session: Session,
    examples: Examples,
    buffers: BatchBuffers,
    proceed: Callable[[int], bool] = lambda done: True,
) -> Evaluation | None:
    """None if `proceed`, asked after each batch with the samples done so far, says no."""
    loss, weight, correct, count, done = 0.0, 0.0, None, 0.0, 0
    confusion: Counter[tuple[int, int]] = Counter()
    full_batch = session.feeding.batch_of(examples)
    for batch in examples.batches(session.options.batch_size, buffers):
        with session.lock:
            session.ready(*full_batch)
            measured = session.evaluate(batch.inputs, batch.labels)
        loss += measured.loss * measured.weight
        weight += measured.weight
        count += measured.count
        if measured.correct is not None:
            correct = (correct or 0) + measured.correct
        confusion.update(_pairs(*classes_of(measured)))
        done += len(batch.indices)
        if not proceed(done):
            return None
    tally, names = Tally.of(confusion), session.feeding.class_names
    loss /= weight or 1
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss)) if isinstance(session.options.loss, NextToken) else None
    return Evaluation(
        loss=loss,
        perplexity=perplexity,
        accuracy=correct / count if correct is not None and count else None,
        samples=len(examples),
        confusion=dict(confusion),
        recall=tally.recall(names),
        iou=tally.iou(names) if has_masks(examples) else {},
    )


def evaluate_last_fit(session: Session) -> Evaluation:
    """On its validation data, or else on its training data."""
    examples = session.feeding.validated_on or session.feeding.trained_on
    assert examples is not None
    result = evaluate(session, examples, session.feeding.buffers)
    assert result is not None
    return result


def _pairs(truths: Array, predictions: Array) -> dict[tuple[int, int], int]:
    """How often each true class had each prediction."""
    pairs, counts = np.unique(truths.astype(np.int64) << 32 | predictions, return_counts=True)
    return dict(
        zip((divmod(pair, 1 << 32) for pair in pairs.tolist()), counts.tolist(), strict=True)
    )
