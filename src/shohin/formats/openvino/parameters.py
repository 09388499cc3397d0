"""Which constants train. The file does not say, so the layers that use them decide."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from shohin.formats.openvino import registry
from shohin.formats.openvino.constants import Stored
from shohin.formats.openvino.document import Layer, Network, Port

# The axis of the output channels, for the layers that a bias may follow.
CHANNEL_AXES = {
    "matmul": -1,
    "convolution": 1,
    "groupconvolution": 1,
    "convolutionbackpropdata": 1,
    "groupconvolutionbackpropdata": 1,
}


def _roles(layer: Layer) -> list[tuple[Port, str]]:
    operator = registry.find(layer)
    if operator is None:  # A Const or a Parameter.
        return []
    roles = [(port, operator.role(position)) for position, port in enumerate(layer.inputs)]
    return [(port, role) for port, role in roles if role != "-"]


def _quantised_weights(layers: Sequence[Layer], constants: Mapping[Layer, Stored]) -> set[Layer]:
    """Integer constants, and the layers that scale and shift them back into floats."""
    fixed = set(constants)
    found = {layer for layer, stored in constants.items() if not stored.type.is_trainable}
    for layer in layers:
        sources = {port.layer for port, _ in _roles(layer)}
        if sources and sources <= fixed:
            fixed.add(layer)
            if not sources.isdisjoint(found):
                found.add(layer)
    return found


def _adds_a_single_bias(layer: Layer) -> bool:
    """Whether this adds to the only channel of a product, where one number is a whole bias."""
    return layer.kind == "add" and any(
        port.layer.kind in CHANNEL_AXES
        and port.dimensions[CHANNEL_AXES[port.layer.kind] :][:1] == [1]
        for port in layer.inputs
    )


def _reached(layers: Sequence[Layer], constants: Mapping[Layer, Stored]) -> dict[Layer, set[str]]:
    """Each layer that an output's value flows from, with the roles that its own output has."""
    quantised = _quantised_weights(layers, constants)
    reached: dict[Layer, set[str]] = {layer: set() for layer in layers if layer.kind == "result"}
    for layer in reversed(layers):
        if layer not in reached or layer in quantised:
            continue
        for port, role in _roles(layer):
            roles = reached.setdefault(port.layer, set())
            if role == "p":
                roles |= reached[layer]
            else:
                roles.add("w" if role == "o" and _adds_a_single_bias(layer) else role)
    return reached


def in_order_of_use(layers: Sequence[Layer], constants: Mapping[Layer, Stored]) -> list[Layer]:
    """Files may list a constant long before its user, so the order comes from the users."""
    used: list[Layer] = []
    waiting = {layer: [layer] for layer in constants}
    for layer in layers:
        if not layer.inputs:
            continue
        feeding = waiting.pop(layer.inputs[0].layer, [])
        for port in layer.inputs[1:]:
            feeding += waiting.pop(port.layer, [])
        if layer.kind in ("convert", "reshape", "transpose", "fakequantize"):
            waiting[layer] = feeding
        else:
            used += feeding
    return used


def trained_constants(
    network: Network, constants: Mapping[Layer, Stored]
) -> tuple[list[Stored], list[Stored], list[Stored]]:
    """The parameters, statistics and buffers, by the roles that `registry.Operator` explains."""
    layers = list(network.walk())
    reached = _reached(layers, constants)
    parameters, statistics, buffers = [], [], []
    for layer in in_order_of_use(layers, constants):
        stored, roles = constants[layer], reached.get(layer, set())
        if stored.type.is_trainable and 0 not in stored.shape:
            if "w" in roles or ("o" in roles and math.prod(stored.shape) > 1):
                parameters.append(stored)
            elif "s" in roles:
                statistics.append(stored)
            elif "o" in roles:
                buffers.append(stored)
    return parameters, statistics, buffers
