"""Runs one generated function on NumPy arrays, without the planner or the runtime."""

import ctypes
import mmap
import platform
from dataclasses import replace

import numpy as np
import pytest

from shohin.backend.codegen.function import Function
from shohin.backend.codegen.linker import link
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.target import TARGETS, host_target
from tests.emulation import emulated_call

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)


def _tested_targets():
    host = host_target()
    found = {name: each for name, each in TARGETS.items() if each.features <= host.features}
    # Without AVX-512, its tile shapes still run: LLVM cuts the vectors into ones that exist.
    found.setdefault("avx512", replace(host, vector_bytes=64, registers=32))
    found.setdefault("neon", TARGETS["neon"])  # Under qemu.
    return found


TESTED_TARGETS = _tested_targets()
NATIVE_TARGETS = {
    name: each for name, each in TESTED_TARGETS.items() if each.architecture == platform.machine()
}
every_target = pytest.mark.parametrize("target", TESTED_TARGETS.values(), ids=TESTED_TARGETS)


def load_function(text, target):
    """Compile to a callable that takes a list of arrays, and then the task and the thread."""
    image, (entry,) = link([compile_object(text, target)])
    if target.architecture != platform.machine():
        return lambda arrays, task=0, thread=0: emulated_call(
            target.architecture, image, entry, arrays, task, thread
        )
    memory = mmap.mmap(-1, len(image), prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    memory.write(image)

    def call(arrays, task=0, thread=0):
        table = np.array([array.ctypes.data for array in arrays], np.uint64)
        function = _ENTRY(ctypes.addressof(ctypes.c_char.from_buffer(memory)) + entry)
        return function(table.ctypes.data, task, thread, 0)

    return call


def map_source(function, dtypes, size, target, lanes):
    """A loop that applies a function of vectors to arrays, and the type of its result."""
    code = Function(target)
    inputs = [(code.table + number).load_pointer(dtype) for number, dtype in enumerate(dtypes)]
    output = (code.table + len(dtypes)).load_pointer(np.uint8)
    for start, width in code.strips(size, lanes):
        result = function(*((pointer + start).load(width) for pointer in inputs))
        (output.retyped(result.dtype) + start).store(result)
    return code.text(), result.dtype


def run_map(function, arrays, target, lanes=None):
    arrays = [np.ascontiguousarray(array) for array in arrays]
    dtypes, size = [array.dtype for array in arrays], arrays[0].size
    text, dtype = map_source(function, dtypes, size, target, lanes or target.lanes(dtypes[0]))
    output = np.empty(size, dtype)
    assert load_function(text, target)([*arrays, output]) == 0
    return output


def edge_values(dtype):
    """The values of a compute type at which code goes wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    boundaries = [2**bits + step for bits in (7, 8, 15, 16, 23, 24, 31, 32, 52, 53, 63, 64)
                  for step in (-1, 0, 1)]  # fmt: skip
    numbers = [0, 1, 2, 3, 5, 7, 8, 9, 15, 16, 31, 32, 33, 63, 64, 65, 100, *boundaries]
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        signed = {sign * number for number in numbers for sign in (1, -1)}
        return np.array(sorted(each for each in signed if limits.min <= each <= limits.max), dtype)
    limits = np.finfo(dtype)
    numbers += [0.1, 0.5, 1.5, 2.5, 1e-10, 2**23 - 0.5, 2**31 - 0.5, 2**52 - 0.5, np.inf, np.nan]
    numbers += [limits.max, limits.smallest_normal, limits.smallest_subnormal]
    numbers += [np.nextafter(dtype.type(each), 0) for each in (0.5, 1, 2**31, 2**32, 2**63, 2**64)]
    positive = np.unique(np.array([float(each) for each in numbers], dtype))
    return np.concatenate([positive, -positive])
