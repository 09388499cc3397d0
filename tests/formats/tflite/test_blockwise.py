"""Weights with a scale for each block, against the floats that they stand for and LiteRT."""

import ml_dtypes
import numpy as np
import pytest

import shohin
from shohin import ops
from shohin.errors import ModelError
from shohin.formats.tflite.blockwise import BlockingTable
from shohin.formats.tflite.model import Blocking
from shohin.ir.blocks import BlockMatmul, BlockRows
from shohin.ir.graphs import ancestors
from tests.formats.tflite.building import (
    FLOAT,
    LiteRT,
    Subgraph,
    build,
    constant,
    options,
    read,
    run,
    table,
)
from tests.formats.tflite.cases import normal, weights
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
X, ROWS = normal(3, 64), np.int32([7, 0, 2])


def model(kind, block=(1, 32), type="int4", zero_points=False, scales_at=None):
    """A file with a table of [8, 64] in these blocks; its input; and the output that it means."""
    limits = ml_dtypes.iinfo(getattr(ml_dtypes, type, type))
    codes = RANDOM.integers(limits.min, limits.max, (8, 64), endpoint=True)
    counts = -(-8 // block[0]), -(-64 // block[1])
    scales = RANDOM.uniform(0.01, 0.1, counts).astype(np.float16)
    zeros = RANDOM.integers(-3, 4, counts, np.int32) * zero_points
    blocks = np.ix_(np.arange(8) // block[0], np.arange(64) // block[1])
    reals = ((codes - zeros[blocks]) * scales[blocks]).astype(np.float32)
    packed = codes if limits.bits == 8 else codes[:, ::2] & 15 | codes[:, 1::2] << 4
    stored = constant(packed.astype(np.uint8))
    factors, graph = [constant(scales), constant(zeros)], Subgraph()
    if kind == "EMBEDDING_LOOKUP":
        x, expected = ROWS, reals[ROWS]
        graph.add(kind, [x, stored], outputs=FLOAT)
    else:
        x, bias = X, weights(8)
        expected = np.maximum(x @ reals.T + bias.contents, 0)
        matrix = graph.add(kind, [stored], outputs=FLOAT) if kind == "DEQUANTIZE" else stored
        relu = options("FullyConnected", fusedActivationFunction=1)
        graph.add("FULLY_CONNECTED", [x, matrix, bias], relu, FLOAT).shape = (3, 8)
    first = len(graph.tensors)
    blocking = Blocking(scales_at or first, first + 1 if zero_points else -1, block, 2)
    stored.fields = {
        "shape": [8, 64],
        "type": {"int4": 17, "int8": 9, "uint8": 3}[type],
        "quantization": table(
            "QuantizationParameters", detailsType=2, details=BlockingTable(blocking)
        ),
    }
    return build(with_spares(graph, factors)), x, expected


def with_spares(graph, spares):
    """The subgraph with tensors that no operator names."""

    class WithSpares(Subgraph):
        tensors = (*graph.tensors, *spares)

    return WithSpares(graph.outputs, graph.inputs, graph.steps)


@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP", "DEQUANTIZE"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"block": (1, 16), "zero_points": True},
        {"block": (1, 64), "type": "int8"},
        {"type": "uint8", "zero_points": True},
        {"block": (2, 24), "zero_points": True},
    ],
    ids=range(5),
)
def test_blocks_mean_their_floats(kind, settings):
    contents, x, expected = model(kind, **settings)
    assert_close(run(contents, x)[0], expected, 1e-5)


@pytest.mark.parametrize(
    ("kind", "primitive"), [("FULLY_CONNECTED", BlockMatmul), ("EMBEDDING_LOOKUP", BlockRows)]
)
def test_the_weights_stay_compressed(kind, primitive):
    contents, x, _ = model(kind)
    outputs = read(contents).lower([ops.argument(x.shape, x.dtype)], {}).outputs
    assert any(isinstance(node.operation, primitive) for node in ancestors(outputs))


def test_litert_agrees_before_and_after_training(tmp_path):
    """LiteRT rounds the activations to 8 bits, and Shohin does not."""
    contents, x, expected = model("FULLY_CONNECTED")
    assert_close(LiteRT(contents, "AUTO")(x)[0], expected, 0.03)
    trainer = shohin.Trainer(contents, "mse", shohin.SGD(0.5), batch_size=3, threads=1)
    trainer.step(x, expected + 5)
    trainer.export(path := tmp_path / "tuned.tflite")
    (tuned,) = run(path.read_bytes(), x)
    assert (tuned - expected).max() > 0.4
    assert_close(LiteRT(path.read_bytes(), "AUTO")(x)[0], tuned, 0.03)


@pytest.mark.parametrize("scales_at", [2, 99])
def test_scales_that_do_not_fit_are_refused(scales_at):
    with pytest.raises(
        (ModelError, shohin.InputError), match=r"needs a constant of \[8, 2\] scales"
    ):
        run(model("FULLY_CONNECTED", scales_at=scales_at)[0], X)
