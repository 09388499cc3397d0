"""A loss for each of several outputs, summed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TYPE_CHECKING, Any, TypeVar

from shohin.errors import InputError
from shohin.losses.base import Labels, Loss, Measurement, OnOneOutput, Scores
from shohin.specs import Array, DType, Shape, TensorSpec

if TYPE_CHECKING:
    from shohin.ir.core import Value

Item = TypeVar("Item")


@dataclass(frozen=True)
class Several(Loss):
    """The accuracy is that of the first part which has one."""

    terms: tuple[OnOneOutput, ...]

    @property
    def parts(self) -> Sequence[OnOneOutput]:
        return self.terms

    def with_parts(self, parts: Sequence[Loss]) -> Loss:
        return replace(self, terms=tuple(each for each in parts if isinstance(each, OnOneOutput)))

    def _dealt(self, items: Sequence[Item]) -> Iterator[tuple[OnOneOutput, Sequence[Item]]]:
        """Each part with its own items: its output's and, if it has no labels, the input's."""
        start = 0
        for part in self.terms:
            yield part, items[start : (start := start + 2 - part.takes_labels)]

    def _labelled(self, labels: Labels) -> list[Labels]:
        if labels is None:
            return [None] * len(self.terms)
        assert isinstance(labels, Mapping)
        return [labels.get(part.output) for part in self.terms]

    def outputs(self, specs: Sequence[TensorSpec]) -> dict[str, int]:
        found = [(part, *pair) for part in self.terms for pair in part.outputs(specs).items()]
        named = {name or f"the input of {part.output}": number for part, name, number in found}
        if len(named) < len(found):
            raise InputError(f"the loss {self.name} names one output twice")
        return named

    def examine(self, outputs: Mapping[str, Value]) -> list[tuple[Value, Scores]]:
        dealt = self._dealt(list(outputs.items()))
        return [each for part, own in dealt for each in part.examine(dict(own))]

    def labels(self, found: Sequence[Scores]) -> dict[str, tuple[Shape, DType]]:
        return {n: v for part, own in self._dealt(found) for n, v in part.labels(own).items()}

    def totals(
        self, labels: Mapping[str, Value], shares: Value, found: Sequence[Scores]
    ) -> dict[str, Value]:
        totals = (part.totals(labels, shares, own) for part, own in self._dealt(found))
        return {name: value for each in totals for name, value in each.items()}

    def graph(
        self,
        scores: Sequence[Value],
        labels: Mapping[str, Value],
        shares: Value,
        found: Sequence[Scores],
    ) -> Value:
        from shohin import ops

        pairs = zip(self._dealt(scores), self._dealt(found), strict=True)
        first, *others = (
            ops.cast(part.graph(values, labels, shares, own), "float32")
            for (part, values), (_, own) in pairs
        )
        return sum(others, first)

    def _measured(self) -> int:
        kinds = [part.name in ("cross_entropy", "bce", "ctc") for part in self.terms]
        return kinds.index(True) if any(kinds) else 0

    def shown(self, scores: Sequence[Value], labels: Mapping[str, Value]) -> list[Value]:
        part, own = list(self._dealt(scores))[self._measured()]
        return part.shown(own, labels)

    def settings(self) -> dict[str, Any]:
        return {name: each for part in self.terms for name, each in part.settings().items()}

    def form(self, labels: Labels) -> Hashable:
        return tuple(
            part.form(own) for part, own in zip(self.terms, self._labelled(labels), strict=True)
        )

    def fitted(self, form: Hashable, samples: int, examine: Callable[[], Sequence[Scores]]) -> Loss:
        pairs = zip(self.terms, form if isinstance(form, tuple) else repeat(None), strict=False)
        return self.with_parts([part.fitted(own, samples, examine) for part, own in pairs])

    def fill(
        self, ports: Mapping[str, Array], shares: Array, labels: Labels, found: Sequence[Scores]
    ) -> None:
        for (part, own), given in zip(self._dealt(found), self._labelled(labels), strict=True):
            try:
                part.fill(ports, shares, given, own)
            except InputError as error:
                raise InputError(f"output {part.output!r}: {error}") from None

    def measure(
        self,
        loss: float,
        shown: Sequence[Array],
        labels: Labels,
        found: Sequence[Scores],
        samples: int,
    ) -> Measurement:
        part, own = list(self._dealt(found))[self._measured()]
        measured = part.measure(loss, shown, self._labelled(labels)[self._measured()], own, samples)
        return measured if len(self.terms) == 1 else replace(measured, weight=samples)
