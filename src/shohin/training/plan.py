"""What a trainer says it will need."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from shohin.sizes import format_size


@dataclass(frozen=True)
class Plan:
    """The predicted peak memory of training, and how it was reached. Sizes are in bytes."""

    peak: int
    budget: int | None
    # Weights, optimiser, activations, gradients, scratch, data and interpreter.
    by_kind: dict[str, int]
    batch_size: int
    micro_batch: int
    recomputed_segments: int  # Parts of the forward pass that the backward pass computes again.
    lean_algorithms: bool  # Whether faster algorithms were given up for their memory.
    paged: int  # Optimiser state that waits on disk.
    slowdown: float  # The estimated step time, over that of the plan with no budget.
    trained_parameters: int
    arena: int
    placements: dict[str, int]  # The arena's lower bound, and what simpler placements would take.
    timeline: dict[str, list[int]]  # The arena's live bytes at each step, by kind.
    compile_peak: int | None  # Of the compiling process, if this plan needed one.

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        limit = f" of a budget of {format_size(self.budget)}" if self.budget else ""
        means = [
            f"micro-batches of {self.micro_batch}" * (self.micro_batch < self.batch_size),
            "leaner algorithms" * self.lean_algorithms,
            f"recomputation in {self.recomputed_segments} segments"
            * (self.recomputed_segments > 1),
            f"{format_size(self.paged)} of optimiser state on disk" * bool(self.paged),
        ]
        others = self.placements
        lines = [
            f"Trains {self.trained_parameters:,} parameters in batches of {self.batch_size}.",
            f"Predicted peak: {format_size(self.peak)}{limit}",
            *(f"  {kind:<12}{format_size(size):>14}" for kind, size in self.by_kind.items()),
            f"Means: {', '.join(filter(None, means)) or 'none needed'}",
            f"Cost of fitting: about {self.slowdown:.2f} times the step time" * bool(self.budget),
            f"Arena: {format_size(self.arena)} (lower bound {format_size(others['lower_bound'])}, "
            f"first fit {format_size(others['first_fit'])}, bump {format_size(others['bump'])})",
            f"Compiling peaked at {format_size(self.compile_peak or 0)}, in a process of its own"
            * bool(self.compile_peak),
        ]
        return "\n".join(filter(None, lines))
