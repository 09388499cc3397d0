"""Files that are cut short, inconsistent or not supported."""

import struct

import gguf
import numpy as np
import pytest

from shohin import ModelError, ShohinError, UnsupportedError
from shohin.formats.detect import read_model
from shohin.formats.files import ModelFile
from tests.language.building import build


def parsed(contents):
    return read_model(ModelFile(memoryview(bytes(contents)), None))


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return build(tmp_path_factory.mktemp("gguf") / "model.gguf", kinds=["Q4_0"]).read_bytes()


def test_a_file_is_described(contents):
    source = parsed(contents)
    assert (source.format, source.operators) == ("GGUF, llama", {"Q4_0 matrix": 15})
    assert source.metadata["llama.block_count"] == "2"
    assert source.parameter_types["blk.1.ffn_down.weight"].shape == (64, 96)


def test_a_file_cut_anywhere_says_so(contents):
    for size in (*range(4, 9000, 97), len(contents) // 2, len(contents) - 1):
        with pytest.raises(ModelError, match="cut short"):
            parsed(contents[:size])


def test_a_damaged_header_raises_only_shohins_errors(contents):
    random, refused = np.random.default_rng(0), 0
    end = contents.index(b"output_norm.weight") + 50
    for _ in range(400):
        damaged = bytearray(contents)
        damaged[random.choice([random.integers(700), end - random.integers(1500)])] ^= 0x81
        try:
            parsed(damaged)
        except ShohinError:
            refused += 1
    assert refused > 200


def _replace(name, contents, kind=None):
    return {"edit": lambda tensors: tensors.update({name: (contents, kind)})}


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"architecture": "gemma3"}, UnsupportedError, "'gemma3'; Shohin runs llama, qwen2, qwen3"),
        (
            _replace("extra", np.zeros((1, 136), np.uint8), gguf.GGMLQuantizationType.IQ4_XS),
            UnsupportedError,
            "type IQ4_XS",
        ),
        (_replace("cls.weight", np.zeros(4, np.float32)), UnsupportedError, "such as cls.weight"),
        (_replace("blk.0.ffn_norm.weight", np.zeros(4, np.float32)), ModelError, r"for \[64\]"),
        ({"edit": lambda t: t.pop("blk.1.attn_v.weight")}, ModelError, "lacks.*blk.1.attn_v"),
        ({"metadata": {"llama.expert_count": 8}}, UnsupportedError, "mixture of experts"),
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, UnsupportedError, "longrope"),
        ({"metadata": {"llama.block_count": 1 << 30}}, ModelError, "lacks.*blk.2"),
        ({"metadata": {"llama.block_count": "2"}}, ModelError, "should be of type int"),
        ({"metadata": {"llama.attention.head_count": 0}}, ModelError, "head_count is 0"),
        ({"metadata": {"split.count": 3}}, UnsupportedError, "one of 3 parts"),
    ],
)
def test_refusals_name_their_cause(tmp_path, options, error, complaint):
    with pytest.raises(error, match=complaint):
        parsed(build(tmp_path / "model.gguf", **options).read_bytes())


@pytest.mark.parametrize(("version", "complaint"), [(1, "version 1"), (3 << 24, "big-endian")])
def test_other_versions_are_refused(contents, version, complaint):
    with pytest.raises(UnsupportedError, match=complaint):
        parsed(b"GGUF" + struct.pack("<I", version) + contents[8:])
