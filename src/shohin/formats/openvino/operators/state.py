"""Variables: tensors that persist between calls."""

from __future__ import annotations

import numpy as np

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.openvino.boundary import partial_shape
from shohin.formats.openvino.document import Layer, Network, Port
from shohin.formats.openvino.elements import BY_SPELLING, element_type
from shohin.formats.openvino.registry import Scope, operator
from shohin.formats.source import lowering
from shohin.ir.core import Value
from shohin.ir.dtypes import BOOL
from shohin.ir.shapes import require
from shohin.specs import Array, DType


def _flag(variable: str) -> str:
    """The name of the state that tells whether a variable has been assigned."""
    return f"{variable}/assigned"


def _zeros(layer: Layer) -> tuple[Array, bool]:
    """What a variable holds unless it is given a start, and whether its shape may change."""
    require(len(layer.outputs) == 1, "expected one output")
    shape = partial_shape(layer.attributes.get("variable_shape", "..."))
    if shape is None:
        shape = tuple(Port(layer, 0).dimensions)
    extents = [max(extent or 0, 0) for extent in shape]
    spelling = layer.attributes.get("variable_type", "")
    type = element_type(
        spelling if spelling in BY_SPELLING else layer.outputs[0].get("precision", "")
    )
    return ops.known(ops.full(extents, 0, type.computed)), tuple(extents) != shape


def initial_state(network: Network) -> tuple[dict[str, Array], dict[str, DType]]:
    """The variables of fixed shape as they start, and the types of the others."""
    state: dict[str, Array] = {}
    growing: dict[str, DType] = {}
    assigned = {layer.attributes["variable_id"] for layer in network.of_kind("assign")}
    outermost = set(network.layers)
    for layer in network.walk():
        if layer.kind in ("readvalue", "assign") and layer not in outermost:
            raise UnsupportedError(f"{layer}: a variable inside a branch or loop is not supported")
        if layer.kind == "readvalue":
            name = layer.attributes["variable_id"]
            with lowering(str(layer)):
                zeros, grows = _zeros(layer)
            if not grows:
                state |= {name: zeros, _flag(name): np.zeros((), BOOL)}
            elif name in assigned:
                growing[name] = zeros.dtype
    return state, growing


@operator("ReadValue", 3, "d")
def read_value(
    initial: Value | None = None,
    *,
    scope: Scope,
    variable_id: str,
    variable_type: str = "",  # These two are read by initial_state.
    variable_shape: str = "",
) -> Value:
    if _flag(variable_id) not in scope.tensors:
        return scope.tensors.get(variable_id) or initial or ops.constant(_zeros(scope.layer)[0])
    stored = scope.tensors[variable_id]
    if initial is None:
        return stored
    require(initial.type == stored.type, f"{initial.type} cannot start a variable of {stored.type}")
    return ops.where(scope.tensors[_flag(variable_id)], stored, initial)


@operator("Assign", 3)
def assign(x: Value, *, scope: Scope, variable_id: str) -> Value:
    if _flag(variable_id) in scope.tensors:
        expected = scope.tensors[variable_id].type
        require(x.type == expected, f"cannot assign {x.type} to a variable of {expected}")
        scope.updates.update({variable_id: x, _flag(variable_id): ops.constant(True)})
    else:
        scope.updates[variable_id] = x
    return x
