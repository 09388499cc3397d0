"""Which constants of a quantised model are weights, and which scales go with what.

Weights are integers that are converted, shifted and scaled, or floats behind a FakeQuantize.
Activations pass through a FakeQuantize, whose four bounds stretch together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from shohin.formats.coding import CodedRange, CodedWeight, Coding
from shohin.formats.openvino.constants import Stored
from shohin.formats.openvino.document import Layer, Network, Port, integer
from shohin.ir.core import TensorType
from shohin.ops.grids import GROWTH, Grid
from shohin.specs import Array

_PASSING = ("convert", "reshape", "unsqueeze")


class _Reading:
    def __init__(
        self, network: Network, constants: Mapping[Layer, Stored], array: Callable[[Stored], Array]
    ) -> None:
        self.constants, self.array = constants, array
        self.readers: dict[Layer, list[Layer]] = {}
        for layer in network.layers:
            for source in dict.fromkeys(port.layer for port in layer.inputs):
                self.readers.setdefault(source, []).append(layer)

    def constant(self, port: Port) -> Layer | None:
        layer = port.layer
        while layer.kind in _PASSING:
            layer = layer.inputs[0].layer
        return layer if layer in self.constants else None

    def shaped(self, port: Port) -> Array | None:
        """A constant as it arrives at this port."""
        if (layer := self.constant(port)) is None:
            return None
        array = self.array(self.constants[layer])
        if array.size == 1 or layer is port.layer:
            return array
        return array.reshape(port.dimensions) if math.prod(port.dimensions) == array.size else None

    def next(self, layer: Layer, kind: str) -> Layer | None:
        readers = self.readers.get(layer, [])
        return readers[0] if [each.kind for each in readers] == [kind] else None

    def is_own(self, layer: Layer) -> bool:
        """Whether it can take any value, and only one layer would notice."""
        readers = self.readers[layer]
        while len(readers) == 1 and readers[0].kind in _PASSING:
            readers = self.readers[readers[0]]
        return self.constants[layer].type.name == "f32" and len(readers) == 1

    def integers(self, layer: Layer) -> CodedWeight | None:
        stored, converted = self.constants[layer], self.next(layer, "convert")
        if stored.type.name not in ("i8", "u8", "i32") or converted is None or not stored.shape:
            return None
        shifted = self.next(converted, "subtract")
        if (scaled := self.next(shifted or converted, "multiply")) is None:
            return None
        ports = [each.inputs[1] for each in (scaled, shifted) if each]
        layers = [each for port in ports if (each := self.constant(port))]
        scale, zero = self.shaped(ports[0]), self.shaped(ports[1]) if shifted else np.zeros(())
        if scale is None or zero is None or np.any(zero % 1) or zero.size > scale.size:
            return None
        first, *others = (self.constants[each].name for each in layers)
        return CodedWeight(
            TensorType(stored.shape, stored.type.dtype),
            lambda: Grid.of_weights(self.array(stored), scale, zero),
            (first,),
            tuple(others),
            not self.is_own(layers[0]),
        )

    def bounds(self, layer: Layer) -> tuple[Grid, tuple[str, ...], bool] | None:
        """A FakeQuantize's grid, the constants that stretch with it, and whether they may."""
        layers = [each for port in layer.inputs[1:] if (each := self.constant(port))]
        arrays = [each for each in map(self.shaped, layer.inputs[1:]) if each is not None]
        if len(arrays) != 4:
            return None
        low, high, *outer = arrays
        if np.any(low >= high) or np.any(low > 0) or not all(map(np.allclose, arrays, outer)):
            return None
        count = integer(layer.attributes["levels"], "levels") - 1
        scale = ((high - low) / count).astype(np.float32)
        moving = [each for each, array in zip(layers, arrays, strict=True) if array.any()]
        names = tuple(dict.fromkeys(self.constants[each].name for each in moving))
        own = all(self.is_own(each) and self.readers[each] == [layer] for each in moving)
        own = own and all(array.shape == scale.shape for array in arrays if array.any())
        return Grid(scale, np.rint(-low / scale).astype(np.float32), 0, count), names, own


def read_coding(
    network: Network, constants: Mapping[Layer, Stored], array: Callable[[Stored], Array]
) -> Coding:
    reading, by_name = _Reading(network, constants, array), {s.name: s for s in constants.values()}
    weights: dict[str, CodedWeight] = {}
    ranges: dict[str, CodedRange] = {}
    for layer in network.layers:
        if layer in constants and (weight := reading.integers(layer)):
            weights[constants[layer].name] = weight
        elif layer.kind == "fakequantize" and (bounds := reading.bounds(layer)):
            grid, names, own = bounds
            if source := reading.constant(layer.inputs[0]):
                stored = constants[source]
                type = TensorType(stored.shape, stored.type.computed)
                lows = (reading.constant(port) for port in layer.inputs[1:])
                zeros = {constants[each].name for each in lows if each}.difference(names)
                weights[stored.name] = CodedWeight(
                    type, partial(Grid, **vars(grid)), names, tuple(zeros), not own
                )
            elif own and not grid.ends_at_six:
                ranges[names[0] + GROWTH] = CodedRange(grid, names, ())
    return Coding(lambda name: array(by_name[name]), weights, ranges)
