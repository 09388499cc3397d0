"""The standard's own node tests, as generated code. Each passes, is refused, or is listed here."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from shohin import onnx_backend
from shohin.errors import UnsupportedError

FEWEST_PASSES = 2155  # Of the 2,228 in onnx 1.24.

# docs/onnx.md gives the reasons in full.
DIFFERENCES = {
    r"bernoulli.*|training_dropout(_default)?(_mask)?": "expects NumPy's own random numbers",
    r"attention_4d_causal_fp16(_expanded)?": "two elements are just outside the tolerance",
    r"geglu(_approximate_none|_float16)?(_expanded)?": "needs erf near -1 to its last bit",
    r"dft_inverse(_opset19)?": "expects the rounding errors of NumPy's FFT in place of zeros",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "counts cells beyond the padding, as ONNX Runtime does not"
    ),
}


def array(given):
    if isinstance(given, list):
        return list(map(array, given))
    return onnx.numpy_helper.to_array(given) if isinstance(given, onnx.TensorProto) else given


def compare(found, expected, case):
    if isinstance(expected, list):
        assert isinstance(found, list) and len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            compare(*pair, case)
        return
    expected = np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected)
        return
    # The standard's runner allows bfloat16 two units in the last place.
    rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
    np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def check(case):
    prepared = onnx_backend.prepare(case.model, threads=1)
    for inputs, outputs in case.data_sets:
        results = prepared.run([array(each) for each in inputs])
        for found, given in zip(results, outputs, strict=True):
            compare(found, array(given), case)


def outcome(case):
    try:
        check(case)
    except UnsupportedError:
        return "refused"
    except AssertionError:
        listed = any(re.fullmatch(f"test_({pattern})", case.name) for pattern in DIFFERENCES)
        return "differs" if listed else "wrong"
    return "passed"


@pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="counted for onnx 1.24")
def test_the_count_does_not_fall():
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    names = {"passed": [], "refused": [], "differs": [], "wrong": []}
    for case in cases:
        names[outcome(case)].append(case.name)
    print({kind: len(listed) for kind, listed in names.items()})
    assert names["wrong"] == []
    assert len(names["passed"]) >= FEWEST_PASSES
    assert len(names["differs"]) <= 30
