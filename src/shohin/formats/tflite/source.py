"""One TFLite or Circle file as a Source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.heads import Head
from shohin.formats.source import Lowered, Opener, Source, lowering
from shohin.formats.tflite import FORMAT_NAMES, editing, grids, heads
from shohin.formats.tflite.checking import check
from shohin.formats.tflite.lowering import Frame, Lowering
from shohin.formats.tflite.metadata import summary
from shohin.formats.tflite.model import Model, Tensor
from shohin.formats.tflite.parameters import parameters_and_buffers
from shohin.formats.tflite.parsing import parse
from shohin.formats.tflite.settings import training_settings
from shohin.formats.tflite.state import zero_state
from shohin.formats.tflite.writing import write_model
from shohin.ir.core import Value
from shohin.specs import Array, Quantization, Shape, TensorSpec

LONGEST_TEXT_ENTRY = 2**24


def read_model(
    contents: memoryview, name: str, signature: str | None = None, revealed: Sequence[str] = ()
) -> FlatBufferSource:
    with lowering(name):
        model = parse(contents)
        if signature is not None:
            model = model.choosing(signature)
        check(model)
        return FlatBufferSource(model, revealed)


def _format(model: Model) -> str:
    name = FORMAT_NAMES[model.identifier]
    if not model.other_signatures:
        return name
    return f"{name} (other signatures: {', '.join(map(repr, model.other_signatures))})"


def _spec(tensor: Tensor, names: Sequence[str]) -> TensorSpec:
    quantization = None
    if (affine := tensor.quantization) is not None:
        scale, zero_point = tuple(affine.scale.tolist()), tuple(affine.zero_point.tolist())
        quantization = Quantization(scale, zero_point, affine.axis)
    shape = tuple(None if extent < 0 else extent for extent in tensor.signature)
    name, *aliases = dict.fromkeys(names)
    return TensorSpec(name, shape, tensor.dtype, quantization, tuple(aliases))


def _boundary(model: Model) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """A chosen signature's names come first. Otherwise they are aliases of the tensors' own."""
    tensors = model.main.tensors

    def named(index: int, sides: Iterable[Mapping[str, int]]) -> TensorSpec:
        given = [name for side in sides for name, each in side.items() if each == index]
        own = [tensors[index].name]
        return _spec(tensors[index], given + own if model.chosen else own + given)

    if chosen := model.chosen:
        return (
            [named(index, [chosen.inputs]) for index in model.main.inputs],
            [named(index, [{name: index}]) for name, index in chosen.outputs.items()],
        )
    signatures = [each for each in model.signatures.values() if each.subgraph == 0]
    return (
        [named(index, (each.inputs for each in signatures)) for index in model.main.inputs],
        [named(index, (each.outputs for each in signatures)) for index in model.main.outputs],
    )


def _text_entries(model: Model) -> dict[str, str]:
    """The metadata that is text. Other entries are written back, but not shown."""
    entries = {}
    for name, contents in model.metadata.items():
        text = contents[:LONGEST_TEXT_ENTRY].tobytes().rstrip(b"\0").decode(errors="replace")
        if contents.size <= LONGEST_TEXT_ENTRY and not {"\0", "\ufffd"} & set(text):
            entries[name] = text
    return entries


def _initial_state(model: Model) -> dict[str, Array]:
    """Zeros, then whatever the subgraphs that run once assign."""
    run = Lowering(
        model, {}, {name: ops.constant(each) for name, each in zero_state(model).items()}
    )
    for number in model.initializers:
        run.call(number, [], trained=False)
    state = {name: value.array for name, value in run.state.items() if value.array is not None}
    if len(state) != len(run.state):
        raise UnsupportedError("a variable's first value is not a constant")
    return state


class FlatBufferSource(Source):
    def __init__(self, model: Model, revealed: Sequence[str] = ()) -> None:
        self.model = model
        self.format = _format(model)
        self.inputs, outputs = _boundary(model)
        numbers = {tensor.name: index for index, tensor in enumerate(model.main.tensors)}
        self._results = [*model.outputs, *(numbers[name] for name in revealed)]
        self.outputs = outputs + [_spec(model.main.tensors[numbers[n]], [n]) for n in revealed]
        self.operators = Counter(
            operator.kind
            for number in model.reachable()
            for operator in model.subgraphs[number].operators
        )
        self.parameters, self.buffers = parameters_and_buffers(model)
        self.ranges = list(grids.growing(model.main))
        self.state = _initial_state(model)
        self.metadata = _text_entries(model) | summary(model)
        self.training = training_settings(model)

    def _frame(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Frame:
        stand_ins = {name: value for name, value in tensors.items() if name not in self.state}
        run = Lowering(self.model, stand_ins, {name: tensors[name] for name in self.state})
        return Frame(run, self.model.main, inputs)

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        frame = self._frame(inputs, tensors)
        outputs = [frame.value(index) for index in self._results]
        state = frame.run.state
        return Lowered(
            outputs, {name: state[name] for name in state if state[name] is not tensors[name]}
        )

    def tensor_shapes(self, shapes: Sequence[Shape]) -> dict[int, Shape]:
        """The shape of each tensor that is computed, by its number, for inputs of these shapes."""
        pairs = zip(shapes, self.inputs, strict=True)
        inputs = [ops.argument(shape, spec.dtype) for shape, spec in pairs]
        tensors = {name: ops.argument(a.shape, a.dtype) for name, a in self.state.items()}
        return {index: each.shape for index, each in self._frame(inputs, tensors).values.items()}

    def with_tensors(self, tensors: Mapping[str, Array]) -> FlatBufferSource:
        return FlatBufferSource(editing.with_parameters(self.model, tensors))

    def step_of(self, name: str) -> Array | None:
        tensor = self._by_name[name]
        return tensor.affine.shaped(len(tensor.shape))[0] if tensor.is_quantized else None

    @cached_property
    def _by_name(self) -> dict[str, Tensor]:
        return {each.name: each for graph in self.model.subgraphs for each in graph.tensors}

    def with_head(self, head: Head) -> FlatBufferSource:
        return FlatBufferSource(heads.with_head(self.model, head))

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        write_model(self.model, open_file(""), metadata)
