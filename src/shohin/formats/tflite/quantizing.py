"""A float TFLite model as steps for the quantiser, and writing it with int8 operators."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shohin.errors import InputError
from shohin.formats.quantizable import (
    ANY_VALUE,
    SIGMOID_DOMAIN,
    SMALLEST_TABLE,
    TANH_DOMAIN,
    Grid,
    Product,
    Quantizable,
    Role,
    Step,
    Stored,
    Weights,
    Writer,
)
from shohin.formats.source import Source
from shohin.formats.tflite.model import ABSENT, Affine, Model, Operator, Subgraph, Tensor
from shohin.formats.tflite.operators.activations import BOUNDS, NONE, RELU, RELU6
from shohin.formats.tflite.registry import OPERATORS
from shohin.formats.tflite.source import FlatBufferSource
from shohin.formats.tflite.storage import real_contents, with_contents
from shohin.specs import Array, DType

# The operators that LiteRT runs on int8, each with the version that says so.
_LAYERS = {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 3, "FULLY_CONNECTED": 5}
_COMPUTING = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MEAN", "RELU", "RELU6", "LOGISTIC", "TANH"), 2),
    **dict.fromkeys(("LEAKY_RELU", "HARD_SWISH"), 1),
}
_MOVING = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), 1),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "REDUCE_MAX", "CONCATENATION", "PAD"), 2),
    **dict.fromkeys(("TRANSPOSE", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "MIRROR_PAD"), 2),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "SPACE_TO_BATCH_ND"), 2),
    **dict.fromkeys(("BATCH_TO_SPACE_ND", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH"), 2),
}
_DEQUANTIZE_VERSION, _DEQUANTIZE_CHANNELS_VERSION = 2, 5
_TRAITS: dict[str, dict[str, Any]] = {
    "RELU": {"domain": (0, math.inf)},
    "RELU6": {"domain": (0, 6), "limits": (0, 6)},
    "HARD_SWISH": {"domain": (-3, math.inf)},
    "LOGISTIC": {"domain": SIGMOID_DOMAIN, "is_gate": True, "fixed_grid": Grid(1 / 256, 0)},
    "TANH": {"domain": TANH_DOMAIN, "fixed_grid": Grid(1 / 128, 128)},
    "MUL": {"multiplies": True},
    **{kind: {"picks": True} for kind in ("PAD", "MIRROR_PAD", "MAX_POOL_2D")},
    "SHAPE": {"domain": (0, 0)},
}
_TABLE_SLOTS = {"GATHER": (0,), "EMBEDDING_LOOKUP": (1,), "BATCH_MATMUL": (0, 1)}
_RECTIFIABLE = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "SUB", "MUL")
_UNPACKING = ("DEQUANTIZE", "DENSIFY")
_INT8, _INT32, _FLOAT32 = map(np.dtype, (np.int8, np.int32, np.float32))


def _with_fused_relus(subgraph: Subgraph) -> list[Operator]:
    """LiteRT's fast kernels have no int8 ReLU but the one that ends another operator."""
    uses = Counter(index for operator in subgraph.operators for index in operator.inputs)
    uses.update(subgraph.outputs)
    operators = dict(zip(subgraph.operators, subgraph.operators, strict=True))
    for relu in subgraph.operators:
        maker = subgraph.makers.get(relu.inputs[0]) if relu.kind in ("RELU", "RELU6") else None
        if maker is None or maker.kind not in _RECTIFIABLE or uses[relu.inputs[0]] > 1:
            continue
        if maker.options.get("activation") == NONE:
            options = {**maker.options, "activation": RELU if relu.kind == "RELU" else RELU6}
            operators[maker] = replace(maker, outputs=relu.outputs, options=options)
            del operators[relu]
    return list(operators.values())


class QuantizableTflite(Quantizable):
    rounds_last_layers = True

    def __init__(self, source: FlatBufferSource) -> None:
        self._model, self._main = source.model, source.model.main
        for index in self._main.makers:
            if self._main.tensors[index].is_quantized and self._constant(index) is None:
                raise InputError("the model is quantised already: its activations are integers")
        self.steps = [self._step(operator) for operator in _with_fused_relus(self._main)]
        self.outputs = self._names(self._main.outputs)

    def writer(self) -> Writer:
        return _Writer(self._model)

    def _names(self, indices: Sequence[int]) -> tuple[str, ...]:
        return tuple(self._main.tensors[index].name for index in indices)

    def _constant(self, index: int) -> Tensor | None:
        """The stored tensor behind this one, which may be float16, sparse or of integers."""
        while (maker := self._main.makers.get(index)) and maker.kind in _UNPACKING:
            index = maker.inputs[0]
        is_stored = index != ABSENT and self._main.tensors[index].stored is not None
        return self._main.tensors[index] if is_stored else None

    def _weights(self, index: int, axis: int) -> Weights | None:
        tensor = self._constant(index)
        if tensor is None or not (tensor.dtype.kind == "f" or tensor.quantization):
            return None
        return Weights(tensor.name, real_contents(tensor).astype(np.float32, copy=False), axis)

    def _step(self, operator: Operator) -> Step:
        tensors, kind = self._main.tensors, operator.kind
        outputs, given = self._names(operator.outputs), operator.given
        name = outputs[0] if outputs else kind
        plain = Step(name, kind, Role.FLOAT, (), outputs, (operator, (), ()), self._names(given))
        plain = replace(
            plain, limits=BOUNDS.get(operator.options.get("activation", NONE), ANY_VALUE)
        )
        if kind in _LAYERS and (layer := self._layer(plain, operator)):
            return layer
        if tables := self._tables(operator):
            weights = tuple(tables.values())
            return replace(plain, weights=weights, original=(operator, (), tuple(tables)))
        slots = [n for n, index in enumerate(operator.inputs) if tensors[index].dtype == _FLOAT32]
        floats = [operator.inputs[slot] for slot in slots]
        if ABSENT in floats or any(self._constant(index) for index in floats) or not floats:
            return plain
        others = self._names([index for index in given if index not in floats])
        role = (
            Role.COMPUTING if kind in _COMPUTING else Role.MOVING if kind in _MOVING else plain.role
        )
        if self._is_global_average(operator):
            role = Role.COMPUTING  # As a MEAN, whose result may have a finer grid than its input.
        if kind == "CONCATENATION" and operator.options.get("activation"):
            role = Role.FLOAT
        traits = _TRAITS.get(kind, {"domain": ANY_VALUE})
        inputs, original = self._names(floats), (operator, tuple(slots), ())
        return replace(plain, role=role, inputs=inputs, others=others, original=original, **traits)

    def _is_global_average(self, operator: Operator) -> bool:
        if operator.kind != "AVERAGE_POOL_2D" or operator.options["activation"]:
            return False
        x, y = (self._main.tensors[each[0]] for each in (operator.inputs, operator.outputs))
        window = (operator.options["filter_height"], operator.options["filter_width"])
        return x.signature[1:3] == window and y.signature[1:3] == (1, 1)

    def _tables(self, operator: Operator) -> dict[int, Weights]:
        slots = _TABLE_SLOTS.get(operator.kind, OPERATORS[operator.kind].weights)
        found = {
            slot: self._weights(index, 0)
            for slot, index in enumerate(operator.inputs)
            if slot in slots and index != ABSENT and self._main.tensors[index].dtype == _FLOAT32
        }
        return {
            slot: each
            for slot, each in found.items()
            if each and each.array.ndim > 1 and each.array.size >= SMALLEST_TABLE
        }

    def _layer(self, plain: Step, operator: Operator) -> Step | None:
        slots = OPERATORS[operator.kind].product
        assert slots is not None
        x, filters, bias = ((*operator.inputs, ABSENT)[slot] for slot in slots)
        is_depthwise, is_dense = (
            operator.kind == n for n in ("DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
        )
        weights = self._weights(filters, 3 if is_depthwise else 0)
        if weights is None or self._main.tensors[x].dtype != _FLOAT32 or self._constant(x):
            return None
        if operator.options.get("activation", NONE) not in (NONE, RELU, RELU6):
            return None
        biases = np.zeros(weights.array.shape[weights.axis], np.float32)
        if bias != ABSENT:
            if (given := self._weights(bias, 0)) is None:
                return None
            biases += given.array.reshape(-1)
        product = Product(
            input_axis=0 if is_depthwise else weights.array.ndim - 1,
            channel_axis=None if is_dense else -1,
            bias=biases,
            is_transposed=operator.kind == "TRANSPOSE_CONV",
        )
        return replace(
            plain,
            role=Role.LAYER,
            inputs=self._names([x]),
            others=self._names([each for each in operator.given if each not in (x, filters, bias)]),
            original=(operator, slots[:1], slots[1:2]),
            weights=(weights,),
            product=product,
        )


class _Writer(Writer):
    """The file's tensors keep their numbers, since signatures and metadata refer to them."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tensors = list(model.main.tensors)
        self._numbers = {tensor.name: index for index, tensor in enumerate(self._tensors)}
        self._inputs = list(model.main.inputs)
        self._operators: list[Operator] = []
        self._stored: dict[object, int] = {}

    def _new(self, like: str, suffix: str, dtype: DType, affine: Affine | None = None) -> int:
        name = f"{like}.{suffix}"
        name = f"{name}{len(self._tensors)}" if name in self._numbers else name
        self._numbers[name] = len(self._tensors)
        blank = replace(self._tensors[self._numbers[like]], stored=None, sparsity=None, edited=True)
        typed = replace(blank, dtype=dtype, type_name=dtype.name.upper(), quantization=affine)
        self._tensors.append(replace(typed, name=name, is_variable=False, is_new=True))
        return self._numbers[name]

    def _constant(
        self, like: str, suffix: str, array: Array, scales: Array | None = None, axis: int = 0
    ) -> int:
        """Layers that share their weights go on sharing them."""
        key = (like, suffix, hash(array.tobytes()), scales is None or scales.tobytes())
        if key not in self._stored:
            affine = (
                None if scales is None else Affine(scales, np.zeros(scales.shape, np.int64), axis)
            )
            index = self._stored[key] = self._new(like, suffix, array.dtype, affine)
            self._tensors[index] = with_contents(self._tensors[index], array)
        return self._stored[key]

    def _operator(self, kind: str, inputs: Sequence[int], output: int, version: int = 1) -> int:
        self._operators.append(Operator(kind, tuple(inputs), (output,), version=version))
        return output

    def new_tensor(self, like: str, grid: Grid | None = None) -> str:
        if grid is None:
            return self._tensors[self._new(like, "float", _FLOAT32)].name
        affine = Affine(np.array([grid.scale], np.float32), np.array([grid.zero_point - 128]))
        return self._tensors[self._new(like, "int8", _INT8, affine)].name

    def quantize(self, real: str, rounded: str, factors: Array | None) -> None:
        source = self._numbers[real]
        if factors is not None:
            operands = [source, self._constant(real, "factors", factors)]
            source = self._operator("MUL", operands, self._new(real, "scaled", _FLOAT32))
        self._operator("QUANTIZE", [source], self._numbers[rounded])

    def dequantize(self, rounded: str, real: str) -> None:
        self._operator(
            "DEQUANTIZE", [self._numbers[rounded]], self._numbers[real], _DEQUANTIZE_VERSION
        )

    def choose(self, first: str, second: str, chosen: str) -> None:
        switch = self._new(chosen, "switch", np.dtype(bool))
        self._tensors[switch] = replace(self._tensors[switch], shape=(), signature=())
        self._inputs.append(switch)
        operands = [switch, self._numbers[first], self._numbers[second]]
        self._operator("SELECT_V2", operands, self._numbers[chosen])

    def _weights(self, step: Step, original: Weights, stored: Stored) -> int:
        if stored.scales is None:
            return self._constant(original.name, "float", stored.weights)
        index = self._constant(original.name, "int8", stored.weights, stored.scales, original.axis)
        if step.role == Role.LAYER:
            return index
        if index not in self._stored:
            real = self._stored[index] = self._new(self._tensors[index].name, "float", _FLOAT32)
            self._operator("DEQUANTIZE", [index], real, _DEQUANTIZE_CHANNELS_VERSION)
        return self._stored[index]

    def _bias(self, step: Step, x: str, stored: Stored) -> int:
        assert stored.bias is not None
        name = step.weights[0].name
        if stored.scales is None:
            return self._constant(name, "bias", stored.bias)
        scales = stored.scales * np.float32(self._tensors[self._numbers[x]].scale)
        levels = np.rint(stored.bias / scales.astype(np.float64)).astype(_INT32)
        return self._constant(name, "bias", levels, scales)

    def add(
        self,
        step: Step,
        inputs: Sequence[str],
        outputs: Sequence[str],
        stored: Sequence[Stored] = (),
    ) -> None:
        operator, input_slots, weight_slots = step.original
        operands = dict(enumerate(operator.inputs))
        operands.update(zip(input_slots, map(self._numbers.get, inputs), strict=True))
        for slot, original, each in zip(weight_slots, step.weights, stored, strict=True):
            operands[slot] = self._weights(step, original, each)
        if step.product is not None:
            operands[weight_slots[0] + 1 + step.product.is_transposed] = self._bias(
                step, inputs[0], stored[0]
            )
        results = tuple(self._numbers[name] for name in outputs)
        operator = replace(operator, inputs=tuple(operands.values()), outputs=results)
        if inputs and self._tensors[self._numbers[inputs[0]]].is_quantized:
            operator = replace(operator, version=(_LAYERS | _COMPUTING | _MOVING)[step.kind])
            if step.kind == "AVERAGE_POOL_2D" and step.role == Role.COMPUTING:
                axes = self._constant(inputs[0], "axes", np.array([1, 2], _INT32))
                operands_of_mean, options = (operator.inputs[0], axes), {"keep_dims": True}
                operator = Operator("MEAN", operands_of_mean, results, options, version=2)
        self._operators.append(operator)

    def finish(self, revealed: Sequence[str] = ()) -> Source:
        main = self._model.main
        outputs = [*main.outputs, *(self._numbers[name] for name in revealed)]
        needed, kept = {*self._inputs, *outputs}, []
        for operator in reversed(self._operators):
            if operator.kind not in _UNPACKING or not needed.isdisjoint(operator.outputs):
                needed.update(operator.given, operator.outputs)
                kept.append(operator)
        # The new tensors take the places of those that they made useless.
        were_used = {index for each in main.operators for index in (*each.given, *each.outputs)}
        free, tensors, places = sorted(were_used - needed), list(main.tensors), {}
        for index in free:
            empty = Tensor(f"#{index}", tensors[index].number, (0,), (0,), _FLOAT32, "FLOAT32")
            tensors[index] = replace(empty, edited=True, is_new=True)
        for index in sorted(each for each in needed if each >= len(main.tensors)):
            places[index] = free.pop(0) if free else len(tensors)
            tensors[places[index] : places[index] + 1] = [self._tensors[index]]

        def placed(indices: Sequence[int]) -> tuple[int, ...]:
            return tuple(places.get(index, index) for index in indices)

        operators = tuple(
            replace(each, inputs=placed(each.inputs), outputs=placed(each.outputs))
            for each in reversed(kept)
        )
        subgraph = Subgraph(tuple(tensors), operators, placed(self._inputs), placed(outputs))
        return FlatBufferSource(self._model.with_main(subgraph))
