"""Writing small IR files by hand, and running them in Shohin and in OpenVINO."""

from functools import cache
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import pytest

import shohin
from shohin.formats import openvino
from shohin.formats.files import map_file
from shohin.formats.openvino.elements import TYPES, element_type
from shohin.formats.writing import write_model
from tests.support import assert_close, source_meaning

# Without its integer rewrites, OpenVINO computes what the file says. With them, processors that
# lack VNNI saturate their 16-bit sums.
SETTINGS = {"INFERENCE_PRECISION_HINT": "f32", "LP_TRANSFORMS_MODE": False}
SETTINGS["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # With VNNI, it would round activations unasked.


@cache
def oracle():
    return pytest.importorskip("openvino")


@cache
def core():
    return oracle().Core()


def in_openvino(path, *arrays):
    return list(core().compile_model(path, "CPU", SETTINGS)(list(arrays)).values())


def read(path):
    file = map_file(path)
    assert openvino.recognises(file.contents)
    return openvino.read(file)


def in_shohin(path, *arrays):
    return list(shohin.load(path).run(list(arrays)).values())


def in_numpy(path, *arrays):
    return source_meaning(read(path), *arrays)


def assert_all_close(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, tolerance)


def export(source, path, metadata=None):
    write_model(source, path, metadata or {})
    return path


def type_for(dtype):
    return next(each for each in TYPES if each.dtype == dtype)


def spelled(value):
    if isinstance(value, list | tuple):
        return ",".join(map(spelled, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


class Net:
    """Ports state no shapes, so a reader has to work them out. Equal constants share bytes."""

    def __init__(self, version=11):
        self.root = Element("net", name="test", version=str(version))
        self.layers, self.edges = SubElement(self.root, "layers"), SubElement(self.root, "edges")
        self.binary, self.offsets = b"\0", {}  # One byte, so that no constant is aligned.

    def layer(self, type, opset, *inputs, outputs=1, name=None, **attributes):
        """Inputs that are not ports become constants. Gives the output, or a list of several."""
        inputs = [each if isinstance(each, tuple) else self.constant(each) for each in inputs]
        number = str(len(self.layers))
        name = name or f"{type.lower()}{number}"
        layer = SubElement(
            self.layers, "layer", id=number, name=name, type=type, version=f"opset{opset}"
        )
        spellings = {"exclude_pad": "exclude-pad"}
        SubElement(layer, "data", {spellings.get(k, k): spelled(v) for k, v in attributes.items()})
        sides = SubElement(layer, "input"), SubElement(layer, "output")
        for port, (source, out) in enumerate(inputs):
            SubElement(sides[0], "port", id=str(port))
            ends = {"from-layer": source, "from-port": out, "to-layer": number}
            SubElement(self.edges, "edge", {**ends, "to-port": str(port)})
        ports = [(number, str(len(inputs) + each)) for each in range(outputs)]
        precision = element_type(attributes.get("destination_type", "f32")).precision
        for _, port in ports:
            SubElement(sides[1], "port", id=port, precision=precision)
        return ports[0] if outputs == 1 else ports

    def input(self, like, name=None):
        type = type_for(like.dtype).name
        return self.layer("Parameter", 1, name=name, shape=like.shape, element_type=type)

    def constant(self, contents, name=None):
        array = np.asarray(contents, np.float32 if isinstance(contents, float) else None)
        return self.stored(array.tobytes(), type_for(array.dtype).name, array.shape, name)

    def stored(self, data, type, shape, name=None):
        if data not in self.offsets:
            self.offsets[data] = len(self.binary)
            self.binary += data
        place = {"offset": self.offsets[data], "size": len(data)}
        return self.layer("Const", 1, name=name, element_type=type, shape=shape, **place)

    def save(self, path, *outputs):
        for port in outputs:
            self.layer("Result", 1, port, outputs=0)
        path.write_bytes(tostring(self.root))
        path.with_suffix(".bin").write_bytes(self.binary)
        return path


def one_layer(folder, type, opset, *inputs, outputs=1, **attributes):
    """A model of one layer, and its arguments: arrays are inputs, and the rest are constants."""
    net = Net()
    arrays = [each for each in inputs if isinstance(each, np.ndarray)]
    ports = [net.input(each) if isinstance(each, np.ndarray) else each for each in inputs]
    made = net.layer(type, opset, *ports, outputs=outputs, **attributes)
    return net.save(folder / "layer.xml", *([made] if outputs == 1 else made)), arrays


def resaved(path):
    """The model as OpenVINO itself writes it, with every attribute and shape spelled out."""
    target = path.with_name("resaved.xml")
    oracle().save_model(core().read_model(path), target, compress_to_fp16=False)
    return target
