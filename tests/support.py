"""What the tests share: the NumPy meaning of a model, finite differences and the test data."""

import os
from pathlib import Path

import numpy as np
import pytest

from shohin import ops
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, interpret
from shohin.ir.staging import ValueNeeded, answering
from shohin.runtime.abi import CALL_COUNTER, ENTROPY


def shared_path(*parts):
    """A path in the folder of real models, or a skip where that folder is absent."""
    default = Path(__file__).parents[2] / "shared"
    path = Path(os.environ.get("SHOHIN_TEST_DATA", default), *parts)
    if not path.exists():
        pytest.skip(f"{path} is absent; SHOHIN_TEST_DATA names the folder of test models")
    return path


def meaning(function, *arrays):
    """The NumPy meaning of the values that `function` builds from non-constant inputs."""
    answers, variables = [], dict.fromkeys((CALL_COUNTER, ENTROPY), np.zeros((), np.uint32))
    while True:
        inputs = tuple(ops.argument(array.shape, array.dtype) for array in arrays)
        try:
            with answering(answers):
                return interpret(Graph(inputs, tuple(function(*inputs))), arrays, variables)
        except ValueNeeded as needed:
            answers += interpret(Graph(inputs, (needed.value,)), arrays, variables)


def source_meaning(source, *arrays):
    """The NumPy meaning of a model's outputs on its first call."""
    state = {name: ops.constant(array) for name, array in source.state.items()}
    return meaning(lambda *inputs: source.lower(inputs, state).outputs, *arrays)


def assert_close(found, expected, tolerance=1e-4):
    """Exact shapes, types and integers; floats within `tolerance` of the largest expected."""
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected)
        return
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * largest + 1e-30)


def check_gradients(function, *arrays, step=1e-6, tolerance=1e-5):
    """Compare the gradients of `function`, a list of values, with central differences.

    Give it float64 arrays. Arrays of other kinds are held fixed.
    """
    random = np.random.default_rng(0)
    weights = [
        random.normal(size=output.shape).astype(output.dtype) if output.dtype.kind == "f" else None
        for output in meaning(function, *arrays)
    ]
    floats = [index for index, array in enumerate(arrays) if array.dtype.kind == "f"]

    def gradients(*inputs):
        cotangents = [None if each is None else ops.constant(each) for each in weights]
        return pull_back(list(function(*inputs)), cotangents, [inputs[index] for index in floats])

    def total(index, change):
        moved = [*arrays[:index], np.asarray(arrays[index] + change), *arrays[index + 1 :]]
        pairs = zip(meaning(function, *moved), weights, strict=True)
        return sum(np.sum(output * weight) for output, weight in pairs if weight is not None)

    assert floats
    for index, gradient in zip(floats, meaning(gradients, *arrays), strict=True):
        assert gradient.shape == arrays[index].shape
        for _ in range(3):
            direction = random.normal(size=gradient.shape).astype(gradient.dtype)
            slope = (total(index, step * direction) - total(index, -step * direction)) / (2 * step)
            found = np.sum(gradient * direction)
            assert found == pytest.approx(slope, rel=tolerance, abs=tolerance)
