"""What quantising did, and what it cost."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class OutputDifference:
    """How one output of the 8-bit model differs from the float model's."""

    error: float  # The difference's root mean square, over that of the float output.
    largest: float  # The largest difference of any element.
    agreement: float | None  # For rows of scores: the share whose highest is the same.


@dataclass(frozen=True)
class LayerError:
    """The outputs' error when this step alone is 8-bit."""

    name: str
    kind: str
    error: float


@dataclass(frozen=True)
class QuantizationReport:
    float_bytes: int
    quantized_bytes: int
    samples: int  # Calibrated on.
    compared_samples: int
    outputs: Mapping[str, OutputDifference]
    layers: tuple[LayerError, ...]  # The most to blame come first.
    float_operators: Mapping[str, int]  # How many of each kind still compute in float.

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)
