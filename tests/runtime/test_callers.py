"""Calls of one model from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import shohin
from shohin.runtime.workspace import Executable
from tests import networks


def test_two_calls_are_inside_the_model_at_once_and_keep_their_own_tensors(monkeypatch):
    model = shohin.load(networks.dense(), threads=1)
    batches = list(np.random.default_rng(0).standard_normal((2, 5, 200), np.float32))
    expected = [model.run(x)["y"] for x in batches]
    both, run = threading.Barrier(2, timeout=60), Executable.run
    monkeypatch.setattr(Executable, "run", lambda self: (both.wait(), run(self), both.wait()))
    with ThreadPoolExecutor(2) as pool:
        found = [outputs["y"] for outputs in pool.map(model.run, batches)]
    np.testing.assert_array_equal(found, expected)
