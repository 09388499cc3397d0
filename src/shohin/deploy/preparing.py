"""Asks the compiler for all that a device will, so that its cache has every answer."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shohin.compiler.client import described
from shohin.compiler.identity import ModelHandle
from shohin.deploy.inference import by_input, fixed_shape
from shohin.deploy.training import run_shape
from shohin.errors import MemoryBudgetError, ShohinError
from shohin.model import compile_ahead, open_model
from shohin.sizes import MEBIBYTE
from shohin.specs import Loading, Shape
from shohin.training.exporting import pattern_for
from shohin.training.features import prefix_bundle
from shohin.training.session import Session

# The device's process may be larger than this one, and then needs a way that takes less.
_LARGER_PROCESSES = (0, 8 * MEBIBYTE, 32 * MEBIBYTE)


def prepare_running(path: Path, loading: Loading, threads: int, given: Mapping[str, Shape]) -> None:
    handle = ModelHandle(path, loading)
    specs = described(handle).inputs
    given = by_input(given, specs)
    shapes = [fixed_shape(spec, given.get(spec.name)) for spec in specs]
    compile_ahead(open_model(handle, threads), shapes)


def _with_rows(shapes: Sequence[Shape], rows: int) -> tuple[Shape, ...]:
    return tuple(shape and (rows, *shape[1:]) for shape in shapes)


def prepare_training(session: Session, data: Any, validation: Any, suffix: str) -> dict[str, Shape]:
    """Gives the shapes of one sample, by input."""
    feeding, size = session.feeding, session.options.batch_size
    shapes, loading = feeding.stated_batch(pictures=False) if data is None else ([], 0)
    batches = []
    if data is not None:
        training, held = feeding.training_data(data, validation, None)
        shapes, loading = feeding.batch_of(training, held)
        feeding.note_training(training, held)
        for part in filter(None, (training, held)):
            batches.append((feeding.batch_of(part)[0], len(part) % size or size))
    pairs = list(zip(session.description.inputs, shapes, strict=True))
    sample = {spec.name: run_shape(spec, session.options, shape) for spec, shape in pairs}

    def prepare(more: int) -> None:
        for full, last in [*reversed(batches), (shapes, size)]:
            main = session.ready(full, loading + more)
            for shaped in (main, session.for_batch(_with_rows(full, last), last)):
                session.bundle_with("evaluate", shaped)
        prefix_bundle(session, main)
        with contextlib.suppress(ShohinError):  # Some models train, and run only with more help.
            session.run_bundle(tuple(sample.values()))

    for more in _LARGER_PROCESSES if session.options.memory else (0,):
        try:
            prepare(more)
        except MemoryBudgetError as error:
            if not more or session.options.memory is None:
                raise
            session.restart()
            prepare(max(more - error.minimum + session.options.memory, 0))
            break
    if session.options.memory:
        pattern_for(session, suffix)
    return sample
