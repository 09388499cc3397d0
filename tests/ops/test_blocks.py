"""The meaning of compressed layers and of attention, against gguf's and PyTorch's."""

import numpy as np
import pytest

from shohin import ops
from shohin.ir.attention import attention
from shohin.ir.block_formats import GGUF_TYPES
from shohin.ir.blocks import SLICE_ROWS, block_cross_entropy
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import interpret
from tests.blocks import random_matrix
from tests.engine import graph_of
from tests.support import assert_close


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("kind", GGUF_TYPES)
def test_each_type_means_what_gguf_says(kind):
    gguf = pytest.importorskip("gguf")
    matrix = random_matrix(kind, 5, 512)
    expected = gguf.quants.dequantize(matrix.stored[0], gguf.GGMLQuantizationType[kind])
    np.testing.assert_array_equal(matrix.values(), expected)


def test_cross_entropy_in_slices_is_pytorchs():
    torch = pytest.importorskip("torch")
    matrix = random_matrix("Q8_0", 2 * SLICE_ROWS + 5, 32)
    x, cotangent = normal((3, 32), 3)
    labels = np.array([0, SLICE_ROWS, matrix.rows - 1])

    def both(x):
        losses = block_cross_entropy(x, matrix, ops.constant(labels))
        return [losses, *pull_back([losses], [ops.constant(cotangent)], [x])]

    tensor = torch.tensor(x, requires_grad=True)
    logits = tensor @ torch.tensor(matrix.values()).T
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(labels), reduction="none")
    losses.backward(torch.tensor(cotangent))
    for found, expected in zip(
        interpret(graph_of(both, x), [x]), (losses, tensor.grad), strict=True
    ):
        assert_close(found, expected.detach().numpy(), 1e-4)


def test_attention_and_its_gradients_are_pytorchs():
    torch = pytest.importorskip("torch")
    *arrays, cotangent = normal((2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4), (5, 7), (2, 6, 5, 4))
    arrays[3][1] = -np.inf  # This query sees nothing.

    def both(*inputs):
        offset = ops.constant(2)
        result = attention(*inputs[:3], mask=inputs[3], causal=True, offset=offset, window=4)
        return [result, *pull_back([result], [ops.constant(cotangent)], inputs)]

    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    unseen = ~torch.ones(5, 7, dtype=torch.bool).tril(2).triu(-1)
    result = torch.nn.functional.scaled_dot_product_attention(
        *tensors[:3], tensors[3].masked_fill(unseen, -np.inf), enable_gqa=True
    )
    result.backward(torch.tensor(cotangent))
    expected = [result, *(each.grad for each in tensors)]
    for found, wanted in zip(interpret(graph_of(both, *arrays), arrays), expected, strict=True):
        assert np.isfinite(found).all()
        assert_close(found, wanted.detach().numpy(), 1e-4)
