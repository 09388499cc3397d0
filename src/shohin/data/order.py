"""Seeded shuffling that needs no table of indices."""

from __future__ import annotations

_MASK = (1 << 64) - 1
_ROUNDS = 6


def _mix(number: int) -> int:
    """SplitMix64's scrambler."""
    number = (number + 0x9E3779B97F4A7C15) & _MASK
    number = ((number ^ (number >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    number = ((number ^ (number >> 27)) * 0x94D049BB133111EB) & _MASK
    return number ^ (number >> 31)


class Shuffle:
    """A permutation of range(count), fixed by `seed` and `turn`.

    It is a Feistel network, applied again until the result is in range. Any position can be looked
    up at once, so a checkpoint needs only the position. Checkpoints therefore rely on these very
    numbers: changing them takes a new checkpoint version.
    """

    def __init__(self, count: int, seed: int, turn: int) -> None:
        self._count = count
        self._half = max(2, ((count - 1).bit_length() + 1) // 2)
        key = _mix(_mix(seed & _MASK) ^ (turn & _MASK))
        self._keys = [_mix(key + number) for number in range(_ROUNDS)]

    def __getitem__(self, position: int) -> int:
        if not 0 <= position < self._count:
            raise IndexError(position)
        low = (1 << self._half) - 1
        while True:
            left, right = position >> self._half, position & low
            for key in self._keys:
                left, right = right, left ^ (_mix(key ^ right) & low)
            position = left << self._half | right
            if position < self._count:
                return position
