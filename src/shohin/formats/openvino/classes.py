"""Carrying a classifier's new number of classes through the layers that follow it.

Inputs may have free dimensions, so this follows the axis of the classes through the shapes that
the ports state, and does not compute any.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np

from shohin.errors import InputError
from shohin.formats.openvino import editing
from shohin.formats.openvino.constants import Contents, Stored, stored_constants
from shohin.formats.openvino.document import Layer, Network, Port, number_of
from shohin.formats.openvino.parameters import CHANNEL_AXES
from shohin.specs import Array, Shape

MERGED = -1  # In place of an axis, once a Reshape has mixed the classes with something else.


def _counts(constants: Mapping[Layer, Stored], shapes: Mapping[str, Shape]) -> tuple[int, int]:
    """The old and the new number of classes."""
    changes = set()
    for stored in constants.values():
        shape = shapes.get(stored.name, stored.shape)
        if len(shape) != len(stored.shape):
            raise InputError(f"{stored.name!r} has shape {list(stored.shape)}, not {list(shape)}")
        changes |= {pair for pair in zip(stored.shape, shape, strict=True) if pair[0] != pair[1]}
    if len(changes) > 1:
        raise InputError(f"only the number of classes can change, but sizes change as {changes}")
    return changes.pop()


def _class_axis(port: Port, axes: Mapping[Port, int], old: int, order: Array | None) -> int | None:
    """Where the classes lie in this output, given where they lie in the layer's inputs."""
    layer, dimensions = port.layer, port.dimensions
    source = next(each for each in layer.inputs if each in axes)
    candidates = [axis for axis, extent in enumerate(dimensions) if extent == old]
    if axes[source] == MERGED or (layer.kind == "reshape" and not candidates):
        return MERGED
    if layer.kind == "shapeof" or not candidates:
        return None
    if layer.kind in CHANNEL_AXES and layer.inputs[0] not in axes:
        expected = CHANNEL_AXES[layer.kind] % len(dimensions)
    elif layer.kind == "transpose" and order is not None and axes[source] in order:
        expected = order.tolist().index(axes[source])
    else:
        expected = axes[source] + len(dimensions) - len(source.dimensions)
    return expected if expected in candidates else candidates[-1]


def _own_constant(network: Network, layer: Layer, stored: Stored, name: str) -> None:
    """Give a Reshape a target of its own, in place of one that other layers read as well."""
    attributes = dict(layer.inputs[1].layer.attributes)
    added = editing.add_layer(network, "Const", name, attributes, [stored.type], stored.shape)
    editing.connect(network, (number_of(added, "id"), 0), editing.input_end(layer, 1))


def follow_shapes(
    network: Network, shapes: Mapping[str, Shape], contents: Contents
) -> dict[str, Array]:
    """Edit the XML for constants of these shapes. Gives the new targets of Reshape layers."""
    constants = stored_constants(network)
    old, new = _counts(constants, shapes)
    names = {stored.name for stored in constants.values()}
    users = Counter(port.layer for layer in network.walk() for port in layer.inputs)
    axes: dict[Port, int] = {}
    targets: dict[str, Array] = {}
    for layer, stored in constants.items():
        if stored.name in shapes:
            shape = shapes[stored.name]
            layer.attributes["shape"] = editing.listed(shape)
            layer.attributes["size"] = str(stored.type.bytes_for(shape))
            editing.set_dimensions(layer.outputs[0], shape)
            axes[Port(layer, 0)] = int(np.argmax(np.not_equal(shape, stored.shape)))
    for layer in network.layers:
        if axes.keys().isdisjoint(layer.inputs):
            continue
        second = constants.get(layer.inputs[1].layer) if len(layer.inputs) > 1 else None
        entries = contents.array(second) if second and second.type.dtype.kind == "i" else None
        for position, port in enumerate(layer.inputs):
            editing.set_dimensions(editing.input_element(layer, position), port.dimensions)
        for port in (Port(layer, position) for position in range(len(layer.outputs))):
            if (axis := _class_axis(port, axes, old, entries)) is None:
                continue
            axes[port], dimensions = axis, port.dimensions
            if axis == MERGED:
                editing.set_dimensions(port.element, [-1] * len(dimensions))
                continue
            editing.set_dimensions(port.element, [*dimensions[:axis], new, *dimensions[axis + 1 :]])
            if layer.kind == "reshape" and second and entries is not None:
                if old not in entries.ravel()[axis : axis + 1]:
                    continue
                name = second.name
                if users[layer.inputs[1].layer] > 1:
                    while name in names:
                        name += "/classes"
                    names.add(name)
                    _own_constant(network, layer, second, name)
                targets[name] = entries.copy()
                targets[name].flat[axis] = new
    return targets
