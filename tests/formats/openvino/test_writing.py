"""Exports must carry exactly the weights that they were given, and load in OpenVINO."""

import numpy as np
import pytest

from shohin.errors import InputError
from tests.formats.openvino.support import (
    Net,
    assert_all_close,
    core,
    export,
    in_numpy,
    in_openvino,
    oracle,
    read,
    resaved,
)
from tests.support import source_meaning

X = np.random.default_rng(0).normal(size=(1, 4, 4, 4)).astype(np.float32)
WINDOW = {"strides": [1, 1], "dilations": [1, 1], "pads_begin": [0, 0], "pads_end": [0, 0]}


def classifier(folder, version=11, stored="float32", computed="float32"):
    """Four channels, rows, columns and classes. The two biases start equal, and share bytes."""
    net, random = Net(version), np.random.default_rng(1)

    def weights(name, array):
        port = net.constant(array.astype(stored), name)
        return port if stored == computed else net.layer("Convert", 1, port, destination_type="f32")

    x, target = net.input(X.astype(computed), "image"), net.constant([1, 4])
    for name, size in (("body", 1), ("head", 4)):
        filters = weights(f"{name}.weight", random.normal(0, 0.2, (4, 4, size, size)))
        x = net.layer("Convolution", 1, x, filters, **WINDOW)
        x = net.layer("Add", 1, x, weights(f"{name}.bias", np.full((1, 4, 1, 1), 0.5)))
        if name == "body":
            means = net.layer("ReduceMean", 1, x, [2, 3], keep_dims=True)
            features = net.layer("Reshape", 1, means, target, special_zero=False, name="features")
    scores = net.layer("Reshape", 1, x, target, special_zero=False)
    path = net.save(
        folder / "net.xml", net.layer("Softmax", 8, scores, axis=1, name="scores"), features
    )
    if version == 10:
        return path
    model = core().read_model(path)
    for port, name in zip(
        model.inputs + model.outputs, ["image", "scores", "features"], strict=True
    ):
        port.set_names({name})
    oracle().save_model(model, folder / "named.xml", compress_to_fp16=False)
    return folder / "named.xml"


def boundary(model):
    return [(port.any_name, port.element_type) for port in model.inputs + model.outputs]


@pytest.mark.parametrize(
    ("version", "stored", "computed"),
    [
        (11, "float32", "float32"),
        (11, "float16", "float32"),
        (11, "float16", "float16"),
        (10, "float16", "float16"),
    ],
)
def test_a_small_update_survives(tmp_path, version, stored, computed):
    path = classifier(tmp_path, version, stored, computed)
    source = read(path)
    changes = {name: source.parameters[name] + 1e-4 for name in ("head.bias", "body.weight")}
    tuned = source.with_tensors(changes)
    target = export(tuned, tmp_path / "tuned.xml")
    again = read(target)
    for name, array in source.parameters.items():
        np.testing.assert_array_equal(again.parameters[name], changes.get(name, array))
    assert (again.inputs, again.outputs) == (source.inputs, source.outputs)
    assert boundary(core().read_model(target)) == boundary(core().read_model(path))
    x = X.astype(source.inputs[0].dtype)
    tolerance = 1e-6 if x.dtype == np.float32 else 1e-3
    assert_all_close(in_openvino(target, x), source_meaning(tuned, x), tolerance)


def test_half_precision_inputs_with_several_users_are_widened(tmp_path):
    net, x = Net(), X.astype(np.float16)
    a, b = net.input(x), net.input(x)
    scaled = net.layer("Multiply", 1, a, net.constant(x, "scale"))
    outputs = net.layer("Add", 1, scaled, b), net.layer("Subtract", 1, b, a)
    source = read(resaved(net.save(tmp_path / "net.xml", *outputs)))
    scale = source.parameters["scale"] + 1e-4
    target = export(source.with_tensors({"scale": scale}), tmp_path / "tuned.xml")
    assert_all_close(in_openvino(target, x, -x), [np.float16(x * scale - x), -2 * x], 1e-3)


def test_unchanged_weights_stay_compressed_and_shared(tmp_path):
    path = classifier(tmp_path, stored="float16")
    source = read(path)
    target = export(source.with_tensors(dict(source.parameters)), tmp_path / "copy.xml")
    assert target.read_text().count('element_type="f16"') == 4
    copied = export(source, tmp_path / "copy.xml").with_suffix(".bin")
    assert copied.stat().st_size == path.with_suffix(".bin").stat().st_size


@pytest.mark.parametrize("free_batch", [False, True])
def test_another_number_of_classes(tmp_path, free_batch):
    path = classifier(tmp_path, stored="float16")
    if free_batch:
        path.write_text(path.read_text().replace('shape="1,4,4,4"', 'shape="1..2,4,4,4"'))
    random = np.random.default_rng(0)
    head = {"head.weight": random.normal(size=(7, 4, 4, 4)), "head.bias": np.zeros((1, 7, 1, 1))}
    tuned = read(path).with_tensors(head)
    assert [spec.shape for spec in tuned.outputs] == [(1, 7), (1, 4)]
    target = export(tuned, tmp_path / "tuned.xml")
    assert read(target).outputs == tuned.outputs
    assert_all_close(in_openvino(target, X), source_meaning(tuned, X))
    assert [spec.shape for spec in read(path).outputs] == [(1, 4), (1, 4)]


@pytest.mark.parametrize("version", [10, 11])
def test_metadata(tmp_path, version):
    entries = {"classes": '["a<b", "é & \\"c\\""]', "two words": "one\n\ttwo"}
    first = export(
        read(classifier(tmp_path, version)), tmp_path / "a.xml", {"classes": "", "kept": "1"}
    )
    second = export(read(first), tmp_path / "b.xml", entries)
    assert read(second).metadata.items() >= {**entries, "kept": "1"}.items()
    assert core().read_model(second).get_rt_info("classes").astype(str) == entries["classes"]
    assert read(resaved(second)).metadata["classes"] == entries["classes"]
    with pytest.raises(InputError, match="XML cannot hold"):
        export(read(first), tmp_path / "b.xml", {"classes": "\x01"})


def test_layers_that_nothing_needs_are_left_out(tmp_path):
    net = Net()
    x = net.input(X)
    net.layer("Gizmo", 1, x, np.ones(99, np.float32))
    path = net.save(tmp_path / "net.xml", net.layer("Add", 1, x, 2.0))
    target = export(read(path), tmp_path / "copy.xml")
    assert_all_close(in_openvino(target, X), in_numpy(path, X))


def test_only_parameters_can_be_replaced(tmp_path):
    with pytest.raises(InputError, match="no parameter named 'image'"):
        read(classifier(tmp_path, 10)).with_tensors({"image": X})
