import numpy as np
import pytest

from shohin import ops
from shohin.errors import ModelError
from shohin.ops import rearrange
from tests.support import assert_close, check_gradients, meaning

X = np.random.default_rng(0).normal(size=(2, 8, 4, 6))


def result(function, *arrays):
    return meaning(lambda *inputs: [function(*inputs)], *arrays)[0]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_padding_matches_numpy(mode):
    pads = [(3, 0), (-1, 2), (9, 11), (1, -5)]
    expected = np.pad(X[:, 1:, :, :1], np.maximum(pads, 0), mode)
    assert_close(result(lambda x: rearrange.pad(x, pads, mode), X), expected, 0)
    check_gradients(lambda x: [rearrange.pad(x, pads, mode)], X)


def test_the_fill_may_be_a_tensor():
    pads, fill = [(0, 0), (1, 2), (0, 1), (0, 0)], np.array([2.5])
    expected = np.pad(X, pads, constant_values=2.5)
    assert_close(result(lambda x, fill: rearrange.pad(x, pads, fill=fill), X, fill), expected, 0)
    assert_close(result(lambda x: rearrange.pad(x, pads, fill=ops.constant(fill)), X), expected, 0)


@pytest.mark.parametrize("blocks_first", [True, False])
@pytest.mark.parametrize("last", [True, False])
def test_depth_to_space_and_back(blocks_first, last):
    order = (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3)
    x, y = X, X.reshape(2, 2, 2, 2, 4, 6).transpose(order).reshape(2, 2, 8, 12)
    if last:
        x, y = np.moveaxis(x, 1, -1), np.moveaxis(y, 1, -1)
    assert_close(result(lambda x: rearrange.depth_to_space(x, 2, blocks_first, last), x), y, 0)
    assert_close(result(lambda y: rearrange.space_to_depth(y, 2, blocks_first, last), y), x, 0)


def test_space_to_batch_and_back():
    pads = [(1, 0), (0, 2)]
    padded = np.pad(X, [(0, 0), *pads, (0, 0)])
    y = np.concatenate([padded[:, i::3, j::2] for i in range(3) for j in range(2)])
    assert_close(result(lambda x: rearrange.space_to_batch(x, [3, 2], pads), X), y, 0)
    assert_close(result(lambda y: rearrange.batch_to_space(y, [3, 2], pads), y), X, 0)
    with pytest.raises(ModelError):
        rearrange.space_to_batch(ops.constant(X), [3], [(0, 0)])


@pytest.mark.parametrize(
    "index",
    [
        np.s_[1, 2:7:2],
        np.s_[..., -1],
        np.s_[None, :, ..., None, ::-2],
        np.s_[:, 100:-100:-3, None, 0],
        np.s_[0, 1, 2, 3, ...],
        np.s_[:, 5:2],
    ],
)
def test_strided_slice_matches_numpy(index):
    def mask(test):
        return sum(test(entry) << number for number, entry in enumerate(index))

    parts = [slice(each, 0) if isinstance(each, int) else each for each in index]
    begins, ends, steps = (
        [getattr(part, name, None) or default for part in parts]
        for name, default in (("start", 0), ("stop", 0), ("step", 1))
    )
    found = rearrange.strided_slice(
        ops.constant(X),
        begins,
        ends,
        steps,
        begin_mask=mask(lambda entry: getattr(entry, "start", 0) is None),
        end_mask=mask(lambda entry: getattr(entry, "stop", 0) is None),
        ellipsis_mask=mask(lambda entry: entry is ...),
        new_axis_mask=mask(lambda entry: entry is None),
        shrink_mask=mask(lambda entry: isinstance(entry, int)),
    )
    assert_close(found.array, X[index], 0)


@pytest.mark.parametrize(("from_end", "last_row"), [(False, [0, 0, 0]), (True, [0, 0, 7])])
def test_one_hot(from_end, last_row):
    on, off = ops.constant(7), ops.constant(0)
    found = result(lambda x: rearrange.one_hot(x, 3, on, off, 0, from_end), np.int32([1, 3, -1]))
    assert found.T.tolist() == [[0, 7, 0], [0, 0, 0], last_row]


@pytest.mark.parametrize(
    ("count", "largest", "expected"), [(1, True, [1]), (3, True, [1, 3, 0]), (2, False, [2, 4])]
)
def test_top_k_gives_ties_to_the_first(count, largest, expected):
    x = np.float32([[3], [5], [1], [5], [1]])
    values, positions = meaning(lambda x: rearrange.top_k(x, count, 0, largest), x)
    assert positions[:, 0].tolist() == expected
    assert_close(values, x[expected], 0)
