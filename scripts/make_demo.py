"""Makes the demo's files: `python scripts/make_demo.py [FOLDER OF FASHION-MNIST]`.

Shohin trains a small network from scratch on the seven classes of Fashion-MNIST that are not
shoes. A slice of the three that are becomes the data on which the demo fine-tunes it.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import shohin

DEMO = Path(__file__).parents[1] / "src" / "shohin" / "demo"
DEBIAN = "/usr/share/datasets/fashion-mnist"  # From the package dataset-fashion-mnist.
CLOTHES = ["T-shirt", "trousers", "pullover", "dress", "coat"]
NAMES = np.array([*CLOTHES, "sandal", "shirt", "sneaker", "bag", "ankle boot"])
SHOES = ("sandal", "sneaker", "ankle boot")
PER_CLASS = {"train": 150, "unseen": 100}
CHANNELS = (16, 32, 64)


def read(folder, part):
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
    return pixels, NAMES[np.frombuffer(labels, np.uint8, offset=8)]


def untrained_network(classes):
    random = np.random.default_rng(0)
    nodes, weights, x, width = [], [], "image", 1

    def add(operator, name, shape=None, **attributes):
        inputs = [x]
        if shape is not None:
            weight = random.normal(size=shape) * (2 / np.prod(shape[1:])) ** 0.5
            for suffix, array in (("weight", weight), ("bias", np.zeros(shape[0]))):
                inputs.append(f"{name}.{suffix}")
                weights.append(numpy_helper.from_array(array.astype(np.float32), inputs[-1]))
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    for number, channels in enumerate(CHANNELS, 1):
        x = add("Conv", f"conv{number}", (channels, width, 3, 3), pads=[1] * 4)
        x = add("Relu", f"relu{number}")
        x = add("MaxPool", f"pool{number}", kernel_shape=[2, 2], strides=[2, 2])
        width = channels
    x = add("Flatten", "features")
    add("Gemm", "scores", (classes, width * 3 * 3), transB=1)
    graph = helper.make_graph(
        nodes,
        "clothes",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, 28, 28])],
        [helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", classes])],
        weights,
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.checker.check_model(model)
    return model.SerializeToString()


def main(folder):
    parts = {"train": read(folder, "train"), "unseen": read(folder, "t10k")}
    clothes = {}
    for part, (pixels, names) in parts.items():
        chosen = np.concatenate([np.flatnonzero(names == s)[: PER_CLASS[part]] for s in SHOES])
        np.savez_compressed(DEMO / f"shoes-{part}.npz", x=pixels[chosen], y=names[chosen])
        others = ~np.isin(names, SHOES)
        clothes[part] = (pixels[others], names[others])
    trainer = shohin.Trainer(
        untrained_network(len(NAMES) - len(SHOES)),
        optimizer=shohin.AdamW(2e-3),
        batch_size=32,
        schedule="cosine",
        normalize="none",
    )
    trainer.fit(clothes["train"], epochs=4)
    print(trainer.evaluate(clothes["unseen"]))
    trainer.export(DEMO / "clothes.onnx")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else DEBIAN))
