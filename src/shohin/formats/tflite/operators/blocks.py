"""Layers on weights that stay quantised by block. `blockwise` puts them in place of the usual."""

from __future__ import annotations

from shohin import ops
from shohin.formats.tflite.blockwise import DENSE_LAYER, EMBEDDING
from shohin.formats.tflite.layer import Layer
from shohin.formats.tflite.operators.activations import activate
from shohin.formats.tflite.registry import operator
from shohin.ir.block_formats import BlockMatrix
from shohin.ir.blocks import block_matmul, block_rows
from shohin.ir.core import Value


@operator(DENSE_LAYER, weights=(1,))
def fully_connected(
    layer: Layer,
    x: Value,
    bias: Value | None = None,
    *,
    matrix: BlockMatrix,
    activation: int = 0,
    keep_num_dims: bool = False,
) -> Value:
    y = block_matmul(x if keep_num_dims and x.rank else ops.reshape(x, (-1, matrix.depth)), matrix)
    return activate(y if bias is None else y + ops.reshape(bias, [matrix.rows]), activation)


@operator(EMBEDDING)
def embedding_lookup(layer: Layer, indices: Value, *, matrix: BlockMatrix) -> Value:
    return block_rows(matrix, indices)
