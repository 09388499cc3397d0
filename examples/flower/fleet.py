"""Three devices, each with different Fashion-MNIST classes, train one model through Flower.

    python examples/flower/fleet.py -o merged.onnx

The app is clothes.py. This gives each device its images, runs the app, and scores the result.
"""

import argparse
import gzip
import os
import sys
import tempfile
from pathlib import Path

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")  # Read on import.

import numpy as np
from clothes import make_trainer
from loopback import run_app

import shohin

CLASSES = ([0, 1, 5, 8], [2, 3, 7], [4, 6, 9])  # What each device has seen.
IMAGES_PER_CLASS = 100
TEST_IMAGES = 2000


def read_images(folder, part):
    images, labels = (
        np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{part}-images-idx3-ubyte.gz", 16),
            (f"{part}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 1, 28, 28), labels


def share_out(folder, scratch):
    """A file of images for each device."""
    images, labels = read_images(folder, "train")
    for number, classes in enumerate(CLASSES, 1):
        own = np.concatenate([np.flatnonzero(labels == c)[:IMAGES_PER_CLASS] for c in classes])
        np.savez(scratch / f"device{number}.npz", x=images[own] / np.float32(255), y=labels[own])
        yield scratch / f"device{number}.npz"


def fleet(options):
    if not (options.data / "train-images-idx3-ubyte.gz").exists():
        sys.exit(
            f"{options.data} lacks Fashion-MNIST: apt install dataset-fashion-mnist, or --data"
        )
    images, labels = read_images(options.data, "t10k")
    test = images[:TEST_IMAGES] / np.float32(255), labels[:TEST_IMAGES]
    with tempfile.TemporaryDirectory() as scratch:
        shares, merged = list(share_out(options.data, Path(scratch))), Path(scratch, "merged.onnx")
        settings = {"rounds": options.rounds, "memory": options.memory, "output": str(merged)}
        log = run_app(Path(__file__).parent, [{"data": str(each)} for each in shares], settings)
        if not merged.exists():
            sys.exit(log)
        print(*(line for line in log.splitlines() if "aggregate_train" in line), sep="\n")
        options.output.write_bytes(merged.read_bytes())
        for share in shares:
            with make_trainer() as alone:
                alone.fit(share, options.rounds)
                print(f"{share.stem} alone: accuracy {alone.evaluate(test).accuracy:.1%}")
    (scores,) = shohin.load(options.output).run(test[0]).values()
    print(f"{options.output}: accuracy {np.mean(scores.argmax(1) == test[1]):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default=Path("merged.onnx"))
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--memory", default="176MiB", help="each device's budget")
    fleet(parser.parse_args())


if __name__ == "__main__":
    main()
