"""The gradient of a loop whose number of turns depends on the data.

Memory is planned before that number is known, so the carried values cannot all be kept. The loop
runs again into a ring that holds the latest turns, the gradient goes back through those, and
this repeats with what is left. A loop that fits the ring runs again just once.
"""

from __future__ import annotations

from collections.abc import Sequence

from shohin.ir.control import rebind, while_loop
from shohin.ir.core import Node, Value, constant, full, zeros_like
from shohin.ir.dtypes import INT64, is_float
from shohin.ir.elementwise import elementwise, widen
from shohin.ir.gradient import pull_back
from shohin.ir.graphs import Graph, inline
from shohin.ir.indexing import gather, scatter

_RING_BYTES = 1 << 22  # A thousand turns of a small recurrent layer, at a batch of 8.
_FEWEST_SLOTS, _MOST_SLOTS = 16, 1024


def while_gradients(
    body: Graph, node: Node, cotangents: Sequence[Value | None], wanted: Sequence[bool]
) -> list[Value | None]:
    count = len(body.outputs)
    initial, zero = node.inputs[:count], constant(0, INT64)
    changing = [n for n in range(count) if body.outputs[n] is not body.inputs[n]]
    turn_bytes = sum(initial[n].type.bytes for n in changing)
    slots = min(max(_RING_BYTES // max(turn_bytes, 1), _FEWEST_SLOTS), _MOST_SLOTS)
    threaded = [n for n in range(count) if is_float(initial[n].dtype)]
    flowing = [*threaded, *(n for n in range(count, len(wanted)) if wanted[n])]

    def arguments(state: Sequence[Value]) -> list[Value]:
        given = dict(zip(changing, state, strict=True))
        return [given.get(n, value) for n, value in enumerate(node.inputs)]

    def advance(turns: Value, *state: Value) -> list[Value]:
        results = inline(body, arguments(state))
        return [results[0], turns + 1, *(results[n] for n in changing)]

    first = [initial[n] for n in changing]
    total = while_loop(advance, initial[0], [zero, *first])[0]

    def go_back(remaining: Value, *sums: Value) -> list[Value]:
        def record(turn: Value, *carried: Value) -> list[Value]:
            state, slot = carried[: len(first)], elementwise("remainder", turn, slots)
            pairs = zip(carried[len(first) :], state, strict=True)
            rings = [scatter(ring, slot, value, check=False) for ring, value in pairs]
            return [turn + 1 < remaining, *advance(turn, *state)[1:], *rings]

        empty = [full((slots, *value.shape), 0, value.dtype) for value in first]
        rings = while_loop(record, remaining > 0, [zero, *first, *empty])[1 + len(first) :]
        stop = elementwise("maximum", remaining - slots, 0)

        def undo(turn: Value, *sums: Value) -> list[Value]:
            slot = elementwise("remainder", turn - 1, slots)
            incoming = list(map(dict(zip(threaded, sums, strict=False)).get, range(count)))
            parts = pull_back(body.outputs, incoming, [body.inputs[n] for n in flowing])
            state = [gather(ring, slot, check=False) for ring in rings]
            parts = rebind(parts, body, arguments(state), incoming)
            added = zip(flowing, parts, sums, strict=True)
            return [turn - 1 > stop, turn - 1, *(a if n < count else a + b for n, a, b in added)]

        return [stop > 0, *while_loop(undo, remaining > 0, [remaining, *sums])]

    last = [*cotangents, *[None] * (len(wanted) - count)]
    sums = [widen(last[n] or zeros_like(node.inputs[n])) for n in flowing]
    found = dict(zip(flowing, while_loop(go_back, total > 0, [total, *sums])[1:], strict=True))
    return [found.get(n) for n in range(len(wanted))]
