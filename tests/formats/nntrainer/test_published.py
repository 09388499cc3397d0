"""NNTrainer's own files: its trained model, its reference values and its applications."""

import json

import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph
from tests.engine import execute
from tests.formats.nntrainer.support import only, read, saved
from tests.support import assert_close, shared_path

REFUSED = {
    "resnet18.ini": "'output' on line 48 is outdated: NNTrainer now has 'multiout'",
    "Classification_new.ini": "'InputLayer' .* outdated.*'OutputLayer' .* outdated",
    "custom_layer_client.ini": "'custom_pow'.*'mae_loss'.*custom layers",
    "Classification_func.ini": "'mobilenetv2.tflite' beside it, which is missing",
    "Training.ini": "'ssd_mobilenet_v2_coco_feature.tflite' beside it, which is missing",
}


def right_digits(model):
    rows = np.fromfile(shared_path("nntrainer", "mnist", "mnist_trainingSet.dat"), "<f4")
    pixels, labels = np.split(rows.reshape(-1, 794), [784], 1)
    scores = only(shohin.load(model).run(pixels.reshape(-1, 1, 28, 28)))
    return np.sum(scores.reshape(-1, 10).argmax(1) == labels.argmax(1))


def test_the_trained_mnist_model():
    assert right_digits(shared_path("nntrainer", "mnist", "mnist.ini")) == 996


def test_mnist_trains_from_scratch(tmp_path):
    """At the file's own rate, it takes hundreds of epochs."""
    folder = shared_path("nntrainer", "mnist")
    trainer = shohin.Trainer(folder / "mnist.ini", optimizer=shohin.Adam(3e-3), from_scratch=True)
    history = trainer.fit(folder / "mnist_trainingSet.dat", epochs=30)
    assert history.epochs[0].accuracy < 0.5
    trainer.export(tmp_path / "trained.ini")
    assert right_digits(tmp_path / "trained.ini") > 950


def records(path):
    contents, offset = path.read_bytes(), 0
    while offset < len(contents):
        count = int.from_bytes(contents[offset : offset + 4], "little")
        yield np.frombuffer(contents, "<f4", count, offset + 4)
        offset += 4 + 4 * count


@pytest.mark.parametrize("number", range(16))
def test_conv2d_reference_values(tmp_path, number):
    folder = shared_path("nntrainer", "conv2d")
    name, case = list(json.loads((folder / "cases.json").read_text()).items())[number]
    filters, bias, x, y, of_filters, of_bias, _, _, of_x = records(folder / name)
    keys = (
        "type=conv2d | filters={filters} | kernel_size={kernel},{kernel} | padding={padding} | "
        "stride={stride},{stride} | dilation={dilation},{dilation} | input_shape="
    ).format(**case) + ":".join(map(str, case["input"]))
    source = read(saved(tmp_path, [filters, bias], conv=keys))
    arrays = [x.reshape(case["input"]), *source.parameters.values()]
    arguments = [ops.argument(array.shape, array.dtype) for array in arrays]
    stand_ins = dict(zip(source.parameters, arguments[1:], strict=True))
    (output,) = source.lower(arguments[:1], stand_ins).outputs
    gradients = pull_back([output], [ops.full(output.shape, 2, output.dtype)], arguments)
    found = execute(Graph(tuple(arguments), (output, *gradients)), arrays)
    for array, expected in zip(found, (y, of_x, of_filters, of_bias), strict=True):
        assert_close(array.ravel(), expected, 1e-5)


@pytest.mark.parametrize("number", range(23))
def test_each_application_takes_a_step_or_is_told_why_not(number):
    path = sorted(shared_path("nntrainer", "ini").glob("*/*.ini"))[number]
    if path.name in REFUSED:
        with pytest.raises(shohin.ModelError, match=REFUSED[path.name]):
            shohin.Trainer(path)
        return
    source, random = read(path), np.random.default_rng(0)
    x = random.random((4, *source.inputs[0].shape[1:]), np.float32)
    y = np.zeros((4, *source.outputs[0].shape[1:]), np.float32)
    y[..., 0] = 1
    with shohin.Trainer(path, batch_size=4) as trainer:
        name, before = trainer.weights().popitem()
        assert 0 < trainer.step(x, y) < 100
        assert not np.array_equal(trainer.weights()[name], before)
