"""Counting a data set's classes, and holding a share of each out for validation."""

from __future__ import annotations

import struct
from collections import Counter
from collections.abc import Callable

import numpy as np

from shohin.data.disk import DiskBytes
from shohin.data.examples import Examples
from shohin.data.order import Shuffle
from shohin.errors import InputError

_TURN = -1  # Epochs shuffle with turns from 0.
_NUMBER = struct.Struct("q")
BY_CLASS = " by class"  # In a part's digest. Checkpoints store it.


def class_counts(examples: Examples) -> Counter[int]:
    """How many samples, pixels or tokens each class has. Empty if the labels are not classes."""
    counts = Counter[int]()
    for position in range(len(examples)):
        classes = examples.classes_at(position)
        if classes is None:
            return Counter()
        found, sizes = np.unique(classes, return_counts=True)
        counts.update(dict(zip(found.tolist(), sizes.tolist(), strict=True)))
    return counts


def balanced_weights(examples: Examples, classes: int) -> list[float]:
    """Each class weighs as much in all as any other. One with no samples weighs 1."""
    counts = class_counts(examples)
    if not counts:
        raise InputError(
            f"class_weights='balanced' counts classes, and {examples.records.name} has other labels"
        )
    share = counts.total() / len(counts)
    return [share / counts[number] if counts[number] else 1.0 for number in range(classes)]


def split(
    examples: Examples, fraction: float, seed: int, by_class: bool = True
) -> tuple[Examples, Examples]:
    """The samples to train on, and a seeded share held out: of each class, if there are classes."""
    count = len(examples)
    held = max(1, round(fraction * count))
    if held >= count:
        raise InputError(f"holding out {fraction:g} of {count} sample(s) leaves none to train on")
    shuffle = Shuffle(count, seed, _TURN)
    classes, sizes = _classes(examples) if by_class else (DiskBytes(), Counter())
    quotas = _quotas(sizes, held)
    if not quotas.total():
        rest = examples.part(count - held, lambda position: shuffle[held + position])
        return rest, examples.part(held, shuffle.__getitem__)
    kept, out = DiskBytes(), DiskBytes()
    for position in map(shuffle.__getitem__, range(count)):
        number = _reader(classes)(position)
        quotas[number] -= 1
        (out if quotas[number] >= 0 else kept).append(_NUMBER.pack(position))
    first, second = (
        examples.part(part.size // _NUMBER.size, _reader(part), BY_CLASS) for part in (kept, out)
    )
    return first, second


def _reader(numbers: DiskBytes) -> Callable[[int], int]:
    return lambda at: _NUMBER.unpack(numbers.read(at * _NUMBER.size, _NUMBER.size))[0]


def _classes(examples: Examples) -> tuple[DiskBytes, Counter[int]]:
    """Each sample's class, and the classes' sizes. There are no sizes unless each has one class."""
    classes, sizes = DiskBytes(), Counter[int]()
    for position in range(len(examples)):
        found = examples.classes_at(position)
        if found is None or found.size > 1:
            return classes, Counter()
        number = int(found[0]) if found.size else -1
        classes.append(_NUMBER.pack(number))
        sizes[number] += 1
    return classes, sizes


def _quotas(sizes: Counter[int], held: int) -> Counter[int]:
    """Shares of `held` by size. Each class keeps a sample, and gives one if it can.

    A rare class that is missing from the validation data could fail unseen.
    """
    exact = {number: size * held / sizes.total() for number, size in sorted(sizes.items())}
    least = 1 if held >= len(sizes) else 0
    quotas = Counter({n: min(sizes[n] - 1, max(least, int(share))) for n, share in exact.items()})
    for number in sorted(exact, key=lambda n: quotas[n] - exact[n]):
        if quotas.total() < held and quotas[number] < sizes[number] - 1:
            quotas[number] += 1
    return quotas
