"""Changes to the XML that keep its ports and edges consistent."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement

from shohin.formats.openvino.document import Layer, Network, Port, input_positions, number_of
from shohin.formats.openvino.elements import ElementType

End = tuple[int, int]  # A layer's id and a port's.


def networks(network: Network) -> Iterator[Network]:
    yield network
    for layer in network.layers:
        for body in layer.bodies.values():
            yield from networks(body)


def set_dimensions(port: Element, dimensions: Sequence[int]) -> None:
    stated = []
    for extent in dimensions:
        stated.append(Element("dim"))
        stated[-1].text = str(extent)
    port[:] = [*stated, *(child for child in port if child.tag != "dim")]


def output_end(port: Port) -> End:
    return port.layer.id, number_of(port.element, "id")


def input_ends(layer: Layer) -> list[End]:
    return [(layer.id, port) for port in input_positions(layer)]


class Editor:
    """Adds layers and edges to a network's XML. It indexes them once, so each change is quick."""

    def __init__(self, network: Network) -> None:
        self._element = network.element
        listed = self._element.findall("layers/layer")
        self._ids = itertools.count(1 + max(number_of(each, "id") for each in listed))
        self._edges = {
            (number_of(edge, "to-layer"), number_of(edge, "to-port")): edge
            for edge in self._element.findall("edges/edge")
        }

    def add_layer(
        self,
        type: str,
        name: str,
        attributes: dict[str, str],
        ports: Sequence[ElementType],
        dimensions: Sequence[int],
    ) -> Element:
        """A new layer of opset 1. Its ports are numbered from 0, and the last is its output."""
        layers, number = self._element.findall("layers")[0], str(next(self._ids))
        layer = SubElement(layers, "layer", id=number, name=name, type=type, version="opset1")
        SubElement(layer, "data", attributes)
        for position, each in enumerate(ports):
            side = SubElement(layer, "output" if position == len(ports) - 1 else "input")
            port = SubElement(side, "port", id=str(position), precision=each.precision)
            set_dimensions(port, dimensions)
        return layer

    def connect(self, source: End, target: End) -> None:
        """Make `source` the one producer of `target`."""
        if target not in self._edges:
            self._edges[target] = SubElement(self._element.findall("edges")[0], "edge")
        names = ("from-layer", "from-port", "to-layer", "to-port")
        self._edges[target].attrib.update(zip(names, map(str, (*source, *target)), strict=True))
