"""Compressed matrices of random bytes."""

import numpy as np

from shohin.ir.block_formats import GGUF_TYPES, gguf_matrix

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
