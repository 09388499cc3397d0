"""A new classifier for a model that has none, as every format is asked to add it."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass

from shohin.specs import Array

OUTPUT, WEIGHT, BIAS = "logits", "head.weight", "head.bias"
FEWEST_TOKENS = 1e-9  # Stands for the share of tokens that count, where the mask has none.


@dataclass(frozen=True)
class Head:
    """Its scores become the model's only output. It computes in float32."""

    output: int  # The output that has the features.
    rank: int
    channel_axis: int
    pools: bool  # Whether it averages over all positions. If not, each gets scores, classes last.
    mask: int | None  # The input that marks which positions of [samples, time, features] count.
    weight: Array  # [classes, features]
    bias: Array

    @property
    def positions(self) -> list[int]:
        return [axis for axis in range(1, self.rank) if axis != self.channel_axis]

    @property
    def order(self) -> list[int] | None:
        """The transposition that brings the features last, if one is needed."""
        if self.pools or self.channel_axis == self.rank - 1:
            return None
        return [0, *self.positions, self.channel_axis]


def unused(name: str, taken: Container[str]) -> str:
    while name in taken:
        name = f"new_{name}"
    return name
