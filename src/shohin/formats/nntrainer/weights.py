"""Weights: their initialisers, and the .bin, which has them end to end as float32."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from shohin.errors import ModelError
from shohin.formats.files import ModelFile
from shohin.formats.source import LazyArrays
from shohin.ir.core import TensorType
from shohin.runtime import limits
from shohin.specs import Array, Shape

FLOAT = np.dtype("<f4")
INITIALIZERS = (
    *("zeros", "ones", "none", "lecun_normal", "lecun_uniform", "xavier_normal"),
    *("xavier_uniform", "he_normal", "he_uniform"),
)
_COUNTERS = 8  # The epoch and the iteration, which a file may end with.


@dataclass(frozen=True)
class Weight:
    name: str
    shape: Shape
    initializer: str
    is_statistic: bool
    trained: bool
    decay: float
    penalty: float
    clip_norm: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _fans(shape: Shape) -> tuple[int, int]:
    """NNTrainer tells a vector, a matrix and filters apart by which extents are 1."""
    filters, channels, height, width = (1, 1, 1, *shape)[-4:]
    if filters * channels > 1:
        return channels * height * width, filters * height * width
    return (height, width) if height > 1 else (width, width)


def drawn(weight: Weight, seed: int) -> Array:
    family, _, distribution = weight.initializer.partition("_")
    if not distribution:
        return np.full(weight.shape, family == "ones", FLOAT)
    fan_in, fan_out = _fans(weight.shape)
    variance = {"lecun": 1 / fan_in, "xavier": 2 / (fan_in + fan_out), "he": 2 / fan_in}[family]
    random = np.random.default_rng([seed, zlib.crc32(weight.name.encode())])
    if distribution == "normal":
        array = random.standard_normal(weight.shape, np.float32)
        array *= math.sqrt(variance)
        return array
    array = random.random(weight.shape, np.float32)
    array -= 0.5
    # NNTrainer's lecun_uniform is bounded by the deviation itself, unlike Keras's.
    array *= 2 * math.sqrt(variance if family == "lecun" else 3 * variance)
    return array


def contents(weights: Sequence[Weight], given: Mapping[str, Array], seed: int) -> LazyArrays:
    """The weights' arrays. Those that are not `given` are drawn when they are first needed."""
    missing = sum(weight.size for weight in weights if weight.name not in given)
    limits.require(missing * FLOAT.itemsize, "initialising the weights")

    @cache
    def array(weight: Weight) -> Array:
        return given[weight.name] if weight.name in given else drawn(weight, seed)

    return LazyArrays(
        {weight.name: partial(array, weight) for weight in weights},
        {weight.name: TensorType(weight.shape, FLOAT) for weight in weights},
    )


def fits(file: ModelFile, weights: Sequence[Weight]) -> bool:
    """The file has no names or shapes, so its length is all that can show whose it is."""
    needed = _bytes(weights)
    rest = len(file.contents) - needed
    return rest in (0, _COUNTERS) or bytes(file.contents[needed : needed + 4]) == b"adam"


def _bytes(weights: Sequence[Weight]) -> int:
    return sum(weight.size for weight in weights) * FLOAT.itemsize


def read_weights(file: ModelFile, weights: Sequence[Weight]) -> tuple[dict[str, Array], bool]:
    """The arrays, and whether the state of a training run follows them."""
    needed = _bytes(weights)
    rest = len(file.contents) - needed
    if not fits(file, weights):
        cause = "is cut short, or is another model's" if rest < 0 else "is another model's"
        raise ModelError(
            f"the layers have {needed} bytes of weights, but {file.name} has {len(file.contents)}: "
            f"it {cause}"
        )
    arrays, offset = {}, 0
    for weight in weights:
        flat = np.frombuffer(file.contents, FLOAT, weight.size, offset)
        arrays[weight.name] = flat.reshape(weight.shape)
        offset += flat.nbytes
    return arrays, rest > 0
