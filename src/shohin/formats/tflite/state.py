"""Tensors that persist between calls: variable tensors, and resource variables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from shohin.errors import ModelError
from shohin.formats.tflite.model import Model, Subgraph, Tensor
from shohin.ir.shapes import require
from shohin.specs import Array


def resource_name(subgraph: Subgraph, handle: int) -> str:
    maker = subgraph.makers.get(handle)
    if maker is None or maker.kind != "VAR_HANDLE":
        raise ModelError(f"tensor {subgraph.tensors[handle].name!r} is no variable's handle")
    parts = (maker.options.get(part) or "" for part in ("container", "shared_name"))
    return "variable " + "/".join(parts).lstrip("/")


def _holders(model: Model, subgraphs: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
    """Each use of a variable, with a tensor that has its type and shape."""
    for number in model.reachable(subgraphs):
        subgraph = model.subgraphs[number]
        used = [*subgraph.outputs]
        for operator in subgraph.operators:
            used += operator.given
            if operator.kind in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
                handle, *contents = (*operator.given, *operator.outputs)
                require(contents, f"{operator.kind} has no output")
                yield resource_name(subgraph, handle), subgraph.tensors[contents[0]]
        for index in used:
            if subgraph.tensors[index].is_variable:
                yield subgraph.tensors[index].name, subgraph.tensors[index]


def state_names(model: Model, subgraphs: Sequence[int]) -> list[str]:
    return list(dict(_holders(model, subgraphs)))


def zero_state(model: Model) -> dict[str, Array]:
    """Every variable holding real zeros, which take no room."""
    return {
        name: np.broadcast_to(
            np.array(tensor.zero_point if tensor.is_quantized else 0, tensor.dtype), tensor.shape
        )
        for name, tensor in _holders(model, model.reachable())
    }
