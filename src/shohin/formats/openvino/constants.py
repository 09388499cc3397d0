"""The Const layers: their names, and their contents in the .bin."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from shohin.errors import ModelError
from shohin.formats.openvino.document import MAXIMUM_RANK, Layer, Network, integer, items
from shohin.formats.openvino.elements import ElementType, decode, element_type
from shohin.formats.source import LazyArrays, lowering
from shohin.ir.core import TensorType, Value, constant
from shohin.ir.quantized import FEW_WEIGHTS, widen_weights
from shohin.ir.shapes import MAXIMUM_ELEMENTS, require
from shohin.specs import Array, Shape


@dataclass(frozen=True)
class Stored:
    """A Const layer and its range of the .bin."""

    name: str
    type: ElementType
    shape: Shape
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.type.bytes_for(self.shape)


def _stored(layer: Layer, name: str) -> Stored:
    for attribute in ("element_type", "shape", "offset", "size"):
        require(attribute in layer.attributes, f"the attribute {attribute!r} is missing")
    given = layer.attributes
    shape = tuple(integer(each, "a dimension") for each in items(given["shape"]))
    require(
        min(shape, default=0) >= 0
        and len(shape) <= MAXIMUM_RANK
        and math.prod(filter(None, shape)) <= MAXIMUM_ELEMENTS,
        f"a tensor of shape {list(shape)} cannot exist",
    )
    type, size = element_type(given["element_type"]), integer(given["size"], "size")
    stored = Stored(name, type, shape, integer(given["offset"], "offset"))
    require(stored.offset >= 0, f"the offset {stored.offset} is negative")
    require(size >= type.bytes_for(shape), f"{size} bytes cannot hold {type.name}{list(shape)}")
    return stored


def stored_constants(network: Network) -> dict[Layer, Stored]:
    """Each has its layer's name; where names repeat, the later ones add "#2", "#3" and so on."""
    found: dict[Layer, Stored] = {}
    uses: dict[str, int] = {}
    for layer in network.walk():
        if layer.kind == "const":
            name = layer.name
            while name in uses:
                uses[layer.name] += 1
                name = f"{layer.name}#{uses[layer.name]}"
            uses[name] = 1
            with lowering(str(layer)):
                found[layer] = _stored(layer, name)
    return found


class Contents:
    """The constants' arrays: from the .bin, unless they have been replaced."""

    def __init__(self, binary: memoryview, replaced: Mapping[str, Array]) -> None:
        self.binary = binary
        self.replaced = replaced
        # Widened weights take twice the file's room, so they last only while they are in use.
        self._decoded: WeakValueDictionary[str, Array] = WeakValueDictionary()

    def check(self, constants: Sequence[Stored], file_name: str) -> None:
        for stored in constants:
            if stored.end > len(self.binary) and stored.end > stored.offset:
                raise ModelError(
                    f"{file_name} is cut short or is another model's: it has {len(self.binary)} "
                    f"bytes, but Const {stored.name!r} ends at byte {stored.end}"
                )

    def array(self, stored: Stored) -> Array:
        found = self.replaced.get(stored.name, self._decoded.get(stored.name))
        if found is None:
            found = decode(self.binary[stored.offset : stored.end], stored.type, stored.shape)
            self._decoded[stored.name] = found
        return found

    def value(self, stored: Stored) -> Value:
        """For the graph, where many halves stay in the file's own bytes."""
        is_large = stored.type.is_half and math.prod(stored.shape) > FEW_WEIGHTS
        if not is_large or stored.name in self.replaced:
            return constant(self.array(stored))
        halves = np.frombuffer(self.binary[stored.offset : stored.end], np.uint8)
        return widen_weights(constant(halves.view(stored.type.dtype).reshape(stored.shape)))

    def arrays(self, constants: Sequence[Stored]) -> LazyArrays:
        return LazyArrays(
            {each.name: partial(self.array, each) for each in constants},
            {each.name: TensorType(each.shape, each.type.computed) for each in constants},
        )
