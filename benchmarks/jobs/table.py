"""Each job gives Shohin's score, PyTorch's, and the seconds that each took to train."""

import csv
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from PIL import Image

from benchmarks import tables
from benchmarks.jobs import peers, samples
from benchmarks.models import onnx_path

SHARED = Path(os.environ.get("SHOHIN_TEST_DATA", "../shared"))
PHOTO = 96


def fit(model, data, seed, *flags):
    """The path of the tuned model, and the seconds that the command took."""
    tuned, began = data.with_name(f"tuned{model.suffix}"), time.perf_counter()
    command = [sys.executable, "-m", "shohin.cli", "fit", model, data, "-o", tuned, *flags]
    subprocess.run([*command, "--seed", str(seed)], check=True, stdout=subprocess.DEVNULL)
    return tuned, time.perf_counter() - began


def timed_training(model, head, inputs, labels, seed):
    torch.manual_seed(seed)
    head.reset_parameters()
    began = time.perf_counter()
    peers.train(model, head, inputs, labels)
    return time.perf_counter() - began


def export(model, size, path):
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(1, 3, size, size),)
        torch.onnx.export(model.eval(), example, path, input_names=["input"], dynamo=False)
    return path


def in_onnx_runtime(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    rows = zip(*inputs.values(), strict=True)
    feeds = ({name: each[None] for name, each in zip(inputs, row, strict=True)} for row in rows)
    return np.concatenate([session.run(None, feed)[0].argmax(1) for feed in feeds])


def classes_in(folder, prepare):
    paths = sorted(folder.glob("*/*"))
    labels = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
    return np.stack([prepare(path) for path in paths]), labels


@cache
def shoes(folder, seed):
    """The training and the test data, and ResNet-18 as PyTorch tunes it, with its seconds."""
    if not (folder := folder / "shoes").exists():
        samples.photos(folder)
    parts = [
        classes_in(folder / part, lambda p: peers.picture(p, PHOTO)) for part in ("train", "test")
    ]
    model = peers.resnet(classes=3)
    return *parts, model, timed_training(model, model.fc, parts[0][:1], parts[0][1], seed)


def photo(folder, seed):
    _, (x, y), model, seconds = shoes(folder.parent, seed)
    original = export(peers.resnet(), PHOTO, folder / "resnet.onnx")
    tuned, ours = fit(original, folder.parent / "shoes/train", seed, "--normalize", "imagenet")
    found = in_onnx_runtime(tuned, input=x), peers.predict(model, [x])
    return *(np.mean(each == y) for each in found), ours, seconds


def int8(folder, seed):
    """Shohin tunes an int8 file. PyTorch tunes the float model, which is quantised afterwards."""
    from onnxruntime import quantization

    (known, _), (x, y), model, seconds = shoes(folder.parent, seed)

    def quantized(network, name):
        class Reader(quantization.CalibrationDataReader):
            feeds = ({"input": row[None]} for row in known[::5])

            def get_next(self):
                return next(self.feeds, None)

        original, path = export(network, PHOTO, folder / "float.onnx"), folder / name
        kinds = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True}
        quantization.quantize_static(original, path, Reader(), **kinds)
        return path

    original = quantized(peers.resnet(), "int8.onnx")
    tuned, ours = fit(original, folder.parent / "shoes/train", seed, "--normalize", "imagenet")
    found = (in_onnx_runtime(path, input=x) for path in (tuned, quantized(model, "peer.onnx")))
    return *(np.mean(each == y) for each in found), ours, seconds


def text(folder, seed):
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    samples.sentences(folder)
    tokenizer = Tokenizer.from_file(
        path := hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    )
    tokenizer.enable_padding()

    def part(name):
        with (folder / f"{name}.csv").open(newline="") as file:
            texts, topics = zip(*list(csv.reader(file))[1:], strict=True)
        found = tokenizer.encode_batch(texts)
        ids, mask = np.array([(each.ids, each.attention_mask) for each in found]).swapaxes(0, 1)
        return [ids, mask], np.unique(topics, return_inverse=True)[1]

    model, ((ids, mask), y) = peers.Encoder(len(samples.TOPICS)), part("test")
    seconds = timed_training(model, model.head, *part("train"), seed)
    flags = ["--tokenizer", path, "--add-head"]
    tuned, ours = fit(onnx_path("minilm"), folder / "train.csv", seed, *flags)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    found = in_onnx_runtime(tuned, **inputs), peers.predict(model, [ids, mask])
    return *(np.mean(each == y) for each in found), ours, seconds


def sound(folder, seed):
    from ai_edge_litert.interpreter import Interpreter

    samples.sounds(folder)
    original = SHARED / "models/mlperf-tiny/kws_ref_model_float32.tflite"
    (known, labels), (x, y) = (classes_in(folder / part, peers.mfcc) for part in ("train", "test"))
    model = peers.Keywords(Interpreter(str(original)), len(samples.WORDS))
    seconds = timed_training(model, model.head, [known], labels, seed)
    tuned, ours = fit(original, folder / "train", seed, "--features", "mfcc")
    interpreter = Interpreter(str(tuned))
    interpreter.allocate_tensors()

    def in_litert(row):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], row[None])
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"]).argmax()

    found = np.array([in_litert(row) for row in x]), peers.predict(model, [x])
    return *(np.mean(each == y) for each in found), ours, seconds


def mask(folder, seed):
    """The score is the mean IoU of the four classes."""
    samples.scenes(folder)
    size, colours = 2 * samples.SCENE, np.array([(0, 0, 0), *samples.THINGS.values()])

    def part(name):
        paths = sorted((folder / name / "images").iterdir())
        masks = np.stack([Image.open(folder / name / "masks" / path.name) for path in paths])
        classes = (masks[..., None, :] == colours).all(-1).argmax(-1).repeat(2, 1).repeat(2, 2)
        return [np.stack([peers.picture(path, size) for path in paths])], classes

    original = export(peers.Segmenter(21), size, folder / "segmenter.onnx")
    model, ((x,), y) = peers.Segmenter(len(colours)), part("test")
    seconds = timed_training(model, model.head, *part("train"), seed)
    tuned, ours = fit(original, folder / "train", seed, "--normalize", "imagenet")

    def iou(found):
        pairs = [(found == number, y == number) for number in range(len(colours))]
        return np.mean([(first & second).sum() / (first | second).sum() for first, second in pairs])

    return iou(in_onnx_runtime(tuned, input=x)), iou(peers.predict(model, [x])), ours, seconds


def jobs(names=()):
    known = {job.__name__: job for job in (photo, text, sound, mask, int8)}
    seeds = range(int(os.environ.get("SEEDS", "1")))
    onnxruntime.disable_telemetry_events()
    tables.header("Job", "Shohin", "PyTorch", "Shohin's whole command, s", "PyTorch's loop, s")
    with tempfile.TemporaryDirectory() as root:
        for name in names or known:
            runs = [known[name](Path(tempfile.mkdtemp(dir=root)), seed) for seed in seeds]
            ours, theirs, *seconds = np.mean(runs, axis=0)
            tables.row(name, f"{ours:.1%}", f"{theirs:.1%}", *(f"{each:.0f}" for each in seconds))
