import numpy as np
import pytest

from shohin.ops import normalization as norms
from tests.support import assert_close, check_gradients, meaning


def standard(x, axes, epsilon=1e-3):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def local_sums(x):
    return np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(x.shape[1])], 1)


CASES = {
    "layer": (
        lambda x, s, b: norms.layer_norm(x, [-1], 1e-3, s, b),
        lambda x, s, b: standard(x, -1) * s + b,
    ),
    "rms": (
        lambda x, s, b: norms.rms_norm(x, [2, 3], 1e-3, s, b),
        lambda x, s, b: x / np.sqrt((x * x).mean((2, 3), keepdims=True) + 1e-3) * s + b,
    ),
    "instance": (
        lambda x, s, b: norms.instance_norm(x, -1, 1e-3, s, b),
        lambda x, s, b: standard(x, (1, 2)) * s + b,
    ),
    "group": (
        lambda x, s, b: norms.group_norm(x, 1, 2, 1e-3, s, b),
        lambda x, s, b: (
            standard(x.reshape(2, 2, -1), -1).reshape(x.shape) * s[:, None, None] + b[:, None, None]
        ),
    ),
    "mean_variance": (
        lambda x, s, b: norms.mean_variance_norm(x, [0, 2], 0.1),
        lambda x, s, b: (x - x.mean((0, 2), keepdims=True)) / (x.std((0, 2), keepdims=True) + 0.1),
    ),
    "l2": (
        lambda x, s, b: norms.l2_normalize(x, 1, 5.0),
        lambda x, s, b: x / np.sqrt(np.maximum((x * x).sum(1, keepdims=True), 5)),
    ),
    "local_response": (
        lambda x, s, b: norms.local_response_norm(x, 1, 1, 2, 2.0, 0.3, 0.75),
        lambda x, s, b: x / (2 + 0.3 * local_sums(x)) ** 0.75,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name):
    build, formula = CASES[name]
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) for shape in ((2, 6, 3, 6), 6, 6)]
    assert_close(meaning(lambda *a: [build(*a)], *arrays)[0], formula(*arrays), 1e-12)
    check_gradients(lambda *a: [build(*a)], *arrays)


@pytest.mark.parametrize(("dtype", "mean", "spread"), [("float32", 1e4, 1), ("float16", 0, 1e3)])
def test_large_values_keep_their_accuracy(dtype, mean, spread):
    x = np.random.default_rng(0).normal(mean, spread, (3, 64)).astype(dtype)
    (found,) = meaning(lambda x: [norms.layer_norm(x, -1, 1e-3)], x)
    assert_close(found, standard(x.astype(np.float64), -1).astype(dtype), 1e-3)
