"""Which constants are weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shohin.formats.tflite.model import ABSENT, Model, Operator, Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS
from shohin.formats.tflite.storage import real_contents
from shohin.graph.dtypes import is_float
from shohin.specs import Array

# Operators that may stand between a stored weight and its layer.
UNPACKING = {"DEQUANTIZE", "QUANTIZE", "DENSIFY", "CAST", "RESHAPE", "TRANSPOSE"}


def parameters_of(subgraph: Subgraph, operators: Sequence[Operator]) -> list[Tensor]:
    """The parameters of some of a subgraph's operators, in order of use."""
    written = {*subgraph.inputs, *(index for each in subgraph.operators for index in each.outputs)}
    sources: dict[int, int] = {}
    for operator in subgraph.operators:
        if operator.kind in UNPACKING and operator.outputs:
            sources[operator.outputs[0]] = sources.get(operator.inputs[0], operator.inputs[0])
    found: dict[int, Tensor] = {}
    for operator in operators:
        definition = OPERATORS[operator.kind]
        for position, used in enumerate(operator.inputs):
            index = sources.get(used, used)
            if used == ABSENT or index in written or subgraph.tensors[index].stored is None:
                continue
            tensor, operand = subgraph.tensors[index], subgraph.tensors[used]
            if position in definition.weights:
                is_real = [
                    is_float(each.dtype) or bool(each.quantization) for each in (tensor, operand)
                ]
            elif position in definition.operands and tensor.size > 1:
                is_real = [is_float(each.dtype) or each.is_quantized for each in (tensor, operand)]
            else:
                continue
            if all(is_real):
                found[index] = tensor
    return list(found.values())


class Parameters(Mapping[str, Array]):
    """Quantised and sparse weights are expanded when asked for, so inference never pays."""

    def __init__(self, model: Model) -> None:
        subgraphs = [model.subgraphs[number] for number in model.reachable()]
        self.tensors = {
            tensor.name: tensor
            for subgraph in subgraphs
            for tensor in parameters_of(subgraph, subgraph.operators)
        }

    def __getitem__(self, name: str) -> Array:
        return real_contents(self.tensors[name])

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)
