"""Extents that are not known until a call: sums of products of symbols, quotients and bounds.

An `Extent` stands wherever an integer does, in shapes, strides and sizes, and arithmetic on it
gives a plain integer again as soon as the symbols cancel. Code that needs more than arithmetic
has three ways to go:

- `least`, `most` and `surely` hold for every value of the symbols.
- `nominal` is a typical value, for choosing between methods that are all correct.
- A comparison that the bounds do not settle is put to the `Judge`, which answers for the call at
  hand and makes the answer a condition of the program. With no judge, `==` asks whether the two
  are the same expression, and an order raises `Defeated`. So does `int(extent)`, always.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

import numpy as np

from shohin.runtime.sheet import LARGEST

_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "quotient": lambda a, b: a // b if b > 0 else 0,
    "most": max,
    "least": min,
}


class Atom(str):
    """A factor that is no sum or product. Its text says all about it, and so orders atoms."""

    function: str  # One of _FUNCTIONS, or "" for a symbol.
    operands: tuple[int, ...]
    symbols: frozenset[Symbol]
    nominal: int
    bounds: tuple[int, int]


class Symbol(Atom):
    """A free dimension of an input, which is at least 1; or, at a later `stage`, a computed number.

    Symbols are numbered in the order in which a call comes to know them.
    """

    number: int
    stage: int


Terms: TypeAlias = tuple[tuple[tuple[Atom, ...], int], ...]  # Highest degree first.


class Defeated(Exception):
    """The values of these symbols are needed while compiling."""

    def __init__(self, *extents: int) -> None:
        from shohin.ir.core import current_origin

        super().__init__(f"the value of {' and '.join(map(str, extents))} is needed")
        self.symbols = symbols_of(*extents)
        self.origin = current_origin.get()
        if (judge := current_judge.get()) is not None:
            judge.concede(self)  # NumPy may swallow the exception, or raise another.


class Judge(Protocol):
    values: Sequence[int]  # Of the symbols, in the call at hand.
    replacements: dict[Atom, int]  # Atoms that are known to equal something else.

    def is_zero(self, extent: Extent) -> bool: ...

    def is_natural(self, extent: Extent) -> bool: ...

    def concede(self, defeat: Defeated) -> None: ...


current_judge: ContextVar[Judge | None] = ContextVar("judge", default=None)


@contextmanager
def judged_by(judge: Judge | None) -> Iterator[None]:
    token = current_judge.set(judge)
    try:
        yield
    finally:
        current_judge.reset(token)


# To the type checker an extent is an integer. It must not really be one, or NumPy would read it.
if TYPE_CHECKING:
    _Integer = int
else:
    _Integer = object


def _sum(left: Terms, right: Terms, sign: int) -> int:
    return from_terms([*left, *((atoms, sign * factor) for atoms, factor in right)])


def _product(left: Terms, right: Terms) -> int:
    return from_terms((tuple(sorted(a + b)), x * y) for a, x in left for b, y in right)


def _arithmetic(function: Callable[[int, int], Any], is_pure: bool = False) -> Any:
    """A method of Extent. A pure one never asks the judge, so its results are remembered."""

    def method(self: Extent, other: Any) -> Any:
        if type(other) is not int and type(other) is not Extent:
            if isinstance(other, float | np.floating):
                raise Defeated(self)
            if not isinstance(other, int | np.integer):
                return NotImplemented
            other = int(other)
        if not is_pure:
            return function(self, other)
        key = function, other if type(other) is int else other.text
        if (result := self.results.get(key)) is None:
            result = self.results[key] = function(self, other)
        return result

    return method


class Extent(_Integer):
    terms: Terms
    text: str
    results: dict[object, int]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        return _bounds(self.terms)

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __index__(self) -> NoReturn:
        raise Defeated(self)

    __int__ = __float__ = __index__

    def __bool__(self) -> bool:
        return self != 0

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            if self.text == other.text:
                return True
        elif isinstance(other, (int, np.integer, float, np.floating)) and other % 1 == 0:
            other = int(other)
        else:
            return NotImplemented
        if (judge := current_judge.get()) is None:
            return False
        difference = self - other
        if not isinstance(difference, Extent):
            return False
        low, high = difference.bounds
        return low <= 0 <= high and judge.is_zero(difference)

    def __neg__(self) -> int:
        negated: int = self * -1
        return negated

    def __abs__(self) -> int:
        return most(self, -self)

    __add__ = __radd__ = _arithmetic(lambda a, b: _sum(terms_of(a), terms_of(b), 1), True)
    __sub__ = _arithmetic(lambda a, b: _sum(terms_of(a), terms_of(b), -1), True)
    __rsub__ = _arithmetic(lambda a, b: _sum(terms_of(b), terms_of(a), -1), True)
    __mul__ = __rmul__ = _arithmetic(lambda a, b: _product(terms_of(a), terms_of(b)), True)
    __floordiv__ = _arithmetic(lambda a, b: _quotient(a, b))
    __rfloordiv__ = _arithmetic(lambda a, b: _quotient(b, a))
    __mod__ = _arithmetic(lambda a, b: a - a // b * b)
    __rmod__ = _arithmetic(lambda a, b: b - b // a * a)
    __divmod__ = _arithmetic(lambda a, b: (a // b, a % b))
    __truediv__ = __rtruediv__ = __pow__ = _arithmetic(lambda a, b: int(a))
    __ge__ = _arithmetic(lambda a, b: _is_natural(a - b))
    __le__ = _arithmetic(lambda a, b: _is_natural(b - a))
    __gt__ = _arithmetic(lambda a, b: _is_natural(a - b - 1))
    __lt__ = _arithmetic(lambda a, b: _is_natural(b - a - 1))


def terms_of(number: int) -> Terms:
    if isinstance(number, Extent):
        return number.terms
    return (((), number),) if number else ()


@lru_cache(maxsize=4096)
def _extent(terms: Terms) -> Extent:
    extent = Extent()
    products = (
        "*".join([*([str(factor)] if factor != 1 or not atoms else []), *atoms])
        for atoms, factor in terms
    )
    extent.terms, extent.results = terms, {}
    extent.text = " + ".join(products).replace("+ -", "- ")
    return extent


def from_terms(terms: Iterable[tuple[tuple[Atom, ...], int]]) -> int:
    totals: dict[tuple[Atom, ...], int] = {}
    for atoms, factor in terms:
        totals[atoms] = totals.get(atoms, 0) + factor
    kept = [term for term in totals.items() if term[1]]
    kept.sort(key=lambda term: (-len(term[0]), term[0]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    return _extent(tuple(kept))


def _alone(atom: Atom) -> int:
    judge = current_judge.get()
    if judge is not None and atom in judge.replacements:
        return judge.replacements[atom]
    return _extent((((atom,), 1),))


def symbol(number: int, size: int, stage: int = 0) -> int:
    atom = Symbol(f"{'computed' if stage else 'free'}{number}~{size}" + "'" * stage)
    atom.function, atom.operands, atom.symbols = "", (), frozenset([atom])
    atom.number, atom.stage, atom.nominal = number, stage, size
    atom.bounds = (1 - LARGEST if stage else 1, LARGEST - 1)
    return _alone(atom)


def _applied(function: str, a: int, b: int) -> int:
    atom = Atom(f"{function}({a}, {b})")
    atom.function, atom.operands, atom.symbols = function, (a, b), symbols_of(a, b)
    atom.nominal = _FUNCTIONS[function](typical(a), typical(b))
    lows, highs = zip(bounds(a), bounds(b), strict=True)
    if function == "quotient":
        corners = [x // max(y, 1) for x in bounds(a) for y in bounds(b)] + [0] * (lows[1] < 1)
        atom.bounds = min(corners), max(corners)
    else:
        atom.bounds = _FUNCTIONS[function](*lows), _FUNCTIONS[function](*highs)
    return _alone(atom)


def exactly(total: int, part: int) -> int | None:
    """The quotient, if `part` divides `total` whatever the symbols are."""
    if not isinstance(total, Extent) and not isinstance(part, Extent):
        return None if not part or total % part else total // part
    return _exactly(terms_of(total), terms_of(part)) if terms_of(part) else None


@lru_cache(maxsize=4096)
def _exactly(total: Terms, part: Terms) -> int | None:
    (leading, divisor), quotient = part[0], 0
    while total:
        atoms, factor = list(total[0][0]), total[0][1]
        for atom in leading:
            if atom not in atoms:
                return None
            atoms.remove(atom)
        if factor % divisor:
            return None
        term = ((tuple(atoms), factor // divisor),)
        quotient += from_terms(term)
        total = terms_of(_sum(total, terms_of(_product(term, part)), -1))
    return quotient


def _quotient(total: int, divisor: int) -> int:
    """Floor division, in one form for each function that strided windows build."""
    if (whole := exactly(total, divisor)) is not None:
        return whole
    if isinstance(divisor, Extent):
        # Outside a judge's sight these are counts of things, and a quotient by zero is never used.
        if current_judge.get() is not None and divisor < 1:
            raise Defeated(divisor)
        return _applied("quotient", total, divisor)
    if divisor <= 0:
        return _quotient(-total, -divisor) if divisor else 1 // divisor
    terms = terms_of(total)
    rest = [(atoms, factor) for atoms, factor in terms if atoms and factor % divisor]
    carried, constant = divmod(sum(factor for atoms, factor in terms if not atoms), divisor)
    whole = carried + from_terms((a, f // divisor) for a, f in terms if a and f % divisor == 0)
    if not rest:
        return whole
    if rest[0][1] < 0:
        return whole - (divisor - 1 - constant - from_terms(rest)) // divisor
    common = math.gcd(divisor, *(factor for _, factor in rest))
    inner = from_terms((atoms, factor // common) for atoms, factor in rest)
    constant, divisor = constant // common, divisor // common
    if (atom := only_atom(inner)) is not None and _is_by_constant(atom):
        above, below = atom.operands
        return whole + (above + constant * below) // (below * divisor)
    return whole + _applied("quotient", inner + constant, divisor)


def only_atom(number: int) -> Atom | None:
    match terms_of(number):
        case (((atom,), 1),):
            return atom
    return None


def _is_by_constant(atom: Atom) -> bool:
    return atom.function == "quotient" and not isinstance(atom.operands[1], Extent)


def bounds(number: int) -> tuple[int, int]:
    return number.bounds if isinstance(number, Extent) else (number, number)


def _bounds(terms: Terms) -> tuple[int, int]:
    low = high = 0
    for atoms, factor in terms:
        ends = [factor]
        for atom in atoms:
            corners = [end * bound for end in ends for bound in atom.bounds]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[-1]
    # A quotient stays close to its dividend, which tells that n - n // 4 * 4 lies from 0 to 3.
    for atoms, factor in terms if len(terms) > 1 else ():
        if len(atoms) == 1 and _is_by_constant(atoms[0]):
            above, below = atoms[0].operands
            others = from_terms(term for term in terms if term[0] != atoms)
            smallest, largest = bounds(others * below + above * factor)
            slack = -factor * (below - 1)
            low = max(low, -(-(smallest + min(slack, 0)) // below))
            return low, min(high, (largest + max(slack, 0)) // below)
    return low, high


def _is_natural(number: int) -> bool:
    low, high = bounds(number)
    if low >= 0 or high < 0:
        return low >= 0
    assert isinstance(number, Extent)
    if (judge := current_judge.get()) is None:
        raise Defeated(number)
    return judge.is_natural(number)


def surely(smaller: int, larger: int) -> bool:
    """Whether `smaller <= larger` whatever the symbols are."""
    return bounds(larger - smaller)[0] >= 0


def same(a: object, b: object) -> bool:
    """Whether two extents, or two shapes, are the same expressions. It never asks the judge."""
    if a is b or current_judge.get() is None:
        return bool(a == b)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, Extent) or isinstance(b, Extent):
        return isinstance(a, Extent) and isinstance(b, Extent) and a.text == b.text
    return bool(a == b)


def most(a: int, b: int) -> int:
    if not is_free(a, b):
        return max(a, b)
    if surely(a, b) or surely(b, a):
        return b if surely(a, b) else a
    return _applied("most", a, b)


def least(a: int, b: int) -> int:
    if not is_free(a, b):
        return min(a, b)
    if surely(a, b) or surely(b, a):
        return a if surely(a, b) else b
    return _applied("least", a, b)


def typical(number: int) -> int:
    """The value at the symbols' typical sizes, which no call has any say in."""
    return _total(terms_of(number), operator.attrgetter("nominal"))


def nominal(number: int) -> int:
    """The typical value of a count, which is 1 at least."""
    return max(typical(number), 1) if isinstance(number, Extent) else number


def _total(terms: Terms, value: Callable[[Atom], int]) -> int:
    return sum(factor * math.prod(map(value, atoms)) for atoms, factor in terms)


def value_at(number: int, values: Sequence[int]) -> int:
    """The integer that it is when the symbols, by number, have these values."""

    def value(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return values[atom.number]
        return _FUNCTIONS[atom.function](*(value_at(each, values) for each in atom.operands))

    return _total(number.terms, value) if isinstance(number, Extent) else number


def symbols_of(*numbers: int) -> frozenset[Symbol]:
    atoms = (atom for number in numbers for atoms, _ in terms_of(number) for atom in atoms)
    return frozenset().union(*(atom.symbols for atom in atoms))


def stage_of(number: int) -> int:
    """How many computed numbers a call must have found before it knows this one."""
    return max((each.stage for each in symbols_of(number)), default=0)


def degree(number: int) -> int:
    """The most atoms that any one of its terms multiplies."""
    return len(number.terms[0][0]) if isinstance(number, Extent) else 0


def common_factor(number: int) -> int:
    """The largest integer that surely divides it."""
    return math.gcd(*(factor for _, factor in terms_of(number)))


def is_free(*numbers: object) -> bool:
    return Extent in map(type, numbers)


def as_extent(number: Any) -> int:
    """`int(number)`, for a number that may be free."""
    return number if isinstance(number, Extent) else int(number)


def holds_extents(item: object) -> bool:
    return next(extents_in(item), None) is not None


def extents_in(item: object) -> Iterator[Extent]:
    """Those among the fields of a primitive or a kernel, however deep."""
    if isinstance(item, Extent):
        yield item
    elif isinstance(item, tuple):
        for each in item:
            yield from extents_in(each)
    elif dataclasses.is_dataclass(item):
        for field in dataclasses.fields(item):
            yield from extents_in(getattr(item, field.name))
