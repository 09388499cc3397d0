"""Editing the XML so that constants of half precision can be written as float32."""

from __future__ import annotations

from collections.abc import Mapping
from xml.etree.ElementTree import Element

from shohin.formats.openvino import boundary, document, editing
from shohin.formats.openvino.constants import Stored
from shohin.formats.openvino.document import Layer, Network, Port, number_of
from shohin.formats.openvino.elements import BY_SPELLING, ElementType, element_type

SINGLE = element_type("f32")
TYPE_ATTRIBUTES = ("element_type", "destination_type", "output_type", "variable_type")


def _is_half(spelling: str | None) -> bool:
    type = BY_SPELLING.get((spelling or "").strip().lower())
    return type is not None and type.is_half


def _widen_ports(ports: list[Element]) -> None:
    for port in ports:
        if _is_half(port.get("precision")):
            port.set("precision", SINGLE.precision)


def _drop_decompression_mark(convert: Layer) -> None:
    for group in convert.element.findall("rt_info"):
        group[:] = [entry for entry in group if entry.get("name") != "decompression"]


def _insert_convert(
    editor: editing.Editor, source: Port, users: list[editing.End], *types: ElementType
) -> Element:
    name, attributes = f"{source.layer.name}/{types[1].name}", {"destination_type": types[1].name}
    added = editor.add_layer("Convert", name, attributes, types, source.dimensions)
    number = number_of(added, "id")
    for user in users:
        editor.connect((number, 1), user)
    editor.connect(editing.output_end(source), (number, 0))
    return added


def _widen_network(network: Network) -> None:
    """Make a network that computes in half precision compute in float32, behind the same inputs
    and outputs. Those of version 10 are float32 already, whatever the file says."""
    keeps_types = document.ir_version(network.element) > 10
    inputs: dict[Layer, list[editing.End]] = {  # With the ports that read them.
        layer: []
        for layer in network.of_kind("parameter")
        if keeps_types and _is_half(layer.attributes["element_type"])
    }
    outputs = {
        layer: type
        for layer in network.of_kind("result")
        if keeps_types and (type := boundary.stated_type(layer)) and type.is_half
        if layer.inputs[0].layer not in inputs
    }
    for layer in network.walk():
        if layer not in inputs and layer not in outputs and layer.kind != "const":
            _widen_ports(layer.element.findall("*/port"))
            for attribute in TYPE_ATTRIBUTES:
                if _is_half(layer.attributes.get(attribute)):
                    layer.attributes[attribute] = SINGLE.name
    for layer in network.layers:
        for port, end in zip(layer.inputs, editing.input_ends(layer), strict=True):
            if port.layer in inputs and layer.kind != "result":
                inputs[port.layer].append(end)
    editor = editing.Editor(network)
    for parameter, users in inputs.items():
        half = element_type(parameter.attributes["element_type"])
        _insert_convert(editor, Port(parameter, 0), users, half, SINGLE)
    for result, half in outputs.items():
        (source,) = result.inputs
        added = _insert_convert(editor, source, editing.input_ends(result), SINGLE, half)
        # The output is named after its tensor, or else after the layer that makes it.
        added.set("name", source.layer.name)
        source.layer.element.set("name", f"{source.layer.name}/{SINGLE.name}")
        if "names" in source.element.attrib:
            added.findall("output/port")[0].set("names", source.element.attrib.pop("names"))


def widen(network: Network, constants: Mapping[Layer, Stored], changed: set[Layer]) -> set[Layer]:
    """Choose the half-precision constants to write as float32, and edit their users to suit."""
    halves = {layer for layer, stored in constants.items() if stored.type.is_half}
    users = [
        (port.layer, layer)
        for layer in network.walk()
        for port in layer.inputs
        if port.layer in halves
    ]

    def decompresses(layer: Layer) -> bool:
        return layer.kind == "convert" and not _is_half(layer.attributes["destination_type"])

    widened = halves & changed
    if not all(decompresses(user) for constant, user in users if constant in widened):
        widened |= {constant for constant, user in users if not decompresses(user)}
        _widen_network(network)
    for constant, user in users:
        if constant in widened and user.kind == "convert":
            _widen_ports(user.element.findall("input/port"))
            _drop_decompression_mark(user)
    for constant in widened:
        constant.attributes["element_type"] = SINGLE.name
        _widen_ports(constant.outputs)
    return widened
