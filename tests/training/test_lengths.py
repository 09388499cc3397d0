"""Batches of many lengths, against a trainer that is made for each one alone."""

import numpy as np
import pytest

import shohin
from shohin.compiler.variants import AnyLength
from shohin.training import session
from tests.formats.onnx.building import floats, parse, serialised
from tests.support import assert_close

TAGGER = """tagger (int64[batch, n] ids) => (float[batch, n, 5] y) {
    x = Gather(table, ids)
    q = MatMul(x, query)
    k = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(q, k)
    shares = Softmax(scores)
    mixed = MatMul(shares, x)
    y = MatMul(mixed, head)
}"""
LISTENER = """listener (float[batch, 4, n] x) => (float[batch, 5] y) {
    wide = Conv<pads = [1, 1], strides = [2]>(x, first)
    kept = Relu(wide)
    apart = Conv<pads = [2, 2], group = 16>(kept, second)
    pooled = MaxPool<kernel_shape = [2], pads = [0, 1]>(apart)
    mean = ReduceMean<keepdims = 0>(pooled, time)
    y = MatMul(mean, head)
}"""
RANDOM = np.random.default_rng(0)


def tagging():
    weights = {"table": floats(30, 16), "query": floats(16, 16) / 4, "head": floats(16, 5)}

    def batch(size, length):
        return RANDOM.integers(0, 30, (size, length)), RANDOM.integers(0, 5, (size, length))

    return serialised(parse(TAGGER, **weights)), batch


def listening():
    weights = {"first": floats(16, 4, 3), "second": floats(16, 1, 5), "head": floats(16, 5) / 9}

    def batch(size, length):
        return floats(size, 4, length), RANDOM.integers(0, 5, size)

    return serialised(parse(LISTENER, time=np.array([2]), **weights)), batch


@pytest.fixture
def jobs(monkeypatch):
    found, real = [], session.compile
    monkeypatch.setattr(session, "compile", lambda *given: found.append(given[1]) or real(*given))
    return found


@pytest.mark.parametrize("task", [tagging, listening])
def test_other_lengths_and_short_batches_share_one_program(task, jobs):
    model, batch = task()
    options = {"train": "all", "loss": "cross_entropy", "optimizer": shohin.SGD(0.1), "threads": 2}
    trainer = shohin.Trainer(model, **options)
    trainer.step(*batch(4, 20))
    jobs.clear()
    for size, length in [(4, 33), (4, 2), (3, 150), (4, 16), (1, 7)]:
        trainer.step(*batch(size, length))
        trainer.run(batch(size, length)[0])
    assert [(type(job), job.program) for job in jobs] == [(AnyLength, "step"), (AnyLength, "run")]

    x, y = batch(3, 70)
    alone = shohin.Trainer(model, **options)
    alone.set_weights(trainer.weights())
    assert trainer.step(x, y) == pytest.approx(alone.step(x, y), rel=1e-4)
    for name, expected in alone.weights().items():
        assert_close(trainer.weights()[name], expected, 1e-4)


def test_a_budget_that_holds_the_longest_holds_the_rest(jobs, tmp_path):
    model, batch = listening()
    trainer = shohin.Trainer(model, train="all", memory="2GiB", state=tmp_path)
    trainer.step(*batch(4, 4000))
    jobs.clear()
    for length in (3000, 5, 900):
        assert np.isfinite(trainer.step(*batch(4, length)))
    assert [type(job) for job in jobs] == [AnyLength]
