"""One TFLite or Circle file as a Source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from shohin import ops
from shohin.errors import UnsupportedError
from shohin.formats.source import Lowered, Opener, Source, lowering
from shohin.formats.tflite import FORMAT_NAMES, calibration, editing
from shohin.formats.tflite.checking import check
from shohin.formats.tflite.lowering import Frame, Lowering
from shohin.formats.tflite.model import Model, Tensor
from shohin.formats.tflite.parameters import parameter_arrays
from shohin.formats.tflite.parsing import parse
from shohin.formats.tflite.settings import training_settings
from shohin.formats.tflite.state import zero_state
from shohin.formats.tflite.writing import write_model
from shohin.ir.core import Value
from shohin.specs import Array, Quantization, TensorSpec

LONGEST_TEXT_ENTRY = 2**24


def read_model(contents: memoryview, name: str) -> FlatBufferSource:
    with lowering(name):
        model = parse(contents)
        check(model)
        return FlatBufferSource(model)


def _format(model: Model) -> str:
    name = FORMAT_NAMES[model.identifier]
    if not model.other_signatures:
        return name
    return f"{name} (signatures that are not run: {', '.join(map(repr, model.other_signatures))})"


def _spec(tensor: Tensor, aliases: Sequence[str]) -> TensorSpec:
    quantization = None
    if (affine := tensor.quantization) is not None:
        scale, zero_point = tuple(affine.scale.tolist()), tuple(affine.zero_point.tolist())
        quantization = Quantization(scale, zero_point, affine.axis)
    shape = tuple(None if extent < 0 else extent for extent in tensor.signature)
    others = tuple(alias for alias in aliases if alias != tensor.name)
    return TensorSpec(tensor.name, shape, tensor.dtype, quantization, others)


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
    for number in model.reachable():
        for operator in model.subgraphs[number].operators:
            if operator.kind == "CALL_ONCE":
                run.call(operator.options["init_subgraph_index"], [], trained=False)
    state = {name: value.array for name, value in run.state.items() if value.array is not None}
    if len(state) != len(run.state):
        raise UnsupportedError("a variable's first value is not a constant")
    return state


class FlatBufferSource(Source):
    def __init__(self, model: Model) -> None:
        main = model.main
        self.model = model
        self.format = _format(model)
        self.inputs = [_spec(main.tensors[n], model.input_aliases.get(n, ())) for n in main.inputs]
        self.outputs = [
            _spec(main.tensors[n], model.output_aliases.get(n, ())) for n in main.outputs
        ]
        self.operators = Counter(
            operator.kind
            for number in model.reachable()
            for operator in model.subgraphs[number].operators
        )
        self.parameters = parameter_arrays(model)
        self.state = _initial_state(model)
        self.metadata = _text_entries(model)
        self.training = training_settings(model)

    def _frame(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Frame:
        stand_ins = {name: value for name, value in tensors.items() if name in self.parameters}
        run = Lowering(self.model, stand_ins, {name: tensors[name] for name in self.state})
        return Frame(run, self.model.main, inputs)

    def lower(self, inputs: Sequence[Value], tensors: Mapping[str, Value]) -> Lowered:
        frame = self._frame(inputs, tensors)
        outputs = [frame.value(index) for index in self.model.main.outputs]
        state = frame.run.state
        return Lowered(
            outputs, {name: state[name] for name in state if state[name] is not tensors[name]}
        )

    def with_tensors(self, tensors: Mapping[str, Array]) -> FlatBufferSource:
        return FlatBufferSource(editing.with_parameters(self.model, tensors))

    def calibration_values(
        self, inputs: Sequence[Value], tensors: Mapping[str, Value]
    ) -> Mapping[str, Value]:
        if not any(tensor.is_quantized for tensor in self.model.main.tensors):
            return {}
        return calibration.values_to_measure(self._frame(inputs, tensors))

    def with_ranges(self, ranges: Mapping[str, tuple[float, float]]) -> FlatBufferSource:
        return FlatBufferSource(calibration.with_ranges(self.model, ranges))

    def write(self, open_file: Opener, metadata: Mapping[str, str]) -> None:
        write_model(self.model, open_file(""), metadata)
