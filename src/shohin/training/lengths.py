"""Batches whose lengths differ from the full batch's. They all share one program.

It follows the choices that were made for the full batch and, under a budget, stays within that
one's arena. A batch that it cannot take is planned for by itself, as a full batch is.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from shohin.compiler.bundles import Paging, TrainingBundle
from shohin.compiler.jobs import Training
from shohin.compiler.variants import AnyLength, AnyLengthBundle, free_extents, outline
from shohin.runtime.program import Program
from shohin.specs import TensorSpec

_SPARE_BYTES = 1 << 20  # Of a budget's headroom: free sizes pack a little less tightly.


@dataclass(frozen=True)
class Lengthened:
    """A bundle whose program must be laid out for `symbols`."""

    bundle: TrainingBundle
    symbols: tuple[int, ...]


@dataclass
class Lengths:
    compile: Callable[[AnyLength], AnyLengthBundle]
    is_budgeted: bool
    _known: dict[str, list[AnyLengthBundle]] = field(default_factory=dict)
    _defeats: int = 0

    def find(
        self, wanted: Training, like: TrainingBundle, program: str, specs: Sequence[TensorSpec]
    ) -> Lengthened | None:
        """One program of the job that is `wanted`. `like` is the full batch's bundle."""
        if (shapes := wanted.shapes) is None or Paging.BATCH in like.paging:
            return None
        outlines = tuple(map(outline, specs, shapes))
        if program != "run":  # The batch stays a number, since it is cut into micro-batches.
            outlines = tuple((*a[:1], *b[1:]) for a, b in zip(shapes, outlines, strict=True))
        if not (symbols := free_extents(outlines, shapes)):
            return None
        choices = like.choices
        if program == "run" or shapes[0][0] % (choices.micro_batch or 1):
            choices = replace(choices, micro_batch=0)
        job = AnyLength(
            wanted.task,
            outlines,
            program,
            wanted.loss,
            choices,
            like.layouts,
            like.paging,
            tuple(sorted(like.paged)),
            shapes,
            symbols,
            threads=wanted.threads,
        )
        known = self._known.setdefault(repr(job), [])
        if (found := next((each for each in known if job.accepts(job, each)), None)) is None:
            known.append(found := self.compile(job))
        if found.reason:
            self._defeats += 1
            if self._defeats == 2:
                logging.getLogger("shohin").warning(
                    "each new length compiles again: %s", found.reason
                )
            return None
        if self.is_budgeted and not (
            found.paged <= like.paged
            and _arena_bytes(found.programs[program], symbols)
            <= like.footprint.arena + _SPARE_BYTES
        ):
            return None
        cells, behaviour = found.sheet.filled(symbols), like.behaviour
        scores = (replace(each, shape=tuple(cells[n] for n in each.shape)) for each in found.scores)
        behaviour = behaviour and replace(behaviour, scores=tuple(scores))
        return Lengthened(replace(like, programs=found.programs, behaviour=behaviour), symbols)


def _arena_bytes(program: Program, symbols: Sequence[int]) -> int:
    assert program.sizing is not None
    return program.sizing.sheet.filled(symbols)[program.sizing.arenas[-1]]
