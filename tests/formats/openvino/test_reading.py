"""Names, types and parameters; and what happens to files that are broken."""

import random

import numpy as np
import pytest

from shohin.errors import ModelError, UnsupportedError
from shohin.formats import openvino
from shohin.formats.files import ModelFile
from tests.formats.openvino import test_operators
from tests.formats.openvino.mutation import is_refused_once_mutated
from tests.formats.openvino.support import (
    Net,
    assert_all_close,
    core,
    in_numpy,
    in_openvino,
    one_layer,
    read,
)

X = np.float32([[1, -2, 3, -4]])


@pytest.fixture
def path(tmp_path):
    net = Net()
    product = net.layer("MatMul", 1, net.input(X), net.constant(np.eye(4, dtype=np.float32), "w"))
    return net.save(tmp_path / "net.xml", net.layer("ReLU", 1, product))


def edited(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prologue_is_skipped(path, encoding):
    comment = f"<!-- <html> {'licence ' * 999} -->\n"
    path.write_text('<?xml version="1.0"?>\r\n' + comment + path.read_text(), encoding)
    assert in_numpy(path, X)[0].tolist() == [[1, 0, 3, 0]]


@pytest.mark.parametrize("text", [b"", b"<!DOCTYPE html><html>", b"<network>", b"\x08\x07<net "])
def test_other_files_are_not_recognised(text):
    assert not openvino.recognises(memoryview(text))


def test_weights_are_views_of_the_file(path):
    source = read(path)
    assert source.companions == [path.with_suffix(".bin")]
    assert not source.parameters["w"].flags.owndata
    assert not source.parameters["w"].flags.writeable


def test_names_and_free_dimensions(path):
    edited(path, 'shape="1,4"', 'shape="?,2..8"')
    edited(path, 'precision="FP32"', r'precision="FP32" names="z,x\,1"')
    (spec,) = read(path).inputs
    assert (spec.name, spec.aliases, spec.shape) == ("x,1", ("z", "parameter0"), (None, None))
    assert spec.name == core().read_model(path).input(0).any_name
    assert in_numpy(path, np.repeat(X, 3, 0))[0].shape == (3, 4)


def test_layers_may_be_listed_in_any_order(tmp_path):
    net = Net()
    difference = net.layer("Subtract", 1, net.input(X, "a"), net.input(X, "b"))
    for port in (difference, net.layer("Abs", 1, difference)):
        net.layer("Result", 1, port, outputs=0)
    net.layers[:] = net.layers[::-1]
    path = net.save(tmp_path / "net.xml")
    assert [spec.name for spec in read(path).inputs] == ["b", "a"]
    assert_all_close(in_numpy(path, X, 3 * X), in_openvino(path, X, 3 * X))


def test_version_10_has_its_own_names_and_types(tmp_path):
    net = Net(version=10)
    x = net.input(X.astype(np.float16))
    best = net.layer(
        "TopK", 3, x, 2, outputs=2, axis=1, mode="max", sort="value", index_element_type="i64"
    )
    path = net.save(tmp_path / "net.xml", *best, net.layer("Less", 1, x, np.float16(0)))
    source, model = read(path), core().read_model(path)
    assert [(spec.name, spec.dtype) for spec in (*source.inputs, *source.outputs)] == [
        (port.any_name, port.element_type.to_dtype()) for port in model.inputs + model.outputs
    ]
    assert_all_close(in_numpy(path, X), in_openvino(path, X))


def test_only_weights_are_parameters(tmp_path):
    net = Net()

    def floats(name, *shape):
        return net.constant(np.ones(shape, np.float32), name)

    half = net.layer("Convert", 1, net.constant(np.float16(X), "half"), destination_type="f32")
    x = net.layer("Multiply", 1, net.layer("Add", 1, net.input(X), half), floats("scalar"))
    vectors = [floats(name, 4) for name in ("scale", "shift", "mean", "variance")]
    x = net.layer(
        "Maximum", 1, net.layer("BatchNormInference", 5, x, *vectors, epsilon=1), floats("bound", 4)
    )
    codes = net.constant(np.ones((4, 4), np.int8), "codes")
    raw = net.layer("Convert", 1, codes, destination_type="f32")
    x = net.layer("MatMul", 1, x, net.layer("Multiply", 1, raw, floats("steps", 4)))
    x = net.layer(
        "MatMul", 1, x, net.layer("Reshape", 1, floats("scale", 16), [4, 4], special_zero=0)
    )
    shape = net.layer("Convert", 1, net.layer("ShapeOf", 3, x), destination_type="f32")
    shape = net.layer(
        "Convert", 1, net.layer("Multiply", 1, shape, floats("zoom", 2)), destination_type="i64"
    )
    source = read(net.save(tmp_path / "net.xml", net.layer("Reshape", 1, x, shape, special_zero=0)))
    assert list(source.parameters) == ["half", "scale", "shift", "codes", "scale#2"]
    assert list(source.statistics) == ["mean", "variance"]
    assert source.parameters["half"].dtype == np.float32


def test_everything_unsupported_is_listed_at_once(tmp_path):
    net = Net()
    x = net.layer("Gizmo", 1, net.layer("HSwish", 3, net.layer("ReLU", 99, net.input(X))))
    with pytest.raises(UnsupportedError) as raised:
        read(net.save(tmp_path / "net.xml", net.layer("Softmax", 1, x, axsi=1)))
    for part in ("Gizmo (opset1)", "HSwish (opset3)", "ReLU (opset99)", "'axsi'", "mean 'axis'"):
        assert part in str(raised.value)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("</net>", "", r"net\.xml: .*cut short"),
        ("<net", '<!DOCTYPE lolz [<!ENTITY a "aa">]><net', "document type"),
        ("<layers>", "<layers>" + "<layer/>" * 500_000, "more than 500,000 layers"),
        ("<net", '<!DOCTYPE net [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><net', "document type"),
        ("<net", '<!DOCTYPE net SYSTEM "net.bin"><net', "document type"),
        ('name="test"', 'name="&a;"', "undefined entity"),
        ("<net", '<?xml version="1.0" encoding="none"?><net', "damaged"),
        ("<layers>", "<a>" * 999 + "</a>" * 999 + "<layers>", "nests"),
        ('from-layer="0" from-port="0"', 'from-layer="3" from-port="1"', "cycle"),
        ('from-layer="0"', 'from-layer="9"', "layer 9"),
        ('to-port="1"', 'to-port="0"', "two edges"),
        ('<layer id="1"', '<layer id="0"', "one id"),
        ('type="Result"', 'type="ReLU"', "no Result"),
        ('offset="1"', 'offset="2"', "net.bin is cut short"),
        ('offset="1"', 'offset="-1"', "negative"),
        ('size="64"', 'size="60"', "cannot hold"),
        ('shape="4,4"', 'shape="2,8"', "MatMul 'matmul2'.*cannot multiply"),
        ('shape="4,4"', 'shape="4,four"', "whole number"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_files_are_refused(path, old, new, complaint):
    with pytest.raises(ModelError, match=complaint):
        read(edited(path, old, new))


def test_other_xml_is_named(path):
    path.write_text('<?xml version="1.0"?><opencv_storage/>')
    with pytest.raises(ModelError, match="root is <opencv_storage>"):
        read(path)


def test_old_versions_are_refused(path):
    with pytest.raises(UnsupportedError, match="version 7"):
        read(edited(path, 'version="11"', 'version="7"'))


def test_the_weights_must_lie_beside_the_model(path):
    with pytest.raises(ModelError, match="by its path"):
        openvino.read(ModelFile(memoryview(path.read_bytes()), None))
    path.with_suffix(".bin").unlink()
    with pytest.raises(ModelError, match=r"net\.bin"):
        read(path)


def test_mutated_files_raise_only_our_errors(tmp_path):
    refused = 0
    for seed in range(1500):
        chance = random.Random(seed)
        type, opset, inputs, attributes = chance.choice(test_operators.CASES).values
        path, arrays = one_layer(tmp_path, type, opset, *inputs, **attributes)
        refused += is_refused_once_mutated(path, arrays, chance)
    assert 400 < refused < 1400
