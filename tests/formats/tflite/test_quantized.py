"""Random quantised layers against LiteRT's reference kernels."""

import os

import numpy as np
import pytest

from tests.formats.tflite.building import (
    LiteRT,
    Tensor,
    build,
    constant,
    fed,
    options,
    pack,
    run,
    single,
    steps_apart,
    unpack,
)

SEEDS = int(os.environ.get("SHOHIN_TEST_SEEDS", 6))


class Chance:
    """The random parts of one layer."""

    def __init__(self, seed, dtype):
        self.random, self.dtype = np.random.default_rng(seed), np.dtype(dtype)
        self.limits = np.iinfo(dtype)
        # Scales that are powers of two put many results exactly on a half.
        self.has_ties = seed % 3 == 0

    def between(self, low, high):
        return int(self.random.integers(low, high, endpoint=True))

    def scale(self, about, shape=()):
        exponent = np.log2(about) + self.random.uniform(-1.5, 1.5, shape)
        return np.float32(2 ** (np.round(exponent) if self.has_ties else exponent))

    def zero_point(self):
        return 0 if self.dtype == np.int16 else self.between(self.limits.min, self.limits.max)

    def raw(self, *shape):
        return self.random.integers(self.limits.min, self.limits.max, shape, self.dtype, True)

    def input(self, *shape, about=0.03):
        return fed(self.raw(*shape), self.scale(about * 255 / self.span), self.zero_point())

    @property
    def span(self):
        return self.limits.max - self.limits.min

    def output(self, about):
        return Tensor(self.dtype, self.scale(about), self.zero_point())

    def image(self, channels=None):
        extents = self.between(1, 2), self.between(7, 13), self.between(7, 13)
        return self.input(*extents, channels or self.between(1, 20))

    def sliding(self):
        return {
            "padding": self.between(0, 1),
            "strideH": self.between(1, 3),
            "strideW": self.between(1, 2),
            "fusedActivationFunction": self.between(0, 3),
        }

    def dilation(self):
        return {"dilationHFactor": self.between(1, 2), "dilationWFactor": self.between(1, 2)}

    def layer(self, x, shape, axis):
        """Weights, a bias and an output whose scale leaves most results unsaturated."""
        channels = shape[axis]
        if self.dtype == np.uint8:
            weights = constant(self.raw(*shape), self.scale(0.01), self.between(100, 150))
        else:
            scale = self.scale(0.01, channels if self.between(0, 2) else ())
            raw = self.random.integers(-127, 128, shape, np.int8)
            weights = constant(raw, scale, axis=axis)
        wide = np.int64 if self.dtype == np.int16 else np.int32
        bias = constant(self.random.integers(-9999, 9999, channels, wide), x.scale * weights.scale)
        return weights, bias, self.output(x.scale * 1.5 * np.sqrt(np.prod(shape) / channels))


def convolution(chance):
    x = chance.image()
    shape = chance.between(1, 40), chance.between(1, 3), chance.between(1, 3), x.shape[3]
    weights, bias, y = chance.layer(x, shape, 0)
    chosen = options("Conv2D", **chance.sliding(), **chance.dilation())
    return single("CONV_2D", [x, weights, bias], chosen, y)


def depthwise(chance):
    x, multiplier = chance.image(), chance.between(1, 2)
    shape = 1, chance.between(1, 4), chance.between(1, 3), x.shape[3] * multiplier
    weights, bias, y = chance.layer(x, shape, 3)
    chosen = {**chance.sliding(), **chance.dilation(), "depthMultiplier": multiplier}
    return single("DEPTHWISE_CONV_2D", [x, weights, bias], options("DepthwiseConv2D", **chosen), y)


def transposed(chance):
    x, channels = chance.image(), chance.between(1, 9)
    weights, bias, y = chance.layer(x, (channels, 3, 2, x.shape[3]), 0)
    shape = [x.shape[0], 2 * x.shape[1], 2 * x.shape[2], channels]
    chosen = options("TransposeConv", strideH=2, strideW=2)
    return single("TRANSPOSE_CONV", [shape, weights, x, bias], chosen, y)


def fully_connected(chance):
    x = chance.input(chance.between(1, 30), chance.between(1, 200))
    weights, bias, y = chance.layer(x, (chance.between(1, 70), x.shape[1]), 0)
    chosen = options("FullyConnected", fusedActivationFunction=chance.between(0, 3))
    return single("FULLY_CONNECTED", [x, weights, bias], chosen, y)


def batch_matmul(chance):
    a, b = chance.input(2, 13, 9), chance.input(2, 17, 9)
    chosen = options("BatchMatMul", adjointRhs=True)
    return single("BATCH_MATMUL", [a, b], chosen, chance.output(a.scale * b.scale * 500))


def binary(kind):
    def make(chance):
        a = chance.image()
        b = chance.input(*a.shape[chance.between(0, 1) * 3 :])
        about = a.scale * b.scale * 150 if kind == "MUL" else a.scale + b.scale
        chosen = options(kind.title(), fusedActivationFunction=chance.between(0, 3))
        return single(kind, [a, b], chosen, chance.output(about))

    return make


def pool(kind):
    def make(chance):
        window = {"filterHeight": chance.between(1, 7), "filterWidth": chance.between(1, 4)}
        return single(kind, [chance.image()], options("Pool2D", **chance.sliding(), **window))

    return make


def reduction(kind, growth):
    def make(chance):
        x, axes = chance.image(), [[1, 2], [3], [0, 1]][chance.between(0, 2)]
        chosen = options("Reducer", keepDims=chance.between(0, 1))
        return single(kind, [x, axes], chosen, chance.output(x.scale * growth))

    return make


def requantize(chance):
    x = chance.image()
    return single("QUANTIZE", [x], None, Chance(chance.between(0, 99), np.int8).output(x.scale))


def quantize(chance):
    y = chance.output(0.02)
    halves = np.arange(-300, 300, dtype=np.float32) / 2 * y.scale
    return single("QUANTIZE", [halves], None, y)


def pad(chance):
    return single("PAD", [chance.image(), [[0, 0], [1, 2], [0, 1], [0, 0]]])


def padded_depthwise(chance):
    graph = pad(chance)
    (x,), channels = graph.outputs, graph.arrays[0].shape[3]
    weights, bias, y = chance.layer(x, (1, 3, 3, channels), 3)
    chosen = options("DepthwiseConv2D", depthMultiplier=1, **chance.sliding())
    graph.add("DEPTHWISE_CONV_2D", [x, weights, bias], chosen, y)
    return graph


def unary(kind, chosen=None, fixed=None):
    def make(chance):
        y = chance.output(0.03)
        if fixed:
            y.scale, y.zero_point = fixed[0], fixed[1] + int(chance.limits.min)
        return single(kind, [chance.input(40, 25)], chosen, y)

    return make


def concatenation(chance):
    parts = [chance.input(9, 4), chance.input(9, 7)]
    return single("CONCATENATION", parts, options("Concatenation", axis=1), chance.output(0.03))


def resize(chance):
    chosen = options("ResizeBilinear", halfPixelCenters=True)
    x = chance.image()
    return single("RESIZE_BILINEAR", [x, [2 * x.shape[1], 2 * x.shape[2]]], chosen)


def prelu(chance):
    inputs = [chance.image(5), constant(chance.raw(1, 1, 5), 0.004, chance.zero_point())]
    return single("PRELU", inputs, None, chance.output(0.03))


def squared_difference(chance):
    inputs = [chance.input(9, 30), chance.input(30)]
    return single("SQUARED_DIFFERENCE", inputs, None, chance.output(0.2))


BOTH, SIGNED, UNSIGNED = ("int8", "uint8"), ("int8",), ("uint8",)
EXACT = {
    "convolution": (convolution, BOTH),
    "depthwise": (depthwise, BOTH),
    "transposed": (transposed, BOTH),
    "fully_connected": (fully_connected, BOTH),
    "batch_matmul": (batch_matmul, SIGNED),
    "add": (binary("ADD"), BOTH),
    "subtract": (binary("SUB"), BOTH),
    "multiply": (binary("MUL"), BOTH),
    "average_pool": (pool("AVERAGE_POOL_2D"), (*BOTH, "int16")),
    "max_pool": (pool("MAX_POOL_2D"), BOTH),
    "mean": (reduction("MEAN", 0.5), BOTH),
    "sum": (reduction("SUM", 20), BOTH),
    "requantize": (requantize, BOTH),
    "quantize": (quantize, BOTH),
    "pad": (pad, BOTH),
    "padded_depthwise": (padded_depthwise, BOTH),
}
WITHIN_A_STEP = {
    "softmax": (unary("SOFTMAX", options("Softmax", beta=1.0), (1 / 256, 0)), BOTH),
    "log_softmax": (unary("LOG_SOFTMAX", None, (1 / 16, 255)), BOTH),
    "logistic": (unary("LOGISTIC", None, (1 / 256, 0)), BOTH),
    "tanh": (unary("TANH", None, (1 / 128, 128)), BOTH),
    "l2_normalization": (unary("L2_NORMALIZATION", options("L2Norm"), (1 / 128, 128)), BOTH),
    "hard_swish": (unary("HARD_SWISH"), BOTH),
    "relu": (unary("RELU"), BOTH),
    "relu6": (unary("RELU6"), BOTH),
    "leaky_relu": (unary("LEAKY_RELU", options("LeakyRelu", alpha=0.2)), BOTH),
    "gelu": (unary("GELU", options("Gelu")), BOTH),
    "exp": (unary("EXP"), SIGNED),
    "abs": (unary("ABS"), SIGNED),
    "concatenation": (concatenation, UNSIGNED),
    "resize": (resize, BOTH),
    "prelu": (prelu, BOTH),
    "squared_difference": (squared_difference, SIGNED),
    "convolution_16x8": (convolution, ("int16",)),
    "fully_connected_16x8": (fully_connected, ("int16",)),
}


def listed(layers):
    return [
        pytest.param(make, dtype, id=f"{name}-{dtype}")
        for name, (make, dtypes) in layers.items()
        for dtype in dtypes
    ]


def distance(graph):
    contents = build(graph)
    return steps_apart(run(contents, *graph.arrays)[0], LiteRT(contents)(*graph.arrays)[0])


@pytest.mark.parametrize(("make", "dtype"), listed(EXACT))
def test_random_layers_are_bit_exact(make, dtype):
    assert [seed for seed in range(SEEDS) if distance(make(Chance(seed, dtype)))] == []


@pytest.mark.parametrize(("make", "dtype"), listed(WITHIN_A_STEP))
def test_other_layers_are_within_one_step(make, dtype):
    assert max(distance(make(Chance(seed, dtype))) for seed in range(SEEDS // 3)) <= 1


def integer_lstm(chance):
    """8-bit inputs and weights, with a 16-bit cell."""
    x, units = chance.input(2, 6, 9, about=0.01), 12
    h = Tensor(np.int8, 1 / 128, -1, shape=(2, units), fields={"isVariable": True})
    c = Tensor(np.int16, 2.0**-11, shape=(2, units), fields={"isVariable": True})
    forward = [constant(chance.raw(units, 9), chance.scale(0.003)) for _ in range(4)]
    backward = [constant(chance.raw(units, units), chance.scale(0.002)) for _ in range(4)]
    biases = [constant(np.int32(chance.raw(units)) * 99, x.scale * w.scale) for w in forward]
    inputs = [x, *forward, *backward, *[None] * 3, *biases, None, None, h, c, *[None] * 4]
    chosen = options("UnidirectionalSequenceLSTM", fusedActivationFunction=4, cellClip=10.0)
    graph = single("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, chosen, Tensor(np.int8, 1 / 128, -1))
    root = unpack(build(graph))
    # LiteRT takes the hidden state's scale from the last of five intermediate tensors.
    (subgraph,) = root.subgraphs
    subgraph.operators[0].intermediates = [len(subgraph.tensors)] * 5
    subgraph.tensors.append(subgraph.tensors[-1])
    return pack(root), x.fed


@pytest.mark.parametrize("seed", range(SEEDS // 3))
def test_integer_lstm(seed):
    contents, x = integer_lstm(Chance(seed, np.int8))
    assert steps_apart(run(contents, x)[0], LiteRT(contents)(x)[0]) <= 1
