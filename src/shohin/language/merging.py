"""Cutting a word into tokens, with tables that take 12 bytes for each entry.

A library would hold the whole vocabulary as strings, and the tokenizer counts against the budget.
"""

from __future__ import annotations

import heapq
from bisect import bisect_left
from collections.abc import Callable

import numpy as np

from shohin.formats.gguf.container import Strings


class Index:
    """Finds a string's place in a list that stays in its file."""

    def __init__(self, strings: Strings) -> None:
        hashes = np.fromiter(map(hash, strings), np.int64, len(strings))
        order = np.argsort(hashes, kind="stable")
        self._strings = strings
        self._hashes, self._places = hashes[order].data, order.astype(np.int32).data

    def find(self, wanted: bytes) -> int | None:
        hashes, key = self._hashes, hash(wanted)
        at = bisect_left(hashes, key)
        while at < len(hashes) and hashes[at] == key:
            if self._strings[self._places[at]] == wanted:
                return self._places[at]
            at += 1
        return None


def merged(text: str, cost: Callable[[bytes, bytes], float | None]) -> list[bytes]:
    """Join neighbours, from single characters on: the cheapest pair first, and then the leftmost.

    `cost` is None for a pair that never joins.
    """
    pieces = [character.encode() for character in text]
    before, after = list(range(-1, len(pieces))), list(range(1, len(pieces) + 1))
    offers: list[tuple[float, int, int, int]] = []

    def offer(left: int, right: int) -> None:
        if left >= 0 and right < len(pieces):
            one, other = pieces[left], pieces[right]
            if (price := cost(one, other)) is not None:
                heapq.heappush(offers, (price, left, right, len(one) + len(other)))

    for left in range(len(pieces)):
        offer(left, left + 1)
    while offers:
        _, left, right, size = heapq.heappop(offers)
        if pieces[left] and pieces[right] and len(pieces[left]) + len(pieces[right]) == size:
            pieces[left], pieces[right] = pieces[left] + pieces[right], b""
            after[left], before[after[right]] = after[right], left
            offer(before[left], left)
            offer(left, after[left])
    return [piece for piece in pieces if piece]
