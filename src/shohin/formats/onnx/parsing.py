"""From protobuf messages to checked `Body`s. Every unsupported feature is reported together."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, defs

import shohin.formats.onnx.operators  # noqa: F401  (Importing it fills the registry.)
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.onnx import registry, tensors
from shohin.formats.onnx.document import Document
from shohin.formats.onnx.lowering import Context, Item
from shohin.formats.onnx.syntax import Body, Node, Stored
from shohin.graph import ops
from shohin.graph.core import TensorType, Value

MAXIMUM_NODES = 500_000  # With every call of a function counted.
MAXIMUM_NESTING = 32


@dataclass(frozen=True)
class _Scope:
    opset: int | None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # Of the calling node.
    depth: int = 0
    in_function: bool = False
    named: bool = True


def default_opset(imports: Iterable[OperatorSetIdProto]) -> int | None:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), None)


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def _names(values: Iterable[str]) -> tuple[str, ...]:
    """A node's inputs or outputs, less those left out at the end."""
    names = [text(each) for each in values]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


@cache
def _schema(name: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(name, opset) if defs.has(name, opset) else None


@cache
def _attribute_types(schema: defs.OpSchema) -> tuple[dict[str, int], list[str]]:
    attributes: dict[str, Any] = schema.attributes
    types = {name: int(each.type) for name, each in attributes.items()}
    return types, [name for name, each in attributes.items() if each.required]


def _call(*arguments: Item, body: Body, context: Context) -> tuple[Item, ...]:
    return tuple(context.call(body, [*arguments, *[None] * (len(body.inputs) - len(arguments))]))


def _in_running_order(nodes: list[Node], given: set[str]) -> tuple[list[Node], list[str]]:
    """The nodes, in the file's order where it allows, and the names they read from outside."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f"{node.description} writes {name!r}, which already has a value")
            makers[name] = index
    outside: dict[str, None] = {}
    followers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in makers:
                followers[makers[name]].append(index)
                waiting[index] += 1
            elif name not in given:
                outside[name] = None
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[index := heapq.heappop(ready)])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"the graph has a cycle, at or before {stuck.description}")
    return ordered, list(outside)


def _needed(nodes: list[Node], outputs: Sequence[str]) -> list[Node]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


class Parser:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.operators: Counter[str] = Counter()
        self._functions = {
            (each.domain, each.name, each.overload): each for each in document.proto.functions
        }
        self._unknown: Counter[str] = Counter()
        self._refusals: dict[str, str] = {}  # Each reason, with the first node that it holds for.
        self._stored_names: Counter[str] = Counter()
        self._node_count = 0

    def model(self) -> Body:
        proto = self.document.proto
        body = self._graph(proto.graph, _Scope(default_opset(proto.opset_import)))
        self._report()
        if body.captured:
            raise ModelError(f"nothing in the graph gives a value to {body.captured[0]!r}")
        return body

    def _report(self) -> None:
        problems = [f"{node}: {reason}" for reason, node in self._refusals.items()]
        if self._unknown:
            listed = ", ".join(
                name if count == 1 else f"{name} ({count} nodes)"
                for name, count in sorted(self._unknown.items())
            )
            problems.insert(0, f"unsupported operators: {listed}")
        if problems:
            raise UnsupportedError("; ".join(problems))

    def _graph(self, graph: GraphProto, scope: _Scope) -> Body:
        stored = {}
        for tensor in (*graph.initializer, *graph.sparse_initializer):
            dense = tensor if isinstance(tensor, onnx.TensorProto) else None
            name = text((tensor.values if dense is None else dense).name)
            try:
                stored[name] = self._stored(name, self.document.array(tensor), dense, True, scope)
            except UnsupportedError as error:
                self._refusals.setdefault(str(error), f"initializer {name!r}")
        inputs = [text(each.name) for each in graph.input]
        outputs = [text(each.name) for each in graph.output]
        inputs = [name for name in inputs if name not in stored]
        return self._body(graph.node, inputs, outputs, stored, scope)

    def _function(self, function: FunctionProto, call: NodeProto, scope: _Scope) -> Body:
        attributes = {each.name: each for each in function.attribute_proto}
        attributes.update(self._attributes(call, scope))
        opset = default_opset(function.opset_import) or scope.opset
        inner = replace(scope, opset=opset, attributes=attributes, in_function=True)
        outputs = _names(function.output)[: len(_names(call.output))]
        body = self._body(function.node, _names(function.input), outputs, {}, inner)
        if body.captured and not (self._unknown or self._refusals):
            raise ModelError(f"nothing in its function gives a value to {body.captured[0]!r}")
        return body

    def _body(
        self,
        protos: Iterable[NodeProto],
        inputs: Sequence[str],
        outputs: Sequence[str],
        stored: dict[str, Stored],
        scope: _Scope,
    ) -> Body:
        if scope.depth > MAXIMUM_NESTING:
            raise ModelError(f"graphs and functions are nested more than {MAXIMUM_NESTING} deep")
        scope = replace(scope, depth=scope.depth + 1)
        nodes = [node for proto in protos if (node := self._described(proto, stored, scope))]
        given = {*inputs, *stored}
        ordered, outside = _in_running_order(nodes, given)
        given.update(name for node in nodes for name in filter(None, node.outputs))
        captured = dict.fromkeys([*outside, *(name for name in outputs if name not in given)])
        return Body(
            tuple(inputs), tuple(outputs), stored, _needed(ordered, outputs), tuple(captured)
        )

    def _stored(
        self, name: str, array: Any, proto: onnx.TensorProto | None, listed: bool, scope: _Scope
    ) -> Stored:
        if scope.in_function:  # All of a function's calls share it, so it cannot be replaced.
            return Stored("", array, None, False)
        self._stored_names[name] += 1
        count = self._stored_names[name]
        return Stored(name if count == 1 else f"{name}#{count}", array, proto, listed)

    def _described(self, proto: NodeProto, stored: dict[str, Stored], scope: _Scope) -> Node | None:
        self._node_count += 1
        if self._node_count > MAXIMUM_NODES:
            raise ModelError(f"the model has more than {MAXIMUM_NODES} nodes")
        label = text(proto.name or next(iter(proto.output), ""))
        description = f"{text(proto.op_type)} {label!r}"
        try:
            node = self._node(proto, stored, scope)
        except ModelError as error:
            raise ModelError(f"{description}: {error}") from None
        except UnsupportedError as error:
            self._refusals.setdefault(str(error), description)
            return None
        if node and scope.named:
            node.description = description
        return node

    def _node(self, proto: NodeProto, stored: dict[str, Stored], scope: _Scope) -> Node | None:
        name, inputs, outputs = text(proto.op_type), _names(proto.input), _names(proto.output)
        node = Node(name, "", self._node_count, scope.opset or 0, inputs, outputs, _call, {})
        standard = proto.domain in ("", "ai.onnx")
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            node.operator = f"{text(proto.domain)}.{name}"
            node.keywords = {"body": self._function(function, proto, scope)}
            node.wants_context = node.takes_containers = True
            return node
        full_name = name if standard else f"{text(proto.domain)}.{name}"
        self.operators[full_name] += scope.named
        if not standard or not (name in registry.OPERATORS or name in registry.EXPANDED):
            self._unknown[full_name] += 1
            return None
        attributes = self._attributes(proto, scope)
        schema = _checked_schema(node, attributes, scope.opset)
        operator = registry.find(name, node.opset)
        if operator is None:
            node.function = _Expansion(self.document, schema, node, attributes)
            node.wants_context = True
            return node
        keywords = {key: self._value(each, scope) for key, each in attributes.items()}
        for key, value in keywords.items():
            operator.check_attribute(key, value)
        operator.check_inputs(inputs, keywords)
        if name == "Constant":
            tensor = attributes["value"].t if "value" in attributes else None
            array = operator.function(**keywords).array
            stored[outputs[0]] = self._stored(outputs[0], array, tensor, False, scope)
            return None
        for parameter in operator.positional:
            if parameter.name in keywords:
                keywords[parameter.name] = ops.constant(keywords[parameter.name])
        node.function, node.keywords = operator.function, keywords
        node.wants_context = "context" in operator.parameters
        node.takes_containers = operator.takes_containers
        return node

    def _attributes(self, proto: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
        found = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                found[text(attribute.name)] = attribute
            elif attribute.ref_attr_name in scope.attributes:
                found[text(attribute.name)] = scope.attributes[attribute.ref_attr_name]
        return found

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return np.array(attribute.ints, np.int64).tolist()
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.STRINGS:
                return [text(each) for each in attribute.strings]
            case AttributeProto.TENSOR:
                return self.document.array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.document.array(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scope)
        return onnx.helper.get_attribute_value(attribute)


def _checked_schema(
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


class _Expansion:
    """A standard operator, built from its function body, which may depend on its inputs' types."""

    def __init__(
        self,
        document: Document,
        schema: defs.OpSchema,
        node: Node,
        attributes: Mapping[str, AttributeProto],
    ) -> None:
        if len(node.inputs) < schema.min_input or not all(node.inputs[: schema.min_input]):
            raise ModelError(f"it needs {schema.min_input} inputs")
        self._document, self._schema, self._opset = document, schema, node.opset
        self._proto = onnx.helper.make_node(node.operator, node.inputs, node.outputs)
        for name, definition in schema.attributes.items():
            attribute = attributes.get(name, definition.default_value)
            if attribute.type:
                self._proto.attribute.append(attribute)
                self._proto.attribute[-1].name = name
        self._body = lru_cache(maxsize=4)(self._build)

    def __call__(self, *arguments: Value | None, context: Context) -> tuple[Item, ...]:
        body = self._body(tuple(each and each.type for each in arguments))
        return _call(*arguments, body=body, context=context)

    def _build(self, types: tuple[TensorType | None, ...]) -> Body:
        schema: Any = self._schema
        described = [
            onnx.helper.make_tensor_type_proto(tensors.type_code(each.dtype), each.shape)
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
        version = max((each for each in versions if each <= self._opset), default=min(versions))
        if fixed:
            serialised = schema.get_function_with_opset_version(version)
        else:
            serialised = schema.get_context_dependent_function_with_opset_version(
                version,
                self._proto.SerializeToString(),
                [each.SerializeToString() for each in described],
            )
        if not serialised:
            raise ModelError("its inputs and attributes do not fit its definition")
        parser = Parser(self._document)
        function = FunctionProto.FromString(serialised)
        body = parser._function(function, self._proto, _Scope(version, named=False))
        parser._report()
        return body
