"""Changes to the XML that keep its ports and edges consistent."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement

from shohin.formats.openvino.document import Layer, Network, Port, number_of
from shohin.formats.openvino.elements import ElementType

End = tuple[int, int]  # A layer's id and a port's.


def networks(network: Network) -> Iterator[Network]:
    yield network
    for layer in network.layers:
        for body in layer.bodies.values():
            yield from networks(body)


def input_element(layer: Layer, position: int) -> Element:
    return layer.element.findall("input/port")[position]


def set_dimensions(port: Element, dimensions: Sequence[int]) -> None:
    stated = []
    for extent in dimensions:
        stated.append(Element("dim"))
        stated[-1].text = str(extent)
    port[:] = [*stated, *(child for child in port if child.tag != "dim")]


def listed(shape: Sequence[int]) -> str:
    return ", ".join(map(str, shape))


def output_end(port: Port) -> End:
    return port.layer.id, number_of(port.element, "id")


def input_end(layer: Layer, position: int) -> End:
    return layer.id, number_of(input_element(layer, position), "id")


def add_layer(
    network: Network,
    type: str,
    name: str,
    attributes: dict[str, str],
    ports: Sequence[ElementType],
    dimensions: Sequence[int],
) -> Element:
    """A new layer of opset 1. Its ports are numbered from 0, and the last is its output."""
    layers = network.element.findall("layers")[0]
    number = 1 + max(number_of(each, "id") for each in network.element.findall("layers/layer"))
    layer = SubElement(layers, "layer", id=str(number), name=name, type=type, version="opset1")
    SubElement(layer, "data", attributes)
    for position, each in enumerate(ports):
        side = SubElement(layer, "output" if position == len(ports) - 1 else "input")
        port = SubElement(side, "port", id=str(position), precision=each.precision)
        set_dimensions(port, dimensions)
    return layer


def connect(network: Network, source: End, target: End) -> None:
    """Make `source` the one producer of `target`."""
    ending = [
        edge
        for edge in network.element.findall("edges/edge")
        if (number_of(edge, "to-layer"), number_of(edge, "to-port")) == target
    ]
    edge = ending[0] if ending else SubElement(network.element.findall("edges")[0], "edge")
    names = ("from-layer", "from-port", "to-layer", "to-port")
    edge.attrib.update(zip(names, map(str, (*source, *target)), strict=True))
