"""A training program for batches of any length, which works as the one for full batches does."""

from __future__ import annotations

from dataclasses import replace

from shohin.backend.plan.sheets import SheetWriter, conditions_for
from shohin.compiler import drafts
from shohin.compiler.assembly import assemble
from shohin.compiler.bundles import Paging
from shohin.compiler.free import is_the_machines, with_symbols
from shohin.compiler.jobs import Training
from shohin.compiler.toolchain import Toolchain
from shohin.compiler.trainable import Trainable
from shohin.compiler.variants import AnyLength, AnyLengthBundle
from shohin.formats.source import Source
from shohin.ir.assumptions import Assumptions
from shohin.ir.extents import Defeated, judged_by


def any_length_bundle(source: Source, job: AnyLength, tools: Toolchain) -> AnyLengthBundle:
    model, assumptions = (
        Trainable(source, job.task, job.shapes, job.layouts),
        Assumptions(job.symbols),
    )

    def sketch() -> drafts.Sketch:
        free = Training(job.task, tuple(with_symbols(job.outlines)), loss=job.loss)
        made = drafts.sketch(model, free, job.program, job.choices)
        assert made is not None
        return made

    try:
        made = assumptions.settled(sketch)
        with judged_by(assumptions):
            planned = tools.plan(made.graphs.pop(), job.choices.winograd, made.adjust)
            if job.paging & ~Paging.FROZEN:
                planned = planned.with_paged(job.paged.__contains__, Paging.GRADIENTS in job.paging)
        planned = planned.with_released() if Paging.FROZEN in job.paging else planned
        symbols = len(job.symbols)
        program = assemble(planned, tools.save, tools.generate, symbols, assumptions.conditions)
    except Exception as error:  # Compiling for the one shape will say if the fault is real.
        if is_the_machines(error):
            raise
        defeat = assumptions.defeat or error
        reason = (
            f"{defeat.origin or 'the step'} needs it"
            if isinstance(defeat, Defeated)
            else repr(defeat)
        )
        return AnyLengthBundle(
            programs={}, conditions=conditions_for(assumptions.conditions), reason=reason
        )
    writer, parts = SheetWriter(symbols), drafts.parts_of(job.shapes, job.choices)
    scores = tuple(
        replace(
            each,
            shape=tuple(
                writer.cell(n * parts if axis == 0 else n) for axis, n in enumerate(each.shape)
            ),
        )
        for each in made.scores
    )
    return AnyLengthBundle(
        programs={job.program: program.with_ports(made.ports)},
        conditions=conditions_for(assumptions.conditions),
        paged=planned.paged,
        scores=scores,
        sheet=writer.sheet,
    )
