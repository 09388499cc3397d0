"""Slips in a command's paths, found before the work and before anything is overwritten."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from shohin.errors import InputError
from shohin.replacing import Replacement

_MODEL_FORMATS = {
    ".onnx": "ONNX",
    ".tflite": "TFLite",
    ".circle": "Circle",
    ".xml": "OpenVINO",
    ".ini": "NNTrainer",
    ".gguf": "GGUF",
}


def check_model_comes_first(model: Path, others: Iterable[Path | str | None]) -> None:
    if model.suffix.lower() not in _MODEL_FORMATS:
        for other in filter(None, others):
            if Path(other).suffix.lower() in _MODEL_FORMATS:
                raise InputError(f"the model comes first: put {other} before {model}")


def _check_writable(path: Path) -> None:
    """Find out before the work, not after it."""
    import tempfile

    folder = path.absolute().parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {folder}")
    if os.path.exists(path) and not os.path.isfile(path) and os.access(path, os.W_OK):
        return  # A pipe, a device or a folder, whose parent does not matter.
    try:
        tempfile.TemporaryFile(dir=folder).close()  # Permissions alone do not tell, least for root.
    except OSError as error:
        raise InputError(f"cannot write {path} in {folder}: {error.strerror}") from None


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Each output can be written, and is neither an input nor another output."""
    taken = {os.path.realpath(path): "reads" for path in inputs if path}
    for path in filter(None, outputs):
        _check_writable(path)
        if use := taken.get(os.path.realpath(path)):
            raise InputError(f"cannot write {path}: this command also {use} it")
        taken[os.path.realpath(path)] = "writes"


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A result takes the place of the old file only once it is whole. A pipe is just written to."""
    try:
        if path.exists() and not path.is_file():
            with path.open("wb") as file:
                yield file
        else:
            with Replacement() as replacement:
                yield replacement.open(path.resolve())
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_export(path: Path, model_format: str) -> None:
    """An export is renamed into place, which would replace a device such as /dev/null."""
    if path.exists() and not path.is_file() and not path.is_dir():
        raise InputError(f"cannot write {path}: it is not an ordinary file")
    named = _MODEL_FORMATS.get(path.suffix.lower())
    if named is not None and named not in model_format:
        logging.getLogger("shohin").warning(
            "%s will not be %s: a model is written in its own format (%s)",
            path,
            named,
            model_format,
        )
