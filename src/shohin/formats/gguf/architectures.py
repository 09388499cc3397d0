"""What each architecture's name stands for: its sizes, its tensors and its graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.gguf.container import Container
from shohin.formats.source import lowering
from shohin.ir.core import Value
from shohin.ops.normalization import rms_norm
from shohin.specs import Array, Shape

EMBEDDING, OUTPUT, FREQUENCY_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"


@dataclass(frozen=True)
class Architecture:
    """How a family departs from the usual decoder. Any of them may have biases."""

    rotates_neighbours: bool = False  # Else a head's first half pairs with its second.
    normalises_heads: bool = False  # Of the queries and keys.


ARCHITECTURES = {
    "llama": Architecture(rotates_neighbours=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(normalises_heads=True),
}


class Weights(Protocol):
    """The file's tensors as a graph uses them. Layers are named without ".weight"."""

    def embed(self, ids: Value) -> Value: ...

    def project(self, layer: str, x: Value) -> Value: ...

    def vector(self, name: str) -> Value: ...


# Given a layer's name, and its queries, keys and values as [batch, heads, tokens, size].
Attend = Callable[[str, Value, Value, Value], Value]


class Decoder:
    """A file's sizes, checked against its tensors."""

    def __init__(self, file: Container) -> None:
        self._file = file
        if file.get("general.type", str, "model") == "adapter":
            raise ModelError(f"{file.name} is an adapter: give it together with its model")
        if (parts := file.get("split.count", int, 1)) > 1:
            raise UnsupportedError(
                f"{file.name} is one of {parts} parts; join them with `llama-gguf-split --merge`"
            )
        self.name = file.get("general.architecture", str)
        if self.name not in ARCHITECTURES:
            raise UnsupportedError(
                f"{file.name} has the architecture {self.name!r}; Shohin runs "
                + ", ".join(ARCHITECTURES)
            )
        self.architecture = ARCHITECTURES[self.name]
        if file.get(f"{self.name}.expert_count", int, 0):
            raise UnsupportedError(f"{file.name} is a mixture of experts, which Shohin cannot run")
        if not file.get(f"{self.name}.attention.causal", bool, True):
            raise UnsupportedError(f"{file.name} is an encoder: its attention is not causal")
        self.layers, self.width = self._count("block_count"), self._count("embedding_length")
        self.inner_width = self._count("feed_forward_length")
        self.context = self._count("context_length")
        self.heads = self._count("attention.head_count")
        self.key_heads = self._count("attention.head_count_kv", self.heads)
        self.head_size = self._count("attention.key_length", self.width // self.heads)
        self.epsilon = self._amount("attention.layer_norm_rms_epsilon")
        if self.heads % self.key_heads or self.head_size % 2:
            raise file.damaged(
                f"{self.heads} heads of size {self.head_size} cannot share {self.key_heads} heads "
                "of keys and be rotated in pairs"
            )
        for key in ("attention.value_length", "rope.dimension_count"):
            if (size := self._count(key, self.head_size)) != self.head_size:
                raise UnsupportedError(
                    f"{file.name} has a {key} of {size}, unlike its keys' {self.head_size}"
                )
        if EMBEDDING not in file.tensors:
            raise ModelError(f"{file.name} lacks the tensor {EMBEDDING}")
        self.vocabulary = file.tensors[EMBEDDING].shape[0]
        self.tensors = self._checked_tensors()  # Their names, in order of use.
        self.shapes = {name: shape for name, shape, _ in self._expected_tensors()}
        self._frequencies, self._amplitude = self._rotation()

    def _count(self, key: str, default: int | None = None) -> int:
        if (count := self._file.get(f"{self.name}.{key}", int, default)) < 1:
            raise self._file.damaged(f"{self.name}.{key} is {count}")
        return count

    def _amount(self, key: str, default: float | None = None) -> float:
        if not 0 <= (amount := self._file.get(f"{self.name}.{key}", float, default)) < math.inf:
            raise self._file.damaged(f"{self.name}.{key} is {amount}")
        return amount

    def _expected_tensors(self) -> Iterator[tuple[str, Shape, bool]]:
        """Each one's name and shape, and whether the file must have it."""
        width, inner, size = self.width, self.inner_width, self.head_size
        norms = {"attn_norm": width, "ffn_norm": width}
        if self.architecture.normalises_heads:
            norms |= {"attn_q_norm": size, "attn_k_norm": size}
        projections = {
            "attn_q": (self.heads * size, width),
            "attn_k": (self.key_heads * size, width),
            "attn_v": (self.key_heads * size, width),
            "attn_output": (width, self.heads * size),
            "ffn_gate": (inner, width),
            "ffn_up": (inner, width),
            "ffn_down": (width, inner),
        }
        yield EMBEDDING, (self.vocabulary, width), True
        yield FREQUENCY_DIVISORS, (size // 2,), False
        for layer in range(self.layers):
            for name, length in norms.items():
                yield f"blk.{layer}.{name}.weight", (length,), True
            for name, shape in projections.items():
                yield f"blk.{layer}.{name}.weight", shape, True
                yield f"blk.{layer}.{name}.bias", shape[:1], False
        yield "output_norm.weight", (width,), True
        yield OUTPUT, (self.vocabulary, width), False
        yield "output.bias", (self.vocabulary,), False

    def _checked_tensors(self) -> list[str]:
        file, names = self._file, []
        for name, shape, required in self._expected_tensors():
            if name in file.tensors:
                names.append(name)
                if (found := file.tensors[name].shape) != shape:
                    raise file.damaged(
                        f"{name} is {list(found)}, and the metadata calls for {list(shape)}"
                    )
            elif required:
                raise ModelError(f"{file.name} lacks the tensor {name}")
        if unused := sorted(file.tensors.keys() - set(names)):
            raise UnsupportedError(
                f"{file.name} has {len(unused)} tensors that are no part of a {self.name} model of "
                f"{self.layers} layers, such as {unused[0]}"
            )
        return names

    def _rotation(self) -> tuple[Array, float]:
        """Each pair's angle for one position, and the length that rotation gives a unit vector."""
        size, base = self.head_size, self._amount("rope.freq_base", 10000.0)
        if base <= 1:
            raise self._file.damaged(f"{self.name}.rope.freq_base is {base}")
        pairs = np.arange(size // 2)
        frequencies = base ** (-2 * pairs / size)
        kind = self._file.get(f"{self.name}.rope.scaling.type", str, "linear")
        stretch = self._amount("rope.scaling.factor", self._amount("rope.scale_linear", 0)) or 1
        amplitude = self._amount("rope.scaling.attn_factor", 1.0)
        if kind == "linear":
            frequencies /= stretch
        elif kind == "yarn":
            # Pairs that turn 32 times in the first context stay, and those under one turn stretch.
            first = self._count("rope.scaling.original_context_length", self.context)
            fast, slow = (size * math.log(first / (n * math.tau), base) / 2 for n in (32, 1))
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            share = np.clip((pairs - low) / max(high - low, 1e-3), 0, 1)
            frequencies *= 1 - share + share / stretch
            amplitude *= 1 + 0.1 * math.log(max(stretch, 1))
        elif kind != "none":
            raise UnsupportedError(f"{self._file.name} scales positions by {kind!r}")
        return frequencies, amplitude

    def _rotator(self, weights: Weights, positions: Value) -> Callable[[Value], Value]:
        """A function that turns the pairs of [batch, tokens, heads, size] by their positions."""
        frequencies = ops.constant(self._frequencies, np.float32)
        if FREQUENCY_DIVISORS in self.tensors:
            frequencies = frequencies / weights.vector(FREQUENCY_DIVISORS)
        half, neighbours = self.head_size // 2, self.architecture.rotates_neighbours
        pairs, axis = ((half, 2), -1) if neighbours else ((2, half), -2)
        angles = ops.reshape(ops.cast(positions, np.float32), (-1, 1, 1)) * frequencies
        cosines, sines = (turn(angles) * self._amplitude for turn in (ops.cos, ops.sin))
        same, other = (
            ops.reshape(ops.stack(parts, axis), (-1, 1, self.head_size))
            for parts in ([cosines, cosines], [-sines, sines])
        )

        def rotate(x: Value) -> Value:
            swapped = ops.flip(ops.reshape(x, (*x.shape[:3], *pairs)), axis)
            return x * same + ops.reshape(swapped, x.shape) * other

        return rotate

    def logits(
        self, weights: Weights, ids: Value, positions: Value, attend: Attend, wanted: Value | None
    ) -> Value:
        """For ids [batch, tokens] at `positions` [tokens]: those of the `wanted` tokens, or all."""

        def normalised(layer: str, x: Value) -> Value:
            with lowering(layer):
                return rms_norm(x, -1, self.epsilon, weights.vector(f"{layer}.weight"))

        def heads(layer: str, x: Value, rotated: bool) -> Value:
            x = weights.project(layer, x)
            x = ops.reshape(x, (*x.shape[:2], x.shape[2] // self.head_size, self.head_size))
            if rotated and self.architecture.normalises_heads:
                x = normalised(f"{layer}_norm", x)
            return ops.transpose(rotate(x) if rotated else x, (0, 2, 1, 3))

        x = weights.embed(ids)
        with lowering("rope"):
            rotate = self._rotator(weights, positions)
        for number in range(self.layers):
            block = f"blk.{number}"
            with lowering(f"{block}.attn"):
                y = normalised(f"{block}.attn_norm", x)
                y = attend(block, *(heads(f"{block}.attn_{n}", y, n != "v") for n in "qkv"))
                y = ops.transpose(y, (0, 2, 1, 3))
                y = ops.reshape(y, (*ids.shape, self.heads * self.head_size))
                # From the last attention on, no token needs another.
                if wanted is not None and number == self.layers - 1:
                    x, y = (ops.gather(each, wanted, 1) for each in (x, y))
                x = x + weights.project(f"{block}.attn_output", y)
            with lowering(f"{block}.ffn"):
                y = normalised(f"{block}.ffn_norm", x)
                gate = ops.swish(weights.project(f"{block}.ffn_gate", y))
                y = gate * weights.project(f"{block}.ffn_up", y)
                x = x + weights.project(f"{block}.ffn_down", y)
        return weights.project("output", normalised("output_norm", x))
