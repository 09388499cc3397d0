"""A traced function against the same function on NumPy's own arrays."""

import numpy as np
import pytest
import torch

from shohin import InputError, UnsupportedError, ops
from shohin.ir.gradient import pull_back
from shohin.ops.ctc import ctc_losses
from shohin.ops.tracing import trace
from tests.engine import execute, graph_of
from tests.support import meaning

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 4, 3, 5)).astype(np.float32)
K = RANDOM.integers(0, 5, (4, 3))
TABLE = np.linspace(1, 2, 5)


def written(x, y, k):
    z = x.copy()
    row, alias = z[1], z
    z[:, 0] += y[:, 1]
    row *= 2
    z[y > 1] = 0
    z[y < -1] *= y[y < -1]
    z[k > 2, :2] = 7
    alias -= 1
    hot = np.zeros_like(x[:, 0])
    hot[np.arange(4), k[:, 0]] = 1
    square = hot @ x[0].T @ x[:, :, 0].T
    np.fill_diagonal(square, -1)
    total = first = z.sum()
    total += 1
    return z + row + hot[:, None] + square.sum() + first - total


def standard(x, y, k):
    xp = x.__array_namespace__()
    return xp.sum(xp.abs(xp.asarray(x) - xp.astype(k, xp.float32)[..., None]), axis=-1)


SOURCES = """
x + y * 2 - 1 / (y * y + 1) + k[..., None] / 2 + (x > 0) * 0.5 + TABLE
abs(x) ** 1.5 + 2 ** x + x ** 2 + np.float64(3) * x + x // 0.3 + x % 0.7
np.log1p(np.exp(x)) + np.logaddexp(0, y) + np.log10(abs(x)) + np.cbrt(x) + np.hypot(x, y)
np.arctan2(x, y) + np.tan(x / 4) + np.arccos(np.tanh(y)) + np.sign(x) + np.round(x, 1)
(x > 0) & ~(y > 0) | np.logical_and(k[..., None], x < -1) ^ np.isin(k, [1, 2])[..., None]
np.where(x > y, x, 0) + np.clip(x, -1, None) + y.clip(min=0) + np.clip(x, y, 2) + np.fmax(x, y)
np.where(k > 1, 1.0, -1) + k * (k > 2) + k // 2
np.nan_to_num(np.log(x), nan=2) + np.nanmean(np.sqrt(y)) + np.nansum(np.sqrt(y), 0)
x.sum((0, 2)) + x.mean(axis=(0, -1)) + np.prod(y, 2).max(0) + np.min(x) + (k > 1).mean()
x.var(1, ddof=1) + np.std(y, axis=1) + np.ptp(x, 1) + np.median(x, 1) + np.median(y)
np.mean(x, -1, where=abs(y) > 0.1) + np.max(x, -1, where=y > 0, initial=-5) + (y > 0).sum(-1)
np.average(x, 2, TABLE) + np.average(x, weights=y * y) + np.logaddexp.reduce(x * 99, axis=-1)
np.any(x > 1, 1) | np.all(y > 0, axis=1) | (np.count_nonzero(k) > 99)
np.linalg.norm(x, axis=-1) + np.linalg.norm(y) + np.linalg.norm(x, 1, 2)
np.linalg.norm(x, np.inf, 1, True) + np.linalg.norm(x, 3, axis=1, keepdims=True)
x.argmax(-1) + np.argmin(y) + np.argsort(x)[..., 0]
np.cumsum(x, 1) + np.cumprod(y, axis=-1) + np.add.reduce(x) + np.sort(y, 0)
x[1:, ::-1, None, -1] + y[0, 1, 2] + x[..., 2][:3, :, None]
x[np.arange(4), k[:, 0] % 3] + y[[0, 2, 2, -1], 1] + x[:, 0][np.array([True] * 4)]
x[np.arange(4), :, k[:, 0]] + y[1, :, k[:, 1]] + x[0, :, [0, 1, 1, 3]]
x[:, k % 3, k] + x[:, :, k][:, 0]
np.take_along_axis(x, k[..., None], -1) + np.take(y, k)[..., None]
np.asarray(TABLE, like=k)[k] + np.eye(5, like=k)[k].sum(-1)
x[y > 0].mean() + (x[k > 1] - y[k > 1]).std() + x[y > 0].max() + x[y > 0].size
np.linalg.norm(x[k > 1][:, :2] * 2 - y[k > 1, 3:], axis=1).sum() + (x[k > 1] @ TABLE).mean()
np.take_along_axis(x[k > 1], k[k > 1][:, None], 1).mean() + np.log(x[x > 0]).sum()
np.stack([x[k > 1][:, 0], y[k > 1][:, 1]], -1).mean(0) + (x[k > 1] - x[k > 1].mean(0)).min()
x.reshape(-1, 5).T @ y.reshape((12, 5)) + np.outer(x[0, 0], TABLE) + np.dot(x[0].T, y[1])
x @ y.mT + np.einsum("bik,bjk->bij", x, y) + np.inner(x[0], y[0]) + np.vecdot(x, y)[..., None]
np.tensordot(x, y, ((0, 2), (0, 2))) + np.trace(x[0]) + np.diag(x[0]) + np.diag(y[0, :, 0])
np.tril(x) + np.triu(y, 1) + np.flip(x, 1) + np.roll(y, 2, -1) + np.roll(x, 1)
np.concatenate([x, y], -1)[..., 3:8] + np.stack([x, y]).mean(0) + sum(row for row in x)
np.hstack([x[0], y[0]]).sum() + np.vstack([x[0, 0], y[0]]) + np.column_stack(list(x[:, 0].T))
np.split(x, [2], axis=-1)[1] + np.moveaxis(y, 0, -1).swapaxes(0, 2)[:, :3, :]
np.pad(x, 1)[1:] + np.pad(y, ((0, 1), (2, 0), (1, 1)), "reflect")
np.diff(x, axis=1).flatten()[:10] + np.tile(y[0, 0], 2) + np.repeat(x[0, 0], 2)
np.cross(x[..., :3], y[..., 2:]) + np.expand_dims(k, -1) + np.ones_like(k).astype(float)[..., None]
np.stack([x.mean(), 2]).mean()
written(x, y, k)
standard(x, y, k)
""".strip().splitlines()


@pytest.mark.parametrize("source", SOURCES)
def test_it_means_what_numpy_does(source):
    function = eval(f"lambda x, y, k: {source}")
    with np.errstate(all="ignore"):
        expected = np.asarray(function(X.copy(), Y.copy(), K))
    (found,) = meaning(lambda *values: [trace(function, *values)], X, Y, K)
    assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


def test_the_mean_of_nothing_is_zero_and_rows_left_out_have_no_gradient():
    def both(x, y):
        loss = trace(lambda x, y: np.log(x[x > 0]).mean() + (x * y)[y > 9].mean(), x, y)
        return [loss, *pull_back([loss], [ops.constant(1, loss.dtype)], [x])]

    loss, gradient = meaning(both, X, Y)
    np.testing.assert_allclose(loss, np.log(X[X > 0]).mean(), 1e-5)
    np.testing.assert_allclose(gradient, np.where(X > 0, 1 / X / (X > 0).sum(), 0), 1e-5)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda x: x if x.sum() > 0 else -x, UnsupportedError, "np.where"),
        (lambda x: max(x.sum(), 0), UnsupportedError, "np.maximum"),
        (lambda x: x.sum().item(), UnsupportedError, "numbers in Python"),
        (lambda x: np.linalg.svd(x), UnsupportedError, "svd cannot be compiled"),
        (lambda x: np.sum(x, out=x), UnsupportedError, "out"),
        (lambda x: np.exp(x, where=x > 0), UnsupportedError, "where"),
        (lambda x: TABLE[x.argmax(-1)], UnsupportedError, "like=labels"),
        (lambda x: len(x[x > 0]), UnsupportedError, "depends on the data"),
        (lambda x: x[x > 0] + x[x > 1], UnsupportedError, "same mask"),
        (lambda x: np.sort(x[x > 0]), UnsupportedError, "depends on the data"),
        (lambda x: x + np.ones(7), InputError, "broadcast"),
        (lambda x: x[9], InputError, "IndexError"),
    ],
)
def test_a_refusal_names_the_line(function, error, words):
    with pytest.raises(error, match=words) as raised:
        trace(function, ops.argument(X.shape, X.dtype))
    assert f"test_tracing.py, line {function.__code__.co_firstlineno} " in str(raised.value)


def test_ctc_is_pytorchs():
    scores = RANDOM.normal(size=(5, 9, 6)).astype(np.float32) * 3
    rows = [[1, 2, 3, 4], [2, 2, 2, 2], [5], [], [3, 3, 1]]
    labels = np.array([row + [-100] * (4 - len(row)) for row in rows])

    def both(scores, labels):
        losses = ctc_losses(ops.log_softmax(scores), labels)
        return [losses, *pull_back([losses], [ops.full([5], 1, losses.dtype)], [scores])]

    losses, gradient = execute(graph_of(both, scores, labels), [scores, labels])
    leaf = torch.tensor(scores, requires_grad=True)
    expected = torch.nn.functional.ctc_loss(
        leaf.log_softmax(-1).transpose(0, 1),
        torch.tensor(labels).clamp(0),
        [9] * 5,
        [len(row) for row in rows],
        reduction="none",
    )
    expected.sum().backward()
    np.testing.assert_allclose(losses, expected.detach(), 1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-5)
    (short,) = meaning(lambda *each: [ctc_losses(*each)], scores[:, :6], labels)
    assert np.isinf(short).tolist() == [False, True, False, False, False]
