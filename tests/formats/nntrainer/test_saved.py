"""Files as NNTrainer itself saves them, going by its source."""

import numpy as np
import pytest

import shohin
from shohin.formats.writing import write_model
from tests.formats.nntrainer.support import normal, only, read, saved
from tests.support import assert_close, source_meaning

NODE = "trainable = true | packed = true | loss_scale = 1.000000 | engine = cpu"
WEIGHTED = (
    f"{NODE} | weight_dtype = FP32 | print = false | weight_regularizer = none | bias_decay = 0.0"
)


def test_a_model_with_every_key_spelt_out(tmp_path):
    weight, bias, a, b = normal(9, 2), normal(2), normal(4, 1, 2, 3), normal(4, 1, 1, 3)
    path = saved(
        tmp_path,
        [weight, bias],
        Model="type = NeuralNetwork | input_layers = b(0),a(0) | label_layers = loss(0)"
        " | clip_grad_by_norm = 2.000000 | loss_scale = 1.000000 | fsu = false | fsu_path = .",
        optimizer="type = sgd | learning_rate = 0.100000,0.010000 | iteration = 5",
        a=f"name = a | type = input | input_shape = 1:1:2:3 | {NODE}",
        b=f"name = b | type = input | input_shape = 1:1:1:3 | {NODE}",
        both="type = concat | input_layers = a(0),b(0) | input_shape = 1:1:2:3,1:1:1:3 | axis = 2",
        flat="type = flatten | start_dimension = 1 | end_dimension = 3 | target_shape = 1:1:1:9",
        same=f"type = reshape | target_shape = 1:1:1:{2**64 - 1}",
        **{"fc/activation_realized": f"type = fully_connected | unit = 2 | {WEIGHTED}"},
        fc=f"name = fc | type = activation | activation = tanh | {NODE}",
        loss="name = loss | type = mse | input_layers = fc(0)",
    )
    expected = np.tanh(np.concatenate([a, b], 2).reshape(4, 1, 1, 9) @ weight + bias)
    assert_close(only(shohin.load(path).run([b, a])), expected)
    settings = read(path).training
    assert list(settings.clip_norms.values()) == [2, 2]
    assert (settings.schedule, settings.schedule_steps) == ("piecewise", (5,))


def test_label_layers_order_the_outputs(tmp_path):
    ends = dict.fromkeys("abc", "type = identity | input_layers = x")
    path = saved(tmp_path, Model="label_layers = c, a", x="type = input | input_shape = 2", **ends)
    assert [each.name for each in read(path).outputs] == ["c", "a", "b"]


def test_weights_of_another_type_are_refused(tmp_path):
    path = saved(
        tmp_path, fc="type = fully_connected | input_shape = 2 | unit = 2 | weight_dtype = FP16"
    )
    with pytest.raises(shohin.UnsupportedError, match="weight_dtype is 'FP16'"):
        read(path)


@pytest.mark.parametrize(
    ("stride", "length", "expected"),
    [
        (2, 8, [210, 432, 654, 876]),
        (2, 5, [100, 321, 543]),
        (1, 3, [100, 210, 321]),
        (4, 8, [321, 765]),
    ],
)
def test_causal_padding_depends_on_the_stride(tmp_path, stride, length, expected):
    keys = f"input_shape = {length} | filters = 1 | kernel_size = 3 | stride = {stride}"
    path = saved(tmp_path, [[1, 10, 100, 0]], conv=f"type = conv1d | {keys} | padding = causal")
    x = np.arange(1, length + 1, dtype=np.float32).reshape(1, 1, 1, -1)
    assert source_meaning(read(path), x)[0].ravel().tolist() == expected


SQUARE = "type = fully_connected | unit = 2 | disable_bias = true"
SHARING = {"a": f"{SQUARE} | input_shape = 2", "b": SQUARE, "c": f"{SQUARE} | shared_from = a"}
SHARED, OWN, X = normal(2, 2, seed=1), normal(2, 2, seed=2), normal(1, 1, 1, 2)


@pytest.mark.parametrize("target", ["out.ini", "out.bin"])
def test_a_shared_weight_lies_with_its_last_layer(tmp_path, target):
    source = read(saved(tmp_path, [OWN, SHARED], **SHARING))
    assert_close(source_meaning(source, X)[0], X @ SHARED @ OWN @ SHARED)
    write_model(source, tmp_path / target, {"note": "tuned"})
    assert (tmp_path / "out.bin").read_bytes() == (tmp_path / "weights.bin").read_bytes()


def test_an_export_of_the_first_release_keeps_its_meaning(tmp_path):
    path = saved(tmp_path, [SHARED, OWN], **SHARING)
    path.write_text('#metadata ["note", "tuned"]\n' + path.read_text())
    write_model(read(path), tmp_path / "again.ini", {})
    assert (tmp_path / "again.bin").read_bytes() == OWN.tobytes() + SHARED.tobytes()
    for each in (path, tmp_path / "again.ini"):
        assert_close(source_meaning(read(each), X)[0], X @ SHARED @ OWN @ SHARED)
