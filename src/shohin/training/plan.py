"""What a trainer says it will need."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shohin.compiler.bundles import Paging
from shohin.runtime.abi import INPUTS
from shohin.sizes import format_size

if TYPE_CHECKING:
    from shohin.training.session import Session, Shaped

_FROZEN = "frozen weights"
_PAGED_KINDS = {
    Paging.FROZEN: _FROZEN,
    Paging.OPTIMISER: "optimiser state",
    Paging.GRADIENTS: "gradients",
    Paging.WEIGHTS: "weights",
    Paging.BATCH: "the batch",
}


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
    paged: int  # Optimiser state, gradients and weights that wait on disk.
    slowdown: float  # The estimated step time, over that of the plan with no budget.
    trained_parameters: int
    arena: int
    placements: dict[str, int]  # The arena's lower bound, and what simpler placements would take.
    timeline: dict[str, list[int]]  # The arena's live bytes at each step, by kind.
    compile_peak: int | None  # Of all processes together, if a child had to compile this plan.
    written: int = 0  # To the disk, by one step.
    paged_kinds: tuple[str, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        limit = f" of a budget of {format_size(self.budget)}" if self.budget else ""
        kept = [kind for kind in self.paged_kinds if kind != _FROZEN]
        means = [
            f"micro-batches of {self.micro_batch}" * (self.micro_batch < self.batch_size),
            "leaner algorithms" * self.lean_algorithms,
            f"recomputation in {self.recomputed_segments} segments"
            * (self.recomputed_segments > 1),
            f"{format_size(self.paged)} on disk ({', '.join(kept)})" * bool(self.paged),
            "frozen weights read as they are needed" * (_FROZEN in self.paged_kinds),
        ]
        lines = [
            f"Trains {self.trained_parameters:,} parameters in batches of {self.batch_size}.",
            f"Predicted peak: {format_size(self.peak)}{limit}",
            *(f"  {kind:<12}{format_size(size):>14}" for kind, size in self.by_kind.items()),
            f"Means: {', '.join(filter(None, means)) or 'none needed'}",
            f"Cost of fitting: about {self.slowdown:.2f} times the step time" * bool(self.budget),
            f"A step writes {format_size(self.written)} to disk"
            * bool(self.written or self.budget),
            f"Compiling peaked at {format_size(self.compile_peak or 0)}, in all processes together"
            * bool(self.compile_peak),
        ]
        return "\n".join(filter(None, lines))


def plan_of(session: Session, shaped: Shaped) -> Plan:
    bundle, budget, state = shaped.bundle, session.budget, session.state
    needs, estimate, choices = bundle.footprint, bundle.estimate, bundle.choices
    assert budget is not None and estimate is not None
    fullest = int(np.argmax(np.sum(list(estimate.timeline.values()), axis=0)))
    arena = {kind: sizes[fullest] for kind, sizes in estimate.timeline.items()}
    arena["scratch"] += needs.arena - sum(arena.values())  # The gaps between buffers.
    by_kind = {"weights": needs.weights, "optimiser": needs.optimiser, **arena}
    by_kind |= {"data": budget.data, "interpreter": budget.interpreter + needs.code}
    batch_size = shaped.shapes[0][0] if shaped.shapes and shaped.shapes[0] else 1
    regions = bundle.programs["step"].regions
    return Plan(
        peak=sum(by_kind.values()),
        budget=session.options.memory,
        by_kind=by_kind,
        batch_size=batch_size,
        micro_batch=choices.micro_batch or batch_size,
        recomputed_segments=choices.segments,
        lean_algorithms=not (choices.winograd and choices.hoist),
        paged=sum(region.bytes for region in regions if region.name in bundle.paged),
        slowdown=estimate.slowdown,
        trained_parameters=sum(state.tensors[name].size for name in state.weight_names),
        arena=needs.arena,
        placements=estimate.placements,
        timeline=estimate.timeline,
        compile_peak=session.model.compile_peak,
        written=estimate.written + sum(r.bytes for r in regions if r.name.startswith(INPUTS)),
        paged_kinds=tuple(name for kind, name in _PAGED_KINDS.items() if kind in bundle.paging),
    )
