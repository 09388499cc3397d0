"""Compressed matrices of random bytes, and running their kernels for any processor."""

import numpy as np

from shohin.backend.kernels.kernel import Machine
from shohin.compiler.pipeline import plan_graph
from shohin.ir.block_formats import GGUF_TYPES, gguf_matrix
from tests.native import load_function

# Where each type's float16 scales lie, which random bytes would make huge or NaN.
_SCALES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}
_SCALES |= dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2))


def random_matrix(kind, rows, depth, seed=0):
    random, block = np.random.default_rng(seed), GGUF_TYPES[kind]
    encoding = block.encoding
    if not encoding.is_quantized:
        values = random.standard_normal((rows, depth), np.float32)
        halves = values.view(np.uint16)[:, 1::2].copy()
        contents = {"F32": values, "F16": values.astype(np.float16), "BF16": halves}[kind]
        return gguf_matrix("weight", kind, contents, (rows, depth))
    contents = random.integers(0, 256, (rows * depth // encoding.span, block.bytes), np.uint8)
    size = 2.0**-encoding.bits / (16 if encoding.has_multipliers or encoding.levels else 1)
    for start in _SCALES.get(kind, (0,)):
        scales = random.uniform(-size, size, (len(contents), 1)).astype(np.float16)
        contents[:, start : start + 2] = scales.view(np.uint8)
    return gguf_matrix("weight", kind, contents, (rows, depth))


def run_by_step(graph, arrays, target):
    """A straight graph's outputs, with each kernel called alone, and so under qemu if need be."""
    schedule = plan_graph(graph, Machine(target, 1)).schedule
    memory = {b: np.ravel(a).view(np.uint8) for b, a in zip(schedule.inputs, arrays, strict=True)}
    for step in schedule.steps:
        pointers = []
        for access in step.accesses:
            buffer, view = access.buffer, access.view
            if buffer not in memory:
                memory[buffer] = np.full(buffer.bytes, 0xFF, np.uint8)
                if buffer.contents is not None:
                    memory[buffer][:] = np.ravel(buffer.contents).view(np.uint8)
            pointers.append(memory[buffer][view.offset * view.dtype.itemsize :])
        function = load_function(step.kernel.source(), target)
        assert not any(function(pointers, task) for task in range(step.kernel.tasks))
    pairs = zip(schedule.outputs, graph.outputs, strict=True)
    return [memory[buffer].view(value.dtype).reshape(value.shape) for buffer, value in pairs]
