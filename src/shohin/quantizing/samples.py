"""The calibration data, as the inputs of a model's calls."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shohin.data.examples import BatchBuffers, Examples
from shohin.data.inputs import Normalize, given_shapes, parse_normalize
from shohin.data.labels import OWN
from shohin.data.loading import Loader, Output
from shohin.data.order import Shuffle
from shohin.data.records import Records
from shohin.data.sound import parse_features
from shohin.data.tokens import read_tokenizer
from shohin.errors import InputError
from shohin.model import Model
from shohin.specs import Array
from shohin.training.metadata import Usage


class _Drawn(Records):
    """Some of the records, in a shuffled order, since data is often sorted by class."""

    def __init__(self, records: Records, most: int) -> None:
        self._records, self._count = records, min(most, len(records))
        self._order = Shuffle(len(records), seed=0, turn=0)
        self.name, self.columns, self.is_table = records.name, records.columns, records.is_table
        self.known_pixels = records.known_pixels

    def __len__(self) -> int:
        return self._count

    def read(self, index: int) -> tuple[list[Any], Any]:
        return self._records.read(self._order[index])

    def place(self, index: int) -> str:
        return self._records.place(self._order[index])


class Samples:
    """A call has one sample, or as many as the model's file insists on."""

    def __init__(
        self,
        model: Model,
        data: Any,
        most: int,
        normalize: Normalize | None,
        shapes: Mapping[str, Sequence[int]] | None,
        label_column: str | Sequence[str],
        tokenizer: str | os.PathLike[str] | None,
        features: str | None,
    ) -> None:
        self._specs, usage = model.inputs, Usage.from_metadata(model.metadata)
        preparation = usage.preparation.with_options(
            None if normalize is None else parse_normalize(normalize),
            None if features is None else parse_features(features),
            None if tokenizer is None else read_tokenizer(tokenizer),
        )
        columns = [label_column] if isinstance(label_column, str) else label_column
        checked = given_shapes(self._specs, shapes)
        loader = Loader(self._specs, checked, preparation, label_columns=columns)
        # As for a loss of the user's own, the data may have labels or not.
        records, _ = loader.open(data, [Output(OWN)], validation=True)
        self._examples: Examples = loader.examples(_Drawn(records, most), [])
        if normalize is not None and not self._examples.pictures:
            raise InputError(f"normalize is for images, but {records.name} holds other arrays")
        loader.note_training(self._examples)
        recorded = replace(usage, preparation=loader.preparation)
        self.metadata = {} if recorded == usage else recorded.as_metadata()
        self.count = len(self._examples)
        fixed = (spec.shape[0] for spec in self._specs if spec.shape)
        self.batch_size = max((extent for extent in fixed if isinstance(extent, int)), default=1)

    def __len__(self) -> int:
        return -(-self.count // self.batch_size)

    def __getitem__(self, number: int) -> list[Array]:
        size = self.batch_size
        batch = next(self._examples.batches(size, BatchBuffers(), start=number * size))
        inputs = []
        for spec, array in zip(self._specs, batch.inputs, strict=True):
            rows = spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else size
            shape = () if spec.shape == () else (rows, *array.shape[1:])
            inputs.append(np.resize(array, shape))  # A short last batch repeats its samples.
        return inputs
