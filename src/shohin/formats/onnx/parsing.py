"""From protobuf messages to checked `Body`s. Every unsupported feature is reported together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, defs

import shohin.formats.onnx.operators  # noqa: F401  (Importing it fills the registry.)
from shohin import ops
from shohin.errors import ModelError, UnsupportedError
from shohin.formats.onnx import ordering, registry, schemas, wire
from shohin.formats.onnx.document import Document, text
from shohin.formats.onnx.lowering import Context, Item
from shohin.formats.onnx.syntax import Body, Node, Stored
from shohin.ir.core import TensorType, Value
from shohin.specs import Array

MAXIMUM_NESTING = 32


@dataclass(frozen=True)
class _Scope:
    opset: int | None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)  # Of the calling node.
    depth: int = 0
    in_function: bool = False
    named: bool = True  # False inside a standard operator's body, which users never see.


def default_opset(imports: Iterable[OperatorSetIdProto]) -> int | None:
    return next((each.version for each in imports if each.domain in ("", "ai.onnx")), None)


def _names(values: Iterable[str]) -> tuple[str, ...]:
    """The names of a node's inputs or outputs, without the empty ones at the end."""
    names = [text(each) for each in values]
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _check_depth(depth: int) -> None:
    if depth > MAXIMUM_NESTING:
        raise ModelError(f"graphs and functions are nested more than {MAXIMUM_NESTING} deep")


def _call(*arguments: Item, body: Body, context: Context) -> tuple[Item, ...]:
    return tuple(context.call(body, [*arguments, *[None] * (len(body.inputs) - len(arguments))]))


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
        # Each string's number. The first is the standard's default for a label that is unknown.
        self.strings = {"_Unused": 0}

    def model(self) -> Body:
        proto = self.document.proto
        wire.check_node_count(self._size(proto.graph.node, {}, 0))
        body = self._graph(proto.graph, _Scope(default_opset(proto.opset_import)))
        self._report()
        if body.captured:
            raise ModelError(f"nothing in the graph gives a value to {body.captured[0]!r}")
        return body

    def _size(self, nodes: Sequence[NodeProto], sizes: dict[int, int], depth: int) -> int:
        """Count the nodes that parsing would make. `sizes` remembers each function's count."""
        _check_depth(depth)
        count = len(nodes)
        for node in nodes:
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    count += self._size(attribute.g.node, sizes, depth + 1)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                if id(function) not in sizes:
                    sizes[id(function)] = self._size(function.node, sizes, depth + 1)
                count += sizes[id(function)]
        return count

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
                array = self._array(tensor)
                stored[name] = self._stored(name, array, dense, scope, is_initializer=True)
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
        pairs = zip(_names(function.output), _names(call.output), strict=False)
        outputs = [own if wanted else "" for own, wanted in pairs]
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
        _check_depth(scope.depth)
        scope = replace(scope, depth=scope.depth + 1)
        nodes = [node for proto in protos if (node := self._described(proto, stored, scope))]
        given = {*inputs, *stored}
        ordered, outside = ordering.in_running_order(nodes, given)
        given.update(name for node in nodes for name in node.outputs)
        captured = dict.fromkeys(
            [*outside, *(name for name in filter(None, outputs) if name not in given)]
        )
        return Body(
            tuple(inputs),
            tuple(outputs),
            stored,
            ordering.needed(ordered, outputs),
            tuple(captured),
        )

    def _stored(
        self,
        name: str,
        array: Array,
        proto: onnx.TensorProto | None,
        scope: _Scope,
        *,
        is_initializer: bool,
    ) -> Stored:
        if proto is not None and proto.data_type == onnx.TensorProto.STRING:
            return Stored("", array, None, False, holds_strings=True)
        # Every call of the function shares this tensor, so training cannot replace it.
        if scope.in_function:
            return Stored("", array, None, False)
        self._stored_names[name] += 1
        count = self._stored_names[name]
        return Stored(name if count == 1 else f"{name}#{count}", array, proto, is_initializer)

    def _described(self, proto: NodeProto, stored: dict[str, Stored], scope: _Scope) -> Node | None:
        """Parse one node, and put its name on it and on any error that it raises."""
        self._node_count += 1
        wire.check_node_count(self._node_count)  # A graph given to a function counts at each use.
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
        """Parse one node.

        An unknown operator gives None, as does a Constant, which joins `stored`.
        """
        name, inputs, outputs = text(proto.op_type), _names(proto.input), _names(proto.output)
        node = Node(name, "", self._node_count, scope.opset or 0, inputs, outputs, _call, {})
        if proto.domain not in ("", "ai.onnx"):
            node.operator = name = f"{text(proto.domain)}.{name}"
        if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
            node.keywords = {"body": self._function(function, proto, scope)}
            node.is_call = node.wants_context = node.takes_containers = True
            return node
        self.operators[name] += 1
        if name not in registry.OPERATORS and name not in registry.EXPANDED:
            self._unknown[name] += 1
            return None
        attributes = self._attributes(proto, scope)
        if name in registry.EXTENSIONS:
            schemas.check_extension(node, attributes)
        else:
            schema = schemas.checked_schema(node, attributes, scope.opset)
            if name in registry.EXPANDED:
                call = schemas.with_defaults(schema, node, attributes)
                node.function, node.wants_context = self._expansion(schema, call, node.opset), True
                return node
        operator = registry.find(name, node.opset)
        keywords = {key: self._value(each, scope) for key, each in attributes.items()}
        for key, value in keywords.items():
            operator.check_attribute(key, value)
            kind = operator.parameters[key].annotation
            if kind == registry.Strings:
                keywords[key] = self._numbered(value)
            elif kind == registry.String:
                (keywords[key],) = self._numbered([value])
            is_text = attributes[key].t.data_type == onnx.TensorProto.STRING
            if is_text or (kind == registry.Strings and value):
                node.string_attributes |= {key}
        operator.check_inputs(inputs, keywords)
        if name == "Constant":
            tensor = attributes["value"].t if "value" in attributes else None
            array = operator.function(**keywords).array
            stored[outputs[0]] = self._stored(
                outputs[0], array, tensor, scope, is_initializer=False
            )
            return None
        for parameter in operator.positional:
            if parameter.name in keywords:
                keywords[parameter.name] = ops.constant(keywords[parameter.name])
        node.function, node.keywords = operator.function, keywords
        node.wants_context = "context" in operator.parameters
        node.takes_containers = operator.takes_containers
        return node

    def _expansion(
        self, schema: defs.OpSchema, call: NodeProto, opset: int
    ) -> Callable[..., tuple[Item, ...]]:
        """Lower a standard operator by its function body, which may depend on its inputs' types."""

        @lru_cache(maxsize=4)
        def body(*types: TensorType | None) -> Body:
            function, version = schemas.function_body(schema, call, opset, types)
            parser = Parser(self.document)
            parsed = parser._function(function, call, _Scope(version, named=False))
            parser._report()
            return parsed

        def lower(*arguments: Value | None, context: Context) -> tuple[Item, ...]:
            types = (each and each.type for each in arguments)
            return _call(*arguments, body=body(*types), context=context)

        return lower

    def _attributes(self, proto: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
        found = {}
        for attribute in proto.attribute:
            if not attribute.ref_attr_name:
                found[text(attribute.name)] = attribute
            elif attribute.ref_attr_name in scope.attributes:
                found[text(attribute.name)] = scope.attributes[attribute.ref_attr_name]
        return found

    def _numbered(self, strings: Iterable[str | bytes]) -> list[int]:
        return [self.strings.setdefault(text(each), len(self.strings)) for each in strings]

    def _array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.TensorProto) and tensor.data_type == tensor.STRING:
            numbers = self._numbered(tensor.string_data)
            tensor = onnx.TensorProto(
                name=tensor.name, data_type=tensor.INT64, dims=tensor.dims, int64_data=numbers
            )
        return self.document.array(tensor)

    def _value(self, attribute: AttributeProto, scope: _Scope) -> Any:
        match attribute.type:
            case AttributeProto.INT:
                return attribute.i
            case AttributeProto.INTS:
                return list(attribute.ints)
            case AttributeProto.STRING:
                return text(attribute.s)
            case AttributeProto.STRINGS:
                return [text(each) for each in attribute.strings]
            case AttributeProto.TENSOR:
                return self._array(attribute.t)
            case AttributeProto.SPARSE_TENSOR:
                return self.document.array(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._graph(attribute.g, scope)
        return onnx.helper.get_attribute_value(attribute)
