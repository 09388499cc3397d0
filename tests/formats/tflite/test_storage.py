"""Weights that are sparse, packed, hybrid, or kept after the FlatBuffer."""

import ml_dtypes
import numpy as np
import pytest

from tests.formats.tflite.building import (
    LiteRT,
    Subgraph,
    Tensor,
    build,
    constant,
    fed,
    options,
    pack,
    read,
    run,
    single,
    table,
    unpack,
    written,
)
from tests.formats.tflite.cases import normal, whole
from tests.support import assert_close


def block_sparse(dense, height, width):
    """Compressed rows of blocks."""
    blocks = dense.reshape(-1, height, dense.shape[1] // width, width).transpose(0, 2, 1, 3)
    filled = blocks.any((2, 3))
    rows = table(
        "DimensionMetadata",
        format=1,
        arraySegmentsType=1,
        arraySegments=table("Int32Vector", values=[0, *np.cumsum(filled.sum(1)).tolist()]),
        arrayIndicesType=3,
        arrayIndices=table("Uint8Vector", values=np.nonzero(filled)[1].tolist()),
    )
    levels = [table("DimensionMetadata", denseSize=n) for n in (len(blocks), height, width)]
    layout = table(
        "SparsityParameters",
        traversalOrder=[0, 1, 2, 3],
        blockMap=[0, 1],
        dimMetadata=[levels[0], rows, *levels[1:]],
    )
    return Tensor(shape=dense.shape, contents=blocks[filled], name="w", fields={"sparsity": layout})


def sparse_model(x, dense, densified):
    graph, weights = Subgraph(), block_sparse(dense, 2, 4)
    weights = graph.add("DENSIFY", [weights]) if densified else weights
    graph.add("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"))
    return build(graph)


@pytest.mark.parametrize("densified", [False, True])
def test_block_sparse_weights_run_and_are_written_back_filled_in(densified):
    x, mask = normal(3, 12), np.kron([[1, 0, 1], [0, 0, 0], [0, 1, 0]], np.ones((2, 4), bool))
    dense = normal(6, 12) * mask.astype(np.float32)
    contents = sparse_model(x, dense, densified)
    np.testing.assert_array_equal(read(contents).parameters["w"], dense)
    assert_close(run(contents, x)[0], x @ dense.T)
    trained = normal(6, 12)
    exported = written(read(contents).with_tensors({"w": trained}))
    assert_close(run(exported, x)[0], x @ trained.T)
    assert_close(LiteRT(exported)(x)[0], x @ trained.T)


def test_four_bit_weights():
    raw, scale = whole(5, 6, low=-7, high=8, dtype=np.int8), np.float32([1, 2, 3, 4, 5]) / 16
    packed = (raw.ravel()[::2] & 15 | raw.ravel()[1::2] << 4).astype(np.int8)
    weights = Tensor(ml_dtypes.int4, scale, shape=raw.shape, contents=packed, name="w")
    x = fed(whole(3, 6, low=-99, high=99, dtype=np.int8), 0.1, 3)
    y = Tensor(np.int8, 0.3, -5)
    contents = build(single("FULLY_CONNECTED", [x, weights, None], options("FullyConnected"), y))
    assert_close(run(contents, x.fed)[0], LiteRT(contents)(x.fed)[0])
    source = read(contents)
    np.testing.assert_array_equal(source.parameters["w"], raw * scale[:, None])
    exported = written(source.with_tensors({"w": -source.parameters["w"]}))
    assert_close(read(exported).parameters["w"], -source.parameters["w"], 0.5 / 7)
    assert_close(run(exported, x.fed)[0], LiteRT(exported)(x.fed)[0])


@pytest.mark.parametrize("scale", [0.01, [0.01, 0.02, 0.03, 0.015]])
def test_hybrid_weights(scale):
    weights = constant(whole(4, 64, low=-127, high=128, dtype=np.int8), scale)
    dense = single("FULLY_CONNECTED", [normal(3, 64), weights, None], options("FullyConnected"))
    lookup = single("EMBEDDING_LOOKUP", [np.int32([3, 0, 3]), weights], outputs=np.float32)
    for graph, tolerance in ((dense, 2e-2), (lookup, 1e-6)):
        expected = LiteRT(build(graph))(*graph.arrays)[0]
        assert_close(run(build(graph), *graph.arrays)[0], expected, tolerance)


def test_buffers_after_the_flatbuffer():
    x, addend = normal(4), normal(4)
    root = unpack(build(single("ADD", [x, constant(addend)])))
    root.buffers[1] = table("Buffer", offset=1024, size=addend.nbytes)
    contents = pack(root).ljust(1024, b"\0") + addend.tobytes()
    assert_close(run(contents, x)[0], x + addend)
    assert_close(LiteRT(written(read(contents)))(x)[0], x + addend)
