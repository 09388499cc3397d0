"""Every scalar function and cast against its NumPy meaning, at the edges of every type."""

import inspect

import numpy as np
import pytest

from shohin.backend.codegen import scalar
from shohin.backend.codegen.linker import link
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.target import TARGETS, host_target
from shohin.ir.elementwise import FUNCTIONS, Cast, Map
from tests.native import edge_values, every_target, map_source, run_map

DTYPES = [np.dtype(code) for code in "? i1 u1 i2 u2 i4 u4 i8 u8 f4 f8".split()]  # noqa: SIM905
APPROXIMATE = {"exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "atan"}
# NumPy itself leaves the sign of zero open for these.
EITHER_ZERO = {"maximum", "minimum", "relu", "clip"}


def operand_count(name):
    return len([
        each
        for each in inspect.signature(scalar.FUNCTIONS[name]).parameters.values()
        if each.default is each.empty
    ])  # fmt: skip


def operands_of(name, dtype):
    count = operand_count(name)
    edges = edge_values(dtype)
    return [each.ravel() for each in np.meshgrid(*[edges] * count)]


def dtypes_of(name):
    return [dtype for dtype in DTYPES if dtype.kind in FUNCTIONS[name].kinds]


def test_every_function_of_the_graph_has_code():
    assert scalar.FUNCTIONS.keys() == FUNCTIONS.keys()


@every_target
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_at_the_edges(name, target):
    for dtype in dtypes_of(name):
        operands = operands_of(name, dtype)
        found = run_map(scalar.FUNCTIONS[name], operands, target, lanes=7)
        with np.errstate(all="ignore"):
            expected = Map(name).evaluate(*operands)
        assert found.dtype == expected.dtype
        if dtype.kind == "f" and name in APPROXIMATE | {"power"}:
            limits = np.finfo(dtype)
            np.testing.assert_allclose(found, expected, 50 * limits.eps, limits.smallest_normal)
        else:
            np.testing.assert_array_equal(found, expected, str(dtype))
        if found.dtype.kind == "f" and name not in EITHER_ZERO:
            zero = expected == 0
            np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(expected[zero]))


@every_target
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_at_the_edges(source, target):
    x = np.tile(edge_values(source), 5)
    for dtype in DTYPES:
        found = run_map(lambda x, dtype=dtype: scalar.cast(x, dtype), [x], target, 8)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(found, Cast(dtype).evaluate(x), str(dtype), strict=True)


@pytest.mark.parametrize("name", ["maximum", "minimum"])
@pytest.mark.parametrize("bound", [0.5, np.nan, np.inf])
def test_extremes_with_a_known_operand_keep_nan(name, bound):
    x, function = edge_values(np.float32), scalar.FUNCTIONS[name]
    for order in (lambda x: function(x, x.like(bound)), lambda x: function(x.like(bound), x)):
        found = run_map(order, [x], host_target())
        np.testing.assert_array_equal(found, FUNCTIONS[name].meaning(x, np.float32(bound)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_function_and_cast_links_for_every_target(dtype, target):
    def everything(x):
        for name in sorted(FUNCTIONS.keys() - APPROXIMATE):
            if dtype in dtypes_of(name):
                kept = x.code.local(dtype, x.lanes)
                result = scalar.FUNCTIONS[name](*[x] * operand_count(name))
                kept.store(scalar.cast(result, dtype))
                x = kept.load(x.lanes)
        for other in DTYPES[1:]:
            x = scalar.cast(scalar.cast(x, other), dtype)
        return x

    text, _ = map_source(everything, [dtype], 5, TARGETS[target], 4)
    image, _ = link([compile_object(text, TARGETS[target])])  # Refuses an undefined symbol.
    assert image
