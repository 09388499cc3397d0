"""From a Model to graph values.

A quantised tensor's value is its raw integers. Downstream of a weight that is being trained it
is the real numbers instead, so that gradients flow: such tensors are called trained here.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shohin import ops
from shohin.errors import ModelError
from shohin.formats.source import lowering
from shohin.formats.tflite.blockwise import expanded, with_block_layers
from shohin.formats.tflite.checking import describe
from shohin.formats.tflite.layer import Layer, raw, real
from shohin.formats.tflite.model import ABSENT, MAXIMUM_OPERATORS, Model, Operator, Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS, Definition, Kind
from shohin.formats.tflite.state import state_names
from shohin.formats.tflite.storage import decode, integer_range
from shohin.formats.tflite.tensor_lists import with_row_updates
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64, is_float
from shohin.ir.quantized import widen_weights
from shohin.ir.shapes import require


class Lowering:
    """One pass over a model. `state` follows the variables as operators assign them."""

    def __init__(self, model: Model, stand_ins: Mapping[str, Value], state: Mapping[str, Value]):
        self.model = model
        self.stand_ins = stand_ins
        self.state = dict(state)
        self.allowance = MAXIMUM_OPERATORS

    def state_touched(self, subgraphs: Sequence[int]) -> list[str]:
        return state_names(self.model, subgraphs)

    def trains(self, subgraphs: Sequence[int]) -> bool:
        return any(
            tensor.name in self.stand_ins
            for number in self.model.reachable(subgraphs)
            for tensor in self.model.subgraphs[number].tensors
        )

    def call(self, number: int, arguments: Sequence[Value], trained: bool) -> list[Value]:
        """Lower a subgraph, from real numbers to real numbers."""
        subgraph = self.model.subgraphs[number]
        require(
            len(arguments) == len(subgraph.inputs),
            f"subgraph {number} takes {len(subgraph.inputs)} inputs, not {len(arguments)}",
        )
        # Subgraphs that call others twice over would multiply without end.
        self.allowance -= len(subgraph.operators) + len(subgraph.tensors)
        require(self.allowance > 0, f"the subgraphs unfold to over {MAXIMUM_OPERATORS} operators")
        if not trained:
            declared = [subgraph.tensors[index] for index in subgraph.inputs]
            arguments = list(map(raw, arguments, declared))
        frame = Frame(self, subgraph, arguments)
        return [frame.real(index) for index in subgraph.outputs]


class Frame:
    """The values of one subgraph's tensors, for these inputs."""

    def __init__(self, run: Lowering, subgraph: Subgraph, inputs: Sequence[Value]) -> None:
        self.run = run
        self.subgraph = subgraph
        self.tensors = subgraph.tensors
        self.values = dict(zip(subgraph.inputs, inputs, strict=True))
        self.trained = {
            index
            for index, tensor in enumerate(self.tensors)
            if tensor.name in run.stand_ins
            or (tensor.is_quantized and index in self.values and is_float(self.values[index].dtype))
        }
        operators = with_block_layers(subgraph, with_row_updates(subgraph))
        layers = [n for n, each in enumerate(operators) if OPERATORS[each.kind].product]
        last_layer = max(layers, default=0)
        for position, operator in enumerate(operators):
            with lowering(describe(subgraph, operator)):
                self._lower(operator, is_hidden=position < last_layer)

    def value(self, index: int) -> Value:
        tensor = self.tensors[index]
        if index not in self.values:
            if tensor.is_variable:
                return self.run.state[tensor.name]
            self.values[index] = self._constant(tensor)
        return self.values[index]

    def real(self, index: int) -> Value:
        tensor = self.tensors[index]
        return real(self.value(index), tensor) if tensor.is_quantized else self.value(index)

    def _constant(self, tensor: Tensor) -> Value:
        if tensor.name in self.run.stand_ins:
            stand_in = self.run.stand_ins[tensor.name]
            require(stand_in.shape == tensor.shape, f"{tensor.name!r} is not {stand_in.type}")
            return stand_in
        if tensor.stored is None:
            return ops.full(tensor.shape, 0, tensor.dtype)  # Checking lets only empty ones by.
        return ops.constant(expanded(tensor, self.tensors) if tensor.blocking else decode(tensor))

    def _lower(self, operator: Operator, is_hidden: bool) -> None:
        definition = OPERATORS[operator.kind]
        is_trained = not self.trained.isdisjoint(operator.inputs) or (
            bool(operator.subgraphs) and self.run.trains(operator.subgraphs)
        )
        as_they_are = definition.kind == Kind.RAW or (
            not is_trained and self._stays_raw(operator, definition)
        )
        is_integer = (
            as_they_are
            and definition.kind != Kind.RAW
            and self.tensors[operator.outputs[0]].is_quantized
        )
        operands = [
            None if index == ABSENT else self._operand(index, as_they_are, n in definition.weights)
            for n, index in enumerate(operator.inputs)
        ]
        options = {
            name: operator.options[name] for name in definition.options if name in operator.options
        }
        layer = Layer(self.run, self.subgraph, operator, is_integer, is_trained)
        results = definition.function(layer, *operands, **options)
        results = [results] if isinstance(results, Value) else results
        require(
            len(results) == len(operator.outputs),
            f"there are {len(results)} outputs, but the file lists {len(operator.outputs)}",
        )
        for index, result in zip(operator.outputs, results, strict=True):
            tensor = self.tensors[index]
            if is_trained:
                self.trained.add(index)
            if is_trained and tensor.is_quantized and is_float(result.dtype):
                rectify = is_hidden and definition.rectifiable and not options.get("activation")
                self.values[index] = _implied_activation(result, tensor) if rectify else result
            else:
                self.values[index] = _as_declared(result, tensor)

    def _operand(self, index: int, as_it_is: bool, is_weight: bool) -> Value:
        if as_it_is:
            return self.value(index)
        value = real(self.value(index), self.tensors[index]) if is_weight else self.real(index)
        return widen_weights(value) if is_float(value.dtype) else value

    def _stays_raw(self, operator: Operator, definition: Definition) -> bool:
        """Whether an operator that no trained weight reaches works on raw integers."""
        if definition.kind == Kind.REAL or not operator.outputs:
            return False
        output = self.tensors[operator.outputs[0]]
        inputs = {n: self.tensors[i] for n, i in enumerate(operator.inputs) if i != ABSENT}
        if definition.kind == Kind.MOVING:
            # LiteRT copies a single input's bytes whatever the scales say.
            coded = [each for each in inputs.values() if each.is_quantized]
            return (
                not is_float(output.dtype)
                and not any(is_float(each.dtype) for each in inputs.values())
                and (len(coded) < 2 or all(t.affine.matches(output.quantization) for t in coded))
            )
        # Biases and axes are wide integers. Only a layer's weights may have a scale per channel.
        factors = {n: t for n, t in inputs.items() if t.dtype not in (INT32, INT64)}
        whole = [tensor for n, tensor in factors.items() if n not in definition.weights]
        return (
            bool(whole)
            and all(t.is_quantized and t.dtype.itemsize == 1 for t in (*factors.values(), output))
            and not any(tensor.affine.per_channel for tensor in (*whole, output))
        )


def _as_declared(result: Value, tensor: Tensor) -> Value:
    result = raw(result, tensor)
    if result.dtype == FLOAT32 and is_float(tensor.dtype):
        result = ops.cast(result, tensor.dtype)
    if result.dtype != tensor.dtype:
        raise ModelError(f"the result is {result.dtype}, but the file says {tensor.dtype}")
    return result


def _implied_activation(x: Value, tensor: Tensor) -> Value:
    """Converters drop a ReLU or ReLU6 that saturation does for free, so float must restore it."""
    low, high = integer_range(tensor.dtype)
    if tensor.zero_point != low:
        return x
    ends_at_six = abs((high - low) * tensor.scale - 6) < tensor.scale / 4
    return ops.clip(x, 0, 6) if ends_at_six else ops.relu(x)
