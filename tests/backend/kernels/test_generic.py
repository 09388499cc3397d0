"""The indexing and ordering kernels against their NumPy meaning, with fences around each buffer."""

import ml_dtypes
import numpy as np
import pytest

from shohin.backend.kernels.generic import generic_kernel
from shohin.backend.kernels.kernel import Machine, round_up
from shohin.ir.core import TensorType
from shohin.ir.indexing import CheckIndex, Compact, Gather, Scatter, Suppress
from shohin.ir.reduction import Argsort, Cumulative
from shohin.runtime.abi import ALIGNMENT
from tests.native import TESTED_TARGETS, edge_values, load_function

FENCE, FILL = 256, 0x5A
COMPUTE_TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
# (shape, axis, indices): each loop is shared among tasks somewhere, with and without tails.
SLICINGS = [
    ((1,), 0, 1),
    ((256,), 0, 20_003),
    ((7, 5, 3), 1, 9),
    ((1000, 9), 1, 13),
    ((50, 77), 0, 1001),
    ((3, 40_003), 0, 2),
    ((2, 4, 128), 1, 3),
]


@pytest.fixture(params=TESTED_TARGETS)
def machine(request):
    return Machine(TESTED_TARGETS[request.param], threads=3)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def run(machine, operation, *inputs):
    """The outputs, or None if the kernel failed the call. Tasks run last first."""
    types = [TensorType(each.shape, each.dtype) for each in inputs]
    kernel, results = generic_kernel(machine, operation, types), operation.infer(*types)
    results = results if isinstance(results, list) else [results]
    sizes = [each.bytes for each in results]
    sizes.append(round_up(kernel.scratch_bytes, ALIGNMENT) * machine.threads)
    fenced = [np.full(size + 2 * FENCE, FILL, np.uint8) for size in sizes]
    *buffers, scratch = (each[FENCE:-FENCE] for each in fenced)
    outputs = [
        buffer.view(each.dtype).reshape(each.shape)
        for buffer, each in zip(buffers, results, strict=True)
    ]
    if isinstance(operation, Scatter):
        outputs[0][...], *inputs = inputs
    call = load_function(kernel.source(), machine.target)
    for task in reversed(range(kernel.tasks)):
        if call([*inputs, *outputs, scratch], task, task % machine.threads):
            return None
    assert all((each[:FENCE] == FILL).all() and (each[-FENCE:] == FILL).all() for each in fenced)
    return outputs


def check(machine, operation, *inputs):
    with np.errstate(all="ignore"):
        expected = operation.evaluate(*inputs)
    expected = expected if isinstance(expected, list) else [expected]
    for found, wanted in zip(run(machine, operation, *inputs), expected, strict=True):
        np.testing.assert_array_equal(found, wanted, strict=True)


def numbers(random, shape, dtype):
    if np.dtype(dtype).kind == "f":
        return random.normal(size=shape).astype(dtype)
    return random.integers(-5, 6, shape).astype(dtype)


def stray_indices(random, extent, count):
    indices = random.integers(-2, extent + 2, count)
    indices[-1], indices[0] = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    return indices


@pytest.mark.parametrize("count", [1, 7, 64])
def test_check_index_counts_from_the_end_and_refuses_strays(machine, random, count):
    indices = random.integers(-10, 10, count)
    check(machine, CheckIndex(10), indices)
    for stray in (10, -11, np.iinfo(np.int64).min, np.iinfo(np.int64).max, 2**32):
        indices[-1] = stray
        assert run(machine, CheckIndex(10), indices) is None
    assert run(machine, CheckIndex(0), np.zeros(count, np.int64)) is None


@pytest.mark.parametrize(("shape", "axis", "count"), SLICINGS)
@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.bfloat16, np.float32, np.int64])
def test_gather(machine, random, shape, axis, count, dtype):
    indices = stray_indices(random, shape[axis], count)
    check(machine, Gather(axis), numbers(random, shape, dtype), indices)


@pytest.mark.parametrize(("shape", "axis", "count"), SLICINGS)
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        ("replace", ml_dtypes.int4),
        ("replace", "f4"),
        ("add", "f4"),
        ("subtract", "u2"),
        ("multiply", "i1"),
        ("maximum", "f8"),
        ("minimum", "?"),
        ("xor", "?"),
    ],
)
def test_scatter(machine, random, shape, axis, count, function, dtype):
    updates = numbers(random, (*shape[:axis], count, *shape[axis + 1 :]), dtype)
    indices = stray_indices(random, shape[axis], count)
    check(machine, Scatter(axis, function), numbers(random, shape, dtype), indices, updates)


@pytest.mark.parametrize("size", [1, 2, 1001])
@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_compact(machine, random, size, density):
    check(machine, Compact(), random.random(size) < density)


@pytest.mark.parametrize(("shape", "axis"), [case[:2] for case in SLICINGS] + [((999, 31), 1)])
@pytest.mark.parametrize(("function", "dtype"), [("add", "f4"), ("multiply", "f8"), ("add", "i1")])
def test_cumulative(machine, random, shape, axis, function, dtype):
    check(machine, Cumulative(function, axis), numbers(random, shape, dtype))


@pytest.mark.parametrize("shape", [(1,), (3, 32), (2, 25, 333)])
@pytest.mark.parametrize("dtype", ["?", *COMPUTE_TYPES])
def test_argsort_is_stable_at_the_edges_of_each_type(machine, random, shape, dtype):
    edges = random.choice(edge_values(dtype), shape)
    x = np.where(random.random(shape) < 0.5, edges, numbers(random, shape, dtype))
    for descending in (False, True):
        check(machine, Argsort(descending), x)


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (1, 8), (7, 300)])
@pytest.mark.parametrize(("overlap", "limit"), [(0.3, 1000), (0, 5), (1, 1000), (-1, 9), (0.5, 0)])
def test_suppress(machine, random, rows, size, overlap, limit):
    corners = random.integers(0, 20, (rows, size, 2))
    boxes = np.concatenate([corners, corners + random.integers(0, 8, corners.shape)], -1)
    boxes = np.where(random.random(boxes.shape) < 0.01, np.nan, boxes).astype(np.float32)
    candidates = random.random((rows, size)) < 0.9
    check(machine, Suppress(), boxes, candidates, np.array(overlap, np.float32), np.array(limit))


def test_large_work_is_shared(machine):
    types = [TensorType((3, 40_003), np.dtype("f4")), TensorType((2,), np.dtype("i8"))]
    assert generic_kernel(machine, Gather(0), types).tasks > 1
