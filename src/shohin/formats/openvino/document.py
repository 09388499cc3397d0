"""The XML, checked and turned into layers that know their producers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import islice
from typing import NamedTuple, NoReturn
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from shohin.errors import ModelError, UnsupportedError

# Real files nest eight elements deep, and three more for each branch or loop inside another.
MAXIMUM_DEPTH = 32
MAXIMUM_LAYERS = 500_000  # Constants count, as do the layers inside loops and branches.
MAXIMUM_RANK = 24  # Operators may double a rank, and NumPy stops at 64.
BODY_TAGS = ("body", "then_body", "else_body")
SINKS = ("result", "assign")
_LAYER = re.compile(rb"<\0?l\0?a\0?y\0?e\0?r\0?[\s/>]")  # The optional zeros are for UTF-16.


class Port(NamedTuple):
    """One output of a layer, by its place in <output>."""

    layer: Layer
    position: int

    @property
    def element(self) -> Element:
        return self.layer.outputs[self.position]

    @property
    def dimensions(self) -> list[int]:
        """The shape that the file states, with -1 for a free dimension."""
        return [integer(each.text or "", "a dimension") for each in self.element.findall("dim")]


@dataclass(eq=False)
class Layer:
    element: Element
    id: int
    name: str
    type: str
    version: str
    attributes: dict[str, str]
    outputs: list[Element]
    inputs: list[Port] = field(default_factory=list)
    bodies: dict[str, Network] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The layer's type in lower case, since OpenVINO ignores case."""
        return "const" if self.type == "Constant" else self.type.lower()

    def __str__(self) -> str:
        return f"{self.type} {self.name!r}"


@dataclass(eq=False)
class Network:
    """The model, or the body of a branch or loop."""

    element: Element
    by_id: dict[int, Layer]  # In the document's order.
    layers: list[Layer]  # Those that an output or the state needs, producers first.

    def of_kind(self, kind: str) -> list[Layer]:
        return [layer for layer in self.by_id.values() if layer.kind == kind]

    def walk(self) -> Iterator[Layer]:
        """The layers that are needed, with those inside their bodies."""
        for layer in self.layers:
            for body in layer.bodies.values():
                yield from body.walk()
            yield layer


def parse_xml(contents: memoryview) -> Element:
    """Parse the XML. A document type is refused, because it could declare harmful entities."""
    # Counting first spares building a gigabyte of elements only to refuse them.
    if next(islice(_LAYER.finditer(contents), MAXIMUM_LAYERS, None), None):
        raise ModelError(f"the model has more than {MAXIMUM_LAYERS:,} layers")
    builder, parser = TreeBuilder(), expat.ParserCreate()
    depth = 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        depth += 1
        if depth > MAXIMUM_DEPTH:
            raise ModelError(f"the XML nests more than {MAXIMUM_DEPTH} elements deep")
        builder.start(tag, attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag)

    def refuse(*_: object) -> NoReturn:
        raise ModelError("the XML declares a document type, which no OpenVINO model does")

    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = builder.data, refuse
    try:
        parser.Parse(contents, True)
    # An unknown encoding raises LookupError or ValueError.
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise ModelError(f"the XML is damaged or cut short: {error}") from None
    return builder.close()


def integer(text: str, what: str) -> int:
    try:
        number = int(text)
    except ValueError:
        raise ModelError(f"{what} must be a whole number, not {text[:40]!r}") from None
    if not -(2**63) <= number < 2**63:
        raise ModelError(f"{what} is out of range: {text[:40]}")
    return number


def number_of(element: Element, attribute: str, default: int | None = None) -> int:
    text = element.get(attribute)
    if text is not None:
        return integer(text, f"the {attribute} of <{element.tag}>")
    if default is None:
        raise ModelError(f"<{element.tag}> has no {attribute}")
    return default


def items(text: str) -> list[str]:
    return [each.strip() for each in text.split(",")] if text.strip() else []


def tensor_names(text: str) -> list[str]:
    """Names are separated by commas, and a comma inside one is escaped."""
    names = text.replace("\\,", "\0").split(",")
    return [name.replace("\0", ",") for name in names if name]


def ir_version(root: Element) -> int:
    if root.tag.lower() != "net":
        raise ModelError(f"the XML's root is <{root.tag}>, and an OpenVINO model's is <net>")
    version = number_of(root, "version")
    if version not in (10, 11):
        raise UnsupportedError(
            f"this is OpenVINO IR version {version}, and only 10 and 11 can be read: "
            "convert the original model again with a current OpenVINO"
        )
    return version


def _ports(layer: Element, side: str) -> list[Element]:
    group = layer.find(side)
    return [] if group is None else group.findall("port")


def input_ports(layer: Layer) -> list[Element]:
    return _ports(layer.element, "input")


def input_positions(layer: Layer) -> dict[int, int]:
    return _positions(layer, input_ports(layer))


def output_positions(layer: Layer) -> dict[int, int]:
    return _positions(layer, layer.outputs)


def _positions(layer: Layer, ports: list[Element]) -> dict[int, int]:
    positions = {number_of(port, "id"): position for position, port in enumerate(ports)}
    if len(positions) < len(ports):
        raise ModelError(f"{layer} has two ports with one id")
    return positions


def _layer(element: Element) -> Layer:
    number, data = number_of(element, "id"), element.find("data")
    for attribute in ("type", "version"):
        if not element.get(attribute):
            raise ModelError(f"layer {number} has no {attribute}")
    return Layer(
        element,
        number,
        element.get("name") or f"layer_{number}",
        element.attrib["type"],
        element.attrib["version"],
        {} if data is None else data.attrib,
        _ports(element, "output"),
        bodies={child.tag: network(child) for child in element if child.tag in BODY_TAGS},
    )


def _connect(element: Element, layers: dict[int, Layer]) -> None:
    inputs = {number: input_positions(layer) for number, layer in layers.items()}
    outputs = {number: output_positions(layer) for number, layer in layers.items()}
    producers: dict[tuple[int, int], Port] = {}
    for edge in element.findall("edges/edge"):
        source, out, target, into = (
            number_of(edge, name) for name in ("from-layer", "from-port", "to-layer", "to-port")
        )
        for number, port, known in ((source, out, outputs), (target, into, inputs)):
            if port not in known.get(number, ()):
                raise ModelError(f"an edge names port {port} of layer {number}, which is not there")
        if (target, into) in producers:
            raise ModelError(f"two edges end at port {into} of {layers[target]}")
        producers[target, into] = Port(layers[source], outputs[source][out])
    for number, layer in layers.items():
        for port in inputs[number]:
            if (number, port) not in producers:
                raise ModelError(f"no edge ends at port {port} of {layer}")
            layer.inputs.append(producers[number, port])


def _in_running_order(layers: list[Layer]) -> list[Layer]:
    """Put producers before their users.

    Otherwise keep the file's order, which needs less memory.
    """
    needed = {layer for layer in layers if layer.kind in SINKS}
    pending = list(needed)
    while pending:
        fresh = {port.layer for port in pending.pop().inputs} - needed
        needed |= fresh
        pending += fresh
    producers = {each: [port.layer for port in each.inputs] for each in layers if each in needed}
    try:
        TopologicalSorter(producers).prepare()
    except CycleError as error:
        raise ModelError(f"the layers form a cycle through {error.args[1][0]}") from None
    ordered: dict[Layer, None] = {}
    pending = list(reversed(producers))
    while pending:
        waiting = [layer for layer in producers[pending[-1]] if layer not in ordered]
        if waiting:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def network(element: Element) -> Network:
    listed = [_layer(each) for each in element.findall("layers/layer")]
    by_id = {layer.id: layer for layer in listed}
    if len(by_id) < len(listed):
        raise ModelError("two layers have one id")
    if not any(layer.kind == "result" for layer in listed):
        raise ModelError(f"<{element.tag}> has no Result layer")
    _connect(element, by_id)
    return Network(element, by_id, _in_running_order(listed))
