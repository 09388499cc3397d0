"""Writes the trained tensors into the model's own format."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Sequence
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
from shohin.specs import Array, dtype_named
from shohin.tensorfile import ADAPTER
from shohin.training.session import Session
from shohin.training.state import State

Ranges = dict[str, tuple[float, float]]


def metadata_of(session: Session) -> dict[str, str]:
    if session.stored_metadata and session.feeding.trained_on is None:
        return session.stored_metadata
    absorbed = session.main.behaviour.scores.absorbed if session.main else None
    return session.feeding.usage(absorbed).as_metadata()


def pattern_for(session: Session, suffix: str) -> Pattern:
    state = session.state
    if state.needs_calibration:
        return Pattern()
    job = FindPattern(session.task, session.shapes, state.layouts, metadata_of(session), suffix)
    return session.compile(job)


def export(session: Session, path: Path) -> None:
    """Under a budget it follows a pattern where it can, since a reader might not fit."""
    state = session.state
    if session.options.memory and (pattern := pattern_for(session, path.suffix)).files:
        session.unload()
        _follow(pattern, state, path)
        return
    ranges = _ranges(session)
    session.unload()
    try:  # The tensors go by way of a file, as the compiler may be another process.
        with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".part") as file:
            file.writelines(state.pieces(state.trained_names))
            file.flush()
            what = session.task, session.shapes, state.layouts, metadata_of(session)
            session.compile(Export(*what, str(path.absolute()), file.name, ranges))
    except OSError as error:
        raise InputError(f"cannot export by way of {cache_folder()}: {error.strerror}") from None


def export_adapter(session: Session, path: Path) -> None:
    state = session.state
    record = {
        "model": session.model.digest(),
        "task": session.task.as_record(),
        "shapes": session.shapes,
        "orders": state.layouts,
        "metadata": metadata_of(session),
        "ranges": _ranges(session),
    }
    with exporting_to(path) as open_file:
        tensorfile.write(open_file(""), _ByFileName(state), list(state.tensors), record, ADAPTER)


class _ByFileName:
    def __init__(self, state: State) -> None:
        self._state = state

    def tensor(self, name: str) -> AbstractContextManager[Array]:
        return self._state.tensor(WEIGHTS + name)


def _ranges(session: Session) -> Ranges:
    if not session.state.needs_calibration:
        return {}
    if (batches := session.feeding.calibration_batches()) is None:
        raise InputError("a quantised model is calibrated on its training data: train first")
    return calibrate(session, batches)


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


def calibrate(session: Session, batches: Iterable[Sequence[Array]]) -> Ranges:
    """The lowest and highest value of each tensor that a quantised export must scale."""
    main = session.main
    assert main is not None
    shapes = tuple(
        (spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1, *shape[1:])
        for spec, shape in zip(session.description.inputs, main.shapes, strict=True)
    )
    bundle = session.compile(main.job.like(main.bundle, "calibrate", shapes=shapes))
    executable = session.executable(bundle, "calibrate")
    ranges: Ranges = {}
    for batch in batches:
        for first in range(0, len(batch[0]), shapes[0][0]):
            for port, array in zip(executable.inputs, batch, strict=True):
                port[...] = np.resize(array[first : first + len(port)], port.shape)
            session.run(executable)
            for name, (low, high) in executable.ports("output").items():
                seen = ranges.get(name, (math.inf, -math.inf))
                ranges[name] = min(seen[0], float(low)), max(seen[1], float(high))
    return ranges
