"""What a program with free extents takes for granted.

Where a reader compares extents, it is answered for the call at hand, and the answer becomes a
condition. Any call that meets the conditions would have been given the same answers, and so the
same program: that is why a result never depends on which shape came first.

When two expressions turn out equal, one atom is replaced from then on, and the graph is built
again, until equal extents are the same expression. The planner then needs no algebra.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from shohin.ir import extents
from shohin.ir.core import current_origin, origin
from shohin.ir.extents import Atom, Defeated, Extent, Symbol, Terms

Built = TypeVar("Built")
_MOST_PASSES = 6  # Models settle in two or three.


class Assumptions:
    """`values` are those of the symbols, by number, in the call that is being compiled for.

    As a judge it answers an order at any time, but `==` only within `settled`.
    """

    def __init__(self, values: Sequence[int]) -> None:
        self.values = values
        self.replacements: dict[Atom, int] = {}
        self.defeat: Defeated | None = None
        self._floors: dict[Terms, int] = {}  # The least that each of these sums may be.
        self._answers: dict[str, bool] = {}
        self._learnt: dict[Atom, int] = {}
        self._equalities: list[tuple[Extent, str]] = []
        self._is_reading = False

    @property
    def conditions(self) -> list[int]:
        """Each must be zero or more."""
        return [extents.from_terms(terms) - floor for terms, floor in self._floors.items()]

    def _require_natural(self, number: int) -> None:
        if extents.surely(0, number):
            return
        constant = sum(factor for atoms, factor in extents.terms_of(number) if not atoms)
        common = extents.common_factor(number - constant)
        terms = tuple((a, factor // common) for a, factor in extents.terms_of(number - constant))
        floor = -(constant // common)
        self._floors[terms] = max(floor, self._floors.get(terms, floor))

    def _is_above(self, extent: Extent, floor: int) -> bool:
        """Whether this follows from every atom being 1 at least, which spares many conditions."""
        return sum(factor for _, factor in extent.terms) >= floor and all(
            factor > 0 and (atom.bounds[0] > 0 or self._floors.get((((atom,), 1),), 0) > 0)
            for atoms, factor in extent.terms
            for atom in atoms
        )

    def is_natural(self, extent: Extent) -> bool:
        if extent.text not in self._answers:
            answer = self._answers[extent.text] = extents.value_at(extent, self.values) >= 0
            if not self._is_above(extent, 0):
                self._require_natural(extent if answer else -1 - extent)
        return self._answers[extent.text]

    def is_zero(self, extent: Extent) -> bool:
        if not self._is_reading or self._is_above(extent, 1):
            return False
        if extents.value_at(extent, self.values):
            self._require_natural(abs(extent) - 1)
            return False
        self._require_natural(extent)
        self._require_natural(-extent)
        self._equalities.append((extent, current_origin.get()))
        return True

    def concede(self, defeat: Defeated) -> None:
        self.defeat = self.defeat or defeat

    def settled(self, build: Callable[[], Built]) -> Built:
        """Build a graph with every comparison answered. `build` makes its own symbols."""
        for _ in range(_MOST_PASSES):
            self._equalities, self._is_reading = [], True
            try:
                with extents.judged_by(self):
                    built = build()
            finally:
                self._is_reading = False
            if self.defeat:
                raise self.defeat
            if not self._equalities:
                return built
            if not sum(self._learn(difference) for difference, _ in self._equalities):
                break
            self.replacements = dict(self._learnt)
        difference, where = self._equalities[0]
        with origin(where):
            raise Defeated(difference)

    def _learn(self, zero: int) -> bool:
        """Replace one atom by what this says that it equals, if it stands alone in a term."""
        zero = _substituted(zero, self._learnt)
        if not isinstance(zero, Extent):
            return False
        common, stage = extents.common_factor(zero), extents.stage_of(zero)
        uses = [atom for atoms, _ in zero.terms for atom in atoms]
        candidates = [
            (atoms, factor)
            for atoms, factor in zero.terms
            if len(atoms) == 1 and abs(factor) == common and uses.count(atoms[0]) == 1
            # What is known early must not come to depend on what is found later.
            if max(each.stage for each in atoms[0].symbols) == stage
        ]
        if not candidates:
            return False
        # A lone symbol on one side of the equation is the best to lose: it is a sum of the others.
        (atom,), factor = max(
            candidates,
            key=lambda term: (
                -sum(other == term[1] for _, other in candidates),
                isinstance(term[0][0], Symbol),
                max(each.number for each in term[0][0].symbols),
            ),
        )
        equal = extents.from_terms((a, -f // factor) for a, f in zero.terms if a != (atom,))
        self._learnt = {
            each: _substituted(other, {atom: equal}) for each, other in self._learnt.items()
        } | {atom: equal}
        return True


def _substituted(number: int, replacements: dict[Atom, int]) -> int:
    total = 0
    for atoms, factor in extents.terms_of(number):
        for atom in atoms:
            factor *= replacements.get(atom, extents.from_terms([((atom,), 1)]))
        total += factor
    return total
