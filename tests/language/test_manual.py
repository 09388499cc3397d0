"""Runs the examples of the manual's page, on a small model."""

import json
import shutil
from pathlib import Path

from tests.test_docs import run_examples


def test_examples_run(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("shohin.runtime.memory.resident", lambda: 40 << 20)  # As in a new process.
    shutil.copy(tiny, "model.gguf")
    chat = [{"role": "user", "content": "the cat?"}, {"role": "assistant", "content": "sat"}]
    Path("chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 4)
    run_examples("docs/language.md")
    assert all(Path(name).exists() for name in ("tuned.gguf", "adapter.gguf", "run"))
