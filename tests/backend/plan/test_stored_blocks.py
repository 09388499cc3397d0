"""Weights that a model dequantises by block with ordinary operations stay as small as they are."""

import ml_dtypes
import numpy as np
import pytest

from shohin import ops
from shohin.backend.codegen.target import host_target
from shohin.backend.kernels.kernel import Machine
from shohin.compiler.pipeline import plan_graph
from shohin.ir.gradient import pull_back
from shohin.ir.quantized import stored
from tests.engine import check_compiled, graph_of
from tests.formats.onnx.building import assert_agrees, floats, integers, parse, source_of

ROWS, DEPTH = 64, 192


def stored_bytes(function, *arrays):
    homes = plan_graph(graph_of(function, *arrays), Machine(host_target(), 1)).arena.homes
    return sum(each.bytes for each in homes if each.contents is not None)


@pytest.mark.parametrize(
    ("dtype", "block", "zeros", "bits"),
    [
        (ml_dtypes.uint4, 32, integers(0, 16, ROWS, 6, 1), 4.8),
        (ml_dtypes.uint4, 96, np.full((1, 1, 1), 8), 4.6),
        (ml_dtypes.int4, 16, floats(ROWS, 12, 1), 8.1),
        (np.int8, 64, integers(-128, 128, ROWS, 3, 1), 8.4),
        (np.uint8, 24, np.zeros((1, 1, 1)), 100),  # No power of two from 16 divides these blocks.
    ],
)
def test_products_gradients_and_rows_share_one_small_copy(dtype, block, zeros, bits):
    codes = integers(-128, 128, ROWS, DEPTH // block, block).astype(dtype)
    scales = floats(ROWS, DEPTH // block, 1).astype(np.float16).astype(np.float32)

    def everything(x, indices):
        steps = ops.cast(stored(ops.constant(codes)), np.float32) - ops.constant(zeros, np.float32)
        weights = ops.reshape(steps * ops.constant(scales), (ROWS, DEPTH))
        y = ops.matmul(x, ops.transpose(weights, (1, 0)))
        return [y, *pull_back([y], [y], [x]), ops.gather(weights, indices)]

    arrays = floats(5, DEPTH), np.array([3, -1])
    check_compiled(everything, *arrays)
    assert stored_bytes(everything, *arrays) * 8 < bits * codes.size


def test_onnx_blocks_of_four_bits():
    text = f"""net (float[3, {DEPTH}] x) => (float[3, {ROWS}] y) {{
        weights = DequantizeLinear <axis = 0, block_size = 32> (codes, scales, zeros)
        y = Gemm(x, weights)
    }}"""
    codes, zeros = (integers(-8, 8, n, ROWS).astype(ml_dtypes.int4) for n in (DEPTH, 6))
    model, x = parse(text, codes=codes, scales=floats(6, ROWS), zeros=zeros), floats(3, DEPTH)
    assert_agrees(model, [x])
    assert stored_bytes(lambda x: source_of(model).lower([x], {}).outputs, x) < 0.7 * codes.size
