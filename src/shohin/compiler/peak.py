"""Measures the processor's rate of multiply-adds in each type, the limit for every kernel."""

from __future__ import annotations

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.halves import add_matrix_products
from shohin.backend.codegen.instructions import add_products
from shohin.backend.codegen.linker import link
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.target import Target, host_target
from shohin.backend.kernels.kernel import register_type
from shohin.ir.contraction import product_type
from shohin.ir.dtypes import FLOAT32, INT16
from shohin.runtime import memory
from shohin.specs import DType, dtype_named

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)
_TURNS = 10_000_000  # About 20 ms, which hides the time that threads take to start.


def _tile_type(target: Target, name: str) -> DType:
    """What this processor multiplies factors of a type as."""
    if name in ("int8", "uint8"):
        return target.byte_products or INT16
    return dtype_named(
        name if name == "int16" or (name == "bfloat16" and target.has_bfloat16) else "float32"
    )


def peak_operations(threads: int, factors: str = "float32") -> float:
    """Multiplications and additions a second, of such factors, on this many threads at once."""
    target = host_target()
    dtype = _tile_type(target, factors)
    lanes, chains = target.lanes(FLOAT32), target.registers * 3 // 4
    code = Function(target)
    numbers = code.table.retyped(product_type(dtype, dtype))
    count = lanes * target.products_per_lane(dtype)
    factor = code.table.retyped(register_type(dtype)).load(count)
    sums = [code.mutable((numbers + chain * lanes).load(lanes)) for chain in range(chains)]
    multiply = add_matrix_products if target.multiplies_matrices(dtype) else add_products
    for _ in code.loop(0, _TURNS):
        for total in sums:
            # A factor that changes, or a separate multiplication would be done only once.
            varying = total.value.bitcast(factor.dtype).first(count)
            total.value = multiply(
                total.value, factor if target.multiplies_and_adds(dtype) else varying, factor
            )
    for chain, total in enumerate(sums):
        (numbers + chain * lanes).store(total.value)
    image, (entry,) = link([compile_object(code.text(), target)])
    pages = memory.executable(image)
    function = _ENTRY(pages.address + entry)
    zeros = np.zeros((threads, chains * lanes), np.float32)
    cores, seconds = sorted(os.sched_getaffinity(0)), []

    def spin(number: int) -> None:
        # In so short a run, the system may leave new threads on one core.
        os.sched_setaffinity(0, [cores[number % len(cores)]])
        function(zeros[number].ctypes.data, 0, 0, 0)

    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(spin, range(threads)))
            seconds.append(time.perf_counter() - start)
    return 2 * lanes * target.depth_step(dtype) * chains * _TURNS * threads / min(seconds)
