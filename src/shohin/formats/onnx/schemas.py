"""What the standard says of each operator: its attributes, and the function that defines it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal, get_args, get_origin

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, defs

from shohin.errors import ModelError, UnsupportedError
from shohin.formats.onnx import registry, tensors
from shohin.formats.onnx.syntax import Node
from shohin.ir.core import TensorType
from shohin.ir.extents import is_free
from shohin.specs import Array

_ANNOTATED_TYPES: dict[object, int] = {
    int: AttributeProto.INT,
    int | None: AttributeProto.INT,
    float: AttributeProto.FLOAT,
    float | None: AttributeProto.FLOAT,
    str: AttributeProto.STRING,
    list[int]: AttributeProto.INTS,
    list[int] | None: AttributeProto.INTS,
    list[float]: AttributeProto.FLOATS,
    list[float] | None: AttributeProto.FLOATS,
    list[str]: AttributeProto.STRINGS,
    list[str] | None: AttributeProto.STRINGS,
    registry.String: AttributeProto.STRING,
    registry.Strings: AttributeProto.STRINGS,
    Array: AttributeProto.TENSOR,
    Array | None: AttributeProto.TENSOR,
}


@cache
def _schema(name: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(name, opset) if defs.has(name, opset) else None


@cache
def _attribute_types(schema: defs.OpSchema) -> tuple[dict[str, int], list[str]]:
    attributes: dict[str, Any] = schema.attributes
    types = {name: int(each.type) for name, each in attributes.items()}
    return types, [name for name, each in attributes.items() if each.required]


def checked_schema(
    node: Node, attributes: Mapping[str, AttributeProto], opset: int | None
) -> defs.OpSchema:
    if opset is None or opset < 1:
        raise ModelError("the model is cut short, or does not say which opset it uses")
    newest = min(registry.NEWEST_OPSET, defs.onnx_opset_version())
    supported = f"opset {opset} is not supported, only {registry.OLDEST_OPSET} to {newest}"
    if opset > newest:
        raise UnsupportedError(supported)
    schema = _schema(node.operator, opset)
    if schema is None:
        raise ModelError(f"opset {opset} has no such operator")
    # Many operators are older than the oldest supported opset, and mean the same as they do in it.
    oldest = _schema(node.operator, max(opset, registry.OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        raise UnsupportedError(supported)
    types, required = _attribute_types(schema)
    for name, attribute in attributes.items():
        if name not in types:
            raise UnsupportedError(f"the attribute {name!r} is not supported in opset {opset}")
        if attribute.type != types[name]:
            expected = AttributeProto.AttributeType.Name(types[name]).lower()
            raise ModelError(f"the attribute {name!r} must be of type {expected}")
    for name in required:
        if name not in attributes:
            raise ModelError(f"the attribute {name!r} is missing")
    if len(node.inputs) > schema.max_input:
        raise ModelError(f"it has {len(node.inputs)} inputs, but takes {schema.max_input} at most")
    if len(node.outputs) > schema.max_output or (schema.max_output == 1 and not node.outputs):
        raise ModelError(f"it cannot have {len(node.outputs)} outputs")
    return schema


def with_defaults(
    schema: defs.OpSchema, node: Node, attributes: Mapping[str, AttributeProto]
) -> NodeProto:
    """The node as a call of its function, which needs every attribute to be spelled out."""
    if len(node.inputs) < schema.min_input or not all(node.inputs[: schema.min_input]):
        raise ModelError(f"it needs {schema.min_input} inputs")
    call = onnx.helper.make_node(node.operator, node.inputs, node.outputs)
    for name, definition in schema.attributes.items():
        attribute = attributes.get(name, definition.default_value)
        if attribute.type:
            call.attribute.append(attribute)
            call.attribute[-1].name = name
    return call


def function_body(
    schema: Any, call: NodeProto, opset: int, types: Sequence[TensorType | None]
) -> tuple[FunctionProto, int]:
    """The function that defines this call, and the opset that it is written in."""
    described = [
        onnx.helper.make_tensor_type_proto(
            tensors.type_code(each.dtype), [None if is_free(n) else n for n in each.shape]
        )
        if each
        else onnx.TypeProto()
        for each in types
    ]
    fixed = not schema.has_context_dependent_function
    versions = (
        schema.function_opset_versions
        if fixed
        else schema.context_dependent_function_opset_versions
    )
    version = max((each for each in versions if each <= opset), default=min(versions))
    if fixed:
        serialised = schema.get_function_with_opset_version(version)
    else:
        try:
            serialised = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), [each.SerializeToString() for each in described]
            )
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ModelError(str(error)) from None
    if not serialised:
        raise ModelError("its inputs and attributes do not fit its definition")
    return FunctionProto.FromString(serialised), version


def check_extension(node: Node, attributes: Mapping[str, AttributeProto]) -> None:
    """Check the attributes of an operator that has no schema against its function's signature."""
    operator = registry.find(node.operator, node.opset)
    for name in operator.attributes:
        parameter = operator.parameters[name]
        kind = parameter.annotation
        kind = type(get_args(kind)[0]) if get_origin(kind) is Literal else kind
        if name not in attributes and parameter.default is parameter.empty:
            raise ModelError(f"the attribute {name!r} is missing")
        if name in attributes and attributes[name].type != _ANNOTATED_TYPES[kind]:
            raise ModelError(f"the attribute {name!r} is of the wrong type")
