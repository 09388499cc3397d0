"""Trading time for memory: the backward pass computes parts of the forward pass again."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shohin.ir.core import Node, Value, apply
from shohin.ir.elementwise import Elementwise
from shohin.ir.graphs import ancestors, copy_node, replay
from shohin.ir.movement import Barrier, Reshape, Transpose


def _cuts(forward: list[Node], saved: set[Value], segments: int) -> list[int]:
    """Where to end segments, so that each saves at most its share and little crosses a cut."""
    position = {node: number for number, node in enumerate(forward)}
    last_use = {value: position[node] for node in forward for value in node.inputs}
    crossing = np.zeros(len(forward) + 1)
    for value, last in last_use.items():
        if value.node in position:
            crossing[position[value.node] : last] += value.type.bytes
    # A cut inside a chain that would be fused stores a tensor that otherwise never exists.
    for number, node in enumerate(forward[1:]):
        crossing[number] *= 1.01 if isinstance(node.operation, Elementwise) else 1
    sizes = [sum(value.type.bytes for value in node.outputs if value in saved) for node in forward]
    totals = np.cumsum(sizes)
    share = totals[-1] / segments
    cuts, start = [], 0
    while totals[-1] - (before := totals[start - 1] if start else 0) > share:
        low = int(np.searchsorted(totals, before + share * 0.3))
        high = max(int(np.searchsorted(totals, before + share, "right")), low + 1)
        # One tensor may be larger than a share; then go on until the next one would be added.
        high = max(high, int(np.searchsorted(totals, totals[low] + share * 0.3, "right")))
        start = high - int(np.argmin(crossing[low:high][::-1]))
        cuts.append(start)
    return cuts


def recomputed(
    inputs: Sequence[Value], results: Sequence[Value], start: int, turn: int, segments: int
) -> list[Value]:
    """The results again, with all but the last of about `segments` parts of the forward pass
    repeated just before the backward pass needs them.

    The forward pass is the nodes with serials from `start` to `turn` that depend on `inputs`.
    """
    nodes = ancestors(results, stop=lambda value: value.node.serial < start)
    active, forward = set(inputs), []
    for node in nodes:
        if node.serial < turn and not active.isdisjoint(node.inputs):
            active.update(node.outputs)
            forward.append(node)
    backward = [node for node in nodes if node.serial >= turn]
    saved = {value for node in backward for value in node.inputs if value in active} - set(inputs)
    if not saved:
        return list(results)
    stored = set()
    for value in saved:
        while isinstance(value.operation, Reshape | Transpose):
            value = value.node.inputs[0]
        stored.add(value)
    cuts = _cuts(forward, stored, segments)
    parts = [set(forward[low:high]) for low, high in zip([0, *cuts], cuts, strict=False)]
    part_of = {node: number for number, part in enumerate(parts) for node in part}
    kept = {v for node in forward for v in node.inputs if part_of.get(v.node) != part_of.get(node)}
    mapping: dict[Value, Value] = {}

    def repeat(part: set[Node]) -> None:
        wanted = [value for value in saved - kept if value.node in part]
        again = ancestors(wanted, stop=lambda value: value.node not in part or value in kept)
        made = {value for node in again for value in node.outputs}
        sources = dict.fromkeys(v for node in again for v in node.inputs if v not in made)
        fresh = {v: apply(Barrier(), v) for v in sources if v.array is None}
        replay(again, fresh)
        mapping.update({value: fresh[value] for value in wanted})

    for node in backward:
        for value in node.inputs:
            if value.node in part_of and value not in mapping and value not in kept:
                repeat(parts[part_of[value.node]])
        replay([node], mapping, copy_node)
    return [mapping.get(value, value) if value.node.serial >= turn else value for value in results]
