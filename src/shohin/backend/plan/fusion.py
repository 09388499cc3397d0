"""Groups of assignments that run as one kernel.

An assignment stores an expression in a view. It joins the latest group that it reads from, as
that keeps the order valid, if it has as many elements and reads that group's results position by
position. Results that nothing outside the group reads are never stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shohin.backend.kernels import layout
from shohin.backend.kernels.formula import (
    Apply,
    Formula,
    Load,
    Operand,
    Produced,
    Term,
    fits_epilogue,
)
from shohin.backend.kernels.kernel import Kernel, Machine, round_up
from shohin.backend.kernels.map import MapKernel
from shohin.backend.plan.steps import Access, Run
from shohin.backend.plan.views import (
    Buffer,
    Expression,
    Pending,
    View,
    can_walk_together,
    views_of,
    whole_view,
)
from shohin.ir.extents import is_free, nominal, typical
from shohin.runtime.abi import ALIGNMENT
from shohin.specs import dtype_named

MOST_TERMS = 96  # Of one formula: more would spill registers and compile slowly.
_FEW_COLUMNS = 4
MOST_VIEWS = 14  # Each takes an address register.


@dataclass(frozen=True)
class Anchor:
    """A kernel that produces [rows, columns] and hands each vector to an epilogue."""

    operands: Sequence[View]
    rows: int
    columns: int
    build: Callable[[Formula], Kernel]


class FormulaBuilder:
    def __init__(self) -> None:
        self.loaded: list[View] = []
        self.origins: dict[str, None] = {}
        self.known: dict[Expression, int] = {}
        self._terms: list[Term] = []

    def term(self, expression: Expression) -> int:
        if expression not in self.known:
            term: Term
            if isinstance(expression, Pending):
                term = Apply(expression.operation, tuple(map(self.term, expression.arguments)))
                self.origins[expression.origin] = None
            elif isinstance(expression, View):
                term = Load(len(self.loaded))
                self.loaded.append(expression)
            else:
                term = expression
            self.known[expression] = len(self._terms)
            self._terms.append(term)
        return self.known[expression]

    @property
    def in_memory(self) -> list[View]:
        return [view for view in self.loaded if view.buffer]

    def formula(self, results: Sequence[int], stores: Sequence[View] = ()) -> Formula:
        def operand(view: View) -> Operand:
            return Operand(view.dtype, view.runs, None if view.buffer else view.offset)

        loads, stored = (tuple(map(operand, views)) for views in (self.loaded, stores))
        return Formula(loads, tuple(self._terms), tuple(results), stored)


def with_scratch(kernel: Kernel, accesses: list[Access]) -> list[Access]:
    if not kernel.scratch_bytes:
        return accesses
    size = round_up(kernel.scratch_bytes, ALIGNMENT) * kernel.machine.threads
    scratch = whole_view(Buffer(size, "scratch"), dtype_named("uint8"))
    return [*accesses, Access(scratch, reads=False, writes=True)]


@dataclass(eq=False)
class Group:
    size: int
    origin: str
    anchor: Anchor | None = None
    is_handover: bool = False
    assignments: dict[View, Expression] = field(default_factory=dict)
    sources: set[View] = field(default_factory=set)  # What it reads from memory.
    terms: int = 0

    @property
    def is_copy(self) -> bool:
        if self.anchor or len(self.assignments) != 1:
            return False
        ((destination, source),) = self.assignments.items()
        return isinstance(source, View) and source.is_dense and destination.is_dense

    def add(self, destination: View, expression: Expression) -> None:
        self.sources |= views_of(expression) - self.assignments.keys()
        self.assignments[destination] = expression
        self.terms += expression.terms if isinstance(expression, Pending) else 0

    def accepts(self, destination: View, expression: Expression) -> bool:
        # A plain copy stays alone, because it will most likely be dropped.
        if destination.size != self.size or self.is_copy:
            return False
        written = {view.buffer for view in self.assignments}
        views = views_of(expression) - self.assignments.keys()
        if any(view.buffer in written for view in views):
            return False
        terms = self.terms + (expression.terms if isinstance(expression, Pending) else 0)
        if terms > MOST_TERMS or len(self.sources | views) > MOST_VIEWS:
            return False
        views |= {destination}
        if self.anchor is None:
            return can_walk_together(views.union(self.sources, self.assignments))
        rows, columns = self.anchor.rows, self.anchor.columns
        is_narrow = not is_free(columns) and columns < _FEW_COLUMNS < nominal(rows) // 256
        if is_narrow and isinstance(expression, Pending):
            return False  # A map would fill its lanes, where this epilogue could not.
        # A map transposes better than an epilogue does, a lane at a time.
        return all(
            fits_epilogue(view.runs, rows, columns) and (columns == 1 or view.runs[-1][1] in (0, 1))
            for view in views
        )

    def finish(self, machine: Machine, needed: set[Buffer | None]) -> Run:
        builder = FormulaBuilder()
        for destination, expression in self.assignments.items():
            builder.known[destination] = builder.term(expression)
        stores = [view for view in self.assignments if view.buffer in needed]
        formula = builder.formula([builder.known[view] for view in stores], stores)
        accesses = [
            *map(Access, self.anchor.operands if self.anchor else ()),
            *(Access(view, by_position=True) for view in builder.in_memory),
            *(Access(view, reads=False, writes=True, by_position=True) for view in stores),
        ]
        kernel = (
            self.anchor.build(formula) if self.anchor else MapKernel(machine, self.size, formula)
        )
        first = [self.origin] if self.anchor or not builder.origins else []
        origins = [each for each in dict.fromkeys([*first, *builder.origins]) if each]
        is_copy = self.is_copy and all(access.view.is_whole for access in accesses)
        return Run(kernel, with_scratch(kernel, accesses), origins, "", is_copy, self.is_handover)


def anchored(anchor: Anchor, destination: View, origin: str) -> Group:
    group = Group(destination.size, origin, anchor)
    group.add(destination, Produced())
    return group


def in_source_order(destination: View, source: View) -> tuple[View, View]:
    """The same copy, walked in the order of the source's memory, as its producer would walk it."""
    shape = layout.common_shape([destination.runs, source.runs])
    assert shape is not None
    target_strides, source_strides = (
        layout.strides(v.runs, shape) or () for v in (destination, source)
    )
    order = sorted(range(len(shape)), key=lambda axis: -typical(source_strides[axis]))

    def reordered(view: View, strides: Sequence[int]) -> View:
        return replace(view, runs=layout.coalesce((shape[axis], strides[axis]) for axis in order))

    return reordered(destination, target_strides), reordered(source, source_strides)
