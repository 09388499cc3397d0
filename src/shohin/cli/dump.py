"""`shohin dump`."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from shohin.cli import options
from shohin.cli.compile import STEP_OPTIONS, check_step_options
from shohin.cli.fit import fit
from shohin.cli.terminal import say
from shohin.specs import Shape

# What each is called by the pipeline, which shows it.
_STAGES = {
    "lowered": "lowered",
    "differentiated": "lowered",
    "simplified": "simplified",
    "selected": "selected",
    "scheduled": "planned",
    "placed": "planned",
    "generated": "planned",
}


@click.command(short_help="Print the graph or the plan after a stage of the compiler.")
@options.model_argument
@click.option("--stage", type=click.Choice(list(_STAGES)), required=True)
@options.shape_option
@options.threads_option
@click.option("--train", metavar="WHAT", help="Show the training step for these weights.")
def dump(
    model: Path,
    stage: str,
    shapes: list[tuple[str | None, Shape]],
    threads: int | None,
    train: str | None,
    **settings: Any,
) -> None:
    """Print what the compiler makes of MODEL, for inputs of fixed shapes.

    The stages are in order. "differentiated" is the graph of a training step, for all weights
    unless --train says otherwise; with --train, the stages after it follow that graph. The options
    after --train describe the step, as they do for fit.
    """
    from shohin.backend.codegen.target import host_target
    from shohin.compiler import stages
    from shohin.compiler.bundles import Choices, Paging
    from shohin.compiler.client import described
    from shohin.compiler.identity import ModelHandle
    from shohin.compiler.jobs import Inference, Job
    from shohin.compiler.pipeline import Planned
    from shohin.deploy.inference import by_input, fixed_shape
    from shohin.deploy.training import step_job
    from shohin.runtime.pool import thread_count
    from shohin.training.trainer import session_of

    trains = stage == "differentiated" or train is not None
    check_step_options(settings, trains)
    job: Job[Any]
    if trains and stage != "lowered":
        with options.make_trainer(
            model, train=train, shapes=shapes, memory=None, **settings
        ) as trainer:
            handle, step = (
                session_of(trainer).model,
                step_job(session_of(trainer), thread_count(threads)),
            )
        job = replace(step, choices=Choices(), paging=Paging.NOTHING)
    else:
        specs = described(handle := ModelHandle(model)).inputs
        given = by_input(options.named_shapes(shapes, specs), specs)
        fixed = tuple(fixed_shape(spec, given.get(spec.name)) for spec in specs)
        job = Inference(fixed, threads=thread_count(threads))
    made = stages.made_by(handle, job, host_target(), _STAGES[stage])
    if not isinstance(made, Planned):
        lines = stages.graph_lines(made)
    elif stage == "generated":
        lines = stages.code_lines(made)
    else:
        lines = stages.plan_lines(made, with_places=stage == "placed")
    for line in lines:
        say(line)


dump.params += [each for each in fit.params if each.name in STEP_OPTIONS]
