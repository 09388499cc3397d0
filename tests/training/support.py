"""Small models and data sets for the tests of training and of the commands."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from shohin.data.examples import BatchBuffers, Examples
from shohin.data.inputs import Feed
from shohin.data.labels import Target, find_class_names
from shohin.data.opening import Opener
from shohin.specs import TensorSpec

COLOURS = {"blue": (30, 40, 220), "green": (40, 200, 50), "red": (210, 30, 30)}


def write_model(path, sample=(4,), outputs=3, last=None, seed=0):
    """A two-layer network for batch 1. A name in `sample` is a free dimension, averaged away."""
    random = np.random.default_rng(seed)
    free = any(isinstance(extent, str) for extent in sample)
    width = sample[0] if free else int(np.prod(sample))
    weights = {
        "hidden.weight": random.normal(size=(16, width)) / width**0.5,
        "hidden.bias": np.zeros(16),
        "head.weight": random.normal(size=(outputs, 16)) / 4,
        "head.bias": np.zeros(outputs),
    }
    nodes = [
        helper.make_node("GlobalAveragePool" if free else "Identity", ["input"], ["pooled"]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("Gemm", ["flat", "hidden.weight", "hidden.bias"], ["sum"], transB=1),
        helper.make_node("Relu", ["sum"], ["hidden"]),
        helper.make_node(
            "Gemm", ["hidden", "head.weight", "head.bias"], ["z" if last else "output"], transB=1
        ),
    ]
    if last:
        nodes.append(helper.make_node(last, ["z"], ["output"]))
    graph = helper.make_graph(
        nodes,
        "network",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, [1, *sample])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, [1, outputs])],
        [numpy_helper.from_array(array.astype("f4"), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)
    return path


def blobs(count=45, seed=0):
    """Three classes of four features that are easy to tell apart."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(size=(count, 4)) * 0.3
    return (2 * np.eye(4)[labels] + noise).astype(np.float32), labels


def write_photos(folder, count=8, seed=0):
    """A folder for each of COLOURS, with noisy pictures of several sizes."""
    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = colour + random.normal(size=(10 + number, 14, 3)) * 15
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(folder / name / f"{number}.png")
    return folder


def feed(*sample, dtype="float32", name="input", quantization=None, preprocessing=None):
    spec = TensorSpec(name, (1, *sample), np.dtype(dtype), quantization)
    return Feed(spec, None, preprocessing)


def examples(data, *feeds, loss="cross_entropy", outputs=3, columns=(), budget=None):
    """The data as a model with these inputs would get it."""
    feeds = feeds or [feed(4)]
    records, _ = Opener(feeds, loss is not None, (outputs,), columns).open(data)
    target = loss and Target(loss, (outputs,), outputs, find_class_names(records))
    return Examples(records, feeds, target, budget)


def everything(data, *feeds, **options):
    """All inputs, and then the labels."""
    opened = examples(data, *feeds, **options)
    (batch,) = opened.batches(len(opened), BatchBuffers())
    return (*batch.inputs, batch.labels)
