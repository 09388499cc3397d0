"""Casts as bit arithmetic, against ml_dtypes on every narrow bit pattern and rounding boundary."""

import ml_dtypes
import numpy as np
import pytest

from shohin import ops
from shohin.ir.dtypes import is_narrow
from shohin.ir.elementwise import Bitcast, Cast
from shohin.ir.graphs import ancestors
from shohin.transforms.narrow import expand_narrow_cast
from tests.native import edge_values
from tests.support import meaning


def named(*prefixes):
    names = [name for name in dir(ml_dtypes) if name.startswith(prefixes)]
    return [np.dtype(getattr(ml_dtypes, name)) for name in names]


FLOATS = [np.dtype(np.float16), *named("float", "bfloat")]
NARROW = FLOATS + named("int", "uint")
WIDE = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f4", "f8")]


def every_pattern(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def check(x, dtype):
    (found,) = meaning(lambda value: [expand_narrow_cast(value, dtype)], x)
    with np.errstate(all="ignore"):
        expected = Cast(dtype).evaluate(x)
        assert found.dtype == expected.dtype
        if np.float16 in (x.dtype, dtype):  # NaN payloads depend on the processor.
            np.testing.assert_array_equal(found != found, expected != expected)
            x, found, expected = (each[expected == expected] for each in (x, found, expected))
    found, expected = (each.view(f"u{dtype.itemsize}") for each in (found, expected))
    wrong = found != expected
    assert not wrong.any(), (dtype, x[wrong][:5], found[wrong][:5], expected[wrong][:5])


@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_bit_pattern_casts_to_every_type(source):
    for dtype in WIDE + NARROW:
        check(every_pattern(source), dtype)


@pytest.mark.parametrize("source", ["f4", "f8"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_floats_round_rightly_around_every_tie(dtype, source):
    with np.errstate(all="ignore"):
        exact = np.unique(every_pattern(dtype).astype(np.float64))
        exact = np.sort(np.concatenate([exact, exact * 2, exact / 2]))
        points = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2]).astype(source)
        neighbours = [np.nextafter(points, each) for each in (-np.inf, np.inf)]
    anything = np.frombuffer(np.random.default_rng(0).bytes(800_000), source)
    check(np.concatenate([points, *neighbours, anything]), dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_the_edges_of_every_wide_type(dtype):
    for source in WIDE:
        check(edge_values(source), dtype)


@pytest.mark.parametrize("narrow", NARROW, ids=str)
def test_only_bitcasts_touch_narrow_types(narrow):
    wide = np.dtype(np.float32)
    result = expand_narrow_cast(expand_narrow_cast(ops.argument([3], wide), narrow), wide)
    for node in ancestors([result]):
        if any(is_narrow(value.dtype) for value in (*node.inputs, *node.outputs)):
            assert isinstance(node.operation, Bitcast)
