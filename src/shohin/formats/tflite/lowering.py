"""From a Model to graph values.

A quantised tensor's value is its raw integers. Downstream of a weight that is being trained it
is the real numbers instead, so that gradients flow: such tensors are called trained here. They
are still rounded as the file will round them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

from shohin import ops
from shohin.errors import ModelError
from shohin.formats.source import lowering
from shohin.formats.tflite.blockwise import expanded, with_block_layers
from shohin.formats.tflite.checking import describe
from shohin.formats.tflite.grids import bound_scales, grid_of, growing, grown
from shohin.formats.tflite.layer import Layer, raw, real
from shohin.formats.tflite.model import ABSENT, MAXIMUM_OPERATORS, Model, Operator, Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS, Definition, Kind
from shohin.formats.tflite.state import state_names
from shohin.formats.tflite.storage import decode
from shohin.formats.tflite.tensor_lists import with_row_updates
from shohin.ir.core import Value
from shohin.ir.dtypes import FLOAT32, INT32, INT64, is_float
from shohin.ir.quantized import widen_weights
from shohin.ir.shapes import require
from shohin.ops.grids import GROWTH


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
        self._factors: dict[int, Value] = {}  # By which training has stretched each scale.
        self._zeros: dict[int, Value] = {}
        if any(name.endswith(GROWTH) for name in run.stand_ins):
            self._grow_ranges()
        for operator in with_block_layers(subgraph, with_row_updates(subgraph)):
            with lowering(describe(subgraph, operator)):
                self._lower(operator)

    def _grow_ranges(self) -> None:
        trained = self.subgraph.downstream(self.trained)
        for name, group in growing(self.subgraph).items():
            if name in self.run.stand_ins and trained.issuperset(group):
                factor, zero = grown(self.tensors[group[0]], self.run.stand_ins[name])
                self._factors.update(dict.fromkeys(group, factor))
                self._zeros.update(dict.fromkeys(group, zero))

    @cached_property
    def _bound(self) -> set[int]:
        return bound_scales(self.subgraph)

    def _rounded(self, index: int, x: Value) -> Value:
        grid = grid_of(self.tensors[index])
        return grid.rounded(x, self._factors.get(index), self._zeros.get(index))

    def _rounded_bias(self, operator: Operator, slots: tuple[int, ...], bias: Value) -> Value:
        """It has the product of the input's scale and the weights'."""
        indices = [operator.inputs[slot] for slot in slots[:2]]
        if not all(self.tensors[index].is_quantized for index in indices):
            return bias
        first, second = (
            ops.reshape(grid_of(self.tensors[index]).stretched(self._factors.get(index)), [-1])
            for index in indices
        )
        scale = first * second
        return bias + ops.stop_gradient(ops.round_even(bias / scale) * scale - bias)

    def value(self, index: int) -> Value:
        tensor = self.tensors[index]
        if index not in self.values:
            if tensor.is_variable:
                return self.run.state[tensor.name]
            self.values[index] = self._constant(index)
        return self.values[index]

    def real(self, index: int) -> Value:
        tensor = self.tensors[index]
        return real(self.value(index), tensor) if tensor.is_quantized else self.value(index)

    def _constant(self, index: int) -> Value:
        tensor = self.tensors[index]
        if tensor.name in self.run.stand_ins:
            stand_in = self.run.stand_ins[tensor.name]
            require(stand_in.shape == tensor.shape, f"{tensor.name!r} is not {stand_in.type}")
            if not tensor.is_quantized:
                return stand_in
            if index not in self._bound:
                self._factors[index] = grid_of(tensor).stretch_to_hold(stand_in)
            return self._rounded(index, stand_in)
        if tensor.stored is None:
            return ops.full(tensor.shape, 0, tensor.dtype)  # Checking lets only empty ones by.
        return ops.constant(expanded(tensor, self.tensors) if tensor.blocking else decode(tensor))

    def _lower(self, operator: Operator) -> None:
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
        if is_trained and (slots := definition.product) and len(operands) > slots[2]:
            bias = operands[slots[2]]
            if bias is not None and self.tensors[operator.inputs[slots[2]]].quantization:
                operands[slots[2]] = self._rounded_bias(operator, slots, bias)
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
                # What only moves elements leaves them on the grid. An average does not.
                on_grid = definition.kind == Kind.MOVING and all(
                    tensor.affine.matches(self.tensors[each].quantization)
                    for each in operator.given
                    if self.tensors[each].is_quantized
                )
                blends = operator.kind in ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
                self.values[index] = (
                    result if on_grid and not blends else self._rounded(index, result)
                )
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
