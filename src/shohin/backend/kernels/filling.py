"""The kernel that works out a sheet: a call's extents, offsets and tasks, from its symbols.

It is no step of a program. Its table is the sheet's rows, and its arguments are the address of
the cells and the number of rows. It means what `Sheet.filled` does, for sizes that fit int64.
"""

from __future__ import annotations

from dataclasses import dataclass

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.vector import INDEX, Pointer
from shohin.backend.kernels.kernel import Kernel
from shohin.runtime import sheet


@dataclass(frozen=True)
class FillingKernel(Kernel):
    def written(self) -> Function:
        code = Function(self.machine.target)
        address, count, _ = code.arguments
        cells = Pointer(code, code.name(f"inttoptr {address} to ptr"), INDEX)
        for number in code.loop(0, count):
            row = code.table + number * sheet.ROW_WORDS
            operation, left, right, own = ((row + word).load() for word in range(sheet.ROW_WORDS))
            a, b = (cells + left).load(), (cells + right).load()
            result = code.mutable(0)
            for kind, value in (
                (sheet.ADD, a + b),
                (sheet.MULTIPLY, a * b),
                (sheet.MOST, a.at_least(b)),
                (sheet.LEAST, a.at_most(b)),
            ):
                result.value = operation.equals(kind).select(value, result.value)
            with code.when(operation.equals(sheet.DIVIDE) & (b > 0)):
                sign = (
                    a >> 63
                )  # The floor of a negative quotient is the complement of a positive one.
                result.value = (a ^ sign) // b ^ sign
            (cells + own).store(result.value)
        return code
