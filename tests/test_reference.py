"""The reference lists everything that is public."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import shohin
from shohin.cli import main

PAGE = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
WORDS = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", PAGE))))
CLASSES = [shohin.Model, shohin.Trainer, shohin.LanguageModel]
RECORDS = [shohin.TensorSpec, shohin.Evaluation, shohin.History, shohin.Epoch, shohin.Plan]


@pytest.mark.parametrize(
    "names",
    [
        shohin.__all__,
        list(main.commands),
        ["ort", "litert", "onnx_backend", "flower", "read_weights"],
        [name for each in CLASSES for name in vars(each) if not name.startswith("_")],
        [field.name for each in RECORDS for field in dataclasses.fields(each)],
        [name for each in (shohin.load, *CLASSES) for name in inspect.signature(each).parameters],
        [each.opts[-1] for each in main.commands["fit"].params if each.opts[-1] != "--output"],
    ],
    ids=["names", "commands", "modules", "members", "fields", "arguments", "flags"],
)
def test_it_has(names):
    assert set(names) - WORDS == set()
