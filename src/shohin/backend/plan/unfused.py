"""Nodes that stand for a tuned kernel with no epilogue, and perhaps several results."""

from __future__ import annotations

from dataclasses import dataclass

from shohin.backend.kernels.kernel import Kernel
from shohin.backend.plan.launches import Operands
from shohin.backend.plan.views import View
from shohin.ir.core import Primitive, TensorType, Value


@dataclass(frozen=True)
class Unfused(Primitive):
    results: tuple[TensorType, ...]

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        return self.results

    def bind(self, operands: Operands, *inputs: Value) -> tuple[Kernel, list[View]]:
        """The kernel and what it reads. Its pointers are those, then the contiguous results."""
        raise NotImplementedError
