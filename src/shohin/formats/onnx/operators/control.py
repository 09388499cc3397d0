"""If, Loop and Scan.

They become the graph's own branches and loops wherever shapes stay fixed. Otherwise the decision
is taken while lowering, and so becomes part of the program's signature.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from shohin import ops
from shohin.errors import ShohinError, UnsupportedError
from shohin.formats.onnx.lowering import Context, Item, tensors_only
from shohin.formats.onnx.operators.common import known_extent, known_integer, scalar
from shohin.formats.onnx.registry import operator
from shohin.formats.onnx.syntax import Body
from shohin.ir.core import Measured, Value
from shohin.ir.dtypes import INT64, is_float
from shohin.ir.extents import surely
from shohin.ir.graphs import ancestors
from shohin.ir.shapes import require
from shohin.ops.counting import counted_loop

MOST_UNROLLED_TURNS = 10_000
_ENDLESS = np.iinfo(np.int64).max


def _fixed(items: Sequence[Item]) -> list[Value]:
    """The items as tensors, which are all that a compiled branch or loop can carry."""
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise UnsupportedError("a compiled branch or loop cannot carry a sequence or an optional")
    return values


def _is_data(value: Value) -> bool:
    return not surely(value.size, 1) or is_float(value.dtype)


def _is_setting(condition: Value) -> bool:
    """Whether it comes from a few integers alone, such as a sample rate or a flag."""
    # Stopping at data keeps a model with many branches from being walked whole for each.
    nodes = ancestors([condition], stop=_is_data)
    values = (value for node in nodes for value in (*node.inputs, *node.outputs))
    return not _is_data(condition) and not any(map(_is_data, values))


@operator("If")
def if_(
    condition: Value, *, then_branch: Body, else_branch: Body, context: Context
) -> tuple[Item, ...]:
    condition = scalar(condition)
    taken = None
    if _is_setting(condition) or condition.array is not None:
        with suppress(UnsupportedError):  # Inside a compiled loop, it cannot be known.
            taken = bool(ops.known(condition))
    if taken is None:
        # The branches may differ in shape, or the one not taken may not fit these inputs at all.
        with suppress(ShohinError):
            return tuple(
                ops.branch(
                    condition,
                    lambda: _fixed(context.call(then_branch, [])),
                    lambda: _fixed(context.call(else_branch, [])),
                )
            )
        taken = bool(ops.known(condition))
    return tuple(context.call(then_branch if taken else else_branch, []))


class _Loop:
    """The three ways to lower a Loop. Each raises UnsupportedError where it does not apply."""

    def __init__(self, body: Body, initial: Sequence[Item], context: Context) -> None:
        require(len(body.outputs) > len(initial), "its body has too few outputs")
        self.body, self.initial, self.context = body, initial, context
        self.count = len(initial)
        self.stacks = len(body.outputs) - 1 - len(initial)

    def turn(self, number: Value, carried: Sequence[Item]) -> tuple[Value, list[Item]]:
        again, *results = self.context.call(
            self.body, [number, ops.constant(True), *carried], number
        )
        return scalar(*tensors_only([again], "conditions")), results

    def scanned(self, turns: int, must_continue: bool = False) -> list[Value]:
        def step(number: Value, *carried: Value) -> list[Value]:
            again, results = self.turn(number, carried)
            if must_continue and not (again.array is not None and again.array):
                raise UnsupportedError("the loop may stop early")
            return [number + 1, *_fixed(results)]

        return ops.scan(step, [ops.constant(0, INT64), *_fixed(self.initial)], [], turns)[1:]

    def repeated(self, limit: Value) -> list[Value]:
        """The number of turns, then the last carried values."""

        def step(number: Value, *carried: Value) -> list[Value]:
            again, results = self.turn(number, carried)
            return [again & (number + 1 < limit), number + 1, *_fixed(results[: self.count])]

        return counted_loop(step, limit > 0, [ops.constant(0, INT64), *_fixed(self.initial)])

    def unrolled(self, limit: int) -> list[Item]:
        carried, rows = list(self.initial), []
        for number in range(limit):
            if number == MOST_UNROLLED_TURNS:
                raise UnsupportedError(
                    f"its shapes change from turn to turn, for more than {number} turns"
                )
            again, results = self.turn(ops.constant(number, INT64), carried)
            carried = results[: self.count]
            rows.append(tensors_only(results[self.count :], "a loop's stacked outputs"))
            if number + 1 < limit and not ops.known(again):
                break
        if not rows and self.stacks:  # Only the body can tell the types of the empty stacks.
            _, results = self.turn(ops.constant(0, INT64), carried)
            kinds = tensors_only(results[self.count :], "a loop's stacked outputs")
            return [*carried, *(ops.full((0, *each.shape), 0, each.dtype) for each in kinds)]
        return [*carried, *(ops.stack(column) for column in zip(*rows, strict=True))]


@operator("Loop", takes_containers=True)
def loop(
    turns: Item = None, condition: Item = None, *initial: Item, body: Body, context: Context
) -> tuple[Item, ...]:
    given = [turns or ops.constant(_ENDLESS, INT64), condition or ops.constant(True)]
    most, starts = map(scalar, tensors_only(given, "the trip count and the condition"))
    limit = ops.where(starts, ops.maximum(most, 0), 0)
    forms = _Loop(body, initial, context)
    if isinstance(limit.operation, Measured) or (
        limit.array is not None and limit.array < _ENDLESS
    ):
        with suppress(UnsupportedError):
            return tuple(forms.scanned(known_extent(limit), must_continue=True))
    with suppress(UnsupportedError):
        count, *last = forms.repeated(limit)
        return tuple(forms.scanned(known_extent(count)) if forms.stacks else last)
    return tuple(forms.unrolled(known_integer(limit)))


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    context: Context,
) -> tuple[Value, ...]:
    require(0 < num_scan_inputs <= len(inputs), f"it cannot scan {num_scan_inputs} of its inputs")
    count = len(inputs) - num_scan_inputs
    sequences = []
    for x, axis, backward in _with_settings(inputs[count:], scan_input_axes, scan_input_directions):
        sequences.append(ops.move_axis(ops.flip(x, axis) if backward else x, axis, 0))

    def step(number: Value, *arguments: Value) -> list[Value]:
        return [number + 1, *_fixed(context.call(body, arguments, number))]

    carried = [ops.constant(0, INT64), *inputs[:count]]
    _, *results = ops.scan(step, carried, sequences, sequences[0].shape[0])
    stacks = _with_settings(results[count:], scan_output_axes, scan_output_directions)
    return (
        *results[:count],
        *(
            ops.move_axis(ops.flip(y, 0) if backward else y, 0, axis)
            for y, axis, backward in stacks
        ),
    )


def _with_settings(
    values: Sequence[Value], axes: list[int] | None, directions: list[int] | None
) -> list[tuple[Value, int, int]]:
    zeros = [0] * len(values)
    return list(zip(values, axes or zeros, directions or zeros, strict=True))


@operator("Scan")
def scan_batch(
    lengths: Value | None = None,
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    directions: list[int] | None = None,
    context: Context,
) -> tuple[Value, ...]:
    """In opset 8, every input and output has a batch axis in front."""
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported")

    def one_sample(*sample: Value) -> tuple[Value, ...]:
        return scan(
            *sample,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
            context=context,
        )

    return tuple(ops.scan(one_sample, [], inputs, inputs[0].shape[0]))
