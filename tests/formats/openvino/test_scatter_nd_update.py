import itertools

import numpy as np
import pytest

from shohin.errors import InputError, ModelError, UnsupportedError
from tests.formats.openvino.support import assert_all_close, in_openvino, in_shohin, one_layer, read
from tests.support import check_gradients

REDUCTIONS = ["none", "sum", "sub", "prod", "min", "max"]
DATA = np.float32([1, 2, 3, 4])


def random_scatter(random, dtype):
    """Data, indices and updates. Axes are short, so many indices repeat."""
    shape = random.integers(1, 5, random.integers(1, 5))
    depth = random.integers(1, len(shape) + 1)
    outer = tuple(random.integers(1, 4, random.integers(0, 3)))
    indices = random.integers(-shape[:depth], shape[:depth], (*outer, depth))
    data, updates = (
        np.asarray(
            random.random(size) < 0.5 if dtype == "bool" else random.normal(0, 2, size), dtype
        )
        for size in (shape, (*outer, *shape[depth:]))
    )
    return data, indices.astype(random.choice(["int32", "int64"])), updates


def scatter(folder, *arrays, reduction=None):
    opset, attributes = (4, {}) if reduction is None else (15, {"reduction": reduction})
    return one_layer(folder, "ScatterNDUpdate", opset, *arrays, **attributes)[0]


# OpenVINO subtracts booleans as bytes, which is not the specified XOR where an index repeats.
@pytest.mark.parametrize(
    ("reduction", "dtype"),
    [
        case
        for case in itertools.product([None, *REDUCTIONS], ["float32", "int32", "bool"])
        if case != ("sub", "bool")
    ],
)
def test_random_layers_match_openvino(tmp_path, reduction, dtype):
    for seed in range(4):
        arrays = random_scatter(np.random.default_rng(seed), dtype)
        path = scatter(tmp_path, *arrays, reduction=reduction)
        assert_all_close(in_shohin(path, *arrays), in_openvino(path, *arrays), 1e-6)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_gradients(tmp_path, reduction):
    for seed in range(6):
        arrays = random_scatter(np.random.default_rng(seed), "float64")
        source = read(scatter(tmp_path, *arrays, reduction=reduction))
        check_gradients(lambda *inputs: source.lower(inputs, {}).outputs, *arrays)  # noqa: B023


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("none", [50, 40, 20, 4]),
        ("sum", [61, 72, 23, 4]),
        ("sub", [-59, -68, -17, 4]),
        ("prod", [500, 2400, 60, 4]),
        ("min", [1, 2, 3, 4]),
        ("max", [50, 40, 20, 4]),
    ],
)
def test_negative_and_repeated_indices(tmp_path, reduction, expected):
    arrays = DATA, np.int32([[0], [2], [-3], [-3], [0]]), np.float32([10, 20, 30, 40, 50])
    assert (
        in_shohin(scatter(tmp_path, *arrays, reduction=reduction), *arrays)[0].tolist() == expected
    )


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("sum", [0, 1, 1, 1]), ("sub", [0, 1, 1, 0]), ("prod", [0, 0, 0, 1]), ("min", [0, 0, 0, 1])],
)
def test_booleans(tmp_path, reduction, expected):
    arrays = np.bool_([0, 0, 1, 1]), np.arange(4)[:, None], np.bool_([0, 1, 0, 1])
    assert (
        in_shohin(scatter(tmp_path, *arrays, reduction=reduction), *arrays)[0].tolist() == expected
    )


def test_one_element_may_stand_for_a_scalar(tmp_path):
    arrays = DATA, np.int64([2]), np.float32([9])
    assert in_shohin(scatter(tmp_path, *arrays), *arrays)[0].tolist() == [1, 2, 9, 4]


@pytest.mark.parametrize("index", [[0, 2], [-3, 0]])
def test_an_index_out_of_range_is_an_error(tmp_path, index):
    arrays = DATA.reshape(2, 2), np.int64([index]), np.float32([9])
    with pytest.raises(InputError, match="out of range"):
        in_shohin(scatter(tmp_path, *arrays), *arrays)


@pytest.mark.parametrize(
    ("indices", "updates", "reduction", "complaint"),
    [
        (np.int16([[0]]), np.float32([9]), "sum", "i32 or i64"),
        (np.int32([[0, 0]]), np.float32([9]), "sum", "do not fit"),
        (np.int32([[0]]), np.float32([9, 9]), "sum", "expected updates"),
        (np.int32([[0]]), np.int32([9]), "sum", "expected updates"),
        (np.int32([[0]]), np.float32([9]), "mean", "reduction must be"),
    ],
)
def test_invalid_layers_are_refused(tmp_path, indices, updates, reduction, complaint):
    with pytest.raises(ModelError, match=complaint):
        read(scatter(tmp_path, DATA, indices, updates, reduction=reduction))


@pytest.mark.parametrize(("opset", "attributes"), [(3, {}), (14, {"reduction": "sum"})])
def test_each_opset_has_only_its_own_form(tmp_path, opset, attributes):
    path, _ = one_layer(
        tmp_path, "ScatterNDUpdate", opset, DATA, [[0]], [np.float32(9)], **attributes
    )
    with pytest.raises(UnsupportedError, match="ScatterNDUpdate"):
        read(path)
