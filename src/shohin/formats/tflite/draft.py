"""A subgraph being edited."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from shohin.formats.tflite.model import Subgraph, Tensor
from shohin.ir.shapes import replaced


class Draft:
    def __init__(self, subgraph: Subgraph) -> None:
        self.original = subgraph
        self.tensors = list(subgraph.tensors)
        self.operators = list(subgraph.operators)
        self.uses = Counter(index for each in subgraph.operators for index in each.inputs)

    def edit(self, index: int, **changes: Any) -> None:
        self.tensors[index] = replace(self.tensors[index], **changes, edited=True)

    def replace_input(self, position: int, slot: int, tensor: Tensor) -> None:
        """Change a constant for one operator. One that others share is copied first."""
        operator = self.operators[position]
        index = operator.inputs[slot]
        if self.uses[index] == 1:
            self.tensors[index] = tensor
            return
        copy = len(self.tensors)
        self.tensors.append(replace(tensor, name=f"{tensor.name}#{copy}"))
        self.operators[position] = replace(operator, inputs=replaced(operator.inputs, slot, copy))
        self.uses.update({index: -1, copy: 1})

    def finished(self) -> Subgraph:
        return replace(self.original, tensors=tuple(self.tensors), operators=tuple(self.operators))
