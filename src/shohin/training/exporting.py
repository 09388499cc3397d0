"""Writes the trained tensors into the model's own format."""

from __future__ import annotations

import logging
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from shohin import tensorfile
from shohin.compiler.bundles import Pattern
from shohin.compiler.jobs import Export, FindPattern
from shohin.errors import InputError
from shohin.replacing import exporting_to
from shohin.runtime.abi import WEIGHTS
from shohin.runtime.cache import cache_folder
from shohin.runtime.memory import PIECE, Pages
from shohin.sizes import format_size
from shohin.specs import Array, dtype_named
from shohin.tensorfile import ADAPTER
from shohin.training.session import Session
from shohin.training.state import State


def metadata_of(session: Session) -> dict[str, str]:
    if session.stored_metadata and session.feeding.trained_on is None:
        return session.stored_metadata
    return session.feeding.usage(
        session.main.behaviour.scores if session.main else None
    ).as_metadata()


def pattern_for(session: Session, suffix: str) -> Pattern:
    state = session.state
    job = FindPattern(session.task, session.shapes, state.layouts, metadata_of(session), suffix)
    return session.compile(job)


def export(session: Session, path: Path) -> None:
    """Under a budget it follows a pattern where it can, since a reader might not fit."""
    # A GGUF file has none, as what was learnt decides its types, and its reader is small.
    if (
        session.options.memory
        and not _is_gguf(session)
        and (pattern := pattern_for(session, path.suffix)).files
    ):
        session.unload()
        _follow(pattern, session.state, path)
    else:
        _in_compiler(session, path, only_adapter=False)
    if _is_gguf(session) and (size := path.stat().st_size) > 1.1 * len(session.model.contents):
        logging.getLogger("shohin").warning(
            "%s takes %s, where the model took %s: what changed is stored finely enough to keep "
            "the change. An adapter is far smaller",
            *(path, format_size(size), format_size(len(session.model.contents))),
        )


def _is_gguf(session: Session) -> bool:
    return session.description.format.startswith("GGUF")


def _in_compiler(session: Session, path: Path, only_adapter: bool) -> None:
    state = session.state
    session.unload()
    try:  # The tensors go by way of a file, as the compiler may be another process.
        with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".part") as file:
            file.writelines(state.pieces(state.trained_names))
            file.flush()
            what = session.task, session.shapes, state.layouts, metadata_of(session)
            session.compile(Export(*what, str(path.absolute()), file.name, only_adapter))
    except OSError as error:
        raise InputError(f"cannot export by way of {cache_folder()}: {error.strerror}") from None


def export_adapter(session: Session, path: Path) -> None:
    """A GGUF model's LoRA takes llama.cpp's or PEFT's form, unless the name is a .safetensors."""
    state, suffix = session.state, path.suffix.lower()
    is_lora = all(name.endswith((".lora_a", ".lora_b")) for name in state.tensors)
    if _is_gguf(session) and (suffix == ".gguf" or (is_lora and suffix != ".safetensors")):
        _in_compiler(session, path, only_adapter=True)
        return
    record = {
        "model": session.model.digest(),
        "task": session.task.as_record(),
        "shapes": session.shapes,
        "orders": state.layouts,
        "metadata": metadata_of(session),
    }
    with exporting_to(path) as open_file:
        tensorfile.write(open_file(""), _ByFileName(state), list(state.tensors), record, ADAPTER)


class _ByFileName:
    def __init__(self, state: State) -> None:
        self._state = state

    def tensor(self, name: str) -> AbstractContextManager[Array]:
        return self._state.tensor(WEIGHTS + name)


def _follow(pattern: Pattern, state: State, path: Path) -> None:
    with exporting_to(path) as open_file:
        for suffix, pieces in pattern.files.items():
            file = open_file(suffix)
            for piece in pieces:
                if not isinstance(piece, tuple):
                    file.writelines(piece.pieces() if isinstance(piece, Pages) else [piece])
                    continue
                with state.weight(piece[0]) as array:
                    rows = np.atleast_1d(array)
                    count = max(PIECE * len(rows) // rows.nbytes, 1)
                    for start in range(0, len(rows), count):
                        part = rows[start : start + count].astype(dtype_named(piece[1]), "C")
                        file.write(part.tobytes())
