"""Compare large models with ONNX Runtime. It downloads them, so it is not part of the test run.

python -m tests.formats.onnx.compare_hub_models
"""

import os
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from huggingface_hub import hf_hub_download

import shohin
from tests.formats.onnx.building import integers, reference

TOKENS = integers(1000, 20_000, 2, 17)
SENTENCES = [TOKENS, np.ones_like(TOKENS), np.zeros_like(TOKENS)]
PHONEMES_WITHOUT_NOISE = [integers(1, 100, 1, 25), np.array([25]), np.array([0, 1, 0], np.float32)]
MODELS = [
    ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", SENTENCES),
    ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", SENTENCES),
    (
        "rhasspy/piper-voices",
        "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
        PHONEMES_WITHOUT_NOISE,
    ),
]

if __name__ == "__main__":
    for repository, name, inputs in MODELS:
        path = Path(hf_hub_download(repository, name))
        (found,) = shohin.load(path).run(inputs).values()
        (expected,) = reference(path.read_bytes(), inputs)
        error = np.abs(found - expected).max() / np.abs(expected).max()
        cosine = np.sum(found * expected) / np.linalg.norm(found) / np.linalg.norm(expected)
        print(f"{repository} {path.name}: {error:.0e} of the largest output, cosine {cosine:.5f}")
