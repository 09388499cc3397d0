"""The model's inputs, outputs and metadata, under the names and types that OpenVINO gives them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from xml.etree.ElementTree import Element

from shohin.errors import ModelError
from shohin.formats.openvino.document import MAXIMUM_RANK, Layer, integer, items, tensor_names
from shohin.formats.openvino.elements import BY_SPELLING, ElementType, element_type
from shohin.formats.source import lowering
from shohin.ir.dtypes import FLOAT32, INT32
from shohin.ir.shapes import require
from shohin.specs import DType, TensorSpec


def partial_shape(text: str) -> tuple[int | None, ...] | None:
    """ "?", "-1" and a range such as "4..8" are free dimensions, and "..." is a free rank."""
    text = text.strip().removeprefix("[").removesuffix("]")
    if text == "...":
        return None
    extents = [
        -1 if each == "?" or ".." in each else integer(each, "shape") for each in items(text)
    ]
    require(
        min(extents, default=0) >= -1 and len(extents) <= MAXIMUM_RANK,
        f"a tensor of shape {extents} cannot exist",
    )
    return tuple(None if extent == -1 else extent for extent in extents)


def stated_type(result: Layer) -> ElementType | None:
    return BY_SPELLING.get(result.inputs[0].element.get("precision", "").lower())


def output_type(result: Layer, computed: DType, version: int) -> DType:
    """The type of a model's output. IR version 10 has only int32 and float32 outputs."""
    if version == 10:
        return INT32 if computed.kind in "iu" and computed.itemsize >= 4 else FLOAT32
    stated = stated_type(result)
    return stated.dtype if stated and stated.computed == computed else computed


def _named(spec: TensorSpec, names: Sequence[str], version: int) -> TensorSpec:
    """The first of a tensor's names in sorted order is OpenVINO's `any_name`."""
    first, *others = sorted({*names, spec.name} if version == 10 or not names else set(names))
    aliases = [name for name in dict.fromkeys([*others, spec.name]) if name != first]
    return replace(spec, name=first, aliases=tuple(aliases))


def _distinct(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    """Make names unique by adding a position, and drop aliases that could mean another tensor."""
    taken: set[str] = set()
    names = []
    for position, spec in enumerate(specs):
        name = spec.name
        while name in taken:
            name = f"{name}#{position}"
        taken.add(name)
        names.append(name)
    distinct = []
    for name, spec in zip(names, specs, strict=True):
        aliases = tuple(alias for alias in spec.aliases if alias not in taken)
        taken.update(aliases)
        distinct.append(replace(spec, name=name, aliases=aliases))
    return distinct


def input_specs(parameters: Sequence[Layer], version: int) -> list[TensorSpec]:
    specs = []
    for layer in parameters:
        with lowering(str(layer)):
            if not {"element_type", "shape"} <= layer.attributes.keys() or not layer.outputs:
                raise ModelError("expected an element_type, a shape and an output port")
            type = element_type(layer.attributes["element_type"])
            dtype = FLOAT32 if version == 10 and type.name == "f16" else type.whole()
            spec = TensorSpec(layer.name, partial_shape(layer.attributes["shape"]), dtype)
        specs.append(_named(spec, tensor_names(layer.outputs[0].get("names", "")), version))
    return _distinct(specs)


def output_specs(results: Sequence[Layer], version: int) -> list[TensorSpec]:
    """The model's outputs, with the shapes and types that their ports state."""
    specs = []
    for result in results:
        (port,) = result.inputs
        suffix = f".{port.position}" if len(port.layer.outputs) > 1 else ""
        shape = tuple(None if extent < 0 else extent for extent in port.dimensions)
        stated = stated_type(result)
        dtype = output_type(result, stated.computed if stated else FLOAT32, version)
        names = result.element.get("output_names") or port.element.get("names", "")
        spec = TensorSpec(port.layer.name + suffix, shape, dtype)
        specs.append(_named(spec, tensor_names(names), version))
    return _distinct(specs)


def metadata_key(entry: Element) -> str:
    return entry.get("name", entry.tag) if entry.tag == "info" else entry.tag


def read_metadata(group: Element | None, prefix: str = "") -> dict[str, str]:
    """The entries of <rt_info>. A nested one's key is its path, joined by slashes."""
    found = {}
    for entry in [] if group is None else group:
        key = prefix + metadata_key(entry)
        if "value" in entry.attrib:
            found[key] = entry.attrib["value"]
        found.update(read_metadata(entry, f"{key}/"))
    return found
