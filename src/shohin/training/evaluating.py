"""The loss and the metrics over a data set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from shohin.data.examples import BatchBuffers, Examples
from shohin.specs import Array
from shohin.training.results import Evaluation
from shohin.training.session import Session


def evaluate(
    session: Session,
    examples: Examples,
    buffers: BatchBuffers,
    proceed: Callable[[int], bool] = lambda done: True,
) -> Evaluation | None:
    """None if `proceed`, asked after each batch with the samples done so far, says no."""
    loss, correct, count, done = 0.0, None, 0, 0
    confusion: Counter[tuple[int, int]] = Counter()
    full_batch = session.feeding.full_batch(examples.shapes, examples.pictures)
    for batch in examples.batches(session.options.batch_size, buffers):
        with session.lock:
            session.ready(*full_batch)
            measured = session.evaluate(batch.inputs, batch.labels)
        loss += measured.loss * measured.count
        count += measured.count
        if measured.correct is not None:
            correct = (correct or 0) + measured.correct
        if measured.predictions is not None and batch.labels is not None:
            confusion.update(_pairs(batch.labels, measured.predictions))
        done += len(batch.indices)
        if not proceed(done):
            return None
    return Evaluation(
        loss=loss / count,
        accuracy=None if correct is None else correct / count,
        samples=len(examples),
        confusion=dict(confusion),
    )


def evaluate_last_fit(session: Session) -> Evaluation:
    """On its validation data, or else on its training data."""
    examples = session.feeding.validated_on or session.feeding.trained_on
    assert examples is not None
    result = evaluate(session, examples, session.feeding.buffers)
    assert result is not None
    return result


def _pairs(labels: Array, predictions: Array) -> list[tuple[int, int]]:
    """The true and the predicted class of each sample, where it has just one."""
    if predictions.size != len(labels):
        return []
    rows = labels.reshape(len(labels), -1)
    truth = rows.argmax(axis=1) if rows.shape[1] > 1 else np.rint(rows[:, 0])
    return [(int(a), int(b)) for a, b in zip(truth, predictions.ravel(), strict=True)]
