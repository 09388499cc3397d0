"""Recognises how TensorFlow's converter assigns to one item of a list, stored as a tensor's row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from shohin.formats.tflite.model import Operator, Subgraph
from shohin.formats.tflite.storage import decode


def with_row_updates(subgraph: Subgraph) -> Sequence[Operator]:
    """The operators to lower, with concat(x[:i], row, x[i + 1:]) -> x updated at i.

    The two slices change their shapes with i, which would unroll the loop that counts it.
    """
    if not any(operator.kind == "SLICE" for operator in subgraph.operators):
        return subgraph.operators
    finder = _Finder(subgraph)
    replacements: dict[Operator, Operator | None] = {}
    for operator in subgraph.operators:
        if operator.kind == "CONCATENATION":
            replacements |= finder.row_update(operator)
    return list(filter(None, (replacements.get(each, each) for each in subgraph.operators)))


class _Finder:
    def __init__(self, subgraph: Subgraph) -> None:
        self.tensors = subgraph.tensors
        self.inputs = set(subgraph.inputs)
        self.makers = subgraph.makers
        self.uses = Counter(index for each in subgraph.operators for index in each.inputs)
        self.uses.update(subgraph.outputs)

    def operands(self, index: int, kind: str) -> tuple[int, ...]:
        """The inputs of the operator that makes a tensor, if it is a plain one of this kind."""
        maker = self.makers.get(index)
        return maker.inputs if maker and _is_plain(maker, kind) else ()

    def holds(self, index: int, number: int, count: int) -> bool:
        """Whether a tensor is a constant with `count` times this number."""
        tensor = self.tensors[index]
        if tensor.stored is None or index in self.makers or index in self.inputs:
            return False
        return tensor.size == count and bool((decode(tensor) == number).all())

    def leading(self, vector: int, rest: int, rank: int) -> int | None:
        """The scalar i, if the vector is [i, rest, rest, ...]."""
        parts = self.operands(vector, "CONCATENATION") or (vector,)
        if rank > 1 and not (len(parts) == 2 and self.holds(parts[1], rest, rank - 1)):
            return None
        return next(iter(self.operands(parts[0], "RESHAPE")), None)

    def row_update(self, joining: Operator) -> dict[Operator, Operator | None]:
        """Replacements for a concatenation and its two slices, if together they update one row."""
        if not _is_plain(joining, "CONCATENATION") or len(joining.inputs) != 3:
            return {}
        before, row, after = joining.inputs
        head, tail = self.operands(before, "SLICE"), self.operands(after, "SLICE")
        if not (
            head and tail and head[0] == tail[0] and self.uses[before] == self.uses[after] == 1
        ):
            return {}
        rank = len(self.tensors[head[0]].shape)
        position, following = self.leading(head[2], -1, rank), self.leading(tail[1], 0, rank)
        terms = () if following is None else self.operands(following, "ADD")
        if not (
            self.tensors[row].signature[:1] == (1,)
            and self.holds(head[1], 0, rank)
            and self.holds(tail[2], -1, rank)
            and any(
                a == position and self.holds(b, 1, 1)
                for a, b in zip(terms, terms[::-1], strict=True)
            )
        ):
            return {}
        # The first slice's size, [i, -1, ...], serves as the start, which is clamped to the tensor.
        update = Operator("DYNAMIC_UPDATE_SLICE", (head[0], row, head[2]), joining.outputs)
        return {joining: update, self.makers[before]: None, self.makers[after]: None}


def _is_plain(operator: Operator, kind: str) -> bool:
    return operator.kind == kind and operator.chosen.isdisjoint({"axis", "activation"})
