"""Strings, maps, sequences and optionals, which the graph has no types for.

`shohin.boundary` says which arrays stand for them. A string's number can be moved about and
compared, but no more, so reading follows the strings through a model to refuse any other use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from shohin import boundary, ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.onnx.document import text
from shohin.formats.onnx.lowering import Item, tensors_only
from shohin.formats.onnx.operators.shapes import shape_of
from shohin.formats.onnx.syntax import Body, Node
from shohin.formats.onnx.tensors import check_rank, element_type
from shohin.ir.core import Value
from shohin.ir.dtypes import INT64
from shohin.ir.shapes import require
from shohin.specs import DType, TensorSpec

_STRING: DType = np.dtype(object)
_ML = "ai.onnx.ml."
# The inputs whose elements an operator hands on unchanged.
_MOVED = {
    **dict.fromkeys(("Compress", "Expand", "Flatten", "Gather", "GatherElements"), slice(1)),
    **dict.fromkeys(("GatherND", "Identity", "Reshape", "Slice", "Split", "Squeeze"), slice(1)),
    **dict.fromkeys(("Tile", "Transpose", "Unsqueeze", _ML + "ArrayFeatureExtractor"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}
_STRING_KEYS = {"cats_strings", "keys_strings", "keys_tensor"}
_STRING_VALUES = {"classlabels_strings", "values_strings", "values_tensor"}


@dataclass
class Contents:
    """Which of a graph's values are strings, and which are maps, with their keys."""

    strings: set[str] = field(default_factory=set)
    maps: dict[str, tuple[int | str, ...]] = field(default_factory=dict)


def _gives_strings(node: Node, given: Sequence[bool]) -> bool:
    """Whether the node's results are strings, if its inputs are where `given` says."""
    operator, attributes = node.operator, node.string_attributes
    if operator in _MOVED or operator == "Equal":
        moved = given[_MOVED.get(operator, slice(None))]
        require(all(moved) or not any(moved), f"{node.description} mixes strings and numbers")
        if sum(moved) == sum(given):
            return any(moved) and operator != "Equal"
    elif operator in ("Shape", "Size"):
        return False
    elif operator == "Cast" and (node.keywords["to"] == TensorProto.STRING) == given[0]:
        if given[0]:
            node.keywords = {"to": TensorProto.INT64}
        return given[0]
    elif operator == _ML + "CategoryMapper" or "classes_strings" in attributes:
        node.reads_strings = given[0]
        return not given[0]
    elif operator != "Cast" and any(given) == bool(attributes & _STRING_KEYS):
        return bool(attributes & _STRING_VALUES) and operator != _ML + "ZipMap"
    raise UnsupportedError(
        f"{node.description}: strings can only be rearranged, compared and looked up as labels"
    )


def _keys(node: Node, strings: Sequence[str]) -> tuple[int | str, ...]:
    keys = [key for name, each in node.keywords.items() for key in each]
    require(keys, f"{node.description} has no keys")
    return tuple(strings[key] for key in keys) if node.string_attributes else tuple(keys)


def follow(body: Body, inputs: Mapping[str, TensorSpec], strings: Sequence[str]) -> Contents:
    """Find the strings and maps among a graph's values, given what its inputs are."""
    found = Contents({name for name, spec in inputs.items() if spec.dtype == _STRING})
    found.strings |= {name for name, stored in body.stored.items() if stored.holds_strings}
    found.maps = {name: () for name, spec in inputs.items() if "map" in spec.containers}
    for node in body.nodes:
        first = next(iter(node.inputs), "")
        if node.operator == _ML + "DictVectorizer":
            if found.maps.get(first) != () or first in found.strings:
                raise UnsupportedError(f"{node.description} must alone read a map of numbers")
            found.maps[first] = _keys(node, strings)
        elif not found.maps.keys().isdisjoint(node.reads):
            raise UnsupportedError(f"{node.description} cannot take a map")
        elif _gives_strings(node, [name in found.strings for name in node.inputs]):
            found.strings.update(node.outputs[: None if node.operator == "Split" else 1])
        if node.operator == _ML + "ZipMap":
            found.maps[node.outputs[0]] = _keys(node, strings)
        for inner in node.bodies:
            outer = {name: TensorSpec(name, None, _STRING) for name in inner.captured}
            captured = {name: spec for name, spec in outer.items() if name in found.strings}
            within = follow(inner, captured, strings)
            if any(name in within.strings or name in within.maps for name in inner.outputs):
                raise UnsupportedError(f"{node.description} cannot give strings or maps")
    return found


def declared(info: ValueInfoProto, side: str) -> TensorSpec:
    """An input or output as the file states it. `side` is which of the two it is."""
    name, containers = text(info.name), []
    stated: TypeProto = info.type
    while (kind := stated.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        containers.append(kind.removesuffix("_type"))
        stated = (
            stated.map_type.value_type if kind == "map_type" else getattr(stated, kind).elem_type
        )
    if kind is None:
        raise ModelError(f"{side} {name!r} has no type")
    usual = [[], ["sequence"], ["optional"], ["optional", "sequence"], ["map"], ["sequence", "map"]]
    if kind != "tensor_type" or containers not in usual:
        found = " of ".join([*containers, kind.removesuffix("_type").replace("_", " ")])
        raise UnsupportedError(f"{side} {name!r} is of a type that is not supported: {found}")
    tensor = stated.tensor_type
    check_rank(f"{side} {name!r}", len(tensor.shape.dim))
    # Some exporters write -1 for a free dimension.
    shape = tuple(
        each.dim_value
        if each.HasField("dim_value") and each.dim_value >= 0
        else text(each.dim_param) or None
        for each in tensor.shape.dim
    )
    try:
        is_string = tensor.elem_type == TensorProto.STRING
        dtype = _STRING if is_string else element_type(tensor.elem_type)
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{side} {name!r}: {error}") from None
    spec = TensorSpec(name, shape if tensor.HasField("shape") else None, dtype)
    return replace(spec, containers=tuple(containers))


def completed(spec: TensorSpec, contents: Contents) -> TensorSpec:
    """The input or output with its keys, once it is checked against what the graph makes of it."""
    for what, stated, found in (
        ("strings", spec.dtype == _STRING, spec.name in contents.strings),
        ("a map", "map" in spec.containers, spec.name in contents.maps),
    ):
        require(stated or not found, f"{spec.name!r} is {what}, but is not declared so")
        require(found or not stated, f"{spec.name!r} is declared as {what}, but is not")
    if contents.maps.get(spec.name) == ():
        raise UnsupportedError(f"the map {spec.name!r} must be read by a DictVectorizer")
    return replace(spec, keys=contents.maps.get(spec.name, ()))


def unpacked(spec: TensorSpec, carriers: Iterator[Value]) -> Item:
    """An input, from the next of the arrays that the inputs cross in."""
    elements = next(carriers)
    check_rank(f"input {spec.name!r}", elements.rank)
    if not boundary.has_layout(spec):
        return elements
    shapes = boundary.shapes_in(ops.known(next(carriers)))
    if shapes is None:
        return None
    parts = ops.split(elements, 0, [math.prod(shape) for shape in shapes]) if shapes else []
    tensors = [ops.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
    return tensors if "sequence" in spec.containers else next(iter(tensors), None)


def packed(spec: TensorSpec, item: Item) -> list[Value]:
    """The arrays that an output crosses in."""
    dtype = boundary.carriers(spec)[0].dtype
    nothing = ops.full([0], 0, dtype)
    if item is None and spec.containers[:1] == ("optional",):
        return [nothing, ops.constant([boundary.ABSENT], INT64)]
    if boundary.has_layout(spec) and "sequence" in spec.containers:
        if not isinstance(item, list):
            raise ModelError(f"output {spec.name!r} is declared as a sequence, but is not one")
        tensors = item
    else:
        tensors = tensors_only([item], "the model's outputs")
    for each in tensors:
        if each.dtype != dtype:
            raise ModelError(f"output {spec.name!r} is declared as {dtype}, but is {each.dtype}")
    if not boundary.has_layout(spec):
        return tensors
    layout = [ops.constant([len(tensors)], INT64)]
    for each in tensors:
        layout += [ops.constant([each.rank], INT64), shape_of(each)]
    flat = (ops.reshape(each, [each.size]) for each in tensors)
    return [ops.concat([nothing, *flat], 0), ops.concat(layout, 0)]
