"""The shared folders that each hold a model, its inputs, and the outputs that others agree on."""

import numpy as np
import pytest

import shohin
from tests.support import assert_close, shared_path

CASES = [
    *("gather_block_quantized", "group_query_attention", "multi_head_attention"),
    *("ir_embedding_bag", "ir_fourier", "ir_roi_align", "ir_yuv_input"),
    *("ml_linear_pipeline", "ml_tree_ensemble", "quantized_attention", "quantized_embed_norm"),
    "tflite_blockwise_int4",
]


def test_no_folder_is_left_out():
    folders = shared_path("reports/running").glob("*/expected.npz")
    assert {each.parent.name for each in folders} == set(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_reported_model_runs(name):
    folder = shared_path("reports/running", name)
    (path,) = (each for each in folder.glob("model.*") if each.suffix != ".bin")
    model, tolerance = shohin.load(path, threads=1), folder / "tolerance"
    turns = ["", "2", ""] if (folder / "inputs2.npz").exists() else [""]
    results = [model.run(dict(np.load(folder / f"inputs{turn}.npz"))) for turn in turns]
    for turn, found in zip(turns, results, strict=True):
        wanted = dict(np.load(folder / f"expected{turn}.npz"))
        assert wanted.keys() == found.keys()
        for key, expected in wanted.items():
            if tolerance.exists() or expected.dtype.kind != "f":
                assert_close(
                    found[key], expected, float(tolerance.read_text()) if tolerance.exists() else 0
                )
            else:
                np.testing.assert_allclose(found[key], expected, 1e-4, 1e-5, strict=True)
