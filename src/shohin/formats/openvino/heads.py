"""Adding a classifier to a network's XML."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import SubElement

import numpy as np

from shohin.formats import heads
from shohin.formats.openvino import editing
from shohin.formats.openvino.document import Network, Port, number_of
from shohin.formats.openvino.elements import element_type
from shohin.specs import Array


class _Made(NamedTuple):
    end: editing.End
    precision: str
    dimensions: Sequence[int]


def _made(port: Port) -> _Made:
    return _Made(editing.output_end(port), port.element.get("precision", ""), port.dimensions)


def add_head(network: Network, head: heads.Head) -> dict[str, Array]:
    """Gives the contents of the new constants."""
    editor, results = editing.Editor(network), network.of_kind("result")
    taken, contents = {layer.name for layer in network.walk()}, {}

    def add(
        type: str,
        *inputs: _Made,
        shape: Sequence[int] | None = None,
        name: str = "",
        precision: str = "FP32",
        **attributes: str,
    ) -> _Made:
        taken.add(name := heads.unused(name or f"head/{type}", taken))
        layer = editor.add_layer(type, name, attributes, [], ())
        number = number_of(layer, "id")
        made = _Made(
            (number, len(inputs)), precision, inputs[0].dimensions if shape is None else shape
        )
        for side, ports, first in (("input", inputs, 0), ("output", [made], len(inputs))):
            if ports and (side, type) != ("output", "Result"):
                group = SubElement(layer, side)
                for position, each in enumerate(ports, first):
                    port = SubElement(group, "port", id=str(position), precision=each.precision)
                    editing.set_dimensions(port, each.dimensions)
                    port.attrib.update({"names": name} if side == "output" else {})
        for position, each in enumerate(inputs):
            editor.connect(each.end, (number, position))
        return made

    def constant(name: str, array: Array) -> _Made:
        name, type = heads.unused(name, taken), element_type(f"{array.dtype.kind}32")
        contents[name] = array
        stored = {"shape": ", ".join(map(str, array.shape)), "size": str(array.nbytes)}
        made = add("Const", shape=array.shape, name=name, precision=type.precision, offset="0")
        data = network.element.findall("layers/layer")[-1].findall("data")[0]
        data.attrib.update(stored, element_type=type.name)
        return made

    def integers(numbers: Sequence[int]) -> _Made:
        return constant("head/axes", np.array(numbers, np.int32))

    def real(x: _Made) -> _Made:
        return x if x.precision == "FP32" else add("Convert", x, destination_type="f32")

    def mean(x: _Made) -> _Made:
        shape = x.dimensions[0], x.dimensions[head.channel_axis]
        return add("ReduceMean", x, integers(head.positions), shape=shape, keep_dims="false")

    x = real(_made(results[head.output].inputs[0]))
    if head.mask is not None:
        flags = real(_made(Port(network.of_kind("parameter")[head.mask], 0)))
        flags = add("Unsqueeze", flags, integers([2]), shape=(*flags.dimensions, 1))
        least = constant("head/least", np.array(heads.FEWEST_TOKENS, np.float32))
        x = add("Divide", mean(add("Multiply", x, flags)), add("Add", mean(flags), least))
    elif head.pools and head.positions:
        x = mean(x)
    elif head.order:
        shape = [x.dimensions[axis] for axis in head.order]
        x = add("Transpose", x, integers(head.order), shape=shape)
    shape = [*x.dimensions[:-1], len(head.bias)]
    x = add("MatMul", x, constant(heads.WEIGHT, head.weight), shape=shape, transpose_b="true")
    add("Result", add("Add", x, constant(heads.BIAS, head.bias), name=heads.OUTPUT))
    old = {layer.id for layer in results}
    for group in network.element.findall("layers"):
        group[:] = [layer for layer in group if number_of(layer, "id") not in old]
    for group in network.element.findall("edges"):
        group[:] = [edge for edge in group if number_of(edge, "to-layer") not in old]
    return contents
