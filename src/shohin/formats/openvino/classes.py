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
from shohin.formats.openvino.document import Layer, Network, Port, input_ports, number_of
from shohin.formats.openvino.parameters import CHANNEL_AXES
from shohin.ir.shapes import replaced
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


def _own_constant(editor: editing.Editor, layer: Layer, stored: Stored, name: str) -> None:
    """Give a Reshape a target of its own, in place of one that other layers read as well."""
    attributes = dict(layer.inputs[1].layer.attributes)
    added = editor.add_layer("Const", name, attributes, [stored.type], stored.shape)
    editor.connect((number_of(added, "id"), 0), editing.input_ends(layer)[1])


def _resize_constant(layer: Layer, stored: Stored, shape: Shape) -> int:
    """Gives the axis that changed."""
    layer.attributes["shape"] = ", ".join(map(str, shape))
    layer.attributes["size"] = str(stored.type.bytes_for(shape))
    editing.set_dimensions(layer.outputs[0], shape)
    return int(np.argmax(np.not_equal(shape, stored.shape)))


def _resize_ports(
    layer: Layer, axes: dict[Port, int], old: int, new: int, order: Array | None
) -> None:
    """Restate a layer's ports, and add to `axes` those of its outputs that have the classes."""
    for element, port in zip(input_ports(layer), layer.inputs, strict=True):
        editing.set_dimensions(element, port.dimensions)
    for port in (Port(layer, position) for position in range(len(layer.outputs))):
        if (axis := _class_axis(port, axes, old, order)) is None:
            continue
        axes[port], dimensions = axis, tuple(port.dimensions)
        resized = (-1,) * len(dimensions) if axis == MERGED else replaced(dimensions, axis, new)
        editing.set_dimensions(port.element, resized)


def follow_shapes(
    network: Network, shapes: Mapping[str, Shape], contents: Contents
) -> dict[str, Array]:
    """Edit the XML for constants of these shapes. Gives the new targets of Reshape layers."""
    constants, editor = stored_constants(network), editing.Editor(network)
    old, new = _counts(constants, shapes)
    names = {stored.name for stored in constants.values()}
    users = Counter(port.layer for layer in network.walk() for port in layer.inputs)
    axes = {
        Port(layer, 0): _resize_constant(layer, stored, shapes[stored.name])
        for layer, stored in constants.items()
        if stored.name in shapes
    }
    targets: dict[str, Array] = {}
    for layer in network.layers:
        if axes.keys().isdisjoint(layer.inputs):
            continue
        # A Transpose's order, or a Reshape's target.
        second = constants.get(layer.inputs[1].layer) if len(layer.inputs) > 1 else None
        entries = contents.array(second) if second and second.type.dtype.kind == "i" else None
        _resize_ports(layer, axes, old, new, entries)
        axis = axes.get(Port(layer, 0), MERGED)
        if layer.kind != "reshape" or second is None or entries is None or axis == MERGED:
            continue
        if old in entries.ravel()[axis : axis + 1]:
            name = second.name
            if users[layer.inputs[1].layer] > 1:
                while name in names:
                    name += "/classes"
                names.add(name)
                _own_constant(editor, layer, second, name)
            targets[name] = entries.copy()
            targets[name].flat[axis] = new
    return targets
