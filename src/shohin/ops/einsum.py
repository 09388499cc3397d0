"""Einstein summation, as a chain of matrix products from left to right."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence

from shohin import ops
from shohin.ir.core import Value
from shohin.ir.dtypes import INT16, INT32
from shohin.ir.shapes import require

Labels = list[str]


def _labels(term: str, ellipsis_rank: int) -> Labels:
    """The axes that "..." stands for are numbered from the last, which is how they broadcast."""
    before, dots, after = term.partition("...")
    require(all(each.isalpha() for each in before + after), f"{term!r} is no list of axes")
    hidden = [str(number) for number in reversed(range(ellipsis_rank))] if dots else []
    return [*before, *hidden, *after]


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[Labels], Labels]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    require(len(terms) == len(operands), f"{equation!r} does not take {len(operands)} operands")
    inputs = []
    for term, operand in zip(terms, operands, strict=True):
        inputs.append(_labels(term, operand.rank - len(term.replace("...", ""))))
        require(len(inputs[-1]) == operand.rank, f"{term!r} does not describe {operand.type}")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    output = _labels(right, sum(label.isdigit() for label in counts))
    require(
        len(set(output)) == len(output) and set(output) <= set(counts),
        f"the result of {equation!r} repeats an axis, or has one that no operand has",
    )
    return inputs, output


def _arranged(x: Value, labels: Labels, order: Labels) -> Value:
    return ops.transpose(x, [labels.index(label) for label in order])


def _diagonals(x: Value, labels: Labels) -> tuple[Value, Labels]:
    for label in labels:
        if labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            extent = x.shape[first]
            require(extent == x.shape[second], f"the axes named {label} differ in {x.type}")
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            moved = ops.transpose(x, [*others, first, second])
            flat = ops.reshape(moved, (*moved.shape[:-2], extent * extent))
            diagonal = ops.slice_axis(flat, -1, None, None, extent + 1)
            return _diagonals(diagonal, [*(labels[axis] for axis in others), label])
    return x, labels


def _summed(x: Value, labels: Labels, needed: Collection[str]) -> tuple[Value, Labels]:
    """Sum the axes that are not needed. Those of one element go too, and so broadcast."""
    gone = [axis for axis, label in enumerate(labels) if label not in needed or x.shape[axis] == 1]
    return ops.reduce_sum(x, gone), [each for axis, each in enumerate(labels) if axis not in gone]


def _product(
    a: Value, left: Labels, b: Value, right: Labels, needed: Collection[str]
) -> tuple[Value, Labels]:
    b, right = _summed(b, right, {*left, *needed})
    a, left = _summed(a, left, {*right, *needed})
    b, right = _summed(b, right, {*left, *needed})
    extents = dict(zip(left, a.shape, strict=True))
    for label, extent in zip(right, b.shape, strict=True):
        require(extents.setdefault(label, extent) == extent, f"the axes named {label} differ")
    batch = [label for label in left if label in right and label in needed]
    inner = [label for label in left if label in right and label not in needed]
    rows = [label for label in left if label not in right]
    columns = [label for label in right if label not in left]

    def matrices(x: Value, labels: Labels, down: Labels, across: Labels) -> Value:
        shape = [math.prod(extents[label] for label in part) for part in (batch, down, across)]
        return ops.reshape(_arranged(x, labels, [*batch, *down, *across]), shape)

    a, b = matrices(a, left, rows, inner), matrices(b, right, inner, columns)
    labels = [*batch, *rows, *columns]
    product = ops.matmul(a, b) if inner else a * b
    return ops.reshape(product, [extents[label] for label in labels]), labels


def einsum(equation: str, operands: Sequence[Value]) -> Value:
    """numpy.einsum."""
    inputs, output = _parse(equation, operands)
    wide = [ops.cast(x, INT32) if x.dtype == INT16 else ops.widen(x) for x in operands]
    (result, labels), *others = (_diagonals(x, each) for x, each in zip(wide, inputs, strict=True))
    for turn, (operand, own) in enumerate(others):
        needed = {*output, *(label for _, later in others[turn + 1 :] for label in later)}
        result, labels = _product(result, labels, operand, own, needed)
    result, labels = _summed(result, labels, output)
    extents = dict(zip(labels, result.shape, strict=True))
    result = _arranged(result, labels, [label for label in output if label in labels])
    shape = [extents.get(label, 1) for label in output]
    return ops.cast(ops.reshape(result, shape), operands[0].dtype)
