"""Hands the trained tensors to the compiler, which writes them into the model's own format."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shohin.compiler.requests import Export
from shohin.errors import InputError
from shohin.runtime.cache import cache_folder
from shohin.specs import Array
from shohin.training.programs import Programs, Shaped

Ranges = dict[str, tuple[float, float]]


def calibrate(programs: Programs, shaped: Shaped, batches: Iterable[Sequence[Array]]) -> Ranges:
    """The lowest and highest value of each tensor that a quantised export must scale."""
    shapes = tuple(
        (spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1, *shape[1:])
        for spec, shape in zip(programs.compiler.description.inputs, shaped.shapes, strict=True)
    )
    single = replace(shaped.request, examined=replace(shaped.request.examined, shapes=shapes))
    executable, facts = programs.get(replace(shaped, request=single, loaded={}), "calibrate")
    ranges: Ranges = {}
    for batch in batches:
        for first in range(0, len(batch[0]), shapes[0][0]):
            for port, array in zip(executable.inputs, batch, strict=True):
                port[...] = np.resize(array[first : first + len(port)], port.shape)
            executable.run()
            for name, (low, high) in zip(facts["names"], executable.outputs, strict=True):
                seen = ranges.get(name, (math.inf, -math.inf))
                ranges[name] = min(seen[0], float(low)), max(seen[1], float(high))
    return ranges


def export(programs: Programs, path: Path, metadata: Mapping[str, str], ranges: Ranges) -> None:
    """The tensors go by way of a file, as the compiler may be another process."""
    programs.workspace.arena.release()
    try:
        with tempfile.NamedTemporaryFile(dir=cache_folder(), suffix=".part") as state:
            for name in programs.store.trained_names:
                state.write(np.asarray(programs.store.pages(name)).data)
            state.flush()
            programs.compiler.ask(
                Export(programs.prepared, str(path.absolute()), state.name, dict(metadata), ranges)
            )
    except OSError as error:
        raise InputError(f"cannot export by way of {cache_folder()}: {error.strerror}") from None
