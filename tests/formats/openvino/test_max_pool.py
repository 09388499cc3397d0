import numpy as np
import pytest

from shohin import ops
from shohin.errors import ModelError
from tests.formats.openvino.support import assert_all_close, in_openvino, in_shohin, one_layer, read
from tests.support import check_gradients

LOWEST = np.finfo(np.float32).min
PLAIN = {"kernel": [2, 2], "strides": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}


def random_pool(random):
    """An input, an opset and attributes. Small whole numbers make many ties."""
    rank, opset = int(random.integers(1, 4)), int(random.choice([1, 8, 14]))

    def draw(low, high):
        return random.integers(low, high + 1, rank).tolist()

    attributes = {
        "kernel": draw(1, 3),
        "strides": draw(1, 3),
        "pads_begin": draw(0, 3 if opset > 1 else 0),
        "pads_end": draw(0, 3 if opset > 1 else 0),
        "rounding_type": random.choice(["floor", "ceil", "ceil_torch"][: 2 + (opset == 14)]),
        "auto_pad": random.choice(["explicit", "explicit", "valid", "same_upper", "same_lower"]),
    }
    if opset > 1:
        attributes["dilations"] = draw(1, 2)
        attributes["index_element_type"] = random.choice(["i32", "i64"])
        attributes["axis"] = int(random.integers(-rank - 2, rank + 2))
    shape = (*random.integers(1, 4, 2), *draw(5, 8))
    return random.integers(-4, 5, shape).astype(np.float32), opset, attributes


def pool(folder, x, opset, **attributes):
    outputs = 1 if opset < 8 else 2
    return one_layer(folder, "MaxPool", opset, x, outputs=outputs, **attributes)[0]


@pytest.mark.parametrize("seed", range(80))
def test_random_layers_match_openvino(tmp_path, seed):
    x, opset, attributes = random_pool(np.random.default_rng(seed))
    path = pool(tmp_path, x, opset, **attributes)
    expected = in_openvino(path, x)
    assert [(spec.shape, spec.dtype) for spec in read(path).outputs] == [
        (each.shape, each.dtype) for each in expected
    ]
    assert_all_close(in_shohin(path, x), expected, 0)


@pytest.mark.parametrize("seed", range(20))
def test_gradients(tmp_path, seed):
    random = np.random.default_rng(seed)
    x, opset, attributes = random_pool(random)
    x = random.normal(size=x.shape)
    source = read(pool(tmp_path, x, opset, **attributes))

    def pooled(x):
        # The value of an empty window would swamp the differences.
        return [ops.maximum(source.lower([x], {}).outputs[0], -9)]

    check_gradients(pooled, x)


@pytest.mark.parametrize(("rounding", "count"), [("ceil", 4), ("ceil_torch", 3)])
def test_a_last_window_of_padding(tmp_path, rounding, count):
    x = np.float32([[[1, 2, 3, 4, 5]]])
    path = pool(
        tmp_path, x, 14, kernel=2, strides=2, pads_begin=1, pads_end=1, rounding_type=rounding
    )
    values, indices = in_shohin(path, x)
    assert values.ravel().tolist() == [1, 3, 5, LOWEST][:count]
    assert indices.ravel().tolist() == [0, 2, 4, 0][:count]


def test_nan_and_minus_infinity_never_win(tmp_path):
    x = np.float32([[[1, 2, 3, 4, 5, 6], [np.nan, 7, np.nan, -np.inf, -np.inf, -np.inf]]])
    path = pool(tmp_path, x, 8, kernel=2, strides=2, pads_begin=0, pads_end=0)
    values, indices = in_shohin(path, x)
    assert values.ravel().tolist() == [2, 4, 6, 7, LOWEST, LOWEST]
    assert indices.ravel().tolist() == [1, 3, 5, 7, 6, 6]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integers(tmp_path, dtype):
    x = np.random.default_rng(0).integers(1, 100, (2, 3, 5, 5)).astype(dtype)
    path = pool(tmp_path, x, 8, dilations=[1, 2], **PLAIN)
    assert_all_close(in_shohin(path, x), in_openvino(path, x))


@pytest.mark.parametrize(
    ("shape", "opset", "changes", "complaint"),
    [
        ((4, 4), 8, {}, "rank 3, 4 or 5"),
        ((1, 1, 4, 4, 4, 4), 8, {}, "rank 3, 4 or 5"),
        ((1, 1, 4), 8, {}, "one length"),
        ((1, 1, 4, 4), 8, {"pads_end": [0]}, "one length"),
        ((1, 1, 4, 4), 8, {"dilations": [1]}, "one length"),
        ((1, 1, 4, 4), 8, {"strides": [1, 0]}, "positive"),
        ((1, 1, 4, 4), 8, {"dilations": [0, 1]}, "positive"),
        ((1, 1, 4, 4), 1, {"kernel": [0, 1]}, "positive"),
        ((1, 1, 4, 4), 8, {"pads_begin": [-1, 0]}, "negative"),
        ((1, 1, 4, 4), 8, {"dilations": [4, 1]}, "does not fit"),
        (
            (1, 1, 4, 4),
            1,
            {"kernel": [5, 1], "strides": [2, 2], "rounding_type": "ceil"},
            "not fit",
        ),
        ((1, 1, 4, 4), 8, {"axis": 4}, "axis 4"),
        ((1, 1, 4, 4), 14, {"axis": -5}, "axis -5"),
        ((1, 1, 4, 4), 1, {"rounding_type": "ceil_torch"}, "rounding_type"),
        ((1, 1, 4, 4), 13, {"rounding_type": "ceil_torch"}, "rounding_type"),
        ((1, 1, 4, 4), 8, {"index_element_type": "f32"}, "index_element_type"),
        ((1, 1, 4, 4), 8, {"auto_pad": "same"}, "auto_pad"),
    ],
)
def test_invalid_layers_are_refused(tmp_path, shape, opset, changes, complaint):
    path = pool(tmp_path, np.zeros(shape, np.float32), opset, **PLAIN | changes)
    with pytest.raises(ModelError, match=f"MaxPool 'maxpool1'.*{complaint}"):
        read(path)
