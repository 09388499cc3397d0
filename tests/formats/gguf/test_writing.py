"""Merged files and adapters, judged by llama.cpp's own reader."""

import json
from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shohin
from shohin.formats.detect import read_model
from shohin.formats.files import map_file
from shohin.formats.writing import write_model
from shohin.specs import Loading
from tests.language.building import build, read

QUERY, DOWN = "blk.0.attn_q.weight", "blk.1.ffn_down.weight"


def opened(path, adapter=None):
    return read_model(replace(map_file(path), loading=Loading(adapter=adapter)))


def factors_for(shapes, size):
    random = np.random.default_rng(0)
    return {
        name: (
            random.standard_normal((depth, 2), np.float32),
            random.standard_normal((2, rows), np.float32) * size,
        )
        for name, (rows, depth) in shapes.items()
    }


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return build(tmp_path_factory.mktemp("gguf") / "base.gguf", kinds=["Q4_0"], tokenizer=None)


@pytest.fixture
def adapted(base):
    return opened(base).with_factors(factors_for({QUERY: (64, 64), DOWN: (64, 96)}, 0.01))


def merged(source, path):
    write_model(source, path, {})
    return read(path)[1]


def test_an_unchanged_model_is_written_as_it_was(base, tmp_path):
    write_model(opened(base), tmp_path / "copy.gguf", opened(base).metadata)
    assert (tmp_path / "copy.gguf").read_bytes() == base.read_bytes()


@pytest.mark.parametrize(("size", "kind"), [(1e-2, "Q8_0"), (3e-4, "F16"), (1e-6, "F32")])
def test_a_change_is_stored_as_finely_as_it_needs(base, tmp_path, size, kind):
    factors, path = factors_for({QUERY: (64, 64)}, size), tmp_path / "merged.gguf"
    write_model(opened(base).with_factors(factors), path, {"note": "né"})
    (_, before), (metadata, after) = read(base), read(path)
    change = (factors[QUERY][0] @ factors[QUERY][1]).T
    assert np.linalg.norm(after.pop(QUERY) - before[QUERY] - change) < np.linalg.norm(change) / 2
    assert all(np.array_equal(before[name], array) for name, array in after.items())
    kinds = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert (kinds[QUERY], kinds[DOWN], metadata["note"]) == (kind, "Q4_0", "né")


def test_an_adapter_on_a_tied_output_leaves_the_embedding(base, tmp_path):
    before = read(base)[1]["token_embd.weight"]
    ((a, b),) = (factors := factors_for({"output.weight": before.shape}, 0.1)).values()
    after = merged(opened(base).with_factors(factors), tmp_path / "merged.gguf")
    np.testing.assert_array_equal(after["token_embd.weight"], before)
    np.testing.assert_allclose(after["output.weight"], before + (a @ b).T, atol=0.01)


@pytest.mark.parametrize("name", ["adapter.gguf", "folder"])
def test_an_adapter_comes_back(base, adapted, tmp_path, name):
    adapted.write_adapter(tmp_path / name)
    found = merged(opened(base, tmp_path / name), tmp_path / "one.gguf")
    expected = merged(adapted, tmp_path / "other.gguf")
    assert all(np.array_equal(found[name], array) for name, array in expected.items())


def _edited(adapted, folder, config=(), edit=lambda tensors: None):
    adapted.write_adapter(folder)
    path, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(config)))
    edit(tensors := load_file(weights))
    save_file(tensors, weights)
    return folder


@pytest.mark.parametrize(
    ("config", "scales"),
    [
        ({"lora_alpha": 6}, (3, 3)),
        ({"use_rslora": True}, (2**0.5, 2**0.5)),
        ({"alpha_pattern": {"down_proj": 8}}, (1, 4)),
    ],
)
def test_pefts_scales_are_honoured(base, adapted, tmp_path, config, scales):
    source = opened(base, _edited(adapted, tmp_path / "folder", config))
    before, plain = read(base)[1], merged(adapted, tmp_path / "plain.gguf")
    found = merged(source, tmp_path / "scaled.gguf")
    for name, scale in zip((QUERY, DOWN), scales, strict=True):
        expected = before[name] + (plain[name] - before[name]) * scale
        np.testing.assert_allclose(found[name], expected, atol=0.01)


_A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"config": {"use_dora": True}}, "use_dora"),
        ({"config": {"peft_type": "IA3"}}, "IA3"),
        ({"config": {"lora_alpha": "8"}}, "damaged"),
        ({"edit": lambda tensors: tensors.pop(_A)}, "lacks .*lora_A"),
        ({"edit": lambda tensors: tensors.update({_A: np.ones((2, 9))})}, "another model"),
        ({"edit": lambda tensors: tensors.update(head=np.ones(2))}, "has head"),
    ],
)
def test_an_adapter_that_would_mean_something_else_is_refused(
    base, adapted, tmp_path, changes, complaint
):
    with pytest.raises(shohin.ShohinError, match=complaint):
        opened(base, _edited(adapted, tmp_path / "folder", **changes))


def test_models_and_adapters_are_not_mistaken_for_each_other(base, adapted, tmp_path):
    adapted.write_adapter(path := tmp_path / "adapter.gguf")
    with pytest.raises(shohin.ModelError, match="is an adapter"):
        opened(path)
    with pytest.raises(shohin.ModelError, match="a whole model"):
        opened(base, base)
    with pytest.raises(shohin.InputError, match="is for a llama model"):
        opened(build(tmp_path / "other.gguf", "qwen2"), path)
