"""A GGUF file as a model.

By default it takes `ids` [batch, tokens] and gives their `logits`, which is what trains. Loaded
with a context, it keeps a cache of keys and values: it takes `ids` [1, tokens] that follow the
first `position` ones, and gives the logits of the tokens that `wanted` picks among them.
"""

from __future__ import annotations

import copy
from collections import ChainMap, Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np

from shohin import ops
from shohin.errors import InputError
from shohin.formats.files import ModelFile
from shohin.formats.gguf import adapters, writing
from shohin.formats.gguf.architectures import EMBEDDING, FREQUENCY_DIVISORS, OUTPUT, Decoder
from shohin.formats.gguf.container import Container, Tensor
from shohin.formats.source import LazyArrays, Lowered, Opener, Source, lowering
from shohin.ir.attention import attention, cached_attention
from shohin.ir.blocks import Precision, block_matmul, block_rows
from shohin.ir.core import TensorType, Value
from shohin.ir.dtypes import FLOAT32, INT64
from shohin.specs import Array, TensorSpec, TrainingSettings


@dataclass(frozen=True)
class _Weights:
    file: Container
    given: Mapping[str, Value]  # These stand in for stored ones.
    factors: adapters.Factors
    precision: Precision

    @property
    def stored(self) -> Mapping[str, Tensor]:
        return self.file.tensors

    def embed(self, ids: Value) -> Value:
        with lowering(EMBEDDING):
            if EMBEDDING in self.given:
                return ops.gather(self.given[EMBEDDING], ids)
            return block_rows(self.stored[EMBEDDING].matrix, ids)

    def project(self, layer: str, x: Value) -> Value:
        name, bias = f"{layer}.weight", f"{layer}.bias"
        weight = name if name in self.stored else EMBEDDING  # Only the output layer may be tied.
        with lowering(layer):
            if weight in self.given:
                y = ops.matmul(x, ops.transpose(self.given[weight], (1, 0)))
            else:
                y = block_matmul(x, self.stored[weight].matrix, self.precision)
            if name in self.factors:
                a, b = map(ops.constant, self.factors[name])
                y = y + ops.matmul(ops.matmul(x, a), b)
            return y + self.vector(bias) if bias in self.stored else y

    def vector(self, name: str) -> Value:
        if name in self.given:
            return self.given[name]
        values = self.stored[name].values()
        self.file.release()  # Reading a few bytes can map megabytes of the matrices around them.
        return ops.constant(values)


def _attend(layer: str, query: Value, key: Value, value: Value) -> Value:
    return attention(query, key, value, causal=True)


class GgufSource(Source):
    training = TrainingSettings(loss="next_token", train="lora:8")
    reads_adapters = True

    def __init__(self, file: ModelFile) -> None:
        self._file = Container(file)
        self._decoder = decoder = Decoder(self._file)
        self._changed: Mapping[str, Array] = {}
        self._factors: adapters.Factors = {}
        if file.loading.adapter is not None:
            self._factors = adapters.read_adapter(file.loading.adapter, decoder)
        self.format = f"GGUF, {decoder.name}"
        tensors = self._file.tensors.values()
        self.operators = Counter(f"{each.type} matrix" for each in tensors if len(each.shape) > 1)
        self.metadata = {
            key: str(value) for key, value in self._file.metadata.items() if np.isscalar(value)
        }
        self.compressed = {each.name for each in tensors if len(each.shape) > 1}
        self._set_parameters({FREQUENCY_DIVISORS})
        loading = file.loading
        self._capacity = loading.context or 0
        # As in llama.cpp, generating rounds the activations that meet quantised weights.
        self._precision = cast("Precision", "int8" if self._capacity else loading.precision)
        if self._capacity:
            self.inputs = [
                TensorSpec("ids", (1, "tokens"), INT64),
                TensorSpec("position", (), INT64),
                TensorSpec("wanted", ("wanted",), INT64),
            ]
            self.outputs = [TensorSpec("logits", (1, "wanted", decoder.vocabulary), FLOAT32)]
            shape = 1, decoder.key_heads, self._capacity, decoder.head_size
            self.state = {
                f"blk.{layer}.{part}": np.broadcast_to(np.float16(0), shape)
                for layer in range(decoder.layers)
                for part in ("keys", "values")
            }
        else:
            self.inputs = [TensorSpec("ids", ("batch", "tokens"), INT64)]
            self.outputs = [TensorSpec("logits", ("batch", "tokens", decoder.vocabulary), FLOAT32)]
        self._file.release()

    def _set_parameters(self, left_out: Collection[str]) -> None:
        names = [name for name in self._decoder.tensors if name not in left_out]
        self.parameters = LazyArrays(
            {name: partial(self._values, name) for name in names},
            {name: TensorType(self._file.tensors[name].shape, FLOAT32) for name in names},
        )

    def _values(self, name: str) -> Array:
        return self._changed[name] if name in self._changed else self._file.tensors[name].values()

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        changed = {name: ops.constant(values) for name, values in self._changed.items()}
        given = {**changed, **tensors}
        weights = _Weights(self._file, given, self._factors, self._precision)
        ids, updates = inputs[0], {}
        positions = ops.arange(ids.shape[1])
        if not self._capacity:
            return Lowered([self._decoder.logits(weights, ids, positions, _attend, None)])
        _, position, wanted = inputs

        def attend(layer: str, query: Value, key: Value, value: Value) -> Value:
            result, written = cached_attention(layer, query, key, value, position, self._capacity)
            updates.update(written)
            return result

        logits = self._decoder.logits(weights, ids, positions + position, attend, wanted)
        return Lowered([logits], updates)

    def with_tensors(self, tensors: Mapping[str, Array]) -> Source:
        source = copy.copy(self)
        source._changed = ChainMap(tensors, self._changed)  # type: ignore[arg-type]
        source._set_parameters({FREQUENCY_DIVISORS})
        return source

    def left_compressed(self) -> Source:
        source = copy.copy(self)
        source._set_parameters({FREQUENCY_DIVISORS, *self.compressed})
        return source

    def with_factors(self, factors: adapters.Factors) -> Source:
        """The model with these low-rank changes too. They merge only when it is written."""
        source = copy.copy(self)
        stacked = {
            name: (np.hstack([old[0], a]), np.vstack([old[1], b]))
            for name, (a, b) in factors.items()
            if (old := self._factors.get(name))
        }
        source._factors = {**self._factors, **factors, **stacked}
        return source

    def write_adapter(self, path: Path) -> None:
        if self._changed or not self._factors:
            raise InputError(
                "llama.cpp's adapters hold only LoRA: train with lora:RANK, or name a .safetensors"
            )
        adapters.write_adapter(path, self._decoder, self._factors)

    def _new_rows(self, name: str, weight: str, rows: slice) -> Array:
        if weight in self._changed:
            values = np.atleast_2d(self._changed[weight])[rows]
        else:
            values = self._file.tensors[weight].matrix.values(rows)
        if name not in self._factors:
            return values
        a, b = self._factors[name]
        return np.asarray(values + b[:, rows].T @ a.T)

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        file = self._file
        weights = {name: name for name in file.tensors}
        if OUTPUT in self._factors:
            weights.setdefault(OUTPUT, EMBEDDING)  # Its adapter unties it.
        tensors = []
        for name, weight in weights.items():
            old = replace(file.tensors[weight], name=name)
            if weight in self._changed or name in self._factors:
                tensors.append(writing.retrained(file, old, partial(self._new_rows, name, weight)))
            else:
                tensors.append(writing.copied(file, old))
        entries: dict[str, bytes | memoryview] = dict(file.entries)
        if self._changed or self._factors:
            entries.pop("general.file_type", None)  # Readers then go by the tensors.
        for key, text in metadata.items():
            if text != self.metadata.get(key):
                entries[key] = writing.entry(key, text)
        writing.write_container(open_file(""), entries, tensors, file.alignment)
