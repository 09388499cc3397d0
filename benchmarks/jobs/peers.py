"""The jobs' networks and preprocessing in PyTorch, and its training loop."""

import math

import numpy as np
import soundfile
import soxr
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

from benchmarks.models import network
from benchmarks.networks import folded

BODY_RATE, HEAD_RATE, BATCH, EPOCHS = 5e-5, 1e-3, 8, 3  # Shohin's defaults.


def train(model, head, inputs, labels):
    """`head` is the new layer. As in an exported file, there is no dropout or batch statistic."""
    fresh = set(head.parameters())
    body = [each for each in model.parameters() if each not in fresh]
    groups = [{"params": body, "lr": BODY_RATE}, {"params": head.parameters(), "lr": HEAD_RATE}]
    optimizer = torch.optim.AdamW(groups)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            scores = model(*(torch.from_numpy(each)[rows] for each in inputs))
            functional.cross_entropy(scores, torch.from_numpy(labels)[rows]).backward()
            optimizer.step()


def predict(model, inputs):
    with torch.no_grad():
        batches = zip(*(torch.from_numpy(each).split(32) for each in inputs), strict=True)
        return torch.cat([model(*batch).argmax(1) for batch in batches]).numpy()


def picture(path, size):
    image = Image.open(path).convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
    pixels = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels.transpose(2, 0, 1).astype(np.float32)


def mfcc(path):
    """As MLPerf Tiny prepares a keyword: 49 frames of 10 coefficients."""
    samples, rate = soundfile.read(path)
    samples = soxr.resample(samples, rate, 16000)
    samples = torch.from_numpy(np.pad(samples / samples.max(), (0, 16000))[:16000])
    spectrum = torch.fft.rfft(samples.unfold(0, 480, 320) * torch.hann_window(480), 512).abs()
    bins, low, high = (np.log1p(hertz / 700) for hertz in (np.linspace(0, 8000, 257), 20, 4000))
    edges = np.linspace(low, high, 42)
    bands = np.array([np.interp(bins, edges[n : n + 3], [0, 1, 0]) for n in range(40)])
    cosines = np.cos(np.outer(np.arange(40) + 0.5, np.arange(10)) * np.pi / 40) / math.sqrt(20)
    return (np.log(spectrum.numpy() @ bands.T + 1e-6) @ cosines)[..., None].astype(np.float32)


def resnet(classes=None):
    model = folded(network("resnet18"))
    if classes is not None:
        model.fc = nn.Linear(512, classes)
    return model


class Segmenter(nn.Module):
    """ResNet-18's first two stages, a class for each of their pixels, and a resize."""

    def __init__(self, classes):
        super().__init__()
        whole = resnet()
        self.body = nn.Sequential(
            whole.conv1, nn.ReLU(), nn.MaxPool2d(3, 2, 1), whole.layer1, whole.layer2
        )
        self.head = nn.Conv2d(128, classes, 1)

    def forward(self, x):
        return functional.interpolate(self.head(self.body(x)), scale_factor=8, mode="bilinear")


class Keywords(nn.Module):
    """MLPerf Tiny's keyword model, with the weights of a LiteRT interpreter, and a new head."""

    def __init__(self, interpreter, classes):
        super().__init__()
        details, layers = interpreter.get_tensor_details(), []

        def real(index):
            array, scheme = interpreter.get_tensor(index), details[index]["quantization_parameters"]
            shape = [1] * array.ndim
            shape[scheme["quantized_dimension"]] = -1
            scales = scheme["scales"].reshape(shape) if scheme["scales"].size else 1
            return torch.from_numpy(array.astype(np.float32) * scales)

        for operator in interpreter._get_ops_details():
            if operator["op_name"].endswith("CONV_2D"):
                depthwise = operator["op_name"].startswith("DEPTHWISE")
                weight, bias = map(real, operator["inputs"][1:])
                weight = weight.permute(*((3, 0, 1, 2) if depthwise else (0, 3, 1, 2)))
                groups = len(weight) if depthwise else 1
                layer = nn.Conv2d(
                    weight.shape[1] * groups, len(weight), weight.shape[2:], groups=groups
                )
                layer.weight.data, layer.bias.data = weight.contiguous(), bias
                layer.stride, layer.padding = (
                    ((1, 1), (int(depthwise),) * 2) if layers else ((2, 2), (0, 0))
                )
                layers += [layer, nn.ReLU()]
        self.body = nn.Sequential(nn.ZeroPad2d((1, 1, 4, 5)), *layers)
        self.head = nn.Linear(64, classes)

    def forward(self, x):
        return self.head(self.body(x.permute(0, 3, 1, 2)).mean((2, 3)))


class Encoder(nn.Module):
    """all-MiniLM-L6-v2, with a new head on the mean of its tokens."""

    def __init__(self, classes):
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        super().__init__()
        path = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
        stored = {name: each for name, each in load_file(path).items() if each.is_floating_point()}
        self.named = {name: nn.Parameter(each) for name, each in stored.items()}
        self.body, self.head = nn.ParameterList(self.named.values()), nn.Linear(384, classes)

    def _dense(self, name, x):
        return functional.linear(x, self.named[f"{name}.weight"], self.named[f"{name}.bias"])

    def _norm(self, name, x):
        weight, bias = (self.named[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return functional.layer_norm(x, [384], weight, bias, 1e-12)

    def forward(self, ids, mask):
        length = int(mask.sum(1).max())
        ids, mask = ids[:, :length], mask[:, :length].bool()
        words, places, types = (
            self.named[f"embeddings.{name}_embeddings.weight"]
            for name in ("word", "position", "token_type")
        )
        x = self._norm("embeddings", functional.embedding(ids, words) + places[:length] + types[0])
        for layer in (f"encoder.layer.{number}" for number in range(6)):
            heads = (
                self._dense(f"{layer}.attention.self.{name}", x)
                .unflatten(2, (12, 32))
                .transpose(1, 2)
                for name in ("query", "key", "value")
            )
            mixed = functional.scaled_dot_product_attention(*heads, mask[:, None, None])
            mixed = self._dense(f"{layer}.attention.output.dense", mixed.transpose(1, 2).flatten(2))
            x = self._norm(f"{layer}.attention.output", x + mixed)
            hidden = functional.gelu(self._dense(f"{layer}.intermediate.dense", x))
            x = self._norm(f"{layer}.output", x + self._dense(f"{layer}.output.dense", hidden))
        return self.head((x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
