"""Changes to a model's main graph that keep it valid when its weights change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from shohin.formats.onnx.document import Document, all_graphs
from shohin.formats.onnx.parameters import Role, role_of
from shohin.formats.onnx.syntax import Body
from shohin.specs import Shape

_FIRST_IR_WITH_PLAIN_INITIALIZERS = 4

# Checkpoints store the copies' names. Spelling out more would make loading quadratic.
_SPELT_COPIES = 1024


class Editor:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.graph = graph = document.proto.graph
        self.makers = {name: node for node in graph.node for name in node.output}
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        self.uses: Counter[str] = Counter()
        self._copies: Counter[str] = Counter()
        for each in all_graphs(graph):
            self.uses.update(name for node in each.node for name in node.input)
            self.uses.update(output.name for output in each.output)

    def tensor(self, name: str) -> TensorProto | None:
        maker = self.makers.get(name)
        if maker is not None and maker.op_type == "Constant":
            return next((each.t for each in maker.attribute if each.name == "value"), None)
        return self.tensors.get(name)

    def add_copy(self, tensor: TensorProto, name: str) -> TensorProto:
        self.graph.initializer.append(tensor)
        copy: TensorProto = self.graph.initializer[-1]
        copy.name = name
        self.tensors[name] = copy
        if self.document.proto.ir_version < _FIRST_IR_WITH_PLAIN_INITIALIZERS:
            self.graph.input.append(helper.make_tensor_value_info(name, copy.data_type, copy.dims))
        return copy

    def give_own_copy(self, node: NodeProto, position: int, tensor: TensorProto) -> TensorProto:
        name = original = node.input[position]
        self.uses[original] -= 1
        while name in self.uses or name in self.makers or name in self.tensors:
            self._copies[original] += 1
            number = self._copies[original]
            name = original + (".copy" * number if number <= _SPELT_COPIES else f".copy{number}")
        node.input[position] = name
        self.uses[name] = 1
        return self.add_copy(tensor, name)


def untie_settings(document: Document) -> None:
    """Give statistics and settings tensors of their own where they share a weight's.

    Exporters merge equal tensors, so a new layer's variance and its scale, both all ones, are one
    initializer. Training the scale must leave the variance alone.
    """
    editor = Editor(document)
    aliases = {name: name for name in editor.tensors}
    uses: list[tuple[NodeProto, int, Role]] = []
    for node in editor.graph.node:
        for position, name in enumerate(node.input):
            if name in aliases and node.op_type == "Identity" and len(node.output) == 1:
                aliases[node.output[0]] = aliases[name]
            elif name in aliases:
                uses.append((node, position, role_of(str(node.op_type), position)))
    trained = {aliases[node.input[at]] for node, at, role in uses if role is Role.WEIGHT}
    replaced_aliases = set()
    for node, position, role in uses:
        name = node.input[position]
        tensor = editor.tensors[aliases[name]]
        merged = role is Role.STATISTIC and name != tensor.name
        tied = role in (Role.STATISTIC, Role.SETTING) and tensor.name in trained
        if not (merged or tied) or not isinstance(name, str):
            continue
        if name != tensor.name and editor.uses[name] == 1:
            replaced_aliases.add(name)
            editor.add_copy(tensor, name)
        else:
            editor.give_own_copy(node, position, tensor)
    for index in reversed(range(len(editor.graph.node))):
        if not replaced_aliases.isdisjoint(editor.graph.node[index].output):
            del editor.graph.node[index]


def _class_axis(shape: Sequence[int], count: int) -> int | None:
    """Of the axes with `count` elements: that of a pooled image's channels, or else the last."""
    axes = [axis for axis, extent in enumerate(shape) if extent == count]
    if 1 in axes and all(extent == 1 for extent in shape[2:]):
        return 1
    return axes[-1] if axes else None


def _follow_target(editor: Editor, node: NodeProto, position: int, old: int, new: int) -> bool:
    """Change the class count in the shape that this input is, or is put together from."""
    name = node.input[position]
    tensor, maker = editor.tensor(name), editor.makers.get(name)
    if tensor is not None:
        target = editor.document.array(tensor).copy()
        axis = _class_axis(target.reshape(-1).tolist(), old)
        if axis is None or (-1 in target and axis == 0 and target.size > 1):
            return False
        target.reshape(-1)[axis] = new
        if editor.uses[name] > 1:
            tensor = editor.give_own_copy(node, position, tensor)
        editor.document.store(tensor, target)
        return True
    if maker is None:
        return False
    if maker.op_type == "Constant":
        for attribute in maker.attribute:
            if (axis := _class_axis(attribute.ints, old)) is not None:
                attribute.ints[axis] = new
                return True
    if maker.op_type in ("Cast", "Identity", "Reshape", "Unsqueeze"):
        return _follow_target(editor, maker, 0, old, new)
    parts = reversed(range(len(maker.input))) if maker.op_type == "Concat" else ()
    return any(_follow_target(editor, maker, part, old, new) for part in parts)


def _restate(info: ValueInfoProto, old: int, new: int) -> None:
    dimensions = info.type.tensor_type.shape.dim
    axis = _class_axis([each.dim_value for each in dimensions], old)
    if axis is not None:
        dimensions[axis].dim_value = new


def _is_ambiguous(info: ValueInfoProto, count: int) -> bool:
    extents = [each.dim_value for each in info.type.tensor_type.shape.dim]
    return count == 1 or extents.count(count) > 1


def _restate_all(graph: GraphProto, after: set[str], old: int, new: int) -> None:
    for index in reversed(range(len(graph.value_info))):
        info = graph.value_info[index]
        if info.name in after and _is_ambiguous(info, old):
            del graph.value_info[index]  # These are only hints, and a wrong one is an error.
    for info in (*graph.value_info, *graph.output):
        if info.name in after:
            _restate(info, old, new)


def follow_shapes(
    document: Document, body: Body, shapes: Mapping[str, tuple[Shape, Shape]]
) -> None:
    """Bring what the file states into line with tensors that went from one shape to another."""
    editor = Editor(document)
    for info in (*editor.graph.input, *editor.graph.value_info):
        if info.name in shapes:
            element = info.type.tensor_type.elem_type
            info.type.CopyFrom(helper.make_tensor_type_proto(element, shapes[info.name][1]))
    changes: dict[tuple[int, int], set[str]] = {}
    for name, (before, now) in shapes.items():
        for old, new in zip(before, now, strict=True):
            if old != new:
                changes.setdefault((old, new), set()).add(name)
    for (old, new), names in changes.items():
        after = set(names)
        for node in body.nodes:
            if not after.isdisjoint(node.reads):
                if node.operator == "Reshape" and node.inputs[0] in after:
                    _follow_target(editor, editor.makers[node.outputs[0]], 1, old, new)
                after.update(node.outputs)
        _restate_all(editor.graph, after - names, old, new)


def _all_nodes(document: Document) -> Iterator[NodeProto]:
    holders = [*all_graphs(document.proto.graph), *document.proto.functions]
    return (node for holder in holders for node in holder.node)


def _uses_batch(node: NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and (
        len(node.output) > 1 or any(a.i for a in node.attribute if a.name == "training_mode")
    )


def uses_batch_statistics(document: Document) -> bool:
    return any(map(_uses_batch, _all_nodes(document)))


def leave_training_mode(document: Document) -> bool:
    """Make dropout and batch normalisation infer, so that the trainer decides what they do.

    Gives whether any was in training mode.
    """
    editor, changed = Editor(document), False
    makers = {name: node for node in _all_nodes(document) for name in node.output}
    given = {each.name for each in editor.graph.input} - editor.tensors.keys()
    for node in _all_nodes(document):
        if any(editor.uses[name] for name in node.output[1:] if name):
            continue
        if node.op_type == "Dropout" and len(node.input) > 2:
            name = node.input[2]
            while name in makers and makers[name].op_type in ("Identity", "Cast"):
                name = makers[name].input[0]
            if name not in given and (name not in makers or makers[name].op_type == "Constant"):
                del node.input[2:]
                changed = True
        elif _uses_batch(node):
            del node.output[1:]
            for attribute in node.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0
            changed = True
    return changed
