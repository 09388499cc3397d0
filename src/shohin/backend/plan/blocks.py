"""Kernels for the layers whose weights stay compressed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import numpy as np

from shohin import ops
from shohin.backend.kernels import layout
from shohin.backend.kernels.blocks.arithmetic import Bfloats, Bytes, Floats
from shohin.backend.kernels.blocks.packing import CHUNK, PackedMatrix, Packing
from shohin.backend.kernels.blocks.products import (
    BlockMatmulBackwardKernel,
    BlockMatmulKernel,
    BlockRowsKernel,
    EncodeKernel,
)
from shohin.backend.kernels.kernel import Kernel, Machine, divide_up, round_up
from shohin.backend.plan.fusion import Anchor
from shohin.backend.plan.launches import Launch, Operands
from shohin.backend.plan.unfused import Unfused
from shohin.backend.plan.views import Buffer, View
from shohin.ir.block_formats import BlockMatrix
from shohin.ir.blocks import SLICE_ROWS, BlockMatmul, BlockRows
from shohin.ir.core import Primitive, TensorType, Value, apply
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.specs import Array

_LONGEST_SUM = 4 * SLICE_ROWS  # Backward, a strip of so many rows takes up to 1 MiB of scratch.
_SMALL_BYTES = 1 << 16  # A smaller matrix is packed at once.


@dataclass(frozen=True)
class _Encode(Unfused):
    arithmetic: Floats

    def bind(self, operands: Operands, *inputs: Value) -> tuple[Kernel, list[View]]:
        kernel = EncodeKernel(operands.machine, self.arithmetic, inputs[0].size // CHUNK)
        return kernel, [operands.dense(inputs[0])]


@dataclass(frozen=True)
class _Rows(Unfused):
    packing: Packing
    weights: View
    rows: int

    def bind(self, operands: Operands, *inputs: Value) -> tuple[Kernel, list[View]]:
        kernel = BlockRowsKernel(operands.machine, self.packing, self.rows, inputs[0].size)
        return kernel, [operands.dense(inputs[0]), self.weights]


@dataclass(frozen=True)
class _Product(Launch):
    packing: Packing
    weights: View
    arithmetic: Floats
    backward: bool

    def anchor(self, operands: Operands, *inputs: Value) -> Anchor:
        (rows, columns), chunks = self._matrix, inputs[0].shape[1] // self.arithmetic.words
        fields = operands.machine, self.packing, self.arithmetic, rows, chunks, columns
        panels = self.weights.size // self.packing.panel_bytes
        build = (
            partial(BlockMatmulBackwardKernel, *fields, panels=panels)
            if self.backward
            else partial(BlockMatmulKernel, *fields)
        )
        return Anchor([operands.dense(inputs[0]), self.weights], rows, columns, build)


@dataclass(frozen=True)
class BlockSelection:
    machine: Machine
    bfloat16: bool = False  # Whether products of float32 may round their operands to it.
    _buffers: dict[BlockMatrix, Buffer] = field(default_factory=dict)

    def rule(self, operation: Primitive, inputs: list[Value]) -> Value | None:
        if not isinstance(operation, BlockMatmul | BlockRows) or inputs[0].array is not None:
            return None
        (x,), matrix = inputs, operation.matrix
        packing = Packing(matrix.encoding, matrix.depth, self.machine.target.lanes(FLOAT32))
        if isinstance(operation, BlockRows):
            weights = self._weights(matrix, packing, range(matrix.rows))
            result = TensorType((x.size, packing.depth), FLOAT32)
            rows = apply(_Rows((result,), packing, weights, matrix.rows), x)
            return ops.slice_axis(rows, 1, 0, matrix.depth)
        if not operation.backward:
            return self._product(operation, packing, x, packing.depth, len(operation.rows))
        total = None
        for start in range(0, len(operation.rows), _LONGEST_SUM):
            part = replace(operation, rows=operation.rows[start : start + _LONGEST_SUM])
            columns = ops.slice_axis(x, 1, start, start + len(part.rows))
            depth = round_up(len(part.rows), CHUNK)
            product = self._product(part, packing, columns, depth, matrix.depth)
            total = product if total is None else total + product
        return total

    def _weights(self, matrix: BlockMatrix, packing: Packing, rows: range) -> View:
        if matrix not in self._buffers:
            packed = PackedMatrix(matrix, packing)
            contents = np.asarray(packed) if packed.nbytes < _SMALL_BYTES else cast(Array, packed)
            self._buffers[matrix] = Buffer(packed.nbytes, "weights", contents)
        runs = layout.contiguous(packing.bytes(len(rows)))
        return View(self._buffers[matrix], np.dtype(np.uint8), runs, packing.bytes(rows.start))

    def _arithmetic(self, operation: BlockMatmul, packing: Packing) -> Floats:
        target, encoding, precision = self.machine.target, packing.encoding, operation.precision
        # Backward, the sum runs across the weights' scales, so it cannot be made in integers.
        if precision == "int8" and encoding.is_quantized and not operation.backward:
            return Bytes.choose(target, packing)
        # bfloat16 would round finer weights by more than a file of floats leads one to expect.
        coarse = encoding.is_quantized or encoding.floats == "bfloat16"
        allowed = self.bfloat16 or precision == "bfloat16" or (precision == "int8" and coarse)
        return Bfloats(target) if allowed and target.has_bfloat16 else Floats(target)

    def _product(
        self, operation: BlockMatmul, packing: Packing, x: Value, depth: int, columns: int
    ) -> Value:
        arithmetic = self._arithmetic(operation, packing)
        x = ops.pad_constant(x, [(0, 0), (0, depth - x.shape[1])])
        if type(arithmetic) is not Floats:
            words = TensorType((x.shape[0], divide_up(depth, CHUNK) * arithmetic.words), INT32)
            x = apply(_Encode((words,), arithmetic), x)
        weights = self._weights(operation.matrix, packing, operation.rows)
        result = TensorType((x.shape[0], columns), FLOAT32)
        return apply(_Product(result, packing, weights, arithmetic, operation.backward), x)
