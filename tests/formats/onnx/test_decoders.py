"""The operators of exported language models, against ONNX Runtime."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import shohin
from tests.formats.onnx.building import assert_agrees, floats, integers, reference, run, single
from tests.formats.onnx.decoder import continued, decoder
from tests.support import assert_close


def stored(operator, inputs, *operands, **attributes):
    """A node whose operands are initializers, but for those at the positions `inputs`."""
    model, arrays = single(f"com.microsoft.{operator}", *operands, **attributes)
    kept = []
    for declared, array in zip(list(model.graph.input), arrays, strict=True):
        if int(declared.name[1:]) in inputs:
            kept.append(array)
        else:
            model.graph.input.remove(declared)
            model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
    return model, kept


def octets(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


@pytest.mark.parametrize(
    ("bits", "block", "zeros"),
    [(4, 16, None), (4, 32, "packed"), (4, 128, "floats"), (8, 64, "packed"), (2, 32, "packed")],
)
@pytest.mark.parametrize("level", [0, 4])
def test_products_on_stored_blocks(bits, block, zeros, level):
    depth, rows = 200, 37
    blocks = -(-depth // block)
    points = {"packed": octets(rows, -(-blocks * bits // 8)), "floats": floats(rows, blocks) + 8}
    weights = octets(rows, blocks, block * bits // 8), floats(rows, blocks), points.get(zeros)
    operands = floats(2, 3, depth), *weights, None, floats(rows)
    sizes = {"K": depth, "N": rows, "bits": bits, "block_size": block, "weight_prepacked": 0}
    (expected,) = reference(*stored("MatMulNBits", [0], *operands, **sizes))
    (found,) = run(*stored("MatMulNBits", [0], *operands, accuracy_level=level, **sizes))
    assert_close(found, expected, 0.02 if level else 1e-5)


def test_weights_packed_for_cuda_are_refused():
    operands = floats(1, 32), octets(2, 1, 16), floats(2, 1)
    model = stored("MatMulNBits", [0], *operands, K=32, N=2, block_size=32, weight_prepacked=1)
    with pytest.raises(shohin.UnsupportedError, match="weight_prepacked=1"):
        run(*model)


def nibbles(dtype, *shape):
    return integers(-8, 8, *shape).astype(dtype)


TABLES = [
    (nibbles(ml_dtypes.int4, 9, 40), floats(9, 3), nibbles(ml_dtypes.int4, 9, 3), {}),
    (nibbles(ml_dtypes.int4, 9, 33), floats(9, 3), None, {}),
    (nibbles(ml_dtypes.uint4, 9, 32), floats(9, 2), None, {}),
    (octets(9, 24), floats(9, 3), octets(9, 2), {"bits": 4}),
    (octets(9, 32), floats(9, 2), None, {"bits": 8}),
    (octets(9, 2, 16), floats(9, 2, 2), octets(9, 2, 1), {"quantize_axis": 2}),
    (
        nibbles(ml_dtypes.int4, 20, 9),
        floats(2, 9),
        nibbles(ml_dtypes.int4, 2, 9),
        {"gather_axis": 1, "quantize_axis": 0},
    ),
]


@pytest.mark.parametrize(("table", "scales", "zeros", "attributes"), TABLES)
def test_rows_of_a_quantised_table(table, scales, zeros, attributes):
    operands = table, np.array([[8, -2], [9, 0]]), scales, zeros
    model, inputs = stored("GatherBlockQuantized", [1], *operands, block_size=16, **attributes)
    model.graph.output[0].type.tensor_type.elem_type = 1
    assert_agrees(model, inputs)


def int32(*numbers):
    return np.array(numbers, np.int32)


def grouped(length, past, lasts, total, *more, packed=False, **attributes):
    batch = len(lasts)
    parts = [floats(batch, length, width) for width in (64, 32, 32)]
    parts = [np.concatenate(parts, 2), None, None] if packed else parts
    caches = [None if past is None else floats(batch, 2, past, 16) for _ in range(2)]
    operands = *parts, *caches, int32(*lasts), np.array(total, np.int32), *more
    name = "com.microsoft.GroupQueryAttention"
    return single(name, *operands, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


def several(*operands, **attributes):
    return single("com.microsoft.MultiHeadAttention", *operands, num_heads=2, **attributes)


def rotary(*operands, **attributes):
    return single("com.microsoft.RotaryEmbedding", *operands, **attributes)


ANGLES = floats(12, 8), floats(12, 8)
PARTS = floats(2, 3, 8), floats(2, 5, 8), floats(2, 5, 12)
CASES = {
    "prompt": grouped(5, 0, [4, 4], 5),
    "padded": grouped(5, 0, [4, 2], 5, *ANGLES, np.array([[3, 1, 4, 1, 5]] * 2), do_rotary=1),
    "no past": grouped(5, None, [4], 5, packed=True, scale=0.3),
    "unequal pasts": grouped(1, 6, [6, 3], 7, *ANGLES, do_rotary=1),
    "spare room": grouped(2, 9, [5], 6, *ANGLES, do_rotary=1, rotary_interleaved=1),
    "positions": grouped(1, 3, [3, 3], 4, *ANGLES, np.array([[7], [2]]), do_rotary=1),
    "window": grouped(6, 2, [7], 8, local_window_size=3),
    "bias": grouped(2, 4, [5], 6, None, None, None, floats(1, 4, 2, 6)),
    "cap": grouped(3, 0, [2], 3, softcap=0.7, smooth_softmax=1),
    "sinks": grouped(3, 0, [2], 3, None, None, None, None, floats(4)),
    "cross": several(*PARTS, floats(28), int32([1, 1, 0, 1, 0], [0, 1, 1, 1, 1])),
    "causal": several(floats(2, 1, 8), *PARTS[1:], unidirectional=1),
    "lengths": several(*PARTS, None, int32(5, 2), floats(1, 2, 3, 5), scale=0.2),
    "by head": several(PARTS[0], floats(2, 2, 5, 4), floats(2, 2, 5, 4), floats(24)),
    "past": several(
        *floats(3, 2, 3, 8), None, None, None, *floats(2, 2, 2, 6, 4), unidirectional=1, outputs=3
    ),
    "rotary": rotary(floats(2, 3, 32), integers(0, 12, 2, 3), *ANGLES),
    "rotary from": rotary(floats(2, 2, 3, 16), np.array([4]), *ANGLES, interleaved=1),
    "rotary part": rotary(
        floats(1, 3, 48), np.array([1]), *ANGLES, num_heads=2, rotary_embedding_dim=16
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_attention_and_rotation(case):
    assert_agrees(*CASES[case])


def test_packed_heads_are_the_same_as_separate_ones():
    parts = floats(3, 2, 4, 8)
    packed = parts.reshape(3, 2, 4, 2, 4).transpose(1, 2, 3, 0, 4)
    (expected,) = reference(*several(*parts))
    assert_close(run(*several(packed.copy()))[0], expected)
    assert_close(run(*several(parts[0], packed[:, :, :, 1:].copy()))[0], expected)


def test_attention_rotates_the_start_of_each_head():
    """ONNX Runtime has this only for CUDA, so its other operators spell it out."""
    x, weights = floats(1, 5, 8), floats(8, 3 * 80) / 3
    angles = np.arange(5)[:, None] * 10_000.0 ** (-np.arange(16) / 16)
    tables = np.float32([np.cos(angles), np.sin(angles)])
    *parts, values = (each.copy() for each in np.split(x @ weights, 3, 2))
    settings = {"num_heads": 2, "rotary_embedding_dim": 32}
    turned = [reference(*rotary(each, np.array([0]), *tables, **settings))[0] for each in parts]
    found = run(*single("com.microsoft.Attention", x, weights, do_rotary=1, **settings))
    assert_close(found[0], reference(*several(*turned, values))[0])


@pytest.mark.parametrize("last", [9, -5])
def test_a_length_outside_the_cache_is_an_error(last):
    with pytest.raises(shohin.InputError, match="out of range"):
        run(*grouped(1, 3, [last], 4))


def test_a_whole_decoder_reads_and_then_writes_without_compiling_again(monkeypatch):
    model = decoder(layers=1).SerializeToString()
    loaded = shohin.load(model, threads=2)
    ours = theirs = [floats(2, 2, 3, 16)] * 2
    for batch, length in ((2, 1), (1, 70), (1, 2), (1, 1)):
        ids = integers(0, 50, batch, length)
        ours, theirs = ([each[:batch] for each in caches] for caches in (ours, theirs))
        found, ours = continued(lambda inputs: list(loaded.run(inputs).values()), ids, ours)
        expected, theirs = continued(partial(reference, model), ids, theirs)
        for a, b in zip([found, *ours], [expected, *theirs], strict=True):
            assert_close(a, b, 1e-4)
        monkeypatch.setattr("shohin.compiler.client._build", None)
