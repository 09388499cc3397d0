"""The steps of planning that depend on the types which a processor multiplies quickly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np

from shohin import ops
from shohin.backend.codegen.target import Target
from shohin.backend.kernels.depthwise import ByteDepthwiseKernel, Stencil
from shohin.backend.kernels.formula import operation_cost
from shohin.backend.plan.fusion import Anchor
from shohin.backend.plan.launches import Launch, Operands
from shohin.backend.plan.stored_blocks import StoredBlocks
from shohin.ir.control import If, Scan, While
from shohin.ir.core import Node, Primitive, Value, apply
from shohin.ir.dtypes import INT16
from shohin.ir.elementwise import Cast
from shohin.ir.graphs import Graph
from shohin.ir.quantized import FilledConv, HalfCast, Quantize, Stored, padding_pixel
from shohin.ir.window import Slide, Window
from shohin.transforms.bytes import contract_bytes, is_depthwise, merge_offsets, take_stored_bytes
from shohin.transforms.hoisting import hoist_factors
from shohin.transforms.integers import use_integers
from shohin.transforms.passes import rewrite
from shohin.transforms.simplify import simplify
from shohin.transforms.stored import decode_inside, fold_stored
from shohin.transforms.tables import use_tables


@dataclass(frozen=True)
class ByteDepthwise(Launch):
    window: Window
    stencil: Stencil

    def anchor(self, operands: Operands, *inputs: Value) -> Anchor:
        x = inputs[0]
        sizes = x.dtype, x.shape[0], int(x.shape[-1]), self.window, self.stencil
        build = partial(ByteDepthwiseKernel, operands.machine, *sizes)
        return Anchor([operands.dense(value) for value in inputs], *self._matrix, build)


def _launch_depthwise(operation: Primitive, inputs: list[Value], block: int) -> Value | None:
    if not isinstance(operation, FilledConv) or not is_depthwise(operation, inputs[1]):
        return None
    x, weights, fill = inputs
    window = Window((Slide(1, 1, 1), *operation.window.axes)[-2:])
    stencil = Stencil.choose(window, weights.dtype)
    assert weights.array is not None
    packed = ops.constant(stencil.pack(weights.array.reshape(*window.size, -1), block))
    result = Node(operation, inputs).output.type
    return apply(
        ByteDepthwise(result, window, stencil), x, packed, padding_pixel(fill, x.shape[-1])
    )


def cast_halves(operation: Primitive, inputs: list[Value], target: Target) -> Value | None:
    """cast(x) between float32 and float16 -> one instruction, not arithmetic on the bits."""
    if not isinstance(operation, Cast) or not target.converts_float16:
        return None
    is_half = {operation.dtype.name, inputs[0].dtype.name} == {"float16", "float32"}
    return apply(HalfCast(operation.dtype), *inputs) if is_half else None


def _regions(operation: Primitive) -> tuple[Graph, ...]:
    if isinstance(operation, If):
        return operation.then, operation.otherwise
    return (operation.body,) if isinstance(operation, While | Scan) else ()


def _is_compressed(graph: Graph) -> bool:
    return any(
        isinstance(node.operation, Stored | Quantize)
        or node.outputs[0].dtype in (np.int8, np.uint8, INT16)
        or any(map(_is_compressed, _regions(node.operation)))
        for node in graph.nodes
    )


def keep_narrow(graph: Graph, target: Target) -> Graph:
    """Quantised layers in integers, and compressed weights at the size they were stored in."""
    if not _is_compressed(graph):
        return graph
    graph = rewrite(graph, [decode_inside])
    graph = rewrite(graph, [StoredBlocks().rule])
    graph = use_integers(graph, target.byte_products)
    in_pairs = target.products_per_lane(INT16) == 2
    on_bytes = partial(contract_bytes, dtype=target.byte_products, in_pairs=in_pairs)
    graph = rewrite(graph, [take_stored_bytes])
    graph = simplify(rewrite(graph, [fold_stored]))
    graph = simplify(rewrite(graph, [on_bytes, merge_offsets]))
    graph = use_tables(graph, operation_cost, target.lookup_cost)
    return rewrite(hoist_factors(graph), [partial(_launch_depthwise, block=target.vector_bytes)])
