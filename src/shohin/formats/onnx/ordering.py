"""Putting a graph's nodes in an order that they can run in."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from shohin.errors import ModelError
from shohin.formats.onnx.syntax import Node


def in_running_order(nodes: list[Node], given: set[str]) -> tuple[list[Node], list[str]]:
    """The nodes, in the file's order where it allows, and the names they read from outside."""
    makers: dict[str, int] = {}
    for index, node in enumerate(nodes):
        for name in filter(None, node.outputs):
            if name in makers or name in given:
                raise ModelError(f"{node.description} writes {name!r}, which already has a value")
            makers[name] = index
    outside: dict[str, None] = {}
    followers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for index, node in enumerate(nodes):
        for name in node.reads:
            if name in makers:
                followers[makers[name]].append(index)
                waiting[index] += 1
            elif name not in given:
                outside[name] = None
    ready = [index for index, count in enumerate(waiting) if not count]
    ordered = []
    while ready:
        ordered.append(nodes[index := heapq.heappop(ready)])
        for follower in followers[index]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if len(ordered) < len(nodes):
        stuck = next(node for node, count in zip(nodes, waiting, strict=True) if count)
        raise ModelError(f"the graph has a cycle, at or before {stuck.description}")
    return ordered, list(outside)


def needed(nodes: list[Node], outputs: Sequence[str]) -> list[Node]:
    wanted, kept = set(filter(None, outputs)), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]
