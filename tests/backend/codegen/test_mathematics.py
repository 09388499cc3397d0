"""The elementary functions against long double arithmetic, in units in the last place."""

import math

import numpy as np
import pytest

from shohin.backend.codegen import mathematics
from shohin.backend.codegen.linker import link
from shohin.backend.codegen.llvm import compile_object
from shohin.backend.codegen.target import TARGETS, host_target
from tests.native import edge_values, every_target, map_source, run_map

# Each function's reference, and the most units in the last place that it may be off by.
UNARY = {
    "exp": (np.exp, 2.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4),
    "erf": (np.vectorize(math.erf, otypes=[np.longdouble]), 4),
    "sin": (np.sin, 3),
    "cos": (np.cos, 3),
    "atan": (np.arctan, 2.5),
}
every_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def any_floats(random, dtype, count):
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def arguments(dtype, count=40_000):
    random = np.random.default_rng(0)
    ranges = [random.uniform(-reach, reach, count) for reach in (1, 5, 20, 120, 800, 3e6)]
    near_one = 1 + random.normal(size=count) * 10 ** random.uniform(-16, 0, count)
    quarter_turns = np.arange(count) * 41 * (np.pi / 2)
    parts = [*ranges, near_one, near_one - 1, -near_one, quarter_turns]
    if dtype == np.float64:
        parts.append(np.array([6381956970095103 * 2.0**797]))  # The nearest to a quarter turn.
    wide = np.concatenate(parts).astype(dtype)
    return np.concatenate([edge_values(dtype), any_floats(random, dtype, count), wide])


def assert_within_places(found, reference, operands, places):
    with np.errstate(all="ignore"):
        exact = reference(*(operand.astype(np.longdouble) for operand in operands))
        rounded = exact.astype(found.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(found[~finite], rounded[~finite])
        numbers = ~np.isnan(rounded)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(rounded[numbers]))
        spacing = np.spacing(np.minimum(np.abs(rounded), np.finfo(found.dtype).max * 0.75))
        errors = np.where(finite, np.abs(found - exact) / spacing, 0)
    worst = np.argmax(errors)
    assert errors[worst] <= places, ([each[worst] for each in operands], found[worst], exact[worst])


@every_target
@every_float
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_accurate_everywhere(name, dtype, target):
    reference, places = UNARY[name]
    x = arguments(dtype)
    found = run_map(getattr(mathematics, name), [x], target)
    assert_within_places(found, reference, [x], places)


def pairs(dtype, *others):
    random = np.random.default_rng(1)
    grid = np.meshgrid(edge_values(dtype), edge_values(dtype))
    return [
        np.concatenate([edges.ravel(), any_floats(random, dtype, 5000), other.astype(dtype)])
        for edges, other in zip(grid, others, strict=True)
    ]


def precise_power(base, exponent):
    """glibc's long double pow gives infinity for -inf to the power of -2 ** 63."""
    plain = np.power(base.astype(np.float64), exponent.astype(np.float64))
    return np.where(np.isinf(base), plain, np.power(base, exponent))


@every_target
@every_float
def test_power_is_accurate_up_to_overflow(dtype, target):
    random = np.random.default_rng(0)
    base = np.exp(random.normal(size=60_000) * 10 ** random.uniform(-5, 1, 60_000))
    exponent = random.uniform(-1.2, 1.1, base.size) * np.log(np.finfo(dtype).max) / np.log(base)
    base[::3], exponent[::3] = -base[::3], np.round(exponent[::3])
    operands = pairs(dtype, base, exponent)
    found = run_map(mathematics.power, operands, target)
    assert_within_places(found, precise_power, operands, 3)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -1])
def test_power_with_a_known_exponent(exponent):
    x = arguments(np.float32, 1000)
    target = host_target()
    found = run_map(lambda base: mathematics.power(base, base.like(exponent)), [x], target)
    assert_within_places(found, np.power, [x, np.full_like(x, exponent)], 3)


@every_target
@every_float
def test_remainder_is_exact(dtype, target):
    random = np.random.default_rng(0)
    scales = np.repeat([1, np.finfo(dtype).smallest_normal], 5000)
    operands = pairs(dtype, *(random.normal(size=10_000) * scales * each for each in (30, 0.1)))
    found = run_map(mathematics.remainder, operands, target)
    assert_within_places(found, np.fmod, operands, 0)


@pytest.mark.parametrize("name", ["exp", "tanh", "sigmoid", "erf", "log", "sin"])
@pytest.mark.parametrize("lanes", [1, 3, 13])
def test_the_number_of_lanes_changes_no_result(name, lanes):
    x, target = arguments(np.float32, 100), host_target()
    function = getattr(mathematics, name)
    expected = run_map(function, [x], target)
    np.testing.assert_array_equal(run_map(function, [x], target, lanes), expected)


@every_target
@every_float
@pytest.mark.parametrize(("name", "lowest"), [("tanh", -1), ("erf", -1), ("sigmoid", 0)])
def test_saturating_functions_reach_their_limits_and_never_pass_them(name, lowest, dtype, target):
    x = np.concatenate([[-np.inf, -1e4, 50, np.inf], np.linspace(-20, 20, 100_000)]).astype(dtype)
    found = run_map(getattr(mathematics, name), [x], target)
    assert found[:4].tolist() == [lowest, lowest, 1, 1]
    assert (found.min(), found.max()) == (lowest, 1)


@pytest.mark.parametrize("target", TARGETS)
@every_float
def test_no_target_needs_a_library(target, dtype):
    def everything(x):
        for name in UNARY:
            x = getattr(mathematics, name)(x)
        return mathematics.remainder(x, mathematics.power(x, x))

    text, _ = map_source(everything, [np.dtype(dtype)], 9, TARGETS[target], 4)
    image, _ = link([compile_object(text, TARGETS[target])])  # Refuses an undefined symbol.
    assert image
