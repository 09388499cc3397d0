import itertools

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.ir.graphs import ancestors
from shohin.ir.indexing import Gather
from shohin.ops.resize import Resampling, resize
from tests.support import assert_close, check_gradients, meaning

RULES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
FILTERS = [
    *({"mode": "nearest", "rounding": each} for each in ("round_prefer_floor", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "linear", "antialias": True},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coefficient": -0.5, "exclude_outside": True},
    {"mode": "cubic", "antialias": True},
]


def reference(x, method, scales, regions):
    node = helper.make_node(
        "Resize",
        ["x", "roi", "scales"],
        ["y"],
        mode=method.mode,
        coordinate_transformation_mode=method.coordinates,
        nearest_mode=method.rounding,
        cubic_coeff_a=method.cubic_coefficient,
        exclude_outside=int(method.exclude_outside),
        antialias=int(method.antialias),
        extrapolation_value=method.extrapolation,
    )
    feeds = {"x": x, "roi": np.array(regions).T.ravel(), "scales": np.float32(scales)}
    return ReferenceEvaluator(node).run(None, feeds)[0]


@pytest.mark.parametrize(("rule", "options"), list(itertools.product(RULES, FILTERS)))
def test_matches_the_onnx_reference(rule, options):
    x = np.random.default_rng(0).normal(size=(7, 11)).astype(np.float32)
    method = Resampling(coordinates=rule, extrapolation=9.0, **options)
    regions = [(0.13, 0.92), (0.21, 1.3)]
    for scales in ([1.75, 0.40625], [0.25, 2.0]):
        expected = reference(x, method, scales, regions)
        (found,) = meaning(
            lambda x: [resize(x, [0, 1], expected.shape, method, scales, regions)],  # noqa: B023
            x,
        )
        assert_close(found, expected)


@pytest.mark.parametrize(
    ("rounding", "middle"), [("round_prefer_ceil", 7), ("round_prefer_floor", 6)]
)
def test_a_tie_falls_as_in_exact_arithmetic(rounding, middle):
    method = Resampling(rounding=rounding)
    for scales in (None, [np.float32(3 / 14)]):
        assert list(resize(ops.constant(np.arange(14)), [0], [3], method, scales).array) == [
            2,
            middle,
            11,
        ]


def test_a_whole_factor_needs_no_table():
    y = resize(ops.argument((1, 4, 5, 3), np.int8), [1, 2], [8, 15], Resampling())
    assert y.shape == (1, 8, 15, 3)
    assert not any(isinstance(node.operation, Gather) for node in ancestors([y]))


def test_integers_are_rounded_and_saturated():
    x = ops.constant([0, 0, 255, 255], np.uint8)
    found = resize(x, [0], [8], Resampling("cubic")).array
    exact = resize(ops.cast(x, np.float32), [0], [8], Resampling("cubic")).array
    assert exact.min() < 0
    assert_close(found, np.clip(np.rint(exact), 0, 255).astype(np.uint8))


@pytest.mark.parametrize("options", FILTERS)
def test_gradients(options):
    x = np.random.default_rng(0).normal(size=(2, 9, 4))
    check_gradients(lambda x: [resize(x, [1, 2], [3, 8], Resampling(**options))], x)


def test_bad_requests_are_refused():
    x = ops.argument((4, 4), np.float32)
    with pytest.raises(UnsupportedError, match="corner"):
        resize(x, [0], [8], Resampling(coordinates="corner"))
    with pytest.raises(ModelError, match="cannot exist"):
        resize(x, [0], [-8], Resampling())
    with pytest.raises(ModelError, match="positive"):
        resize(x, [0], [8], Resampling(), [float("nan")])
