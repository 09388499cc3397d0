"""Measures the processor's float32 multiply-add rate, the limit for every kernel."""

from __future__ import annotations

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.linker import link
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.target import host_target
from shohin.runtime import memory

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)
_TURNS = 10_000_000  # About 20 ms, which hides the time that threads take to start.


def peak_operations(threads: int) -> float:
    """Multiplications and additions a second, on this many threads at once."""
    target = host_target()
    lanes, chains = target.lanes(np.dtype(np.float32)), target.registers * 3 // 4
    code = Function(target)
    numbers = code.table.retyped(np.float32)
    factor = numbers.load(lanes)
    sums = [code.mutable((numbers + chain * lanes).load(lanes)) for chain in range(chains)]
    for _ in code.loop(0, _TURNS):
        for total in sums:
            total.value = total.value.multiply_add(factor, factor)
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
    return 2 * lanes * chains * _TURNS * threads / min(seconds)
