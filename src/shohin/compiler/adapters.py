"""Adapters: only what training changed, for the model that it was changed from.

Loading one exports the model with its tensors, so the result is the export's in every format.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from shohin import tensorfile
from shohin.compiler.exporting import write_trained
from shohin.compiler.jobs import Task
from shohin.compiler.trainable import Trainable
from shohin.errors import CheckpointError, ModelError
from shohin.formats.detect import read_model
from shohin.formats.files import ModelFile, map_file
from shohin.formats.source import Source
from shohin.runtime.cache import cache_folder
from shohin.specs import Array


class _Contents(dict[str, Array]):
    @contextmanager
    def tensor(self, name: str) -> Iterator[Array]:
        yield self[name]


def is_adapter(path: Path) -> bool:
    """Whether it is one of Shohin's, as opposed to one that a format reads itself."""
    return path.is_file() and tensorfile.is_ours(path)


def adapted(file: ModelFile, source: Source, digest: str) -> Source:
    path = file.loading.adapter
    assert path is not None
    try:
        with path.open("rb") as stream:
            header = tensorfile.verify(stream, tensorfile.ADAPTER)
            record = header.record
            if record["model"] != digest:
                raise ModelError(f"{path} was trained from another model than {file.name}")
            layouts = {name: tuple(order) for name, order in record["orders"].items()}
            shapes = record["shapes"] and [tuple(shape) for shape in record["shapes"]]
            model = Trainable(source, Task.from_record(record["task"]), shapes, layouts)
            contents = _Contents(
                {name: np.empty(v.shape, v.dtype) for name, v in model.variables.items()}
            )
            tensorfile.read(stream, header, contents, list(contents))
            metadata = {str(key): str(text) for key, text in record["metadata"].items()}
    except OSError as error:
        raise ModelError(f"cannot read the adapter {path}: {error.strerror}") from None
    except (tensorfile.DamagedError, CheckpointError) as error:
        raise ModelError(f"cannot use the adapter {path}: {error}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"the adapter {path} is damaged: {error!r}") from None
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        whole = Path(folder, "adapted" + (file.path.suffix if file.path else ""))
        write_trained(model, contents, whole, metadata)
        mapped = memoryview(b"") if whole.is_dir() else map_file(whole).contents
        result = read_model(ModelFile(mapped, whole, replace(file.loading, adapter=None)))
    result.companions = source.companions
    return result
