"""Adding a classifier to a model's main subgraph."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from shohin.formats import heads
from shohin.formats.tflite.model import Model, Operator, Tensor
from shohin.formats.tflite.storage import with_contents
from shohin.ir.dtypes import FLOAT32
from shohin.specs import Array, DType, Shape


def with_head(model: Model, head: heads.Head) -> Model:
    main = model.main
    tensors, operators = list(main.tensors), list(main.operators)
    taken = {tensor.name for subgraph in model.subgraphs for tensor in subgraph.tensors}

    def tensor(name: str, signature: Shape, dtype: DType = FLOAT32) -> int:
        taken.add(name := heads.unused(name, taken))
        shape = tuple(map(abs, signature))
        made = Tensor(name, 0, shape, signature, dtype, dtype.name.upper())
        tensors.append(replace(made, edited=True, is_new=True))
        return len(tensors) - 1

    def constant(name: str, array: Array) -> int:
        index = tensor(name, array.shape, array.dtype)
        tensors[index] = with_contents(tensors[index], array)
        return index

    def integers(numbers: Any) -> int:
        return constant("head/axes", np.array(numbers, np.int32))

    def apply(kind: str, *inputs: int, shape: Shape = (), name: str = "", **options: Any) -> int:
        made = tensor(name or f"head/{kind}", shape or tensors[inputs[0]].signature)
        version = 5 if options.get("keep_num_dims") else 2 if kind == "DEQUANTIZE" else 1
        operators.append(Operator(kind, inputs, (made,), options, version=version))
        return made

    def real(x: int) -> int:
        if tensors[x].dtype == FLOAT32:
            return x
        return apply("DEQUANTIZE" if tensors[x].is_quantized else "CAST", x)

    def mean(x: int) -> int:
        shape = tensors[x].signature[0], tensors[x].signature[head.channel_axis]
        return apply("MEAN", x, integers(head.positions), shape=shape, keep_dims=False)

    x = real(model.outputs[head.output])
    if head.mask is not None:
        flags = real(main.inputs[head.mask])
        flags = apply("EXPAND_DIMS", flags, integers(2), shape=(*tensors[flags].signature, 1))
        least = constant("head/least", np.array(heads.FEWEST_TOKENS, np.float32))
        x = apply("DIV", mean(apply("MUL", x, flags)), apply("ADD", mean(flags), least))
    elif head.pools and head.positions:
        x = mean(x)
    elif head.order:
        shape = tuple(tensors[x].signature[axis] for axis in head.order)
        x = apply("TRANSPOSE", x, integers(head.order), shape=shape)
    x = apply(
        "FULLY_CONNECTED",
        *(x, constant(heads.WEIGHT, head.weight), constant(heads.BIAS, head.bias)),
        shape=(*tensors[x].signature[:-1], len(head.bias)),
        name=heads.OUTPUT,
        keep_num_dims=not head.pools,
    )
    main = replace(main, tensors=tuple(tensors), operators=tuple(operators), outputs=(x,))
    signatures = {
        name: replace(each, outputs={heads.OUTPUT: x})
        if each.subgraph == model.main_number
        else each
        for name, each in model.signatures.items()
    }
    chosen = model.chosen and replace(model.chosen, outputs={heads.OUTPUT: x})
    return replace(model.with_main(main), signatures=signatures, chosen=chosen)
