"""Which constants are weights."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from shohin.formats.source import LazyArrays
from shohin.formats.tflite.model import ABSENT, Model, Operator, Subgraph, Tensor
from shohin.formats.tflite.registry import OPERATORS, Definition
from shohin.formats.tflite.storage import real_contents
from shohin.ir.core import TensorType
from shohin.ir.dtypes import FLOAT32, is_float

# Operators that may stand between a stored weight and its layer.
UNPACKING = {"DEQUANTIZE", "QUANTIZE", "DENSIFY", "CAST", "RESHAPE", "TRANSPOSE"}


def parameter_uses(
    subgraph: Subgraph, operators: Sequence[Operator], scalars: bool = False
) -> Iterator[Tensor]:
    """The parameters of some of a subgraph's operators, in order and once for each use."""
    written = {*subgraph.inputs, *subgraph.makers}
    sources: dict[int, int] = {}
    for operator in subgraph.operators:
        if operator.kind in UNPACKING and operator.outputs:
            sources[operator.outputs[0]] = sources.get(operator.inputs[0], operator.inputs[0])
    for operator in operators:
        for position, used in enumerate(operator.inputs):
            index = sources.get(used, used)
            if used == ABSENT or index in written or subgraph.tensors[index].stored is None:
                continue
            tensor, operand = subgraph.tensors[index], subgraph.tensors[used]
            definition = OPERATORS[operator.kind]
            counts = scalars or tensor.size > 1 or position in definition.weights
            divides = scalars and operator.kind == "DIV" and is_float(tensor.dtype)
            if divides or (counts and _is_weight(definition, position, tensor, operand)):
                yield tensor


def _is_weight(definition: Definition, position: int, stored: Tensor, unpacked: Tensor) -> bool:
    both = (stored, unpacked)
    if position in definition.weights:
        return all(is_float(each.dtype) or each.quantization is not None for each in both)
    is_real = all(is_float(each.dtype) or each.is_quantized for each in both)
    return position in definition.operands and stored.size > 0 and is_real


def parameter_tensors(model: Model, scalars: bool = False) -> dict[str, Tensor]:
    """Scalars and divisors are mostly literal numbers in a formula, so they count only if asked."""
    subgraphs = [model.subgraphs[number] for number in model.reachable()]
    return {
        tensor.name: tensor
        for subgraph in subgraphs
        for tensor in parameter_uses(subgraph, subgraph.operators, scalars)
    }


def parameters_and_buffers(model: Model) -> tuple[LazyArrays, LazyArrays]:
    weights, everything = parameter_tensors(model), parameter_tensors(model, scalars=True)
    return _arrays(weights), _arrays({n: t for n, t in everything.items() if n not in weights})


def _arrays(tensors: Mapping[str, Tensor]) -> LazyArrays:
    """Quantised and sparse weights are expanded only when they are asked for."""
    makers = {name: partial(real_contents, tensor) for name, tensor in tensors.items()}
    types = {
        name: TensorType(tensor.shape, FLOAT32 if tensor.quantization else tensor.dtype)
        for name, tensor in tensors.items()
    }
    return LazyArrays(makers, types)
