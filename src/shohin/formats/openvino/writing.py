"""Writing the .xml and the .bin.

A small update is lost when it is rounded to float16, so changed weights are written as float32.
Constants that have not changed are copied, and go on sharing the ranges that they shared.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import BinaryIO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

import numpy as np

from shohin.errors import InputError
from shohin.formats.openvino import boundary, editing
from shohin.formats.openvino.constants import Contents, Stored, stored_constants
from shohin.formats.openvino.document import Network, number_of
from shohin.formats.openvino.widening import SINGLE, widen
from shohin.formats.source import Opener

ALIGNMENT = 8  # The widest element's size, so that every constant can be mapped in place.
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _remove_unused(network: Network) -> None:
    """Remove the layers that no output needs, since their constants are not written."""
    for each in editing.networks(network):
        kept = {layer.id for layer in (*each.layers, *each.of_kind("parameter"))}
        for group in each.element.findall("layers"):
            group[:] = [layer for layer in group.findall("layer") if number_of(layer, "id") in kept]
        for group in each.element.findall("edges"):
            group[:] = [e for e in group.findall("edge") if number_of(e, "to-layer") in kept]


def _is_changed(stored: Stored, contents: Contents) -> bool:
    """Whether the constant was replaced by values that its own type cannot hold."""
    array = contents.replaced.get(stored.name)
    with np.errstate(over="ignore"):
        return array is not None and not np.array_equal(array.astype(stored.type.dtype), array)


def _write_constants(network: Network, contents: Contents, file: BinaryIO) -> None:
    constants = stored_constants(network)
    changed = {
        layer
        for layer, stored in constants.items()
        if stored.type.is_half and _is_changed(stored, contents)
    }
    widened = widen(network, constants, changed)
    copied: dict[tuple[int, int], int] = {}
    end = 0
    for layer, stored in constants.items():
        if layer in widened or stored.name in contents.replaced:
            dtype = SINGLE.dtype if layer in widened else stored.type.dtype
            flat = np.ascontiguousarray(contents.array(stored), dtype).reshape(-1)
            data, offset = flat.view(np.uint8).data, None
        else:
            data = contents.binary[stored.offset : stored.end]
            offset = copied.get((stored.offset, stored.end))
            copied.setdefault((stored.offset, stored.end), end)
        if offset is None:
            offset, padding = end, -len(data) % ALIGNMENT
            file.write(data)
            file.write(bytes(padding))
            end += len(data) + padding
        layer.attributes.update(offset=str(offset), size=str(len(data)))


def _set_metadata(root: Element, metadata: Mapping[str, str]) -> None:
    if not metadata:
        return
    group = root.find("rt_info")
    if group is None:
        group = SubElement(root, "rt_info")
    group[:] = [entry for entry in group if boundary.metadata_key(entry) not in metadata]
    for key, value in metadata.items():
        if _NOT_IN_XML.search(key + value):
            raise InputError(f"the metadata entry {key!r} has a character that XML cannot hold")
        SubElement(group, "info", name=key, value=value)


def write_model(
    network: Network, contents: Contents, open_file: Opener, metadata: Mapping[str, str]
) -> None:
    """Write the .xml and the .bin. This edits the network's XML in place."""
    _set_metadata(network.element, metadata)
    _remove_unused(network)
    _write_constants(network, contents, open_file(".bin"))
    ElementTree.indent(network.element, "\t")
    ElementTree.ElementTree(network.element).write(open_file(""), "utf-8", xml_declaration=True)
